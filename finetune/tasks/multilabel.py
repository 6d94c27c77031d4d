"""Any number of labels for each text or pair of texts."""

from __future__ import annotations

import dataclasses
import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from evaluators import Evaluator
from evaluators.multilabel import MultilabelEvaluator, best_threshold
from finetune.data.batching import MicroBatch
from finetune.data.column_names import PLAIN_LABEL_NAMES, canonical, is_id_name, is_label_name
from finetune.data.column_profiles import count_words
from finetune.data.columns import Columns, choose_columns, labelled_rows
from finetune.data.label_sets import LabelCells, LabelColumns, as_list, flag_columns, with_flat_lists
from finetune.data.tables import Table
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.settings import ReadingSettings, RunSettings
from finetune.tasks.base import Rows
from finetune.tasks.pooled import FindColumns, PooledTask, column_finder, label_names, ranked_details
from finetune.tasks.sample import Sample
from finetune.training.defaults import Rules
from finetune.training.scoring import Pairs
from heads.multilabel import MultilabelHead

logger = logging.getLogger("finetune")

_SEVERAL_IDS = re.compile(r"\d+(?:[,;| ] *\d+)+")
_ROWS_TO_RECOGNISE = 2000


class Multilabel(PooledTask):
    name = "multilabel"
    label_options = ("label_columns", "label_separator", "label_names")
    head_class = MultilabelHead
    usual_rules = Rules(lr_factor=1.5, head_lr=5e-3, wanted_steps=900, most_epochs=20)

    @classmethod
    def recognise(cls, sample: Sample) -> str | None:
        settings = sample.settings
        if settings.label_columns or settings.label_separator:
            return f"{'--label-columns' if settings.label_columns else '--label-separator'} is given"
        if sample.table is None:
            return None
        table = dataclasses.replace(sample.table, rows=sample.table.rows[:_ROWS_TO_RECOGNISE])
        try:
            return _sign_of_several_labels(table, settings)
        except FinetuneError:
            return None

    @classmethod
    def read_labelled(
        cls, table: Table, find: FindColumns, settings: ReadingSettings, known: Mapping[str, Any]
    ) -> tuple[Rows, Columns, dict[str, Any]]:
        if settings.label_columns and (settings.label_column or settings.label_separator):
            raise FinetuneError("--label-columns names 0/1 columns, so leave out --label-column and --label-separator.")
        names = label_names(settings, known)
        reader: LabelColumns | LabelCells
        decided: dict[str, Any]
        if flags := _flag_columns(table, settings, known):
            columns = find(table, need_label=False)
            if not table.has_header:  # the columns are then in the order of training
                names = names or known.get("label_columns")
            elif settings.label_names is None and flags != known.get("label_columns"):
                names = None
            if names and len(names) != len(flags):
                raise FinetuneError(
                    f"{table.path} has {len(flags)} label columns for {len(names)} labels. "
                    "Check --label-columns and --label-names."
                )
            reader, decided = LabelColumns(flags, names or flags), {"label_columns": flags}
        else:
            columns = find(with_flat_lists(table))
            separator = settings.label_separator or known.get("label_separator")
            reader = LabelCells.of(table, str(columns.label), names, separator, known.get("label_vectors"))
            decided = {"label_separator": reader.separator, "label_vectors": reader.vector_length is not None}
        rows = labelled_rows(table, columns, reader)
        for row in rows:
            row["labels"] = row.pop("label")
        if decided.get("label_separator") and not known:
            logger.info("%s: splitting labels at %r.", table.path, decided["label_separator"])
        return rows, columns, decided | ({"label_names": names} if names else {})

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        counts = Counter(label for row in rows for label in row["labels"])
        if len(counts) < 2:
            raise FinetuneError(
                f"{settings.train} has {f'only the label {next(iter(counts))!r}' if counts else 'no labels'}, and two "
                "or more are needed. Check --label-column, --label-columns and --label-separator."
            )
        without = sum(not row["labels"] for row in rows)
        logger.info("%d labels, %.2f to a row; %d rows have none.", len(counts), counts.total() / len(rows), without)
        if all(len(row["labels"]) == 1 for row in rows):
            logger.warning("Every row has exactly one label. Check --label-separator, or use --task classification.")
        labels = label_names(settings, {}) or sorted(counts)
        priors = [(counts[label] + 0.5) / (len(rows) + 1) for label in labels]
        return cls.assemble(settings, labels=labels, priors=priors)

    def encode_label(self, example: dict[str, Any], key: str) -> None:
        try:
            example["labels"] = self.model.head.label_vector(example.pop(key))
        except ValueError as error:
            raise ValueError(f"{error}. Correct or remove the row") from None

    def default_evaluator(self) -> Evaluator:
        return MultilabelEvaluator()

    def decoded_pairs(self, output: Any, batch: MicroBatch) -> Pairs:
        """Probabilities and 0/1 vectors, which `finish` turns into names once the threshold is known."""
        if (targets := self.model.head.targets(batch.features)) is None:
            raise FinetuneError("The rows to score have no labels. Give each a list under 'labels'.")
        return list(zip(output.sigmoid().cpu().numpy(), targets.cpu().numpy() > 0.5, strict=True))

    def calibrate(self, pairs: Pairs) -> None:
        threshold = best_threshold(*(np.stack(side) for side in zip(*pairs, strict=True)))
        if threshold is not None:
            self.model.head.threshold.fill_(threshold)

    def finish(self, pairs: Pairs) -> Pairs:
        labels, threshold = self.model.head.labels, np.float64(self.model.head.threshold.item())

        def names(flags: np.ndarray) -> list[Any]:
            return [labels[i] for i in np.flatnonzero(flags)]

        return [(names(scores.astype(np.float64) >= threshold), names(truth)) for scores, truth in pairs]

    def predictions(
        self, output: Any, batch: MicroBatch, top_k: int | None = None, probabilities: bool = False, **options: Any
    ) -> list[Any]:
        if options:
            return super().predictions(output, batch, **options)
        threshold, records = self.model.head.threshold.item(), []
        for scores in output.sigmoid().tolist():
            ranked, details = ranked_details(self.model.head.labels, scores, top_k, probabilities)
            chosen = {label: score for label, score in ranked if score >= threshold}
            records.append({"labels": list(chosen), "scores": list(chosen.values()), **details})
        return records


def _flag_columns(table: Table, settings: ReadingSettings, known: Mapping[str, Any]) -> list[str]:
    """The 0/1 columns that hold the labels; none if one column holds them all."""
    if settings.label_columns:
        return list(dict.fromkeys(choose_columns(table, settings.label_columns, "--label-columns")))
    if settings.label_column or settings.label_separator or known.get("label") in table.columns:
        return []
    remembered = known.get("label_columns", ())
    if any(name in table.columns for name in remembered):
        return choose_columns(table, remembered, "--label-columns")
    flags = flag_columns(table, [getattr(settings, "group_column", None)])
    others = [name for name in table.columns if name not in flags]
    has_label_column = any(is_label_name(name) or isinstance(table.rows[0][name], list) for name in others)
    return flags if len(flags) > 1 and not has_label_column else []


def _sign_of_several_labels(table: Table, settings: RunSettings) -> str | None:
    find = column_finder(settings, {})
    if flags := _flag_columns(table, settings, {}):
        texts = find(table, need_label=False).text
        is_all = all(name in (*flags, *texts, settings.group_column) or is_id_name(name) for name in table.columns)
        names_a_label = any(canonical(name) in PLAIN_LABEL_NAMES for name in flags)
        has_several = any(len(LabelColumns(flags, flags)(row)) > 1 for row in table.rows)
        is_sure = len(flags) > 2 and is_all and has_several and not names_a_label
        return f"it has {len(flags)} columns of 0 and 1" if is_sure else None
    columns = find(with_flat_lists(table))
    cells = [row[str(columns.label)] for row in table.rows]
    if settings.label_names and any(isinstance(cell, str) and _SEVERAL_IDS.fullmatch(cell.strip()) for cell in cells):
        return "its rows have several label ids"
    lists = [items for cell in cells if (items := as_list(cell)) is not None]
    texts = tuple(row[columns.text[0]] for row in table.rows)
    if len(lists) < len(cells) or all(len(items) == 1 for items in lists) or not all(type(t) is str for t in texts):
        return None
    # Tags have an item for each word, spans are lists or objects, and several references are running text.
    has_tokens = sum(isinstance(value, list) for value in table.rows[0].values()) > 1
    per_word = all(len(items) == len(text.split()) for items, text in zip(lists, texts, strict=True))
    items = [item for each in lists for item in each]
    are_labels = all(isinstance(item, str | int | float) and count_words(str(item)) <= 5 for item in items)
    repeat = len(set(map(str, items))) <= len(items) / 2
    return "its labels are lists" if are_labels and repeat and not per_word and not has_tokens else None
