"""Runs that must come out the same whole and sharded. As a program, it does them all sharded, and saves the results."""

import os
import shutil
import sys
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import every_task
import exchange_scenarios as exchanges
import process_scenarios as scripts
import pytest
import tiny
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import finetune
from finetune.training import loop, save_check, sharded

COMMANDS = {task: (task, {}) for task in every_task.TASKS} | {
    "lora": ("causal-lm", {"lora": True, "lora_dropout": 0.0, "lora_rank": 2, "gradient_checkpointing": True}),
    "averaged": (
        "classification",
        {"ema_decay": 0.5, "recipe": "plain", "max_grad_norm": 0.05, "max_tokens": 12, "eval_steps": 1},
    ),
    "padded": ("seq2seq", {"execution": "plain", "accumulation_steps": 2}),
    "frozen": ("regression", {"freeze_upstream": True}),
}
WITH_TRIAL_SAVE = ("classification", "seq2seq", "lora")  # it gathers each weight several times
RESUMED = {2: "lora", 3: "averaged"}  # by the number of processes
RUN = {2: [name for name in COMMANDS if name != "averaged"], 3: ["averaged", "causal-lm"]}


class Watch:
    """Notes how much of the layers this process holds in each step, and pauses the run if asked to."""

    def __init__(self, pause_at=None):
        self.pause_at, self.held, self.layout = pause_at, [], None

    def __call__(self, self_of_loop, window, take_step=loop.Loop._take_step):
        run = self_of_loop.run
        if window.step + 1 == self.pause_at and scripts.rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            run.request_pause()
        requests = take_step(self_of_loop, window)
        split = [each for each in run.model.parameters() if isinstance(each, DTensor)]
        moments = sum(each["exp_avg"].numel() for each in run.optimizers[0].state.values() if "exp_avg" in each)
        self.held.append((sum(each.to_local().numel() for each in split), sum(map(torch.numel, split)), moments))
        self.layout = self_of_loop.checkpointer.state.facts["plan"]["layout"]
        return requests


def command(name, samples, output, pause_at=None, **options):
    """Adam's usual epsilon would turn rounding in a gradient of zero, such as a key bias's, into whole steps."""
    task, own = COMMANDS[name]
    options = torch.load(samples / f"{task}.pt", weights_only=False) | own | options
    options, watch = options | ({"test": options["train"]} if name in RUN[3] else {}), Watch(pause_at)
    with pytest.MonkeyPatch.context() as patch:
        every_task.without_head_dropout(patch)
        patch.setattr(finetune.model.fast.cheap_layers.Dropout, "forward", lambda self, values: values)
        patch.setattr(torch.optim.AdamW.__init__, "__defaults__", (1e-3, (0.9, 0.999), 1e-3, 1e-2, False))
        patch.setattr(loop.Loop, "_take_step", lambda *given: watch(*given))
        if name not in WITH_TRIAL_SAVE:
            patch.setattr(save_check.SaveCheck, "rehearse", lambda *given, **named: None)
        try:
            result = finetune.train(**options, output=output)
        except finetune.Paused:
            result = None
    return {"result": result, "held": watch.held, "layout": watch.layout}


def write_samples(folder):
    for task in every_task.TASKS:
        (folder / task).mkdir()
        options = every_task.sample(task, folder / task)
        torch.save(options | {"metric": "loss", "lr": 3e-3, "max_steps": 2, "eval_steps": 0}, folder / f"{task}.pt")


def experts(output):
    options = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    model = tiny.transformer("qwen3_moe", transformers.AutoModelForCausalLM, **options)
    rows = [
        {"input_ids": ids, "labels": ids} for ids in tiny.tokenizer()([row["text"] for row in tiny.rows(7)]).input_ids
    ]
    return scripts.train(output, model, rows, rows)


def stopping_early(output):
    scores = iter([0.1, 0.5, 0.4, 0.3, 0.9])
    options = {"evaluator": lambda predictions, references: {"accuracy": next(scores)}, "trial_batches": 0}
    return scripts.train(output, tiny.classifier(), tiny.rows(9), tiny.rows(3), eval_steps=1, patience=2, **options)


def refusals(output):
    given = {
        "step=": {"step": type("Own", (finetune.Step,), {})()},
        "Adafactor": {"optimizer": torch.optim.Adafactor},
        "--log-grad-norms": {"log_grad_norms": 1},
        "compiled": {"execution": "compiled"},
    }
    model = tiny.classifier()  # which each refusal must leave whole
    return {name: scripts.train(output, model, tiny.rows(4), **each)["ending"] for name, each in given.items()}


def most_copies_of_layers(output):
    """In bf16: the memory, in layers, of whole matrices beside the shards, when each pass ends."""
    model, found = tiny.transformer("llama", transformers.AutoModelForCausalLM, num_hidden_layers=6), []
    of_layer = sum(map(torch.numel, model.model.layers[0].parameters()))

    made = weakref.WeakSet()

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            is_cast = operator is torch.ops.aten._to_copy.default and isinstance(args[0], torch.nn.Parameter)
            is_buffer = operator is torch.ops.aten.empty.memory_format and result.numel() >= of_layer
            if (is_cast or is_buffer) and type(result) is torch.Tensor:
                made.add(result.untyped_storage())
            return result

    def note(*_):
        found.append(sum(each.nbytes() for each in made) / (4 * of_layer))

    class Noting(finetune.Callback):
        def on_step_start(self, run):
            model.model.norm.register_forward_hook(note)
            model.model.embed_tokens.weight.register_hook(note)
            self.mode = Copies().__enter__()

        def on_step_end(self, run):
            self.mode.__exit__(None, None, None)

    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4
    return scripts.train(output, model, rows, epochs=1, precision="bf16", callbacks=[Noting()]) | {"copies": found}


SCRIPTS = {
    2: [scripts.unused_parameters, stopping_early, experts, most_copies_of_layers],
    3: [scripts.short_last_batch, scripts.batches_of_one, scripts.bad_example],
}


def main(folder, names):
    count, samples = int(os.environ["WORLD_SIZE"]), folder.parent
    results = {name: command(name, samples, folder / name, shard=True) for name in RUN[count] if name in names}
    command(name := RESUMED[count], samples, folder / "resumed", pause_at=1, shard=True)
    if scripts.rank() == 0:
        shutil.copytree(folder / "resumed", folder / "paused")
    for each in ("resumed", "begun whole"):
        command(name, samples, folder / each, shard=True, resume=True)
    with (
        mock.patch.object(scripts, "train", partial(scripts.train, shard=True)),
        mock.patch.object(scripts.Recorder, "on_step_end", lambda self, run: None),
        mock.patch.object(sharded, "shard", wraps=sharded.shard) as shard,
    ):
        results |= {scenario.__name__: scenario(folder / scenario.__name__) for scenario in SCRIPTS[count]}
        results["sharded scripts"] = shard.call_count
        results["refusals"] = refusals(folder / "refused") if count == 2 else None
    if count == 3:
        results |= {scenario.__name__: scenario(folder / scenario.__name__) for scenario in exchanges.ALIKE}
        results["message"] = exchanges.largest_message_in_resuming(folder / "message")
        results["slow"] = exchanges.slow_main_process()
    torch.save(results, folder / f"{scripts.rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
