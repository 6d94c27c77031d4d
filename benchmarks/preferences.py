"""Compare a DPO step with trl's: its loss and gradients, its time, and the process's peak memory.

    pip install trl
    python benchmarks/preferences.py FILE [--steps 10] [--rounds 1]

FILE is a JSON list with `instruction`, `input`, `chosen` and `rejected`. Each side trains in a process of its own, in
fp32, with the same LoRA and the same batches. Our time includes scoring those pairs with the starting model. After the
first step, which is not timed, both adapters get the same random weights, and the second step is compared.
"""

from __future__ import annotations

import argparse
import json
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

RANK, ALPHA, BETA, LR = 16, 32, 0.1, 1e-4


class Watch:
    """What both trainers call."""

    def __init__(self, model: torch.nn.Module, options: argparse.Namespace) -> None:
        named = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
        self._weights = dict(sorted((name[name.index("layers.") :], weight) for name, weight in named))
        self._options, self._clock = options, time.process_time if options.cpu_time else time.perf_counter
        self._ends: list[float] = []
        self._before_steps = 0.0

    def start(self) -> None:
        self._began = self._clock()

    def start_step(self) -> None:
        self._before_steps = self._before_steps or self._clock() - self._began

    def see_gradients(self) -> None:
        if len(self._ends) == 1:
            save_file({name: each.grad for name, each in self._weights.items()}, self._options.folder / "gradients")

    def end_step(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for weight in () if self._ends else self._weights.values():
            weight.data.normal_(std=0.01, generator=generator)
        self._ends.append(self._clock())
        self._peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def report(self, losses: list[float]) -> None:
        found = {"step": (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1), "peak": self._peak, "losses": losses}
        found["reference"] = self._before_steps / len(self._ends)
        (self._options.folder / "found").write_text(json.dumps(found))


def ours(model: Any, tokenizer: Any, rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    import finetune

    whole = finetune.Model(finetune.Upstream(model, tokenizer).add_lora(RANK, ALPHA, dropout=0))
    whole.metadata |= {"task": "preference", "preference_beta": BETA, "chat_template": False}
    watch = Watch(whole, options)

    class Calls(finetune.Callback):
        def on_train_start(self, run: finetune.Run) -> None:
            watch.start()

        def on_step_start(self, run: finetune.Run) -> None:
            watch.start_step()

        def on_before_optimizer_step(self, run: finetune.Run) -> None:
            watch.see_gradients()

        def on_step_end(self, run: finetune.Run) -> None:
            watch.end_step()

    settings = {"epochs": 1, "shuffle": False, "scheduler": "constantlr", "max_grad_norm": 0, "weight_decay": 0}
    settings |= {"batch_size": options.batch_size, "lr": LR, "precision": "fp32", "device": "cpu", "log_steps": 1}
    finetune.Trainer(whole, rows, output=options.folder / "run", callbacks=[Calls()], **settings).fit()
    lines = (options.folder / "run/metrics.jsonl").read_text().splitlines()
    watch.report([json.loads(line)["loss_train"] for line in lines])


def theirs(model: Any, tokenizer: Any, rows: list[dict[str, str]], options: argparse.Namespace) -> None:
    import datasets
    import peft
    import trl

    settings = trl.DPOConfig(
        str(options.folder / "run"),
        beta=BETA,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=options.batch_size,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=data, processing_class=tokenizer, peft_config=lora)
    watch = Watch(trainer.model, options)

    class Calls(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *given: Any, **named: Any) -> None:
            watch.see_gradients()

        def on_step_end(self, *given: Any, **named: Any) -> None:
            watch.end_step()

    trainer.add_callback(Calls())
    trainer.train()
    watch.report([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def read(path: Path, count: int) -> list[dict[str, str]]:
    """Each answer starts with the space that we would add."""
    given = [row for row in json.loads(path.read_text(encoding="utf-8")) if row["chosen"] != row["rejected"]]
    return [
        {"prompt": f"{row['instruction']}\n\n{row['input']}".strip()}
        | {side: f" {row[side].strip()}" for side in ("chosen", "rejected")}
        for row in random.Random(0).sample(given, count)
    ]


def compare(options: argparse.Namespace, folder: Path) -> None:
    found: dict[str, list[dict[str, Any]]] = {"ours": [], "trl": []}
    for number in range(options.rounds):
        for side, rounds in found.items():
            (place := folder / f"{side}{number}").mkdir()
            command = [sys.executable, *sys.argv, "--side", side, "--folder", str(place)]
            subprocess.run(command, check=True, stdout=sys.stderr)
            rounds.append(json.loads((place / "found").read_text()))
    seconds = {}
    for side, rounds in found.items():
        step, reference, peak = (
            statistics.median(each[key] for each in rounds) for key in ("step", "reference", "peak")
        )
        seconds[side] = step + reference
        print(
            f"{side:5} {step:.2f} s a step + {reference:.2f} s beforehand, peak {peak / 1e6:.0f} MB, "
            f"losses {' '.join(f'{each:.6f}' for each in rounds[0]['losses'][:2])}"
        )
    first, second = (
        torch.cat([each.flatten() for _, each in sorted(load_file(folder / f"{side}0/gradients").items())])
        for side in found
    )
    print(f"Ours is {seconds['trl'] / seconds['ours']:.2f} times as fast.")
    print(f"The second step's gradients differ by {(first - second).norm() / second.norm():.1e} of their norm.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=8, help="pairs")
    parser.add_argument("--steps", type=int, default=10, help="those that are timed")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side is None:
        with tempfile.TemporaryDirectory() as folder:
            compare(options, Path(folder))
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = read(options.file, (options.steps + 1) * options.batch_size)
    (ours if options.side == "ours" else theirs)(model, tokenizer, rows, options)


if __name__ == "__main__":
    main()
