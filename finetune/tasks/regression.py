"""A number for each text or pair of texts."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from evaluators import Evaluator
from evaluators.regression import RegressionEvaluator
from finetune.data.batching import MicroBatch
from finetune.data.column_names import is_label_name, name_words
from finetune.data.columns import Columns, labelled_rows
from finetune.data.tables import Table
from finetune.data.targets import LARGEST_TARGET, number_reader
from finetune.errors import FinetuneError
from finetune.model.execution import evaluating
from finetune.model.sequential import Model
from finetune.settings import ReadingSettings, RunSettings
from finetune.tasks.base import Rows
from finetune.tasks.pooled import FindColumns, PooledTask, column_finder
from finetune.tasks.sample import Sample
from finetune.training.defaults import Rules
from finetune.training.scoring import Pairs
from heads.labels import plain
from heads.regression import RegressionHead

logger = logging.getLogger("finetune")

_MEASURE = re.compile(r"[-+]?(?:0|[1-9]\d*)?(?:\.\d+)?(?:[eE][-+]?\d+)?")  # a leading zero marks a code
_CLASS_WORDS = frozenset({"class", "category", "intent", "topic", "tag", "code", "section", "version"})
_ROWS_TO_RECOGNISE = 2000
_FAR_FROM_STANDARD = 20
_ROWS_TO_START_FROM, _ROWS_IN_A_BATCH = 128, 16


class Regression(PooledTask):
    name = "regression"
    head_class = RegressionHead
    usual_rules = Rules(lr_factor=1.5, head_lr=5e-3, wanted_steps=550)

    _has_warned = False

    @classmethod
    def recognise(cls, sample: Sample) -> str | None:
        settings, table = sample.settings, sample.table
        if table is None or settings.label_names or settings.label_columns or settings.label_separator:
            return None
        table = dataclasses.replace(table, rows=table.rows[:: len(table.rows) // _ROWS_TO_RECOGNISE + 1])
        try:
            columns = column_finder(settings, {})(table, numeric_label=True)
        except FinetuneError:
            return None
        label = str(columns.label)
        if settings.label_column is None and _has_other_labels(table, columns):
            return None
        texts = [text for row in table.rows if row[label] is not None and (text := str(row[label]).strip())]
        if _CLASS_WORDS & set(name_words(label)) or not all(_MEASURE.fullmatch(t) and t[-1].isdigit() for t in texts):
            return None
        try:
            values = set(map(float, texts))
        except ValueError:
            return None
        # Half stars and numbered sections have fractions too, but few values.
        is_varied = len(values) > 20 or len(values) >= max(8, 0.75 * len(texts))
        has_fractions = sum(not value.is_integer() for value in values) >= len(values) / 2
        return f"{label!r} holds many different fractions" if is_varied and has_fractions else None

    @classmethod
    def read_labelled(
        cls, table: Table, find: FindColumns, settings: ReadingSettings, known: Mapping[str, Any]
    ) -> tuple[Rows, Columns, dict[str, Any]]:
        columns = find(table, numeric_label=True)
        return labelled_rows(table, columns, number_reader(table, str(columns.label))), columns, {}

    @classmethod
    def split_key(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in row.items() if key != "label"}  # each value would be a class of one

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        targets = [row["label"] for row in rows]
        if min(targets) == max(targets):
            raise FinetuneError(f"Every row of {settings.train} has the value {targets[0]:g}. Check --label-column.")
        model = cls.assemble(settings, targets=targets)
        if "text_pair" in rows[0] and not (settings.windows or settings.body or settings.pooling):
            _compare_pairs(model, rows, targets)
        # Dropout changes the size of the states that layer norms pass on, so values learnt with it are off without it.
        for module in model.upstream.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return model

    def encode_label(self, example: dict[str, Any], key: str) -> None:
        try:
            value = float(plain(example[key]))
        except (TypeError, ValueError):
            value = np.nan
        if not abs(value) <= LARGEST_TARGET:
            raise ValueError(f"the label must be a finite number, not {example[key]!r:.80}. Correct or remove the row")
        # Batches are fp32, in which 1,700,000,001 and 1,700,000,002 are one number.
        example[key], example["label_remainder"] = value, value - float(np.float32(value))
        head = self.model.head
        if abs(value) > _FAR_FROM_STANDARD and not self._has_warned and head.mean == 0 and head.scale == 1:
            logger.warning("A label is %g, but the head expects values near 0. Give RegressionHead the targets.", value)
            self._has_warned = True

    def default_evaluator(self) -> Evaluator:
        return RegressionEvaluator()

    def decoded_pairs(self, output: Any, batch: MicroBatch) -> Pairs:
        if (targets := self.model.head.targets(batch.features)) is None:
            raise FinetuneError("The rows to score have no label. Give each a number under 'label'.")
        references = targets.tolist()
        if batch.examples and "label_remainder" in batch.features:  # the examples have them to the last digit
            references = [example.get("labels", example.get("label")) for example in batch.examples]
        return list(zip(output.tolist(), references, strict=True))

    def predictions(self, output: Any, batch: MicroBatch, **options: Any) -> list[Any]:
        if options:
            return super().predictions(output, batch, **options)
        return [{"value": value} for value in output.tolist()]


def _compare_pairs(model: Model, rows: Rows, targets: list[float]) -> None:
    upstream, config = model.upstream, model.head.get_config()
    sample = (rows[place] for place in range(0, len(rows), -(-len(rows) // _ROWS_TO_START_FROM)))
    examples = upstream.encode([{key: row[key] for key in ("text", "text_pair", "label")} for row in sample])
    if not any(examples[0].get("token_type_ids", ())) or len(examples) < _ROWS_IN_A_BATCH:
        return
    model[-1] = RegressionHead(targets=targets, **config | {"compares_pair": True})
    batches = (examples[start : start + _ROWS_IN_A_BATCH] for start in range(0, len(examples), _ROWS_IN_A_BATCH))
    with evaluating(upstream):
        model.head.start_from_cosines(upstream(upstream.collate(batch)) for batch in batches)


def _has_other_labels(table: Table, columns: Columns) -> bool:
    """Beside a column of classes, a fraction may be a confidence or a weight."""
    others = [name for name in table.columns if name not in (*columns.text, columns.label, columns.group)]
    if is_label_name(str(columns.label)):
        return False
    return any(
        is_label_name(name) or len({str(row[name]) for row in table.rows}) <= len(table.rows) / 2 for name in others
    )
