"""Time us and `transformers.Trainer` side by side, and print the table of docs/benchmarks.md.

    python benchmarks/speed DATA [NAME ...]

DATA holds banking77/ and wikitext2/ (see docs/scores.md). Each side runs in a process of its own, in turns.
"""

from __future__ import annotations

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from sides import measure
from workloads import MINILM, WORKLOADS, Workload, ceilings, floor_seconds

NAMES = {"defaults": "Trainer", "tuned": "Trainer, tuned", "compiled": "Trainer, compiled", "ours": "finetune"}
COLUMNS = ("Workload", "Side", "ms", "Each round", "Our speed", "Tokens/s", "Peak GiB", "Floor", "Warm-up s", "Loss")


def output_of(*command: Any) -> str:
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def compare(name: str, data: Path, rounds: int) -> None:
    workload = WORKLOADS[name]
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in workload.sides}
    peaks = []
    for _ in range(rounds):
        peaks.append(json.loads(output_of(Path(__file__).parent, data, name, "--side", "ceilings")))
        for side, found in runs.items():
            found.append(json.loads(output_of(Path(__file__).parent, data, name, "--side", side).splitlines()[-1]))
    floor = floor_seconds(workload, runs["ours"][0]["tokens"], tuple(map(max, zip(*peaks, strict=True))))
    for side, found in runs.items():
        print(row(workload, side, found, statistics.median(run["seconds"] for run in runs["ours"]), floor), flush=True)


def row(workload: Workload, side: str, runs: list[dict[str, Any]], ours: float, floor: float) -> str:
    seconds, peak, warm_up = (
        statistics.median(run[key] for run in runs) for key in ("seconds", "peak_bytes", "warm_up")
    )
    cells = [
        workload.title if side == "defaults" else "",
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


def whole_command(data: Path, every: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        train, dev = Path(folder, "train.csv"), Path(folder, "dev.csv")
        for part, name in ((train, "train.csv"), (dev, "test.csv")):
            with (data / "banking77" / name).open(newline="") as source, part.open("w", newline="") as target:
                header, *rows = csv.reader(source)
                csv.writer(target).writerows([header, *rows[::every]])
        ours = ["--model", MINILM, "--train", train, "--dev", dev, "--output", f"{folder}/ours", "--epochs", 1]
        seconds = []
        for command in (
            [Path(__file__).with_name("trainer_script.py"), MINILM, train, dev, f"{folder}/trainer"],
            ["-m", "finetune", "train", *ours, "--batch-size", 32],
        ):
            began = time.perf_counter()
            output_of(*command)
            seconds.append(time.perf_counter() - began)
    print(
        f"\nA whole command, one epoch on 1/{every} of Banking77: Trainer script {seconds[0]:.0f} s, "
        f"finetune {seconds[1]:.0f} s, **{seconds[0] / seconds[1]:.2f}x**."
    )


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    usual = [*(name for name, workload in WORKLOADS.items() if workload.device == device), "command"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default: {', '.join(usual)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in set(options.names) - {*WORKLOADS, "command"}:
        parser.error(f"there is no workload named {name}")
    if options.side:
        workload = WORKLOADS[options.names[0]]
        with tempfile.TemporaryDirectory() as output:
            is_run = options.side != "ceilings"
            found = measure(workload, options.side, options.data, Path(output)) if is_run else ceilings(workload.device)
        print(json.dumps(found))
        return
    machine = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in options.names or usual:
        if name == "command":
            whole_command(options.data, 4 if device == "cpu" else 1)
        else:
            compare(name, options.data, options.rounds)


if __name__ == "__main__":
    main()
