"""A run's data, read and checked before any model is loaded."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from finetune.model.folders import module_folders
from finetune.model.upstream import began_earlier
from finetune.notices import logger
from finetune.reading.checks import read_training_data, warn_of_doubts
from finetune.reading.column_names import list_columns
from finetune.reading.earlier import reading_as_earlier
from finetune.reading.holdout import hold_out_share
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading
from finetune.reading.storage import Rows, rows_where
from finetune.runs.continuing import latest_checkpoint
from finetune.runs.unlabelled import read_unlabelled
from finetune.scoring.named import resolved
from finetune.settings.heads import settings_by_head
from finetune.settings.options import RunSettings
from finetune.tasks.choosing import choose_task
from finetune.tasks.spec import TaskSpec

_NONE_TO_SPARE = "each class must keep a row, and rows with the same text or group must stay together"


@dataclasses.dataclass(frozen=True)
class HeadData:
    spec: TaskSpec
    training: Reading  # the whole training file, from which the head takes its labels
    train: Rows
    dev: Rows | dict[str, Rows] | None  # several sets by their names
    test: Rows | None
    is_held_out: bool  # whether the run chose `dev` itself, from the training file
    unlabelled: Rows = ()

    def sizes(self) -> dict[str, int]:
        dev = sum(map(len, self.dev.values())) if isinstance(self.dev, dict) else len(self.dev or ())
        held = dev if self.is_held_out else 0
        sizes = {"train": len(self.train), "dev": dev - held, "held_out": held, "test": len(self.test or ())}
        return sizes | ({"unlabelled": len(self.unlabelled)} if self.unlabelled else {})


@dataclasses.dataclass(frozen=True)
class Splits:
    heads: Mapping[str, HeadData]  # an only head is named ""

    def select(self, train: Sequence[int], dev: Sequence[int]) -> Splits:
        """These rows of the training file, in its order, and no test rows. For a run with one head."""
        ((name, data),) = self.heads.items()
        rows = data.training.rows
        kept, held = (rows_where(rows, np.isin(np.arange(len(rows)), chosen)) for chosen in (train, dev))
        return Splits(
            {name: dataclasses.replace(data, train=kept, dev=list(held) or None, test=None, is_held_out=False)}
        )

    def without_test(self) -> Splits:
        return Splits({name: dataclasses.replace(data, test=None) for name, data in self.heads.items()})


def read(settings: RunSettings) -> Splits:
    checkpoint = latest_checkpoint(settings)
    with reading_as_earlier(checkpoint is not None and began_earlier(module_folders(checkpoint)[0])):
        return Splits({name: _read_head(name, each) for name, each in settings_by_head(settings).items()})


def split(
    settings: RunSettings, spec: TaskSpec, training: Reading, dev_sets: list[Reading], test_sets: list[Reading]
) -> HeadData:
    train, held = (training.rows, []) if dev_sets or settings.folds else _hold_out(spec.reader, training.rows, settings)
    if held and spec.name == "classification":
        _tell_of_unscored_classes(training, held)
    dev = _by_name(dev_sets) if dev_sets else list(held)
    test = list(test_sets[0].rows) if test_sets else None
    unlabelled = read_unlabelled(settings, spec, training, dev_sets + test_sets) if settings.unlabelled else ()
    return HeadData(spec, training, train, dev or None, test, not dev_sets, unlabelled)


def _read_head(name: str, settings: RunSettings) -> HeadData:
    if name:
        logger.info("The head %s:", name)
    resolved(settings.evaluator)  # a wrong name must not wait for a large file
    data = Input(settings.train, settings)
    spec = choose_task(settings, data)
    reader = spec.reader
    training = read_training_data(reader, data)
    reader.check(training)
    dev_sets = [reader.read(Input(each, settings, "dev"), training.decided) for each in settings.dev or ()]
    test_sets = [reader.read(Input(settings.test, settings, "test"), training.decided)] if settings.test else []
    warn_of_doubts(reader, training, dev_sets + test_sets)
    return split(settings, spec, training, dev_sets, test_sets)


def _tell_of_unscored_classes(training: Reading, held: Rows) -> None:
    scored = {str(row["label"]) for row in held}
    if missing := [label for label in training.labels if label not in scored]:
        logger.info(
            "The held-out rows lack %d of the %d classes, so the dev scores say nothing about them: %s.",
            *(len(missing), len(training.labels), list_columns(missing)),
        )


def _by_name(sets: list[Reading]) -> Rows | dict[str, Rows]:
    """Several dev files prefix their scores with their names."""
    if len(sets) == 1:
        return list(sets[0].rows)
    stems = [Path(each.name).stem for each in sets]
    names = [stem if stems.count(stem) == 1 else f"{stem}{number}" for number, stem in enumerate(stems, 1)]
    return {name: list(each.rows) for name, each in zip(names, sets, strict=True)}


def _hold_out(reader: Reader, rows: Rows, settings: RunSettings) -> tuple[Rows, Rows]:
    fraction = hold_out_share(settings.dev_fraction, len(rows))
    kept, held = reader.hold_out(rows, fraction, settings.seed) if fraction else (rows, [])
    if held:
        logger.info("No --dev file: holding out %d of %d rows, with seed %d.", len(held), len(rows), settings.seed)
    else:
        cause = "--dev-fraction is 0" if not fraction else _NONE_TO_SPARE
        logger.warning(
            "No rows are held out, since %s. Nothing is scored and the last model is kept; to score it, give --dev.",
            cause,
        )
    return kept, held
