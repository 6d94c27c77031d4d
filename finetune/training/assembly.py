"""Builds a loop from a model, data and settings, and brings it to where the run left off."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from finetune.data.batching import Batcher
from finetune.data.sources import open_source
from finetune.data.windows import Windows
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, make_trainable_weights_fp32
from finetune.settings import TrainingSettings
from finetune.training import changes, compiling, defaults, schedules
from finetune.training.acceleration import Acceleration
from finetune.training.backward import Backward
from finetune.training.callbacks import Callback, Run
from finetune.training.guard import Guard
from finetune.training.interruption import Interruption
from finetune.training.loop import Loop
from finetune.training.optimization import OptimizerChoice, build_optimizer, describe_optimizer
from finetune.training.precision import Precision, automatic_precision, is_supported
from finetune.training.progress import Progress
from finetune.training.runtime import Runtime
from finetune.training.scoring import Scorer
from finetune.training.selection import Selection
from finetune.training.state import RunState
from finetune.training.state_files import flatten
from finetune.training.step import Step
from finetune.training.store import Saved, Store
from finetune.training.update import Update

logger = logging.getLogger("finetune")

_LENGTH = "the length of the training data"
_CHECKPOINT_BYTES_PER_WEIGHT = 12  # with Adam's two moments
_SLOW_DISK_BYTES_PER_SECOND = 100e6


@dataclass
class Parts:
    model: Model
    data: Any
    batcher: Batcher
    rules: defaults.Rules
    make_scorer: Callable[[int, Precision], Scorer | None]  # given the batch size
    optimizer: OptimizerChoice
    callbacks: Sequence[Callback]
    how_to_continue: str


def assemble(
    parts: Parts, settings: TrainingSettings, saved: Saved | None, store: Store, runtime: Runtime, stop: Interruption
) -> Loop:
    """Makes every check that can fail before training, and changes no file."""
    model, state = parts.model, saved.state if saved else None
    make_trainable_weights_fp32(model)
    model.to(runtime.device).train()
    plan = _choose_plan(model, settings, runtime, state["plan"] if state else {})
    precision = Precision(plan["precision"], runtime.device)
    progress = Progress()
    if state is not None:
        settings = defaults.as_in_checkpoint(settings, state["settings"], rates=parts.optimizer is None)
        progress.load_state_dict(state["progress"])
    if parts.optimizer is None:
        settings = defaults.with_rates(settings, model, parts.rules)
    elif settings.head_lr is None:
        settings = dataclasses.replace(settings, head_lr=settings.lr)

    windows, settings, steps_per_epoch = _plan_steps(
        parts, settings, runtime, state["course"].get(_LENGTH) if state else None
    )
    extent = _describe_extent(settings, windows)
    total = progress.total_steps(settings.epochs, settings.max_steps, windows.source.length, windows.items_per_step)
    if state is not None and extent.items() <= state["course"].items():
        total = state["course"]["total steps"]  # counting again would differ where a stream's passes vary in length
    curve = schedules.curve(settings.scheduler, math.ceil(round(total * settings.warmup_ratio, 9)), total)
    optimizer = build_optimizer(model, settings, parts.optimizer)
    fast = _accelerate(parts, settings, precision, runtime, windows, total, state["plan"] if state else {})
    plan["execution"] = fast.level
    backward = Backward(model, parts.batcher, precision, runtime, fast, settings.seed)
    step = Step(model, optimizer, curve, backward, Update(optimizer, precision, fast, settings))
    guard = Guard(settings.max_bad_steps, precision.name, runtime.device)
    scorer = parts.make_scorer(settings.eval_batch_size or windows.batch_size, precision)
    selection = _selection(settings, scorer)

    course = {name: getattr(settings, name) for name in changes.COURSE_SETTINGS} | {
        "total steps": total,
        **extent,
        "batch_size": windows.batch_size if parts.batcher.couples_examples else None,
        "precision": precision.name,
        "training data": windows.source.fingerprint(),
        "dev data": scorer and scorer.fingerprint(),
        "evaluator": scorer and scorer.name,
        "optimizer settings": None if parts.optimizer is None else describe_optimizer(optimizer),
        "optimizer": type(optimizer).__name__,
        **changes.describe_model(model),
    }
    _check_same_data(course, runtime)
    facts = {"settings": settings.part(TrainingSettings) | {"mirror": None}, "course": course, "plan": plan}
    shared = {"progress": progress, "selection": selection, "guard": guard, "precision": precision}
    is_same_level = state is None or state["plan"].get("execution") == fast.level
    own: dict[str, Any] = {"step": backward, **({"acceleration": fast} if is_same_level else {})}
    run_state = RunState(facts, shared, own, optimizer, parts.callbacks, runtime)

    changed: set[str] = set()
    if state is not None:
        changed = changes.check_changes(
            state["course"], course, was_finished=state["finished"], allow=settings.allow_changes
        )
        changes.report_other_machine(state["plan"], plan)
    windows.source.seek(progress.position, settings.allow_changes)
    if state is not None:
        run_state.restore(state, changed)
        _check_best(selection, changed, store, settings)
    if saved is None:
        runtime.share_model(model)
    else:
        store.load_weights(model, saved.folder)
    flatten([callback.state_dict() for callback in parts.callbacks])  # fails now, not at the first checkpoint
    if scorer is not None and settings.trial_batches and (scores := scorer.trial(settings.trial_batches)) is not None:
        selection.deciding_score(scores)

    weights = sum(weight.numel() for weight in model.parameters())
    stop.note_save(weights * _CHECKPOINT_BYTES_PER_WEIGHT / _SLOW_DISK_BYTES_PER_SECOND)
    run = Run(model, store.folder.path, runtime.is_main, total, steps_per_epoch)
    return Loop(
        *(run, settings, windows, step, guard, scorer, selection, progress, run_state, store, runtime, stop),
        *(parts.callbacks, parts.how_to_continue),
    )


def _choose_plan(
    model: Model, settings: TrainingSettings, runtime: Runtime, saved: Mapping[str, Any]
) -> dict[str, Any]:
    """How the run is computed. Bit-identity needs the same plan, so a checkpoint's is kept where possible."""
    upstreams = [module for module in model.modules() if isinstance(module, Upstream)]
    width = max((upstream.hidden_size for upstream in upstreams), default=0)
    precision: str = settings.precision
    if precision == "auto":
        can_keep = "precision" in saved and is_supported(saved["precision"], runtime.device)
        precision = saved["precision"] if can_keep else automatic_precision(runtime.device, width)
    is_fast = _wanted_level(settings, saved, runtime) != "plain"
    paths = {upstream.choose_path(is_fast) for upstream in upstreams}
    return {
        "layout": "packed" if "packed" in paths else "padded",
        "precision": precision,
        "device": runtime.device.type,
        "processes": runtime.processes,
        "threads": torch.get_num_threads(),
        "accumulation_steps": settings.accumulation_steps,
        "max_tokens": settings.max_tokens,
        "torch": str(torch.__version__),
    }


def _wanted_level(settings: TrainingSettings, saved: Mapping[str, Any], runtime: Runtime) -> str:
    is_same_device = saved.get("device") == runtime.device.type
    return saved.get("execution", "auto") if settings.execution == "auto" and is_same_device else settings.execution


def _accelerate(
    parts: Parts,
    settings: TrainingSettings,
    precision: Precision,
    runtime: Runtime,
    windows: Windows,
    steps: int,
    saved: Mapping[str, Any],
) -> Acceleration:
    tokens = windows.tokens_a_step() / runtime.processes
    wanted, repays = _wanted_level(settings, saved, runtime), compiling.repays(parts.model, steps, tokens)
    return Acceleration(parts.model, wanted, precision, runtime, repays)


def _plan_steps(
    parts: Parts, settings: TrainingSettings, runtime: Runtime, known_length: int | None
) -> tuple[Windows, TrainingSettings, int | None]:
    source = open_source(parts.data, parts.batcher, settings.seed, settings.shuffle)
    if source.length is None and (settings.max_steps is None or settings.epochs is not None):
        source.measure(known_length)
    size = settings.batch_size or defaults.batch_size(source, parts.rules)
    if settings.max_tokens and (source.holds_batches or parts.batcher.couples_examples):
        cause = "the data comes in whole batches" if source.holds_batches else "this loss couples a batch's examples"
        raise FinetuneError(
            f"--max-tokens (max_tokens=) cannot split batches here: {cause}. Make them smaller instead."
        )
    windows = Windows(
        *(source, parts.batcher, size, settings.accumulation_steps, settings.seed),
        *(runtime.rank, runtime.processes, settings.max_tokens),
    )
    if parts.batcher.couples_examples and not source.holds_batches and settings.accumulation_steps % runtime.processes:
        logger.warning(
            "This loss couples its examples, so each micro-batch goes whole to one process and some processes wait. "
            "Make accumulation_steps a multiple of %d.",
            runtime.processes,
        )
    steps_per_epoch = None if source.length is None else -(-source.length // windows.items_per_step)
    chosen: dict[str, Any] = {"batch_size": size}
    if settings.epochs is None and settings.max_steps is None and steps_per_epoch:
        chosen["epochs"] = defaults.epochs(steps_per_epoch, parts.rules)
    if settings.eval_steps is None:
        chosen["eval_steps"] = defaults.eval_steps(steps_per_epoch)
    return windows, dataclasses.replace(settings, **chosen), steps_per_epoch


def _describe_extent(settings: TrainingSettings, windows: Windows) -> dict[str, Any]:
    """All that decides the number of steps."""
    source = windows.source
    step_size = "batches in a step" if source.holds_batches else "batch_size x accumulation_steps"
    length = {} if source.length is None else {_LENGTH: source.length}
    return {"epochs": settings.epochs, "max_steps": settings.max_steps, step_size: windows.items_per_step, **length}


def _selection(settings: TrainingSettings, scorer: Scorer | None) -> Selection:
    metric, greater = settings.metric, settings.greater_is_better
    if scorer is None:
        if metric is not None:
            raise FinetuneError(
                f"There is no dev data on which to measure {metric!r}. Give some, or leave --metric out."
            )
    else:
        metric = metric or scorer.metric
        greater = scorer.direction_of(metric) if greater is None else greater
    return Selection(metric, greater, settings.patience)


def _check_same_data(course: Mapping[str, Any], runtime: Runtime) -> None:
    for name in ("training data", "dev data"):
        if len(set(runtime.gather(course[name]))) > 1:
            raise FinetuneError(
                f"The processes were given different {name}. Give each the whole data, in the same order, "
                "with no distributed sampler: the trainer deals it out."
            )


def _check_best(selection: Selection, changed: set[str], store: Store, settings: TrainingSettings) -> None:
    if changed & changes.SCORING:
        logger.warning("Earlier scores no longer compare, so the next evaluation gives the best model.")
        selection.forget_best_score()
    if selection.saved_folder is not None and (damage := store.best_damage(selection.saved_folder)):
        if not settings.allow_changes:
            raise FinetuneError(
                f"The best model so far, best/{selection.saved_folder}, is damaged: {damage}. Restore it from a copy, "
                "or pass --allow-changes (allow_changes=True) to let a later model take its place."
            )
        selection.forget_best_score()
        selection.saved_folder = selection.saved_step = None
