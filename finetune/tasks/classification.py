"""One label for each text or pair of texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from evaluators import ClassificationEvaluator, Evaluator
from finetune.data.batching import MicroBatch
from finetune.data.columns import Columns, labelled_rows
from finetune.data.label_names import name_of
from finetune.data.tables import Table
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.settings import ReadingSettings, RunSettings
from finetune.tasks.base import Rows
from finetune.tasks.pooled import FindColumns, PooledTask, label_names, ranked_details
from heads import ClassificationHead


class Classification(PooledTask):
    name = "classification"
    options = (*PooledTask.options, "class_weights", "label_smoothing")
    label_options = ("label_names",)
    head_class = ClassificationHead

    @classmethod
    def read_labelled(
        cls, table: Table, find: FindColumns, settings: ReadingSettings, known: Mapping[str, Any]
    ) -> tuple[Rows, Columns, dict[str, Any]]:
        columns, names = find(table), label_names(settings, known)
        rows = labelled_rows(table, columns)
        for row in rows:
            try:
                row["label"] = name_of(row["label"], names)
            except ValueError as error:
                raise FinetuneError(f"{table.path}, line {row['line']}: {error}.") from None
        return rows, columns, {"label_names": names} if names else {}

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        counts = Counter(row["label"] for row in rows)
        if len(counts) < 2:
            raise FinetuneError(
                f"Every row of {settings.train} has the label {next(iter(counts))!r}. "
                "A classifier needs two or more; check --label-column."
            )
        labels = label_names(settings, {}) or sorted(counts)
        balanced = [len(rows) / (len(counts) * counts[label]) if label in counts else 1.0 for label in labels]
        return cls.assemble(
            settings,
            # On pairs BERT's own head does better than the mean: its pooler was pretrained to compare two texts.
            prefers_pooler="text_pair" in rows[0],
            labels=labels,
            class_weights=balanced if settings.class_weights == "balanced" else None,
            label_smoothing=settings.label_smoothing,
        )

    def encode_label(self, example: dict[str, Any], key: str) -> None:
        try:
            example[key] = self.model.head.label_id(example[key])
        except ValueError as error:
            raise ValueError(f"{error}. Correct or remove the row, or train with that label") from None

    def default_evaluator(self) -> Evaluator:
        return ClassificationEvaluator()

    def decoded_pairs(self, output: Any, batch: MicroBatch) -> list[tuple[Any, Any]]:
        head = self.model.head
        targets = head.targets(batch.features)
        if targets is None or (targets < 0).any():
            raise FinetuneError("Some rows to score have no label. Remove them, or give each a 'label'.")
        pairs = zip(output.argmax(-1).tolist(), targets.tolist(), strict=True)
        return [(head.labels[predicted], head.labels[target]) for predicted, target in pairs]

    def predictions(
        self, output: Any, batch: MicroBatch, top_k: int | None = None, probabilities: bool = False, **options: Any
    ) -> list[Any]:
        if options:
            return super().predictions(output, batch, **options)
        labels = self.model.head.labels
        found = (ranked_details(labels, scores, top_k, probabilities) for scores in output.softmax(-1).tolist())
        return [{"label": ranked[0][0], "score": ranked[0][1], **details} for ranked, details in found]
