"""Builds a loop from a model, data and settings, and brings it to where the run left off."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.optim import Optimizer

from finetune.data.auxiliary import Auxiliary
from finetune.data.batching import Batcher, MicroBatch
from finetune.data.sources import open_source
from finetune.data.windows import Windows
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.objective import Objective
from finetune.run_files import Sizes
from finetune.runtime.precision import Precision
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import derive_seed
from finetune.schema import Json, Rules, State
from finetune.scoring.judging import Scorer
from finetune.settings.options import COURSE_SETTINGS, TrainingSettings
from finetune.storage.state_files import flatten
from finetune.storage.store import Saved, Store
from finetune.training import changes, defaults, extent, sharded
from finetune.training.callbacks import Callback, Run, hooks_of
from finetune.training.checkpointer import Checkpointer
from finetune.training.evaluation import Calibrator, Judge
from finetune.training.fast import compiling
from finetune.training.fast.acceleration import Acceleration
from finetune.training.guard import Guard
from finetune.training.interruption import Interruption
from finetune.training.loop import Loop
from finetune.training.optim import schedules
from finetune.training.optim.averaging import WeightAverage
from finetune.training.optim.gradients import Backward
from finetune.training.optim.optimization import Optimizers, Schedule, as_optimizations, build_schedules
from finetune.training.optim.optimizer_step import Update
from finetune.training.optim.step_runner import Manual, Stepper, updating_for
from finetune.training.plan import choose_plan, wanted_level
from finetune.training.profile import Profile
from finetune.training.reporting import Reporter
from finetune.training.save_check import SaveCheck
from finetune.training.selection import Latest, Selection
from finetune.training.state import RunState, Stateful
from finetune.training.step_weights import StepWeights
from finetune.training.steps import Step, objective_of

_STEP_WEIGHTS = "the step's weights"
_CHECKPOINT_BYTES_PER_WEIGHT = 12  # with Adam's two moments
_SLOW_DISK_BYTES_PER_SECOND = 100e6


@dataclass
class Parts:
    model: Model
    data: object
    batcher: Batcher
    rules: Rules
    objective: Objective  # a step takes its place
    make_scorer: Callable[[Run, int, Precision], Scorer | None]  # given the batch size
    optimizer: Optimizers
    callbacks: Sequence[Callback]
    how_to_continue: str
    step: Step | None = None
    auxiliary_data: object = None
    is_from_script: bool = True
    recipe: Json | None = None  # the description of any but the plain one
    is_scored_by_folds: bool = False
    calibrators: Mapping[str, Calibrator] = field(default_factory=dict)


def assemble(
    parts: Parts, settings: TrainingSettings, saved: Saved | None, store: Store, runtime: Runtime, stop: Interruption
) -> Loop:
    """Makes every check that can fail before training, and changes no file."""
    model, state = parts.model, saved.state if saved else None
    earlier_plan = state["plan"] if state else {}
    if settings.shard and runtime.processes > 1:
        sharded.check(settings, parts.step, [each.optimizer for each in as_optimizations(parts.optimizer)], model)
    elif settings.shard:
        logger.warning("--shard (shard=) has no effect on one process. Start several, as with --processes.")
    plan = choose_plan(model, settings, runtime, earlier_plan)
    precision, profile = Precision(plan["precision"], runtime.device), Profile(settings.profile, runtime.device)
    has_own_optimizer = as_optimizations(parts.optimizer)[0].optimizer is not None
    settings = _with_rates(parts, settings, state, has_own_optimizer)
    windows, settings = extent.plan_steps(parts.data, parts.batcher, parts.rules, settings, runtime, state)
    progress, total = extent.locate(settings, windows, state, parts.objective.settles)

    curve = schedules.curve(settings.scheduler, math.ceil(round(total * settings.warmup_ratio, 9)), total)
    step_weights = _step_weights(parts, state, runtime)
    weights = dict(model.named_parameters()) | step_weights.trained
    paces = build_schedules(model, step_weights.trained.values(), settings, parts.optimizer, curve)
    for pace in paces if plan["sharded"] else ():
        sharded.check_optimizer(pace.optimizer)
    run = Run(model, store.folder.path, runtime.is_main, total, windows.steps_in(progress.epoch), progress.step)
    run.epoch, run.step_in_epoch = progress.epoch, progress.step_in_epoch
    run.optimizers, hooks_of(run).callbacks = [each.optimizer for each in paces], parts.callbacks
    objective = parts.objective if parts.step is None else objective_of(parts.step, run)
    if parts.batcher.is_joined:
        objective.join(windows.encoded_examples, settings.max_tokens)
    objective.prepare(model, runtime)
    repays = compiling.repays(model, total, windows.tokens_a_step() / runtime.processes)
    fast = Acceleration(model, wanted_level(settings, earlier_plan, runtime), precision, runtime, repays, objective)
    plan["execution"] = fast.level
    backward = Backward(
        model, objective, weights.values(), parts.batcher, precision, runtime, fast, profile, settings.seed
    )
    updates = [Update(each, run, precision, fast, profile, settings) for each in run.optimizers]
    updating = updating_for(parts.step)(run, parts.step, weights, paces, updates, backward, precision, runtime)
    updating.check(settings)
    auxiliary, average = _auxiliary(parts, settings, runtime), WeightAverage(model, settings.ema_decay)
    reporter = Reporter(run, Guard(settings.max_bad_steps, precision.name, runtime.device), runtime, settings.log_steps)
    scorer = parts.make_scorer(run, settings.eval_batch_size or windows.batch_size, precision)
    for_dev = dataclasses.replace(settings, metric=None) if parts.is_scored_by_folds and not scorer else settings
    selection = _selection(for_dev, scorer, paces, windows.source.late)
    selection.breaks_ties = parts.recipe is not None

    course = _describe_course(parts, settings, windows, auxiliary, scorer)
    course |= {"total steps": total, "precision": precision.name, "recipe": parts.recipe}
    course |= changes.describe_optimizers(paces, has_own_optimizer)
    if state is None or _STEP_WEIGHTS in state["course"]:
        course[_STEP_WEIGHTS] = str(step_weights.describe())
    _check_same_data(course, runtime)
    facts: State = {"settings": settings.part(TrainingSettings) | {"mirror": None}, "course": course, "plan": plan}
    facts["sizes"] = _sizes(model, windows, scorer)
    shared: dict[str, Stateful] = {
        "progress": progress,
        "selection": selection,
        "guard": reporter.guard,
        "precision": precision,
    }
    shared |= {"totals": reporter, "average": average, "step_weights": step_weights}
    shared |= {"objective": objective} if objective.settles or parts.batcher.is_joined else {}
    shared |= {"auxiliary": auxiliary} if auxiliary else {}
    own: dict[str, Stateful] = {"step": backward, "own_step": parts.step or Step()}
    own |= {"gradients": updating} if isinstance(updating, Manual) else {}
    own |= {"acceleration": fast} if earlier_plan.get("execution", fast.level) == fast.level else {}
    run_state = RunState(facts, shared, own, paces, run, runtime)

    changed = set() if state is None else changes.check(state, course, plan, settings.allow_changes)
    windows.source.seek(progress.position, settings.allow_changes)
    model.zero_grad()
    if state is not None:
        run_state.restore({name: part for name, part in state.items() if name != "progress"}, changed)
        _check_best(selection, changed, store, settings)
    if saved is None:
        runtime.share_model(model)
    else:
        store.load_weights(model, saved.folder)
    runtime.share(list(step_weights.state_dict().values()))
    _try_out(parts, settings, paces, scorer, selection)
    check = SaveCheck(model, runtime, partial(_first_batch, windows), parts.is_from_script)
    trained = {weight for update in updates for weight in update.weights}
    store.on_trial(partial(check.rehearse, trained=[each for each in model.parameters() if each in trained]))

    stop.note_save(
        sum(map(Tensor.numel, weights.values())) * _CHECKPOINT_BYTES_PER_WEIGHT / _SLOW_DISK_BYTES_PER_SECOND
    )
    judge = Judge(
        *(run, settings, scorer, selection, progress, paces, average, step_weights),
        *(objective, precision, store, check, profile, parts.calibrators, windows.source),
    )
    checkpointer = Checkpointer(settings, run_state, progress, selection, store, stop)
    return Loop(
        *(run, settings, windows, Stepper(run, updating, auxiliary, average), reporter, judge, checkpointer),
        *(progress, runtime, stop, profile, parts.how_to_continue),
    )


def _with_rates(
    parts: Parts, settings: TrainingSettings, state: State | None, has_own_optimizer: bool
) -> TrainingSettings:
    if state is not None:
        settings = defaults.as_in_checkpoint(settings, state["settings"], rates=not has_own_optimizer)
    if not has_own_optimizer:
        return defaults.with_rates(settings, parts.model, parts.rules)
    return dataclasses.replace(settings, head_lr=settings.lr) if settings.head_lr is None else settings


def _step_weights(parts: Parts, state: State | None, runtime: Runtime) -> StepWeights:
    step = parts.step if state is None or _STEP_WEIGHTS in state["course"] else None  # format 2 never trained them
    built = [each.optimizer for each in as_optimizations(parts.optimizer) if isinstance(each.optimizer, Optimizer)]
    return StepWeights(step, parts.model, built, runtime.device)


def _first_batch(windows: Windows) -> MicroBatch:
    source, batcher = windows.source, windows.batcher
    if source.holds_batches:
        return batcher.ready(source.first())
    examples = [source.first()] if source.is_encoded else batcher.encode([source.first()])
    return batcher.collate(batcher.varied(examples[:1]))


def _sizes(model: Model, windows: Windows, scorer: Scorer | None) -> Sizes:
    return Sizes(
        train=None if windows.source.holds_batches else windows.source.length,
        dev=list(scorer.sizes if scorer else ()),
        weights=sum(each.numel() for each in model.parameters() if each.requires_grad),
    )


def _auxiliary(parts: Parts, settings: TrainingSettings, runtime: Runtime) -> Auxiliary | None:
    if parts.auxiliary_data is None:
        return None
    seed, size = derive_seed(settings.seed, "auxiliary"), -(-(settings.batch_size or 1) // runtime.processes)
    source = open_source(parts.auxiliary_data, parts.batcher, seed, settings.shuffle)
    return Auxiliary(source, parts.batcher, size, seed, runtime.rank, runtime.gather)


def _describe_course(
    parts: Parts, settings: TrainingSettings, windows: Windows, auxiliary: Auxiliary | None, scorer: Scorer | None
) -> State:
    """What must stay the same for a run to be continued."""
    return {name: getattr(settings, name) for name in COURSE_SETTINGS} | {
        **extent.describe_extent(settings, windows),
        "batch_size": windows.batch_size if parts.batcher.couples_examples else None,
        "training data": windows.source.fingerprint(),
        "auxiliary data": auxiliary and auxiliary.source.fingerprint(),
        "dev data": scorer and scorer.fingerprint(),
        "evaluator": scorer and scorer.name,
        "step": parts.step and f"{type(parts.step).__name__} {getattr(parts.step, 'length', '')}".strip(),
        **changes.describe_model(parts.model),
    }


def _try_out(
    parts: Parts, settings: TrainingSettings, paces: Sequence[Schedule], scorer: Scorer | None, selection: Selection
) -> None:
    """What would fail at the first checkpoint or evaluation fails now."""
    schedulers = [each.scheduler for each in paces if each.scheduler is not None]
    stateful: list[Stateful] = [*parts.callbacks, parts.step or Step(), *schedulers]
    flatten([each.state_dict() for each in stateful])
    if scorer is not None and settings.trial_batches and (scores := scorer.trial(settings.trial_batches)) is not None:
        selection.deciding_score(scores)
    mode = "max" if selection.prefers_greater else "min"
    if selection.metric and any(each.follows_scores and each.scheduler.mode != mode for each in paces):
        raise FinetuneError(f"ReduceLROnPlateau follows {selection.metric}, so it needs mode={mode!r}.")


def _selection(settings: TrainingSettings, scorer: Scorer | None, paces: Sequence[Schedule], late: int) -> Selection:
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
    if late:
        return Latest(metric, greater, patience=0, noise=late**-0.5)
    return Selection(metric, greater, settings.patience, settings.min_improvement)


def _check_same_data(course: State, runtime: Runtime) -> None:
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
