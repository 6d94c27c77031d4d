"""Builds a loop from a model, data and settings, and brings it to where the run left off."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.data.auxiliary import Auxiliary
from finetune.data.batching import Batcher
from finetune.data.randomness import derive_seed
from finetune.data.sources import open_source
from finetune.data.windows import Windows
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.settings import TrainingSettings
from finetune.training import changes, defaults, schedules
from finetune.training.averaging import WeightAverage
from finetune.training.backward import Backward
from finetune.training.callbacks import Callback, Run
from finetune.training.checkpointer import Checkpointer
from finetune.training.guard import Guard
from finetune.training.interruption import Interruption
from finetune.training.judging import Judge
from finetune.training.loop import Loop
from finetune.training.optimization import Schedule, as_optimizations, build_schedules
from finetune.training.plan import accelerate, choose_plan
from finetune.training.precision import Precision
from finetune.training.profile import Profile
from finetune.training.progress import Progress
from finetune.training.reporting import Reporter
from finetune.training.runtime import Runtime
from finetune.training.scoring import Scorer
from finetune.training.selection import Selection
from finetune.training.state import RunState
from finetune.training.state_files import flatten
from finetune.training.stepper import Stepper
from finetune.training.steps import Step
from finetune.training.store import Saved, Store
from finetune.training.update import Update
from finetune.training.updating import Manual, updating_for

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
    make_scorer: Callable[[Run, int, Precision], Scorer | None]  # given the batch size
    optimizer: Any
    callbacks: Sequence[Callback]
    how_to_continue: str
    step: Step | None = None
    auxiliary_data: Any = None


def assemble(
    parts: Parts, settings: TrainingSettings, saved: Saved | None, store: Store, runtime: Runtime, stop: Interruption
) -> Loop:
    """Makes every check that can fail before training, and changes no file."""
    model, state = parts.model, saved.state if saved else None
    earlier_plan = state["plan"] if state else {}
    plan = choose_plan(model, settings, runtime, earlier_plan)
    precision, profile = Precision(plan["precision"], runtime.device), Profile(settings.profile, runtime.device)
    progress = Progress(evaluated_step=-1 if settings.eval_at_start else 0)
    if state is not None:
        progress.load_state_dict(state["progress"])
    has_own_optimizer = as_optimizations(parts.optimizer)[0].optimizer is not None
    settings = _with_rates(parts, settings, state, has_own_optimizer)
    windows, settings = _plan_steps(parts, settings, runtime, state["course"].get(_LENGTH) if state else None)
    extent, total = _describe_extent(settings, windows), progress.total_steps(settings, windows)
    if state is not None and all(state["course"].get(name) == value for name, value in extent.items()):
        total = state["course"]["total steps"]  # counting again would differ where passes vary or were cut short
    elif state is not None and state["finished"] and total > state["course"]["total steps"]:
        progress.was_ended = False  # asking for more outweighs a callback's end

    curve = schedules.curve(settings.scheduler, math.ceil(round(total * settings.warmup_ratio, 9)), total)
    paces = build_schedules(model, settings, parts.optimizer, curve)
    run = Run(model, store.folder.path, runtime.is_main, total, windows.steps_in(progress.epoch), progress.step)
    run.epoch, run.step_in_epoch = progress.epoch, progress.step_in_epoch
    run.optimizers, run._callbacks = [each.optimizer for each in paces], parts.callbacks
    steers = "the training step is one of your own" if parts.step else None
    fast = accelerate(model, settings, precision, runtime, windows, total, earlier_plan, steers)
    plan["execution"] = fast.level
    backward = Backward(model, parts.batcher, precision, runtime, fast, profile, settings.seed)
    updates = [Update(each, run, precision, fast, profile, settings) for each in run.optimizers]
    updating = updating_for(parts.step)(run, parts.step, paces, updates, backward, precision, runtime)
    updating.check(settings)
    auxiliary, average = _auxiliary(parts, settings, runtime), WeightAverage(model, settings.ema_decay)
    reporter = Reporter(run, Guard(settings.max_bad_steps, precision.name, runtime.device), runtime, settings.log_steps)
    scorer = parts.make_scorer(run, settings.eval_batch_size or windows.batch_size, precision)
    selection = _selection(settings, scorer, paces)

    course = {name: getattr(settings, name) for name in changes.COURSE_SETTINGS} | {
        "total steps": total,
        **extent,
        "batch_size": windows.batch_size if parts.batcher.couples_examples else None,
        "precision": precision.name,
        "training data": windows.source.fingerprint(),
        "auxiliary data": auxiliary and auxiliary.source.fingerprint(),
        "dev data": scorer and scorer.fingerprint(),
        "evaluator": scorer and scorer.name,
        "step": parts.step and f"{type(parts.step).__name__} {getattr(parts.step, 'length', '')}".strip(),
        **changes.describe_optimizers(paces, has_own_optimizer),
        **changes.describe_model(model),
    }
    _check_same_data(course, runtime)
    facts = {"settings": settings.part(TrainingSettings) | {"mirror": None}, "course": course, "plan": plan}
    shared = {"progress": progress, "selection": selection, "guard": reporter.guard, "precision": precision}
    shared |= {"totals": reporter, "average": average} | ({"auxiliary": auxiliary} if auxiliary else {})
    own: dict[str, Any] = {"step": backward, "own_step": parts.step or Step()}
    own |= {"gradients": updating} if isinstance(updating, Manual) else {}
    own |= {"acceleration": fast} if earlier_plan.get("execution", fast.level) == fast.level else {}
    run_state = RunState(facts, shared, own, paces, run, runtime)

    changed: set[str] = set()
    if state is not None:
        changed = changes.check_changes(
            state["course"], course, was_finished=state["finished"], allow=settings.allow_changes
        )
        changes.report_other_machine(state["plan"], plan)
        state["progress"] = progress.state_dict()
    windows.source.seek(progress.position, settings.allow_changes)
    model.zero_grad()
    if saved is None:
        runtime.share_model(model)
    if state is not None:
        run_state.restore(state, changed)
        _check_best(selection, changed, store, settings)
    if saved is not None:
        store.load_weights(model, saved.folder)
    schedulers = [each.scheduler for each in paces if each.scheduler is not None]
    # What a checkpoint cannot hold fails now, not at the first one.
    flatten([each.state_dict() for each in (*parts.callbacks, own["own_step"], *schedulers)])
    if scorer is not None and settings.trial_batches and (scores := scorer.trial(settings.trial_batches)) is not None:
        selection.deciding_score(scores)
    _check_plateaus(paces, selection)

    weights = sum(weight.numel() for weight in model.parameters())
    stop.note_save(weights * _CHECKPOINT_BYTES_PER_WEIGHT / _SLOW_DISK_BYTES_PER_SECOND)
    judge = Judge(run, settings, scorer, selection, progress, paces, average, store, profile)
    checkpointer = Checkpointer(settings, run_state, progress, selection, store, stop)
    return Loop(
        *(run, settings, windows, Stepper(run, updating, auxiliary, average), reporter, judge, checkpointer),
        *(progress, runtime, stop, profile, parts.how_to_continue),
    )


def _with_rates(parts: Parts, settings: TrainingSettings, state: Any, has_own_optimizer: bool) -> TrainingSettings:
    if state is not None:
        settings = defaults.as_in_checkpoint(settings, state["settings"], rates=not has_own_optimizer)
    if not has_own_optimizer:
        return defaults.with_rates(settings, parts.model, parts.rules)
    return dataclasses.replace(settings, head_lr=settings.lr) if settings.head_lr is None else settings


def _auxiliary(parts: Parts, settings: TrainingSettings, runtime: Runtime) -> Auxiliary | None:
    if parts.auxiliary_data is None:
        return None
    seed, size = derive_seed(settings.seed, "auxiliary"), -(-(settings.batch_size or 1) // runtime.processes)
    source = open_source(parts.auxiliary_data, parts.batcher, seed, settings.shuffle)
    return Auxiliary(source, parts.batcher, size, seed, runtime.rank, runtime.gather)


def _check_plateaus(paces: Sequence[Schedule], selection: Selection) -> None:
    mode = "max" if selection.prefers_greater else "min"
    if selection.metric and any(each.follows_scores and each.scheduler.mode != mode for each in paces):
        raise FinetuneError(f"ReduceLROnPlateau follows {selection.metric}, so it needs mode={mode!r}.")


def _plan_steps(
    parts: Parts, settings: TrainingSettings, runtime: Runtime, known_length: int | None
) -> tuple[Windows, TrainingSettings]:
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
        *(source, parts.batcher, size, settings.accumulation_by_epoch or [settings.accumulation_steps], settings.seed),
        *(runtime.rank, runtime.processes, settings.max_tokens),
    )
    if parts.batcher.couples_examples and not source.holds_batches and settings.accumulation_steps % runtime.processes:
        logger.warning(
            "This loss couples its examples, so each micro-batch goes whole to one process and some processes wait. "
            "Make accumulation_steps a multiple of %d.",
            runtime.processes,
        )
    steps_per_epoch = windows.steps_in(0)
    if steps_per_epoch is None and (settings.eval_epochs or 1) < 1:
        raise FinetuneError("A stream of unknown length has no fractions of an epoch. Give eval_steps= instead.")
    chosen: dict[str, Any] = {"batch_size": size}
    if settings.epochs is None and settings.max_steps is None and steps_per_epoch:
        chosen["epochs"] = defaults.epochs(steps_per_epoch, parts.rules)
    if settings.eval_steps is None and settings.eval_epochs is None:
        chosen["eval_steps"] = defaults.eval_steps(steps_per_epoch)
    return windows, dataclasses.replace(settings, **chosen)


def _describe_extent(settings: TrainingSettings, windows: Windows) -> dict[str, Any]:
    """All that decides the number of steps."""
    source = windows.source
    step_size = "batches in a step" if source.holds_batches else "batch_size x accumulation_steps"
    length = {} if source.length is None else {_LENGTH: source.length}
    sizes = {step_size: windows.items_in_a_step(), "accumulation_by_epoch": settings.accumulation_by_epoch}
    return {"epochs": settings.epochs, "max_steps": settings.max_steps, **sizes, **length}


def _selection(settings: TrainingSettings, scorer: Scorer | None, paces: Sequence[Schedule]) -> Selection:
    metric, greater = settings.metric, settings.greater_is_better
    if scorer is None:
        if settings.eval_at_start or any(each.follows_scores for each in paces):
            needy = "--eval-at-start (eval_at_start=)" if settings.eval_at_start else "ReduceLROnPlateau"
            raise FinetuneError(f"{needy} needs dev data. Give some, or leave it out.")
        if metric is not None:
            raise FinetuneError(
                f"There is no dev data on which to measure {metric!r}. Give some, or leave --metric out."
            )
    else:
        metric = metric or scorer.metric
        greater = scorer.direction_of(metric) if greater is None else greater
    return Selection(metric, greater, settings.patience, settings.min_improvement)


def _check_same_data(course: Mapping[str, Any], runtime: Runtime) -> None:
    for name in ("training data", "auxiliary data", "dev data"):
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
