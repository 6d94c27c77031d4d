"""One label for each text or pair of texts."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from evaluators import ClassificationEvaluator, Evaluator
from finetune.data.batching import MicroBatch
from finetune.data.columns import Columns, find_columns, labelled_rows, text_rows
from finetune.errors import FinetuneError
from finetune.model.collation import sequences_of
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream
from finetune.settings import ReadingSettings, RunSettings
from finetune.tasks.base import FileTask, Rows, texts_of
from finetune.tasks.sample import open_table
from heads import ClassificationHead

logger = logging.getLogger("finetune")


class Classification(FileTask):
    name = "classification"
    options = ("pooling", "body", "class_weights", "label_smoothing")

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if len(model) == 2 and type(model.upstream) is Upstream and model.upstream.has_own_head:
            raise FinetuneError(
                f"A {type(model.upstream.transformer).__name__} has a head already. "
                "To put another on its body, give its .base_model to the Upstream."
            )

    @classmethod
    def fits(cls, model: Model) -> bool:
        return isinstance(model.head, ClassificationHead)

    @classmethod
    def read(cls, path: str, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool) -> tuple[Rows, dict]:
        remembered = Columns(tuple(known["text"]), known["label"]) if known else None
        table = open_table(path, settings, *known.get("text", ()), known.get("label"))
        columns = find_columns(
            table,
            text=settings.text_column,
            label=settings.label_column,
            group=None if known else getattr(settings, "group_column", None),
            remembered=remembered,
            need_label=labelled,
        )
        rows = labelled_rows(table, columns) if labelled else text_rows(table, columns)
        for row in rows:
            row["origin"] = f"{path}, line {row.pop('line')}"
        if not known:
            label = f", label {columns.label!r}" if labelled else ""
            logger.info(
                "Read %d rows from %s: text %s%s.", len(rows), path, " and ".join(map(repr, columns.text)), label
            )
        return rows, dataclasses.asdict(columns)

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        counts = Counter(row["label"] for row in rows)
        if len(counts) < 2:
            raise FinetuneError(
                f"Every row of {settings.train} has the label {next(iter(counts))!r}. "
                "A classifier needs two or more; check --label-column."
            )
        upstream = Upstream(settings.model, max_length=settings.max_length)
        labels = sorted(counts)
        balanced = [len(rows) / (len(labels) * counts[label]) for label in labels]
        # On pairs BERT's own head does better than the mean: its pooler was pretrained to compare two texts.
        has_pooler = upstream.transformer.config.model_type == "bert" and upstream.transformer.pooler is not None
        body = settings.body or (
            "pooler" if has_pooler and "text_pair" in rows[0] and not settings.pooling else "linear"
        )
        head = ClassificationHead(
            upstream.hidden_size,
            labels,
            pooling=settings.pooling or ("last" if upstream.is_causal else "first" if body == "pooler" else "mean"),
            body=body,
            class_weights=balanced if settings.class_weights == "balanced" else None,
            label_smoothing=settings.label_smoothing,
        )
        if body == "pooler" and has_pooler and head.pooler is not None:
            head.pooler.load_state_dict(upstream.transformer.pooler.dense.state_dict())
        return Model(upstream, head)

    def encode(self, rows: Sequence[Any]) -> list[Any]:
        upstream = self.model.upstream
        if not isinstance(upstream, Upstream) or not upstream.collates_natively:
            return list(rows)  # a user's upstream reads its own rows, labels too
        examples = super().encode(rows)
        for number, example in enumerate(examples):
            origin = example.pop("origin", None)
            example.pop("group", None)
            try:
                self._fit_to_head(example)
            except ValueError as error:
                where = origin or f"Row {str(rows[number])[:120]}"
                raise FinetuneError(f"{where}: {error}.") from None
        return examples

    def _fit_to_head(self, example: dict[str, Any]) -> None:
        head = self.model.head
        if len(self.model) == 2 and type(head) is ClassificationHead:  # a user's module may combine inputs otherwise
            given, wanted = len(sequences_of(example)), head.get_config()["inputs"]
            if given != wanted:
                raise ValueError(f"the head takes {wanted} input(s), not {given}. Match its inputs= and the 'texts'")
        key = "labels" if "labels" in example else "label"
        if key in example:
            try:
                example[key] = head.label_id(example[key])
            except ValueError as error:
                raise ValueError(f"{error}. Correct or remove the row, or train with that label") from None

    def as_row(self, item: Any) -> Any:
        inputs = self.model.head.get_config()["inputs"]
        return super().as_row(item) if inputs == 1 or isinstance(item, Mapping) else {"texts": texts_of(item, [inputs])}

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
        labels, records = self.model.head.labels, []
        for scores in output.softmax(-1).tolist():
            ranked = sorted(zip(labels, scores, strict=True), key=lambda entry: -entry[1])
            record: dict[str, Any] = {"label": ranked[0][0], "score": ranked[0][1]}
            if top_k:
                record["top_k"] = [{"label": label, "score": score} for label, score in ranked[:top_k]]
            if probabilities:
                record["probabilities"] = dict(zip(labels, scores, strict=True))
            records.append(record)
        return records
