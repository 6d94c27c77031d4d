"""What `finetune train` would read. Only a model brings in torch."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any, cast

from finetune import plugins
from finetune.errors import FinetuneError
from finetune.notices import Notices, logger, recording
from finetune.reading.checks import read_training_data, warn_of_doubts
from finetune.reading.inputs import Input, is_pipe, names_in
from finetune.reading.reader import Reader, Reading, Sample
from finetune.reading.report import describe_data
from finetune.reading.storage import Rows
from finetune.schema import Json
from finetune.settings.options import RunSettings, TaskSettings
from finetune.tasks.spec import BUILT_IN, TaskSpec, recognised_task
from finetune.tracking.logs import run_log


def inspect(data: object, *, dev: object = None, test: object = None, **options: Any) -> Json:
    """The `format`, `columns`, `task`, `rows`, `labels`, `first_rows` and `warnings` of training data.

    The options are those of `train`. With `model=`, the model is built and the rows are encoded as in training, and
    `tokens` has their lengths and how many would be cut.
    """
    settings = RunSettings.of(options)
    others: list[tuple[object, str]] = [] if dev is None else [(each, "dev") for each in names_in(dev) or (dev,)]
    others += [] if test is None else [(test, "test")]
    with run_log():
        try:
            with recording() as records:
                report = _report(Input(data, settings), others, settings)
                if any(is_pipe(name) for each in (data, dev, test) for name in names_in(each) or ()):
                    logger.warning("Training would stop: it cannot resume from a pipe. Save the data to a file.")
        except FinetuneError:
            for record in records:  # they may explain it
                logger.handle(record)
            raise
    return report | {
        "notes": [record.getMessage() for record in records if record.levelno < logging.WARNING],
        "warnings": [record.getMessage() for record in records if record.levelno >= logging.WARNING],
    }


def _report(data: Input, others: list[tuple[object, str]], settings: RunSettings) -> Json:
    if settings.model is None and (settings.task is None or plugins.means_built_in(settings.task)):
        spec = BUILT_IN[settings.task or recognised_task(Sample(data))]
        if settings.part(TaskSettings) != TaskSettings().part(TaskSettings):  # only the task's model knows its options
            from finetune.tasks.choosing import choose_task

            choose_task(dataclasses.replace(settings, task=spec.name), data)
    else:
        from finetune.tasks.choosing import choose_task

        spec = choose_task(settings, data)
    reader = spec.reader
    training = read_training_data(reader, data)
    try:
        reader.check(training)
        can_train = True
    except FinetuneError as error:  # seeing what was read helps to mend it
        logger.warning("Training would stop: %s", error)
        can_train = False
    readings = [reader.read(Input(each, settings, role), training.decided) for each, role in others]
    warn_of_doubts(reader, training, readings)
    report = describe_data(spec.name, reader, data, training)
    if settings.model is not None and can_train:
        return report | _rehearse(
            spec, training, list(zip(readings, [role for _, role in others], strict=True)), settings
        )
    _foresee_notices(reader, training)
    if settings.unlabelled and can_train:
        from finetune.runs.unlabelled import read_unlabelled

        read_unlabelled(settings, spec, training, readings)
    for reading in readings:
        _foresee_notices(reader, reading)
        if reader.has_classes and (unseen := sorted(reading.labels.keys() - _classes(training))):
            logger.warning(
                "Training would stop: %s has labels that %s lacks (%d in all), such as %r.",
                *(reading.name, data.name, len(unseen), unseen[0]),
            )
    return report


def _rehearse(spec: TaskSpec, training: Reading, others: list[tuple[Reading, str]], settings: RunSettings) -> Json:
    """What a run does before its first step, with the same code."""
    from finetune.model.pretrained import read_config
    from finetune.model.upstream import pretrained_location
    from finetune.runs.building import build_model
    from finetune.runs.lengths import Lengths
    from finetune.runs.splits import Splits, split
    from finetune.scoring.named import resolved

    read_config(pretrained_location(str(settings.model), verify=False))  # a model that is not there is an error
    dev_sets, test_sets = ([reading for reading, role in others if role == wanted] for wanted in ("dev", "test"))
    try:
        resolved(settings.evaluator)
        data = split(settings, spec, training, dev_sets, test_sets)
        fresh = dataclasses.replace(settings, resume=False, checkpoint=None, heads=None)
        lengths = Lengths(spec.task(build_model(fresh, Splits({"": data}))))
        lengths.add(data.train, "training")
        if data.dev and data.is_held_out:
            lengths.add(cast(Rows, data.dev), "evaluation")
        for reading in dev_sets + test_sets:
            Lengths(lengths.task).add(reading.rows, "evaluation")
    except FinetuneError as error:
        logger.warning("Training would stop: %s", error)
        return {}
    return {"tokens": lengths.summary()}


def _classes(training: Reading) -> Collection[str]:
    return training.decided.get("label_names") or training.labels


def _foresee_notices(reader: Reader, reading: Reading) -> None:
    notices = Notices()
    notices.rows = len(reading.rows)
    reader.foresee_notices(reading.rows, notices)
    notices.warn()
