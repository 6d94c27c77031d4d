"""Kill a real `finetune train` with SIGKILL at seeded random moments, resume it, and compare with an unbroken run.

    python benchmarks/kill_and_resume.py [--kills 100] [--cases tagging causal-lm+lora] [--shard 2]

The runs take turns among the tasks, on the tests' tiny models with dropout. A third of the kills are aimed inside the
save of a checkpoint, a third inside the save of a best model, and the rest anywhere from the command's start. After
each, the folder must hold a whole checkpoint and a whole best model. Each run takes several kills and then ends; its
best model, last weights, optimizer and metrics must equal the unbroken run's, byte for byte.

With `--shard N` they are sharded over N processes, and each kill hits either one of those or all.

To save the seconds of importing torch, commands are forked from a process that has done so. The launch that ends a run
is a new interpreter. It needs the `dev` extra.
"""

from __future__ import annotations

import argparse
import filecmp
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import psutil

import finetune
from finetune.storage.sealed import find_damage
from finetune.tasks.spec import BUILT_IN

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import forked

CASES = ("causal-lm+lora", "classification+lora", *BUILT_IN)
AIMS = ("checkpoints", "best", "anywhere")
OPTIONS = "--max-steps 48 --batch-size 3 --accumulation-steps 2 --lr 3e-3 --metric loss --patience 0"
SAVES = "--eval-steps 4 --checkpoint-steps 3"
PLACES = {"checkpoints": "writing a checkpoint", "best": "writing a best model", ".": "replacing a file in the root"}

Process = forked.Popen | subprocess.Popen
Popen = Callable[..., Process]


@dataclass
class Case:
    command: list[str]
    unbroken: Path
    start_up_seconds: float = 0.0
    training_seconds: float = 0.0

    def start(self, output: Path, popen: Popen = forked.Popen) -> Process:
        command = [*self.command, "--output", str(output), "--resume"]
        with output.with_suffix(".log").open("ab") as log:
            return popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})


def prepare(name: str, folder: Path, shards: int) -> Case:
    """Writes the model and the data, and makes the unbroken run."""
    task, _, lora = name.partition("+")
    folder.mkdir()
    options = import_module(f"task_samples.{task.replace('-', '_')}").write(folder)
    add_dropout(Path(options["model"], "config.json"))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (options | {"dev": options["train"]}).items()]
    flags += f"{OPTIONS} {SAVES} {'--lora' if lora else ''}".split()
    flags += ["--shard", f"--processes={shards}"] if shards else []
    case = Case([sys.executable, "-m", "finetune", "train", *flags], folder / "unbroken")
    process, began = case.start(case.unbroken), time.monotonic()
    wait_until((case.unbroken / "run.json").exists, process)
    case.start_up_seconds = time.monotonic() - began
    finish(process, case.unbroken)
    case.training_seconds = time.monotonic() - began - case.start_up_seconds
    return case


def add_dropout(path: Path) -> None:
    config = json.loads(path.read_bytes())
    path.write_text(json.dumps(config | {key: 0.1 for key in config if "drop" in key and config[key] == 0}))


def wait_until(condition: Callable[[], object], process: Process) -> None:
    while process.poll() is None and not condition():
        time.sleep(0.0005)


def finish(process: Process, output: Path) -> None:
    if process.wait():
        raise SystemExit(f"The run in {output} failed:\n{output.with_suffix('.log').read_text()[-3000:]}")


def partials(folder: Path) -> set[Path]:
    return set(folder.glob(".partial-*"))


def workers_of(process: Process) -> list[psutil.Process]:
    try:
        return psutil.Process(process.pid).children()
    except psutil.NoSuchProcess:
        return []


def kill(case: Case, output: Path, aim: str, draw: random.Random) -> str | None:
    """Launches the run and kills it. Returns where the kill landed, or None if the run had ended."""
    leftovers = {path for name in PLACES for path in partials(output / name)}
    process = case.start(output)
    if aim == "anywhere":
        time.sleep(draw.uniform(case.start_up_seconds / 2, case.start_up_seconds + case.training_seconds / 3))
    else:
        for _ in range(draw.randint(1, 3)):
            wait_until(lambda: not partials(output / aim) - leftovers, process)
            wait_until(lambda: partials(output / aim) - leftovers, process)
        time.sleep(draw.uniform(0, 0.02))
    workers = workers_of(process)
    victims = [draw.choice(workers)] if workers and draw.random() < 0.5 else workers
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    if victims is workers:
        process.kill()
    status = process.wait()
    psutil.wait_procs(workers, timeout=5)
    if status == 0 or (status > 0 and not workers):
        finish(process, output)
        return None
    return next((place for name, place in PLACES.items() if partials(output / name) - leftovers), "outside a save")


def weight_files(folder: Path) -> set[Path]:
    paths = (*folder.glob("[0-9]_*/**/*.safetensors"), *folder.glob("*.safetensors"))
    return {path.relative_to(folder) for path in paths}


def are_equal(names: set[Path], first: Path, second: Path) -> bool:
    return all(filecmp.cmp(first / name, second / name, shallow=False) for name in names)


def check_whole(output: Path) -> None:
    for folder in (*output.glob("checkpoints/step-*"), *output.glob("best/step-*")):
        assert find_damage(folder) is None, f"{folder}: {find_damage(folder)}"
    if (output / "best/pointer.json").exists():
        finetune.Model.load(output)
        assert any(are_equal(weight_files(output), output, best) for best in output.glob("best/step-*")), "a mix"


def check_identical(output: Path, unbroken: Path) -> None:
    assert are_equal({Path("metrics.jsonl")}, output, unbroken), f"The metrics of {output} differ."
    last = [max(run.glob("checkpoints/step-*")) for run in (output, unbroken)]
    assert Path("state.safetensors") in weight_files(last[1])
    for found, expected in ((output, unbroken), last):
        names = weight_files(expected)
        assert names and weight_files(found) == names, f"{found} has other files than {expected}."
        assert are_equal(names, found, expected), f"The weights in {found} differ."


def measure(
    kills: int,
    kills_per_run: int,
    seed: int,
    folder: Path,
    names: Sequence[str],
    last_popen: Popen = subprocess.Popen,
    shards: int = 0,
) -> list[tuple[str, Counter[str]]]:
    """Each run's case, and where its kills landed."""
    draw, aims, turns = random.Random(seed), itertools.cycle(AIMS), itertools.cycle(names)
    cases: dict[str, Case] = {}
    runs: list[tuple[str, Counter[str]]] = []
    while (left := kills - sum(landed.total() for _, landed in runs)) > 0:
        if (name := next(turns)) not in cases:
            cases[name] = prepare(name, folder / name, shards)
        case, output, landed = cases[name], folder / name / f"run{len(runs) + 1}", Counter[str]()
        while landed.total() < min(kills_per_run, left) and (place := kill(case, output, next(aims), draw)):
            landed[place] += 1
            check_whole(output)
        finish(case.start(output, last_popen), output)
        check_identical(output, case.unbroken)
        runs.append((name, landed))
        print(f"run {len(runs)}, {name}, is bit-identical after {landed.total()} kills", file=sys.stderr)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--kills-per-run", type=int, default=8)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", type=int, default=0, metavar="N")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # for the process that commands are forked from
    multiprocessing.set_forkserver_preload(["accelerate", "torch._dynamo", "peft"])
    with tempfile.TemporaryDirectory() as folder:
        runs = measure(
            options.kills, options.kills_per_run, options.seed, Path(folder), options.cases, shards=options.shard
        )
    landed = sum((each for _, each in runs), Counter[str]())
    print(f"{landed.total()} kills in {len(runs)} runs; every run ended bit-identical to the unbroken one.")
    print("Cases:", ", ".join(dict.fromkeys(name for name, _ in runs)))
    for place, count in landed.most_common():
        print(f"{count:4}  {place}")


if __name__ == "__main__":
    main()
