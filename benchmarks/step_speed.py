"""Time a training step of ours and of `transformers.Trainer`, side by side, on a file of labelled texts.

    python benchmarks/step_speed.py banking77/train.csv

Each side runs in a process of its own, in turns, with the same model, rows and batch size. Ours is the public trainer
with its defaults, logging and guards. The clock runs between steps, so it includes collation.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import transformers

import finetune
import heads
from finetune.reading.columns import find_columns, labelled_rows
from finetune.reading.inputs import Input
from finetune.settings import ReadingSettings

SIDES = {"trainer": "Trainer, defaults", "tuned": "Trainer, grouped by length", "ours": "finetune"}


class Clock:
    def __init__(self, options: argparse.Namespace) -> None:
        self._steps = (options.warm_up, options.warm_up + options.steps)
        self._marks: list[float] = []

    def tick(self, step: int) -> None:
        if step in self._steps:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self._marks.append(time.perf_counter())

    def milliseconds_per_step(self) -> float:
        return 1000 * (self._marks[1] - self._marks[0]) / (self._steps[1] - self._steps[0])


def run_ours(
    options: argparse.Namespace, rows: list[dict[str, Any]], labels: list[str], clock: Clock, output: str
) -> None:
    class Tick(finetune.Callback):
        def on_step_end(self, run: finetune.Run) -> None:
            clock.tick(run.step)

    upstream = finetune.Upstream(options.model)
    model = finetune.Model(upstream, heads.ClassificationHead(upstream.hidden_size, labels))
    steps = options.warm_up + options.steps
    finetune.Trainer(
        model, rows, output=output, batch_size=options.batch_size, max_steps=steps, callbacks=[Tick()]
    ).fit()


def run_trainer(
    options: argparse.Namespace, rows: list[dict[str, Any]], labels: list[str], clock: Clock, output: str
) -> None:
    class Tick(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            clock.tick(state.global_step)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(labels))
    data = [
        {**tokenizer(row["text"], row.get("text_pair"), truncation=True), "label": labels.index(row["label"])}
        for row in rows
    ]
    arguments = transformers.TrainingArguments(
        output,
        per_device_train_batch_size=options.batch_size,
        max_steps=options.warm_up + options.steps,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({"train_sampling_strategy": "group_by_length"} if options.side == "tuned" else {}),
    )
    transformers.Trainer(model, arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Tick()]).train()


def time_one_side(options: argparse.Namespace) -> float:
    table = Input(options.file, ReadingSettings()).table()
    rows = list(labelled_rows(table, find_columns(table)))
    clock = Clock(options)
    with tempfile.TemporaryDirectory() as output:
        run = run_ours if options.side == "ours" else run_trainer
        run(options, rows, sorted({row["label"] for row in rows}), clock, output)
    return clock.milliseconds_per_step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--warm-up", type=int, default=5)
    parser.add_argument("--steps", type=int, default=50, help="50 is one cycle of the Trainer's length grouping")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(json.dumps(time_one_side(options)))
        return

    times: dict[str, list[float]] = {side: [] for side in SIDES}
    for _ in range(options.rounds):
        for side in SIDES:
            done = subprocess.run([sys.executable, *sys.argv, "--side", side], capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(done.stderr)
            times[side].append(json.loads(done.stdout.splitlines()[-1]))
            print(f"{SIDES[side]}: {times[side][-1]:.0f} ms", file=sys.stderr)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"CPU, {torch.get_num_threads()} threads"
    print(f"{options.model}, batch {options.batch_size}, {device}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Side | ms a step, median | Rounds | Our speed against it |\n|---|---|---|---|")
    for side, name in SIDES.items():
        median = statistics.median(times[side])
        rounds = ", ".join(f"{each:.0f}" for each in times[side])
        print(f"| {name} | {median:.0f} | {rounds} | {median / statistics.median(times['ours']):.2f}x |")


if __name__ == "__main__":
    main()
