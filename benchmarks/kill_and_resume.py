"""Kill a real `finetune train` with SIGKILL at seeded random moments, resume it, and compare with an unbroken run.

    python benchmarks/kill_and_resume.py [--kills 100]

A third of the kills are aimed inside the save of a checkpoint, a third inside the save of a best model, and the rest
anywhere from the command's start. After each, the folder must hold a whole checkpoint and a whole best model. Each run
takes several kills and then ends; its best model, last weights, optimizer and metrics must equal the unbroken run's.
"""

from __future__ import annotations

import argparse
import csv
import filecmp
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import finetune
from finetune.training.sealed import find_damage

TICKETS = Path(__file__).parents[1] / "examples/data/tickets.csv"
AIMS = ("checkpoints", "best", "anywhere")
OPTIONS = "--epochs 3 --batch-size 4 --accumulation-steps 2 --lr 1e-3 --eval-steps 5 --metric loss --checkpoint-steps 3"

Popen = Callable[..., "subprocess.Popen[bytes]"]


def save_small_model(folder: Path) -> None:
    """A random BERT with dropout. Its large vocabulary makes a save last long enough to be hit."""
    with TICKETS.open(encoding="utf-8") as file:
        words = sorted({word for row in csv.DictReader(file) for word in row["text"].split()})
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["[UNK]", *words])}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    transformers.BertModel(transformers.BertConfig(vocab_size=10_000, **sizes)).save_pretrained(folder)


def start(model: Path, output: Path, popen: Popen) -> subprocess.Popen[bytes]:
    paths = ["--model", str(model), "--train", str(TICKETS), "--output", str(output)]
    command = [sys.executable, "-m", "finetune", "train", *paths, *OPTIONS.split(), "--resume"]
    with output.with_suffix(".log").open("ab") as log:
        return popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})


def finish(process: subprocess.Popen[bytes], output: Path) -> None:
    if process.wait():
        raise SystemExit(f"The run failed:\n{output.with_suffix('.log').read_text()[-3000:]}")


def partials(folder: Path) -> set[Path]:
    return set(folder.glob(".partial-*"))


def kill(process: subprocess.Popen[bytes], output: Path, aim: str, draw: random.Random, start_up: float) -> str | None:
    """Returns where the kill landed, or None if the run had ended."""

    def wait_until(condition: Callable[[], object]) -> None:
        while process.poll() is None and not condition():
            time.sleep(0.0005)

    folders = {"checkpoints": output / "checkpoints", "best": output / "best", "root": output}
    leftovers = {path for folder in folders.values() for path in partials(folder)}
    if aim == "anywhere":
        time.sleep(draw.uniform(0.8 * start_up, start_up + 1))
    else:
        for _ in range(draw.randint(1, 4)):
            wait_until(lambda: not partials(folders[aim]) - leftovers)
            wait_until(lambda: partials(folders[aim]) - leftovers)
        time.sleep(draw.uniform(0, 0.03))
    process.kill()
    if process.wait() >= 0:
        finish(process, output)
        return None
    names = {"checkpoints": "writing a checkpoint", "best": "writing a best model", "root": "copying it to the root"}
    return next((names[name] for name, folder in folders.items() if partials(folder) - leftovers), "outside a save")


def check_whole(output: Path) -> None:
    for folder in (*output.glob("checkpoints/step-*"), *output.glob("best/step-*")):
        assert find_damage(folder) is None, f"{folder}: {find_damage(folder)}"
    if (output / "best/pointer.json").exists():
        finetune.Model.load(output)
        copies = [path.relative_to(output) for path in output.glob("[01]_*/model.safetensors")]
        sources = output.glob("best/step-*")
        assert any(all(filecmp.cmp(output / name, best / name, False) for name in copies) for best in sources), "a mix"


def check_identical(output: Path, reference: Path) -> None:
    last, expected_last = (max(run.glob("checkpoints/step-*")) for run in (output, reference))
    pairs = [(output / "metrics.jsonl", reference / "metrics.jsonl")]
    for found, expected, pattern in (
        (output, reference, "[01]_*/*.safetensors"),
        (last, expected_last, "**/*.safetensors"),
    ):
        pairs += [(found / path.relative_to(expected), path) for path in expected.glob(pattern)]
    assert len(pairs) == 6, pairs
    for found, expected in pairs:
        assert filecmp.cmp(found, expected, shallow=False), f"{found} differs from {expected}"


def measure(
    kills: int, kills_per_run: int, seed: int, folder: Path, popen: Popen = subprocess.Popen
) -> tuple[Counter[str], int]:
    model, reference, draw = folder / "model", folder / "unbroken", random.Random(seed)
    save_small_model(model)
    process, began = start(model, reference, popen), time.monotonic()
    while process.poll() is None and not (reference / "run.json").exists():
        time.sleep(0.01)
    start_up = time.monotonic() - began
    finish(process, reference)

    landed: Counter[str] = Counter()
    runs = 0
    while landed.total() < kills:
        runs += 1
        output = folder / f"run{runs}"
        for _ in range(min(kills_per_run, kills - landed.total())):
            place = kill(start(model, output, popen), output, AIMS[landed.total() % len(AIMS)], draw, start_up)
            if place is None:
                break
            landed[place] += 1
            check_whole(output)
        else:
            finish(start(model, output, popen), output)
        check_identical(output, reference)
        print(f"run {runs} is bit-identical; {landed.total()} kills so far", file=sys.stderr)
    return landed, runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--kills-per-run", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        landed, runs = measure(options.kills, options.kills_per_run, options.seed, Path(folder))
    print(f"{landed.total()} kills in {runs} runs; every run ended bit-identical to the unbroken one.")
    for place, count in landed.most_common():
        print(f"{count:4}  {place}")


if __name__ == "__main__":
    main()
