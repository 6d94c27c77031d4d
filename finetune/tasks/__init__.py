"""A file for each task: its columns, encoding, default head, decoding and default evaluator."""

from __future__ import annotations

from finetune.model.sequential import Model
from finetune.tasks.base import FileTask, Task
from finetune.tasks.classification import Classification

TASKS: dict[str, type[FileTask]] = {task.name: task for task in (Classification,)}


def task_of(model: Model) -> Task:
    """The task that the model's head stands for; for a user's own head, one that passes its outputs on."""
    return next((task for task in TASKS.values() if task.fits(model)), Task)(model)
