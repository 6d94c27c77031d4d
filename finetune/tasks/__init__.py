"""A file for each task: its columns, encoding, default head, decoding and default evaluator."""

from __future__ import annotations

import logging
import typing
from importlib import import_module
from importlib.util import find_spec

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.settings import RunSettings, TaskName, TaskSettings, flag
from finetune.tasks.base import FileTask, Task
from finetune.tasks.sample import Sample
from finetune.tracking.logs import holding_back_notices

logger = logging.getLogger("finetune")


def task_named(name: str) -> type[FileTask]:
    module = import_module(_module(name))
    return next(each for each in vars(module).values() if isinstance(each, type) and vars(each).get("name") == name)


def task_of(model: Model) -> Task:
    """The task that the model stands for; for a user's own head, one that passes its outputs on."""
    names = [name] if (name := model.metadata.get("task")) in _names() else _names()
    return next((task for task in map(task_named, names) if task.fits(model)), Task)(model)


def choose_task(settings: RunSettings) -> type[FileTask]:
    """The task that was asked for, or else the one that the training file points to."""
    task = _recognised_task(settings) if settings.task is None else task_named(settings.task)
    for name, default in TaskSettings().part(TaskSettings).items():
        if getattr(settings, name) != default and name not in task.options:
            raise FinetuneError(f"{flag(name)} does not apply to the task {task.name}. Leave it out, or check --task.")
    return task


def _recognised_task(settings: RunSettings) -> type[FileTask]:
    sample = Sample(settings)
    with holding_back_notices():  # the task reads the file again
        reasons = {name: reason for name in _names() if (reason := task_named(name).recognise(sample))}
    if len(reasons) > 1:
        readings = " or ".join(f"{name} ({reason})" for name, reason in reasons.items())
        raise FinetuneError(f"{settings.train} could be for {readings}. Choose with --task.")
    name, reason = next(iter(reasons.items()), ("classification", "nothing in the file points to another"))
    logger.info("Task: %s, since %s. --task chooses another.", name, reason)
    return task_named(name)


def _module(name: str) -> str:
    return f"finetune.tasks.{name.replace('-', '_')}"


def _names() -> list[str]:
    return [name for name in typing.get_args(TaskName) if find_spec(_module(name))]
