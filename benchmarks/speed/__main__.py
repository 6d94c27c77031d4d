"""Time us and `transformers.Trainer` side by side, and print the table of docs/benchmarks.md.

    python benchmarks/speed DATA [NAME ...]
    python benchmarks/speed DATA --pack DIR

DATA holds banking77/ and wikitext2/ (see docs/scores.md). Each side runs in a process of its own, and they take
turns every few steps.
A packed DIR serves as DATA for the GPU's parts, with no network. On a CPU those parts are only rehearsed.
"""

from __future__ import annotations

import argparse
import csv
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from workloads import MINILM, WORKLOADS, Workload, ceilings, floor_seconds, pack, workload_named

MINILM_WIDTH = 384
ROOT = Path(__file__).resolve().parents[2]
GPU_TESTS = ("tests/training/test_gpu.py", "tests/training/test_graphs.py")
NAMES = {"defaults": "Trainer", "tuned": "Trainer, tuned", "compiled": "Trainer, compiled", "ours": "finetune"}
COLUMNS = ("Workload", "Side", "ms", "Our speed", "Peak GiB", "Hardware utilisation", "Warm-up s", "Loss")


def output_of(*command: Any) -> str:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def take_turns(workload: Workload, sides: list[str], data: Path, rounds: int) -> dict[str, dict[str, Any]]:
    """Each side's findings, with the seconds of its warm-up, and of a step in each round."""
    from sides import measure

    context, pipes, seconds = multiprocessing.get_context("spawn"), {}, {}
    for side in sides:
        pipes[side], other_end = context.Pipe()
        context.Process(target=measure, args=(workload, side, data, rounds, other_end), daemon=True).start()
        other_end.close()  # so that a side's failure ends the wait for it
        seconds[side] = [pipes[side].recv()]
    steps, turns = (1, 1) if workload.job == "predict" else (workload.steps, workload.steps // workload.turn)
    for turn in range(rounds * turns):
        for side in sides[:: -1 if turn % 2 else 1]:
            pipes[side].send(None)
            seconds[side].append(pipes[side].recv())
    found = {}
    for side, (warm_up, *times) in seconds.items():
        pipes[side].send(None)
        whole, rest = np.reshape(times, (rounds, turns, 2)).sum(1).T / steps
        found[side] = pipes[side].recv() | {"warm_up": warm_up[0], "rounds": whole, "rest": np.median(rest)}
    return found


def compare(workload: Workload, data: Path, rounds: int, with_defaults: bool) -> None:
    before = ceilings(workload)
    found = take_turns(workload, workload.sides[0 if with_defaults else 1 :], data, rounds)
    peaks = tuple(map(max, before, ceilings(workload)))
    floor = floor_seconds(workload, found["ours"]["tokens"], peaks)
    for place, (side, run) in enumerate(found.items()):
        seconds = statistics.median(run["rounds"])
        ratios = [theirs / ours for theirs, ours in zip(run["rounds"], found["ours"]["rounds"], strict=True)]
        parts = {"host": run.get("host"), "rest": workload.is_widened and run["rest"]}
        cells = [
            "" if place else f"{workload.title}, {workload.precision}{', widened' * workload.is_widened}",
            NAMES[side],
            milliseconds(seconds) + "".join(f" ({name} {milliseconds(part)})" for name, part in parts.items() if part),
            "" if side == "ours" else f"**{statistics.median(ratios):.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{run['peak_bytes'] / 2**30:.2f}",
            f"{floor / seconds:.0%}",
            f"{run['warm_up']:.1f}",
            f"{run['loss']:.2f}" if "loss" in run else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f}".removesuffix(".0") if seconds < 0.1 else f"{1000 * seconds:,.0f}"


def whole_command(data: Path, every: int, precision: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        train, dev = Path(folder, "train.csv"), Path(folder, "dev.csv")
        for part, name in ((train, "train.csv"), (dev, "test.csv")):
            with (data / "banking77" / name).open(newline="") as source, part.open("w", newline="") as target:
                header, *rows = csv.reader(source)
                csv.writer(target).writerows([header, *rows[::every]])
        ours = ["--model", MINILM, "--train", train, "--dev", dev, "--output", f"{folder}/ours", "--epochs", 1]
        seconds = []
        for command in (
            [Path(__file__).with_name("trainer_script.py"), MINILM, train, dev, f"{folder}/trainer", precision],
            ["-m", "finetune", "train", *ours, "--recipe", "plain", "--batch-size", 32, "--precision", precision],
        ):
            began = time.perf_counter()
            output_of(*command)
            seconds.append(time.perf_counter() - began)
    print(
        f"\nA whole command, one epoch on 1/{every} of Banking77 in {precision}: Trainer script {seconds[0]:.0f} s, "
        f"finetune {seconds[1]:.0f} s, **{seconds[0] / seconds[1]:.2f}x**."
    )


def usual_precisions(device: str) -> list[str]:
    if device == "cuda":
        return ["bf16"]
    from finetune.runtime.precision import automatic_precision

    return ["fp32", "bf16"] if automatic_precision(torch.device(device), MINILM_WIDTH) == "bf16" else ["fp32"]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    usual = [name for name, workload in WORKLOADS.items() if workload.made_for == device]
    usual = ["tests", *usual] if device == "cuda" else [*usual, "command"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default: {', '.join(usual)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=("fp32", "bf16"),
        help="of both sides; predicting is always in fp32",
    )
    parser.add_argument("--pack", type=Path, metavar="DIR", help="only write what a GPU without a network needs")
    parser.add_argument("--tuned-only", action="store_true", help="leave out the Trainer's defaults, the slowest side")
    options = parser.parse_args()
    for name in set(options.names) - {*WORKLOADS, "command", "tests"}:
        parser.error(f"there is no workload named {name}")
    if options.pack:
        pack(options.data, options.pack)
        return
    sys.path += [str(ROOT), str(options.data.resolve() / "packages")]
    options.precision = options.precision or usual_precisions(device)
    paths = (ROOT, options.data.resolve() / "packages", os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(str(each) for each in paths if each)  # so that nothing need be installed
    machine = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n", flush=True)
    names = options.names or usual
    if "tests" in names and subprocess.run([sys.executable, "-m", "pytest", "-q", *GPU_TESTS], cwd=ROOT).returncode:
        raise SystemExit("The tests failed, so nothing was timed.")
    if WORKLOADS.keys() & names:
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    for name in names:
        if name == "command":
            for precision in options.precision:
                whole_command(options.data, 4 if device == "cpu" else 1, precision)
        elif name == "4bit" and find_spec("bitsandbytes") is None:
            print("The 4-bit workload is left out, since bitsandbytes is not installed.")
        elif name != "tests":
            precisions = ["fp32"] if WORKLOADS[name].job == "predict" else options.precision
            for precision in precisions:
                workload = workload_named(name, options.data, precision)
                compare(workload, options.data, options.rounds, not options.tuned_only)


if __name__ == "__main__":
    main()
