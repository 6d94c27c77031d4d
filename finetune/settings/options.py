"""Every option, declared once. Flags, config-file keys, help and checks derive from these classes."""

from __future__ import annotations

import dataclasses
import difflib
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, Self

from finetune import plugins
from finetune.errors import FinetuneError, OptionError
from finetune.schema import Json
from finetune.settings.times import parse_deadline, parse_duration

FOR_ONE_LAUNCH = ("output", "overwrite", "resume", "checkpoint", "allow_changes", "until")
"""The options that a run does not keep for the next launch."""

_NAMES_ELSEWHERE = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "max_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "lr_scheduler_type": "scheduler",
    "metric_for_best_model": "metric",
    "save_steps": "checkpoint_steps",
    "fp16": "precision",
    "bf16": "precision",
}


def option(default: object, help: str, *, metavar: str | None = None, is_course: bool = False, **bounds: float) -> Any:
    """`bounds` are any of `least`, `above`, `most` and `below`."""
    return field(default=default, metadata={"help": help, "metavar": metavar, "is_course": is_course, "bounds": bounds})


def course(default: object, help: str, *, metavar: str | None = None, **bounds: float) -> Any:
    """An option that alters a run's course, and so must be the same when it resumes. Others change how it is run."""
    return option(default, help, metavar=metavar, is_course=True, **bounds)


def closest_option(name: str, names: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(_NAMES_ELSEWHERE.get(name, name), list(names), 1, 0.7)), None)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


# Cached, since each annotation is compiled from text and a run makes its settings many times.
type_hints: Callable[[type], Mapping[str, type]] = cache(typing.get_type_hints)


def value_type(annotation: type) -> type:
    """`X` for `X | None`."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation)[0] if is_union else annotation


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks and normalises its fields by their annotations and bounds."""

    @classmethod
    def of(cls, values: Json) -> Self:
        names = [each.name for each in dataclasses.fields(cls)]
        for name in values.keys() - names:
            close = closest_option(name, names)
            remedy = f"Did you mean {close!r}?" if close else f"The options are: {', '.join(names)}."
            raise FinetuneError(f"There is no option {name!r}. {remedy}")
        return cls(**values)

    def part(self, cls: type[Settings]) -> Json:
        """The values of the options that `cls` declares."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(cls)}

    def __post_init__(self) -> None:
        hints = type_hints(type(self))
        for each in dataclasses.fields(self):
            value, kind = getattr(self, each.name), value_type(hints[each.name])
            if value is None and kind is not hints[each.name]:
                continue
            try:
                value = _converted(value, kind)
                for item in value if isinstance(value, tuple) else [value]:
                    _check_bounds(item, each.metadata["bounds"])
            except ValueError as wanted:
                raise OptionError(
                    f"{flag(each.name)} ({each.name}=)", f"must be {wanted}, not {value!r:.200}."
                ) from None
            object.__setattr__(self, each.name, value)


Scheduler = Literal["warmuplinear", "constantlr", "warmupconstant", "warmupcosine", "warmupcosinewithhardrestarts"]
Execution = Literal["auto", "compiled", "graphs", "eager", "plain"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(Settings):
    """Training"""

    epochs: int | None = course(None, "passes over the data; by default more for a small file", least=1)
    max_steps: int | None = course(None, "optimizer steps; with --epochs, whichever ends first", least=1)
    batch_size: int | None = option(
        None, "examples in a batch, over all processes; by default chosen from the data's size", least=1
    )
    accumulation_steps: int = option(1, "batches that are added up into one optimizer step", least=1)
    accumulation_by_epoch: tuple[int, ...] | None = option(
        None, "--accumulation-steps for each epoch in turn; the last holds for the rest", metavar="N", least=1
    )
    lr: float | None = course(None, "peak learning rate; by default chosen from the model's size", least=0)
    head_lr: float | None = course(None, "peak learning rate of the head", least=0)
    module_lr: tuple[str, ...] | None = course(
        None, "peak rates of the weights with NAME in their name, such as embeddings=1e-5", metavar="NAME=X"
    )
    layer_decay: float | None = course(None, "each layer's rate is this times that of the one above", above=0, most=1)
    weight_decay: float | None = course(None, "on matrices, not on biases and norms; by default 0.01", least=0)
    scheduler: Scheduler = course("warmuplinear", "the learning rate's curve")
    warmup_ratio: float = course(0.1, "share of the steps that warm up, rounded up", least=0, most=1)
    max_grad_norm: float = course(1.0, "clip the gradient to this norm; 0 turns clipping off", least=0)
    max_grad_value: float | None = course(None, "clip each number of the gradient to this, not its norm", above=0)
    ema_decay: float | None = course(None, "score and save a moving average of the weights", above=0, below=1)
    seed: int = course(0, "decides fresh weights, the hold-out, example order and dropout", least=0)
    shuffle: bool = course(True, "shuffle the examples in each epoch")

    metric: str | None = course(None, "the score that picks the best model and stops early", metavar="NAME")
    greater_is_better: bool | None = course(None, "the direction of --metric, where its name misleads")
    eval_steps: int | None = course(
        None, "evaluate every N steps; 0 is at the end only; by default each epoch", least=0
    )
    eval_epochs: float | None = course(None, "evaluate every N epochs, or every fraction of one", above=0)
    eval_at_start: bool = option(False, "score all the dev data before the first step too")
    eval_batch_size: int | None = option(None, "examples in one evaluation batch; by default --batch-size", least=1)
    patience: int = course(5, "stop after N evaluations without improvement; 0 never stops early", least=0)
    min_improvement: float = course(0.0, "an improvement must be larger than this to reset the patience", least=0)
    min_epochs: int = course(0, "do not stop early before N epochs are complete", least=0)
    keep: Literal["best", "last"] = course("best", "which model the run saves and returns")
    trial_batches: int = option(2, "dev batches on which the evaluator is tried before training", least=0)

    overwrite: bool = option(False, "replace the run in --output; other files there are left alone")
    resume: bool = option(False, "continue the run in --output if there is one, and start otherwise")
    checkpoint: str | None = option(
        None, "continue from this checkpoint (its name or step), not the newest", metavar="NAME"
    )
    allow_changes: bool = option(False, "continue although data or settings differ from the checkpoint's")
    checkpoint_every: str | None = option(
        None, "time between checkpoints; by default 5m, or more where saving is slow", metavar="TIME"
    )
    checkpoint_steps: int | None = option(None, "take a checkpoint every N steps", least=1)
    checkpoint_epochs: int | None = option(None, "take a checkpoint every N epochs", least=1)
    keep_checkpoints: int = option(2, "how many of the newest checkpoints stay", least=1)
    weights_only: bool = option(False, "leave the optimizer out of checkpoints; resuming is then not exact")
    mirror: str | None = option(None, "copy the run to this fsspec URL at each checkpoint", metavar="URL")
    time_limit: str | None = option(None, "pause before this launch has run so long, such as 3h50m", metavar="TIME")
    until: str | None = option(None, 'pause before this moment, such as "2026-12-26 06:00"', metavar="WHEN")

    max_bad_steps: int = option(5, "end the run after N steps in a row that were skipped, as for a NaN", least=1)
    skip_grad_norm: float | None = course(None, "skip a step whose gradient norm is above this", above=0)
    precision: Precision = option("auto", "auto is the fastest that is safe on the device")
    device: str | None = option(None, "cpu, cuda or cuda:N; by default a GPU if there is one", metavar="NAME")
    execution: Execution = option("auto", "the execution mode; plain is the model's own code on padded batches")
    max_tokens: int | None = option(None, "split a micro-batch that has more tokens; the update is the same", least=1)
    gradient_checkpointing: bool = option(False, "save memory by computing each block again in the backward pass")
    shard: bool = option(False, "split the layers, their gradients and the optimizer over the processes")
    workers: int = option(0, "processes that prepare batches ahead", least=0)

    log_steps: int = option(1, "record every Nth step", least=1)
    progress_bar: bool = option(True, "show a bar in a terminal, and a line now and then elsewhere")
    log_grad_norms: int | None = option(None, "record each module's gradient norm, N parts deep in its name", least=0)
    grad_norm_order: str = option("2", "the order of those norms, such as 1 or inf", metavar="P")
    tensorboard: bool = option(False, "write TensorBoard events into the run's folder")
    wandb_project: str | None = option(None, "log to this project of Weights & Biases", metavar="NAME")
    wandb_run_name: str | None = option(None, "the run's name there", metavar="NAME")
    wandb_histograms: int | None = option(None, "log histograms of the gradients there every N steps", least=1)
    profile: bool = option(False, "print where the time went")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, parse in (
            ("checkpoint_every", parse_duration),
            ("time_limit", parse_duration),
            ("until", parse_deadline),
        ):
            try:
                if (text := getattr(self, name)) is not None and text.lower() == "none":  # to undo a saved one
                    object.__setattr__(self, name, None)
                elif text is not None:
                    parse(text)
            except ValueError as wanted:
                raise FinetuneError(f"{flag(name)} ({name}=) must be {wanted}, not {text!r}.") from None
        named_rates(self.module_lr)
        if not re.fullmatch(r"inf|\d*\.?\d+", self.grad_norm_order) or not float(self.grad_norm_order):
            raise FinetuneError(f"--grad-norm-order must be a number above 0, or inf, not {self.grad_norm_order!r}.")
        if self.eval_epochs is not None and self.eval_steps is not None:
            raise FinetuneError("--eval-steps and --eval-epochs both say when to evaluate. Give one of them.")
        if self.eval_epochs is not None and self.eval_epochs > 1 and not self.eval_epochs.is_integer():
            raise FinetuneError(f"--eval-epochs must be below 1 or a whole number, not {self.eval_epochs}.")
        if self.accumulation_by_epoch and self.accumulation_steps != 1:
            raise FinetuneError("--accumulation-by-epoch replaces --accumulation-steps. Give one of them.")
        if self.overwrite and self.continues:
            raise FinetuneError("--overwrite starts afresh and --resume continues. Give one of them.")

    @property
    def continues(self) -> bool:
        return self.resume or self.checkpoint is not None


COURSE_SETTINGS = tuple(each.name for each in dataclasses.fields(TrainingSettings) if each.metadata["is_course"])


@dataclass(frozen=True, kw_only=True)
class ReadingSettings(Settings):
    """Reading files"""

    text_column: tuple[str, ...] | None = option(
        None, "the text's column, or those of a pair or triplet, by name or number", metavar="C"
    )
    label_column: str | None = option(None, "the label's column, by name or number", metavar="C")
    label_columns: tuple[str, ...] | None = option(None, "multilabel: a 0/1 column for each label", metavar="C")
    label_names: str | None = option(
        None, "a file with a name on each line, for labels given as ids from 0", metavar="FILE"
    )
    label_separator: str | None = option(None, "multilabel: the character between a row's labels", metavar="CHAR")
    group_column: str | None = option(
        None, "rows that share this column are held out together, and count as one in an interval", metavar="C"
    )
    keep_label_case: bool = option(False, "keep labels apart that differ only in case")
    header: bool | None = option(None, "whether the first row names the columns; by default judged from it")
    delimiter: str | None = option(
        None, "the character between fields; by default judged from the file", metavar="CHAR"
    )
    quote: Literal["double", "single", "none"] | None = option(
        None, "what encloses fields; by default judged from the file"
    )
    encoding: str | None = option(None, "the files' encoding; by default judged from their bytes", metavar="NAME")
    sheet: str | None = option(
        None, "a workbook's sheet, by name or number; by default the first with a table", metavar="NAME"
    )
    corpus: str | None = option(None, "similarity: more documents to search among", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class JobSettings(Settings):
    """Model and data"""

    model: str | None = option(
        None, "the pretrained model: a name on huggingface.co, a folder or an earlier run", metavar="M"
    )
    train: tuple[str, ...] | None = option(
        None, "the training data: files, a pattern, a folder or a hub name", metavar="FILE"
    )
    dev: tuple[str, ...] | None = option(
        None,
        "files to score during training; the first selects the best model. By default a part of --train",
        metavar="FILE",
    )
    test: str | None = option(None, "a file on which the best model is scored once, at the end", metavar="FILE")
    unlabelled: tuple[str, ...] | None = option(
        None, "more texts, without labels, for a classifier or a --teacher", metavar="FILE"
    )
    teacher: str | None = option(
        None, "classification, multilabel: a trained model from whose probabilities to learn", metavar="RUN"
    )
    output: str | None = option(None, "the folder for the best model, checkpoints and logs", metavar="DIR")
    task: str | None = option(
        None, f"{', '.join(plugins.BUILT_IN_TASKS)} or a plugin; by default judged from the file", metavar="NAME"
    )
    head: str | None = option(None, "a plugin in place of the task's head: a name or FILE.py:Class", metavar="NAME")
    evaluator: tuple[str, ...] | None = option(
        None, "in place of the task's: names or FILE.py:Class; the first selects the best model", metavar="NAME"
    )
    recipe: Literal["auto", "plain"] = option("auto", "auto suits the way of training to the data and the model")
    fresh_head: bool = option(False, "start the head afresh although --model has a trained one")
    dev_fraction: float | None = option(None, "share of --train to hold out; 0 trains on all of it", least=0, below=1)
    folds: int | None = option(None, "cross-validate in K parts, then train on all rows", metavar="K", least=2)
    max_length: int | None = option(None, "tokens in one sequence; by default what the model takes", least=1)
    processes: int = option(1, "start N processes on this machine, one for each GPU", least=1)


@dataclass(frozen=True, kw_only=True)
class AdaptingSettings(Settings):
    """Training less than the whole model"""

    lora: bool = option(False, "train small LoRA adapters, and leave the pretrained weights as they are")
    lora_rank: int = option(16, "the adapters' size", least=1)
    lora_alpha: float | None = option(None, "an adapter counts alpha / rank times; by default twice", above=0)
    lora_dropout: float = option(0.05, "on the adapters' inputs", least=0, below=1)
    lora_targets: tuple[str, ...] | None = option(
        None, "the layers to adapt, by the ends of their names; by default all linear ones", metavar="NAME"
    )
    quantize: Literal["4bit"] | None = option(None, "with --lora, keep the pretrained matrices in 4 bits")
    freeze_upstream: bool = option(False, "train the head alone")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora and self.freeze_upstream:
            raise FinetuneError("--lora adapts the upstream, and --freeze-upstream does not. Give one of them.")
        for each in dataclasses.fields(AdaptingSettings):
            if (
                each.name.startswith(("lora_", "quantize"))
                and not self.lora
                and getattr(self, each.name) != each.default
            ):
                raise FinetuneError(f"{flag(each.name)} has no effect without --lora. Give both, or neither.")


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """For some tasks"""

    pooling: Literal["mean", "first", "last", "max", "attention"] | None = option(
        None, "how the token vectors become one; by default chosen from the model and the data"
    )
    body: Literal["linear", "pooler", "feedforward", "lstm", "gru", "cnn"] | None = option(None, "the head's layers")
    stock_head: bool = option(False, "keep to the head of transformers' own class, whose export needs no code")
    class_weights: Literal["none", "balanced"] = option("none", "balanced weighs each class inversely to its size")
    label_smoothing: float | None = option(
        None, "share of each target that is spread over all classes; by default the recipe's", least=0, below=1
    )
    windows: bool = option(False, "read a long text in overlapping windows and pool them, in place of cutting it")
    window_overlap: int | None = option(None, "tokens that two windows share; by default a quarter of one", least=0)
    query_prefix: str | None = option(None, "similarity: text before each query; by default the model's", metavar="T")
    document_prefix: str | None = option(None, "similarity: the same for each document", metavar="T")
    mine_negatives: int = option(0, "similarity: find N hard negatives for each row with the starting model", least=0)
    crf: bool = option(False, "tagging: score whole tag sequences with a CRF")
    max_answer_length: int = option(30, "qa: tokens in the longest answer", least=1)
    ranking_loss: Literal["pointwise", "pairwise", "listwise"] | None = option(None, "ranking: the loss")
    group_size: int = option(
        16, "ranking: a query with more candidates trains on a fresh sample of N each epoch", least=2
    )
    router_loss: float | None = option(None, "a mixture of experts: the weight of its balancing loss", least=0)
    mask_rate: float = option(0.15, "masked-lm: share of the tokens to predict", above=0, most=1)
    max_new_tokens: int | None = option(None, "causal-lm, seq2seq: tokens in the longest generated text", least=1)
    chat_template: bool = option(False, "causal-lm: put each prompt and completion through the model's chat template")
    beams: int = option(1, "seq2seq: beams in generation", least=1)
    preference_beta: float = option(0.1, "preference: how strongly the model is held to its start", above=0)


@dataclass(frozen=True, kw_only=True)
class RunSettings(TrainingSettings, AdaptingSettings, TaskSettings, ReadingSettings, JobSettings):
    """All options of `finetune train`."""

    heads: dict | None = option(None, "the options of several heads, by their names; no flag gives it")
    search: dict | None = option(None, "the space and budget of a search, which sets it itself")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task is not None:
            object.__setattr__(self, "task", plugins.checked_task(self.task))
        for name, given in (("--quantize", self.quantize), ("--folds", self.folds), ("a search", self.search)):
            if self.shard and given:
                raise FinetuneError(f"--shard cannot be combined with {name}. Leave one of them out.")


def named_rates(entries: tuple[str, ...] | None) -> dict[str, float]:
    rates = {}
    for entry in entries or ():
        if not re.fullmatch(r"[^=]+=\d*\.?\d+([eE][-+]?\d+)?", entry):
            raise FinetuneError(f"--module-lr (module_lr=) takes NAME=RATE, such as embeddings=1e-5, not {entry!r}.")
        rates[entry.partition("=")[0]] = float(entry.partition("=")[2])
    return rates


def _converted(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or a ValueError that says what is wanted."""
    if typing.get_origin(kind) is Literal:
        if not isinstance(value, str) or value.lower() not in typing.get_args(kind):
            raise ValueError("one of " + ", ".join(typing.get_args(kind)))
        return value.lower()
    if typing.get_origin(kind) is tuple:
        items = [f"{name}={item}" for name, item in value.items()] if isinstance(value, Mapping) else value
        return tuple(
            _converted(item, typing.get_args(kind)[0])
            for item in (items if isinstance(items, list | tuple) else [items])
        )
    accepted, wanted = {
        bool: (bool, "true or false"),
        int: (numbers.Integral, "a whole number"),
        float: (numbers.Real, "a number"),
        dict: (Mapping, "a table of options for each name"),
        str: (str | os.PathLike | int | float, "text"),
    }[kind]
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(wanted)
    return kind(value)


def _check_bounds(value: Any, bounds: Mapping[str, float]) -> None:
    if not bounds:
        return
    holds = {
        "least": lambda x: value >= x,
        "above": lambda x: value > x,
        "most": lambda x: value <= x,
        "below": lambda x: value < x,
    }
    if value == float("inf") or not all(holds[name](bound) for name, bound in bounds.items()):
        words = {"least": "at least", "most": "at most"}
        raise ValueError(" and ".join(f"{words.get(name, name)} {bound}" for name, bound in bounds.items()))
