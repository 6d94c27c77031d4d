"""Reads the texts of `--unlabelled`."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from finetune.errors import FinetuneError
from finetune.notices import logger, recording
from finetune.reading.column_names import list_columns
from finetune.reading.columns import USING_EMPTY_TEXT
from finetune.reading.holdout import text_hash
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading
from finetune.reading.storage import Rows, collect, rows_where
from finetune.runtime.randomness import permutation
from finetune.schema import Row
from finetune.settings.options import RunSettings
from finetune.tasks.spec import TaskSpec

_MOST_TEXTS, _MOST_FOR_A_TEACHER = 10_000, 200_000


def read_unlabelled(settings: RunSettings, spec: TaskSpec, training: Reading, scored: Sequence[Reading]) -> Rows:
    """Without any text that has a label or is `scored`, so that no guess can reach a score."""
    keys = [key for key in ("text", "text_pair") if key in training.rows[0]]
    if spec.name not in ("classification", "multilabel") or not (
        settings.teacher or (spec.name, keys) == ("classification", ["text"])
    ):
        kind = "pairs" if spec.name == "classification" else f"the task {spec.name}"
        raise FinetuneError(f"--unlabelled is for classifying single texts, not for {kind}. Leave it out.")
    # Its column is found by the name that the training file's has, or is the only one.
    reading = dataclasses.replace(settings, text_column=None, label_column=None, sheet=None)
    data = Input(settings.unlabelled, reading, labelled=False)
    reasons = {text_hash(row): "in the training, dev or test data" for each in (training, *scored) for row in each.rows}
    reasons[text_hash(dict.fromkeys(keys, ""))] = "empty"
    counts: Counter[str] = Counter()

    def is_new(row: Row) -> bool:
        if reason := reasons.get(key := text_hash(row)):
            counts[reason] += 1
        reasons.setdefault(key, "repeated")  # or a common phrase would outweigh the labels
        return not reason

    given, column = _texts(spec.reader, data, training)
    with recording() as notices:
        rows = collect({key: row[key] for key in (*keys, "origin")} for row in given if is_new(row))
    for notice in notices:
        if notice.msg != USING_EMPTY_TEXT:  # here they are left out
            logger.handle(notice)
    left_out = "; ".join(f"{count} {reason}" for reason, count in counts.items())
    if not rows:
        raise FinetuneError(f"--unlabelled: {data.name} has no new texts ({left_out}). Add others.")
    of_column = f", column {column} alone" * (len(data.columns) > 1)
    but = f" Left out: {left_out}." * bool(left_out)
    logger.info("Read %d unlabelled texts from %s%s.%s", len(rows), data.name, of_column, but)
    most = _MOST_FOR_A_TEACHER if settings.teacher else _MOST_TEXTS
    if len(rows) > most:
        logger.warning("%s: a random %d of its %d texts are used.", data.name, most, len(rows))
    return list(rows_where(rows, np.asarray(permutation(len(rows), settings.seed, "unlabelled") < most)))


def _texts(reader: Reader, data: Input, training: Reading) -> tuple[Iterator[Row], str]:
    """And their column. --text-column is about the labelled files, so it is no remedy here."""
    try:
        given, decided = reader.stream(data, training.decided, labelled=False)
    except FinetuneError as error:
        if "--text-column" not in str(error):
            raise
        raise FinetuneError(
            f"--unlabelled: it is unclear which of {list_columns(data.columns)} holds the texts of {data.name}. Give "
            "that column the name that it has in the training file, or make it the only one."
        ) from error
    return given, list_columns(reader.text_columns(decided))
