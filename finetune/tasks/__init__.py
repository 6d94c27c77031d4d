"""A file for each task: its columns, encoding, default head, decoding and default evaluator."""

from __future__ import annotations

import logging

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.settings import RunSettings, TaskSettings, flag
from finetune.tasks.base import FileTask, Task
from finetune.tasks.causal_lm import CausalLM
from finetune.tasks.classification import Classification
from finetune.tasks.masked_lm import MaskedLM
from finetune.tasks.multilabel import Multilabel
from finetune.tasks.qa import QuestionAnswering
from finetune.tasks.ranking import Ranking
from finetune.tasks.regression import Regression
from finetune.tasks.sample import Sample
from finetune.tasks.seq2seq import Seq2Seq
from finetune.tasks.similarity import Similarity
from finetune.tasks.tagging import Tagging
from finetune.tracking.logs import holding_back_notices

logger = logging.getLogger("finetune")

TASKS: dict[str, type[FileTask]] = {
    task.name: task
    for task in (
        Classification,
        Multilabel,
        Regression,
        Tagging,
        QuestionAnswering,
        Similarity,
        Ranking,
        CausalLM,
        MaskedLM,
        Seq2Seq,
    )
}


def task_of(model: Model) -> Task:
    """The task that the model stands for; for a user's own head, one that passes its outputs on."""
    named = TASKS.get(model.metadata.get("task", ""))
    return next((task for task in ([named] if named else TASKS.values()) if task.fits(model)), Task)(model)


def choose_task(settings: RunSettings) -> type[FileTask]:
    """The task that was asked for, or else the one that the training file points to."""
    task = _recognised_task(settings) if settings.task is None else TASKS[settings.task]
    for name, default in TaskSettings().part(TaskSettings).items():
        if getattr(settings, name) != default and name not in task.options:
            raise FinetuneError(f"{flag(name)} does not apply to the task {task.name}. Leave it out, or check --task.")
    return task


def _recognised_task(settings: RunSettings) -> type[FileTask]:
    sample = Sample(settings)
    with holding_back_notices():  # the task reads the file again
        reasons = {name: reason for name, task in TASKS.items() if (reason := task.recognise(sample))}
    if len(reasons) > 1:
        readings = " or ".join(f"{name} ({reason})" for name, reason in reasons.items())
        raise FinetuneError(f"{settings.train} could be for {readings}. Choose with --task.")
    name, reason = next(iter(reasons.items()), ("classification", "nothing in the file points to another"))
    logger.info("Task: %s, since %s. --task chooses another.", name, reason)
    return TASKS[name]
