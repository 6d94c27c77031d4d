"""`--teacher`: checks it, and puts its probabilities in the student's order of labels."""

from collections.abc import Sequence

import numpy as np

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.notices import Notices, logger
from finetune.prediction.base import BasePredictor, answered_by, codec_of, encoded_by, task_name_of
from finetune.prediction.loading import load
from finetune.reading.column_names import list_columns
from finetune.reading.storage import Rows
from finetune.runs.splits import HeadData
from finetune.schema import Row, count_truncated
from finetune.settings.options import RunSettings, flag

_TASKS = ("classification", "multilabel")
_CHANGE_THE_LOSS = ("class_weights", "label_smoothing", "head")


def check_teaching(settings: RunSettings, data: HeadData) -> None:
    if settings.heads is not None or data.spec.name not in _TASKS:
        what = "several heads" if settings.heads else f"the task {data.spec.name}"
        raise FinetuneError(f"--teacher is for classification and multilabel, not for {what}. Leave it out.")
    for name in (*_CHANGE_THE_LOSS, "recipe"):
        if getattr(settings, name) != getattr(RunSettings, name):
            raise FinetuneError(f"--teacher has a loss and a recipe of its own, so it takes no {flag(name)}.")
    if settings.folds or (data.is_held_out and data.dev):
        logger.warning(
            "If the teacher has trained on the rows that are held out here, it passes some of that on, and the "
            "student's dev scores are too high, as is the precision that --min-precision expects. Rows that neither "
            "has seen, given as --dev, avoid that."
        )


class Teacher:
    """It is in memory from its check until it has answered."""

    def __init__(self, settings: RunSettings, student: Model, data: HeadData, rows: Rows) -> None:
        self._settings, self._labels, self._task, self._rows = settings, student.head.labels, data.spec.name, rows
        self._opened: tuple[BasePredictor, list[int]] | None = None
        self._notices, self._read, self._cut = Notices(), 0, 0

    def __call__(self, places: Sequence[int]) -> np.ndarray:
        predictor, order = self.open()
        with self._notices.gathering():
            examples = encoded_by(predictor, [_texts_of(self._rows[place]) for place in places], {})
        self._read, self._cut = self._read + len(examples), self._cut + count_truncated(examples)
        records = answered_by(predictor, examples, {"probabilities": True})
        chances = np.array([list(record["probabilities"].values()) for record in records])[:, order]
        if not np.isfinite(chances).all():
            raise FinetuneError(f"The teacher {self._settings.teacher} gives no finite probabilities. Give another.")
        return chances

    def open(self) -> tuple[BasePredictor, list[int]]:
        if self._opened is None:
            name = str(self._settings.teacher)
            try:
                predictor = load(name, device=self._settings.device)
                self._opened = predictor, self._order_in(predictor)
            except FinetuneError as error:
                raise FinetuneError(f"--teacher {name}: {error}") from None
        return self._opened

    def close(self) -> None:
        self._opened = None
        self._notices.warn()
        if self._cut:
            logger.warning(
                "The teacher read only the start of %d of %d texts. One that was trained with --windows or a larger "
                "--max-length reads more.",
                *(self._cut, self._read),
            )

    def _order_in(self, teacher: BasePredictor) -> list[int]:
        if task_name_of(teacher) != self._task:
            raise FinetuneError(f"It is for {task_name_of(teacher) or 'another task'}, and this run for {self._task}.")
        codec = codec_of(teacher)
        if len(codec.saved.get("columns", {}).get("text", ())) not in (0, len(_texts_of(self._rows[0]))):
            raise FinetuneError("One of the two reads pairs of texts, and the other single ones. Give --text-column.")
        theirs, ours = list(map(str, codec.head["labels"])), list(map(str, self._labels))
        if set(theirs) != set(ours):  # perhaps only in case
            theirs, ours = ([each.casefold() for each in side] for side in (theirs, ours))
        if sorted(theirs) != sorted(ours):
            sides = {"It lacks": set(ours) - set(theirs), "Only it has": set(theirs) - set(ours)}
            found = "".join(f"{side}: {list_columns(sorted(names))}. " for side, names in sides.items() if names)
            raise FinetuneError(f"It must have the labels of the training file. {found}Train it on the same labels.")
        return list(map(theirs.index, ours))


def _texts_of(row: Row) -> Row:
    return {key: row[key] for key in ("text", "text_pair") if key in row}
