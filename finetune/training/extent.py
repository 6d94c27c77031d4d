"""How a run's data is cut into steps, and how many there are. `state` is that of the checkpoint, if there is one."""

import dataclasses

from finetune.data.batching import Batcher
from finetune.data.sources import open_source
from finetune.data.windows import Windows
from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.runtime.processes import Runtime
from finetune.schema import Rules, State
from finetune.settings.options import TrainingSettings
from finetune.training import defaults
from finetune.training.progress import Progress

_LENGTH = "the length of the training data"


def plan_steps(
    data: object, batcher: Batcher, rules: Rules, settings: TrainingSettings, runtime: Runtime, state: State | None
) -> tuple[Windows, TrainingSettings]:
    source = open_source(data, batcher, settings.seed, settings.shuffle)
    if source.length is None and (settings.max_steps is None or settings.epochs is not None):
        source.measure(state["course"].get(_LENGTH) if state else None)
    size = settings.batch_size or defaults.batch_size(source, rules)
    batcher.is_joined &= not source.holds_batches
    stays_whole = batcher.couples_examples and not batcher.is_joined
    if settings.max_tokens and (source.holds_batches or stays_whole):
        cause = "the data comes in whole batches" if source.holds_batches else "this loss couples a batch's examples"
        raise FinetuneError(
            f"--max-tokens (max_tokens=) cannot split batches here: {cause}. Make them smaller instead."
        )
    windows = Windows(
        *(source, batcher, size, settings.accumulation_by_epoch or [settings.accumulation_steps], settings.seed),
        *(runtime.rank, runtime.processes, settings.max_tokens),
    )
    if stays_whole and not source.holds_batches and settings.accumulation_steps % runtime.processes:
        logger.warning(
            "This loss couples its examples, so each micro-batch goes whole to one process and some processes wait. "
            "Make accumulation_steps a multiple of %d.",
            runtime.processes,
        )
    steps_per_epoch = windows.steps_in(0)
    if steps_per_epoch is None and (settings.eval_epochs or 1) < 1:
        raise FinetuneError("A stream of unknown length has no fractions of an epoch. Give eval_steps= instead.")
    chosen: State = {"batch_size": size}
    if settings.epochs is None and settings.max_steps is None and steps_per_epoch:
        chosen["epochs"] = defaults.epochs(steps_per_epoch, rules)
    if settings.eval_steps is None and settings.eval_epochs is None:
        chosen["eval_steps"] = defaults.eval_steps(steps_per_epoch, chosen.get("epochs", settings.epochs), rules)
    return windows, dataclasses.replace(settings, **chosen)


def locate(settings: TrainingSettings, windows: Windows, state: State | None, settles: bool) -> tuple[Progress, int]:
    """Where the run stands, and its total steps. A model that `settles` is looked at before the first."""
    progress, source = Progress(evaluated_step=-1 if settings.eval_at_start or settles else 0), windows.source
    if state is not None:
        progress.load_state_dict(state["progress"])
    if not source.late:
        progress.joining_epoch = None
    elif not (progress.has_joined or progress.is_about_to_join):
        wanted = defaults.joining_epoch(settings.epochs) if settings.epochs else progress.joining_epoch
        next_to_begin = progress.position.epoch + bool(progress.position.taken)
        progress.joining_epoch = max(wanted or 1, next_to_begin)
    source.joining_epoch = progress.joining_epoch
    total = progress.total_steps(settings, windows)
    if state is None:
        return progress, total
    course = state["course"]
    if all(course.get(name) == value for name, value in describe_extent(settings, windows).items()):
        return progress, course["total steps"]  # counting again would differ where passes vary or were cut short
    if state["finished"] and total > course["total steps"]:
        progress.was_ended = False  # asking for more outweighs a callback's end
    return progress, total


def describe_extent(settings: TrainingSettings, windows: Windows) -> State:
    """All that decides the number of steps."""
    source = windows.source
    step_size = "batches in a step" if source.holds_batches else "batch_size x accumulation_steps"
    length = {} if source.length is None else {_LENGTH: source.length}
    sizes = {step_size: windows.items_in_a_step(), "accumulation_by_epoch": settings.accumulation_by_epoch}
    return {"epochs": settings.epochs, "max_steps": settings.max_steps, **sizes, **length}
