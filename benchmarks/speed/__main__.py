"""Time us and `transformers.Trainer` side by side, and print the table of docs/benchmarks.md.

    python benchmarks/speed DATA [NAME ...]
    python benchmarks/speed DATA --pack DIR

DATA holds banking77/ and wikitext2/ (see docs/scores.md). Each side runs in a process of its own, in turns.
A packed DIR serves as DATA for the GPU's parts, with no network. On a CPU those parts are only rehearsed.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import MINILM, WORKLOADS, Workload, ceilings, floor_seconds, pack, workload_named

MINILM_WIDTH = 384
ROOT = Path(__file__).resolve().parents[2]
GPU_TESTS = ("tests/training/test_gpu.py", "tests/training/test_graphs.py")
NAMES = {"defaults": "Trainer", "tuned": "Trainer, tuned", "compiled": "Trainer, compiled", "ours": "finetune"}
COLUMNS = (
    "Workload",
    "Side",
    "ms",
    "Each round",
    "Our speed",
    "Tokens/s",
    "Peak GiB",
    "Hardware utilisation",
    "Warm-up s",
    "Loss",
)


def output_of(*command: Any) -> str:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def measured(data: Path, name: str, precision: str, side: str) -> Any:
    output = output_of(Path(__file__).parent, data, name, "--side", side, "--precision", precision)
    return json.loads(output.splitlines()[-1])


def compare(name: str, data: Path, precisions: list[str], rounds: int) -> None:
    sides = ["ceilings", *WORKLOADS[name].sides]
    runs: dict[str, dict[str, list[Any]]] = {precision: {side: [] for side in sides} for precision in precisions}
    for _, precision, side in itertools.product(range(rounds), precisions, sides):
        runs[precision][side].append(measured(data, name, precision, side))
    for precision, found in runs.items():
        workload = workload_named(name, data, precision)
        peaks = tuple(map(max, zip(*found["ceilings"], strict=True)))
        floor = floor_seconds(workload, found["ours"][0]["tokens"], peaks)
        ours = statistics.median(run["seconds"] for run in found["ours"])
        for side in workload.sides:
            print(row(workload, side, found[side], ours, floor), flush=True)


def row(workload: Workload, side: str, runs: list[dict[str, Any]], ours: float, floor: float) -> str:
    seconds, peak, warm_up = (
        statistics.median(run[key] for run in runs) for key in ("seconds", "peak_bytes", "warm_up")
    )
    cells = [
        f"{workload.title}, {workload.precision}" if side == "defaults" else "",
        NAMES[side],
        f"{1000 * seconds:,.1f}".removesuffix(".0") if seconds < 0.1 else f"{1000 * seconds:,.0f}",
        " ".join(f"{1000 * run['seconds']:.0f}" for run in runs),
        "" if side == "ours" else f"**{seconds / ours:.2f}x**",
        f"{runs[0]['tokens'] / seconds:,.0f}",
        f"{peak / 2**30:.2f}",
        f"{floor / seconds:.0%}",
        f"{max(warm_up, 0):.1f}",
        " to ".join(f"{loss:.2f}" for loss in runs[0].get("losses", ())),
    ]
    return f"| {' | '.join(cells)} |"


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
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in set(options.names) - {*WORKLOADS, "command", "tests"}:
        parser.error(f"there is no workload named {name}")
    if options.pack:
        pack(options.data, options.pack)
        return
    sys.path.append(str(ROOT))
    options.precision = options.precision or usual_precisions(device)
    paths = (ROOT, options.data.resolve() / "packages", os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(str(each) for each in paths if each)  # so that nothing need be installed
    if options.side:
        from sides import measure

        workload = workload_named(options.names[0], options.data, options.precision[0])
        with tempfile.TemporaryDirectory() as output:
            is_run = options.side != "ceilings"
            found = measure(workload, options.side, options.data, Path(output)) if is_run else ceilings(workload)
        print(json.dumps(found))
        return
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
        elif name != "tests":
            precisions = ["fp32"] if WORKLOADS[name].job == "predict" else options.precision
            compare(name, options.data, precisions, options.rounds)


if __name__ == "__main__":
    main()
