"""Runs that must come out the same on one process and on two. As a program, it does them all and saves the results."""

import gc
import os
import sys
from pathlib import Path

import classic_parts
import every_task as samples_of
import pytest
import tiny
import torch
import transformers
from torch import nn

import evaluators
import finetune
import heads


class PauseAt(finetune.Callback):
    """On the last process only, which must be enough for all."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step and rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            run.request_pause()


class Recorder(finetune.Callback):
    def __init__(self):
        self.records = []

    def on_log(self, run, record):
        self.records.append(dict(record))

    def on_step_end(self, run):
        self.last_weights = tiny.weights(run.model)


class SeenEvaluator(evaluators.ClassificationEvaluator):
    references = None

    def evaluate(self, predictions, references):
        self.references = list(references)
        return super().evaluate(predictions, references)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class NumberedHead(heads.Head):
    """Notes which examples it trains on. One branch is used by one example only, and another by none."""

    def __init__(self, poisoned=None):
        super().__init__()
        self.common, self.rare, self.never = (nn.Linear(tiny.HIDDEN, 1) for _ in range(3))
        self.poisoned, self.seen = poisoned, []

    def forward(self, features):
        numbers, states = features["number"], features["token_embeddings"][:, 0]
        self.seen += numbers.tolist() if self.training else []
        output = self.common(states)[:, 0]
        if (numbers == 3).any():
            output = output + self.rare(states)[:, 0] * (numbers == 3)
        loss = (output - numbers / 10).square().mean()
        return loss * torch.nan if self.poisoned in numbers.tolist() else loss, output


class CoupledHead(heads.Head):
    couples_examples = True

    def forward(self, features):
        states = features["token_embeddings"][:, 1]
        similarities = states @ states.T / tiny.HIDDEN
        return nn.functional.cross_entropy(similarities, torch.arange(len(states))), states


def rank():
    return int(os.environ.get("RANK", 0))


def numbered(count):
    return [{"text": row["text"], "number": i} for i, row in enumerate(tiny.rows(count))]


def sgd(groups):
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def train(output, model, data, dev=None, pause_at=None, **options):
    recorder = Recorder()
    options = {"optimizer": sgd, "batch_size": 4, "epochs": 2, "weight_decay": 0.1} | options
    callbacks = [recorder, PauseAt(pause_at), *options.pop("callbacks", ())]
    trainer = finetune.Trainer(model, data, dev, output=output, callbacks=callbacks, **options)
    try:
        ending = trainer.fit().steps
    except (finetune.Paused, finetune.FinetuneError, ZeroDivisionError) as error:
        ending = f"{type(error).__name__}: {error}"
    return {
        "ending": ending,
        "weights": tiny.weights(model),
        "last_weights": getattr(recorder, "last_weights", None),
        "records": recorder.records,
        "seen": getattr(getattr(model, "head", None), "seen", None),
    }


def with_head(make_head):
    return finetune.Model(tiny.upstream(), make_head())


def short_last_batch(output):
    """The last batch has one example. Each process starts from other weights, and must take the main one's."""
    model, evaluator = tiny.classifier(seed=rank(), class_weights=[1, 2, 5]), SeenEvaluator("loss")
    result = train(
        output, model, tiny.rows(9), tiny.rows(9, seed=1), evaluator=evaluator, eval_batch_size=5, eval_steps=2
    )
    return result | {"references": evaluator.references}


def one_dev_example(output):
    return train(output, tiny.classifier(), tiny.rows(8), tiny.rows(1), metric="loss")


def accumulation(output):
    options = {"batch_size": 3, "accumulation_steps": 2, "epochs": None, "max_steps": 10, "warmup_ratio": 0.4}
    return train(output, tiny.classifier(), tiny.rows(14), **options)


def batches_of_one(output):
    return train(output, tiny.classifier(), tiny.rows(7), batch_size=1, accumulation_steps=3)


def language_model(output):
    ids = tiny.tokenizer(decoder=True)([row["text"] for row in tiny.rows(8, longest=40)])["input_ids"]
    model = finetune.Model(finetune.Upstream(tiny.transformer("gpt2", transformers.AutoModelForCausalLM)))
    return train(output, model, [{"input_ids": each, "labels": each} for each in ids], batch_size=8)


def unused_parameters(output):
    return train(output, with_head(NumberedHead), numbered(9))


def bad_example(output):
    return train(output, with_head(lambda: NumberedHead(poisoned=5)), numbered(9))


def coupled_loss(output):
    return train(output, with_head(CoupledHead), numbered(10), accumulation_steps=2)


def stream(output):
    return train(output, with_head(NumberedHead), Stream(numbered(10)), epochs=None, max_steps=25, lr=0.01)


def early_stop(output):
    """Were the evaluator asked on each process, they would stop at different steps."""
    scores = iter([0.5, 0.9, 0.8, 0.7] if rank() == 0 else range(99))
    options = {"eval_steps": 1, "patience": 2, "trial_batches": 0, "epochs": 5}
    return train(output, tiny.classifier(), tiny.rows(9), tiny.rows(3), evaluator=lambda p, r: next(scores), **options)


class Steering(finetune.Callback):
    """On the last process only."""

    def on_step_end(self, run):
        requests = {1: run.end_epoch, 2: run.request_evaluation, 5: run.end_run}
        if run.step in requests and rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            requests[run.step]()


def steered(output):
    model = tiny.classifier()
    options = {"ema_decay": 0.5, "accumulation_by_epoch": [1, 1, 2], "epochs": 9, "log_grad_norms": 1, "metric": "loss"}
    callbacks = [Steering(), finetune.Freeze(model.upstream, until_epoch=1)]
    return train(output, model, tiny.rows(9), tiny.rows(3), callbacks=callbacks, **options)


class InParts(finetune.TruncatedStep):
    def training_step(self, run, batch):
        outputs, state = run.model.upstream["rnn"](batch[0], self.state)
        errors = run.model.upstream["out"](outputs) - batch[1]
        aside = run.model.upstream["out"](run.auxiliary_batch[0]).square().mean()
        return {"loss": errors.square().mean() + aside, "state": state, "bias": errors.mean()}

    def evaluation_step(self, run, batch):
        return run.model.upstream["rnn"](batch[0])[0].mean()


def own_step(output):
    """Truncated, with two optimizers and auxiliary data. The last batch leaves one process with nothing."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"rnn": nn.GRU(2, 3, batch_first=True), "out": nn.Linear(3, 1)})
    rows = [(torch.randn(5, 2), torch.randn(5, 1)) for _ in range(9)]
    options = {"step": InParts(2), "auxiliary_data": [(torch.ones(3),)] * 5, "weight_decay": None}
    return train(
        output, model, rows, rows[:5], optimizer=[sgd(each.parameters()) for each in model.values()], **options
    )


def manual_step(output):
    return train(output, tiny.classifier(), tiny.rows(9), step=finetune.ManualStep())


def failing_evaluator(output):
    options = {"evaluator": lambda p, r: 1 / rank(), "eval_steps": 2, "trial_batches": 0}
    return train(output, tiny.classifier(), tiny.rows(9), tiny.rows(3), **options)


def different_data(output):
    return train(output, tiny.classifier(), tiny.rows(9, seed=rank()))


def contrast_rows(count):
    """Of unlike lengths and numbers of negatives, with no text twice."""
    words = tiny.VOCABULARY[5:]
    texts = (" ".join(words[n % 20 :][: 1 + n % 4] + words[: n // 20]) for n in range(100))
    return [{"texts": [next(texts) for _ in range(2 + row % 3)]} for row in range(count)]


def cached_contrast(output):
    """The last batch leaves a process no share, and the last process alone runs out of memory."""

    def check(module, inputs):
        if (
            module.training
            and rank() == int(os.environ.get("WORLD_SIZE", 1)) - 1
            and inputs[0]["input_ids"].numel() > 15
        ):
            raise torch.OutOfMemoryError("out of memory")

    model = finetune.Model(tiny.upstream(), heads.SimilarityHead(tiny.HIDDEN, loss="contrastive"))
    model.register_forward_pre_hook(check)
    optimizer = lambda groups: torch.optim.SGD(groups, lr=0.02)  # noqa: E731
    return train(
        output, model, contrast_rows(11), contrast_rows(5), batch_size=5, accumulation_steps=3, optimizer=optimizer
    )


def with_dropout(output, **options):
    options |= {"optimizer": None, "lr": 0.01, "accumulation_steps": 2, "epochs": 3, "eval_steps": 2, "metric": "loss"}
    return train(output, tiny.classifier(dropout=0.1), tiny.rows(17), tiny.rows(5, seed=1), **options)


def resumed_with_dropout(output):
    """Paused after every step, and continued by a new model and trainer."""
    return [with_dropout(output, pause_at=step, resume=True) for step in range(1, 10)]


def left_paused(output, **options):
    return train(output, with_head(NumberedHead), numbered(9), **{"pause_at": 2} | options)


def every_task(output, names):
    """Comes first: once there is a process group, transformers saves the samples' models on the main process alone."""
    samples = {}
    for task in samples_of.TASKS:
        (inputs := output / f"{task}-{rank()}").mkdir(parents=True)
        samples[task] = samples_of.sample(task, inputs)
    first, second = samples["classification"], samples["tagging"]
    both = {"topic": {key: first[key] for key in ("train", "dev")}, "words": {"train": second["train"], "weight": 2}}
    samples["lora-heads"] = first | {"train": None, "dev": None, "task": None, "heads": both}
    samples["lora-heads"] |= {"lora": True, "lora_dropout": 0}
    texts = [{"text": row["text"]} for row in tiny.rows(20, seed=7)]
    texts = tiny.write_csv(first["train"].with_name("texts.csv"), texts)
    samples["few-labels"] = first | {
        "dev": None,
        "max_steps": None,
        "eval_steps": None,
        "epochs": 2,
        "unlabelled": texts,
    }
    with pytest.MonkeyPatch.context() as patch:
        samples_of.without_head_dropout(patch)
        for name in names:
            finetune.train(output=output / name, **samples[name])


def classic(output):
    processes, evaluator = int(os.environ.get("WORLD_SIZE", 1)), classic_parts.Classic("loss")
    options = {"evaluation_steps": 2, "per_gpu_train_batch_size": 4 // processes, "n_gpu": processes}
    trainer = classic_parts.trained(output, dev_evaluator=evaluator, **options)
    return {"evaluations": len(evaluator.calls), "bias": trainer.down_layer.bias.tolist()}


def rounded_adapter_resumed_in_fp32(output):
    def model():
        upstream = finetune.Upstream(output.parent / "every_task/classification-0/model").add_lora(2)
        return finetune.Model(upstream, tiny.classifier().head)

    train(output, model(), tiny.rows(8), precision="bf16", pause_at=1)
    return train(output, model(), tiny.rows(8), precision="fp32", resume=True, allow_changes=True)


def saved_by_all(output):
    tiny.classifier(seed=rank()).save(output)


ALIKE = [
    short_last_batch,
    one_dev_example,
    accumulation,
    batches_of_one,
    language_model,
    unused_parameters,
    bad_example,
    coupled_loss,
    cached_contrast,
    stream,
    early_stop,
    steered,
    own_step,
]

if __name__ == "__main__":
    gc.freeze()  # these two for speed, as in conftest.py
    os.fsync = lambda descriptor: None
    folder = Path(sys.argv[1])
    every_task(folder / "every_task", sys.argv[2:])
    scenarios = [
        *ALIKE,
        failing_evaluator,
        manual_step,
        different_data,
        with_dropout,
        resumed_with_dropout,
        left_paused,
        classic,
        rounded_adapter_resumed_in_fp32,
        saved_by_all,
    ]
    results = {scenario.__name__: scenario(folder / scenario.__name__) for scenario in scenarios}
    torch.save(results | {"processes": torch.distributed.get_world_size()}, folder / f"{rank()}.pt")
