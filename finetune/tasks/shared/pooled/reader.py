"""What classification, multilabel and regression share: a table of texts or pairs, with a label for each."""

import dataclasses
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import ClassVar

from finetune.errors import FinetuneError
from finetune.reading.columns import Columns, find_columns, text_rows
from finetune.reading.inputs import Input
from finetune.reading.literals import as_list
from finetune.reading.reader import Reader, Reading, Stream, group_choice
from finetune.reading.storage import collect
from finetune.reading.tables import Table
from finetune.schema import Json, Row
from finetune.settings.options import ReadingSettings, flag
from finetune.tasks.shared.label_names import as_published, respellings

Labelled = tuple[Iterator[Row], Columns, Json]

_PRINTED_TEXTS = re.compile(r"""(?:\w+\()?[\[({](?:np\.str_\()?['"]""")


class PooledReader(Reader):
    name: ClassVar[str]
    target = "label"
    label_options: ClassVar[tuple[str, ...]] = ()
    """The options for reading labels that it takes, beside `label_column`."""

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        settings = data.settings
        for name in ("label_columns", "label_separator", "label_names", "keep_label_case"):
            if getattr(settings, name) and name not in self.label_options:
                raise FinetuneError(
                    f"{flag(name)} does not apply to the task {self.name}. Leave it out, or check --task."
                )
        label_columns = settings.label_columns or known.get("label_columns", ())
        table = data.table(*known.get("text", ()), known.get("label"), *label_columns)
        if not labelled:
            columns = pooled_columns(table, settings, known, need_label=False)
            return text_rows(table, columns), dataclasses.asdict(columns)
        rows, columns, decided = self.stream_labelled(table, settings, known)
        return rows, dataclasses.asdict(columns) | decided

    @abstractmethod
    def stream_labelled(self, table: Table, settings: ReadingSettings, known: Json) -> Labelled:
        """The rows, their columns, and what else was decided."""

    def describe(self, reading: Reading) -> str:
        labels = reading.decided.get("label_columns", [reading.decided["label"]])
        return f"text {' and '.join(map(repr, reading.decided['text']))}, label {', '.join(map(repr, labels))}"


class ClassReader(PooledReader):
    """Its labels are names, which keep the spelling of the training file."""

    has_classes = True

    def read(self, data: Input, known: Json) -> Reading:
        name, rows, decided, counts = super().read(data, known)
        if data.settings.keep_label_case or known.get("keep_label_case"):
            return Reading(name, rows, decided | {"keep_label_case": True}, counts)
        settled = decided.get("label_names") or known.get("labels", ())
        if changes := as_published(counts, known, name) or respellings(counts, settled, name):
            rows = collect(self.respelt(row, changes) for row in rows)
            counts = Counter(label for row in rows for label in self.labels_of(row))
        return Reading(name, rows, decided | {"labels": sorted(counts)}, counts)

    @abstractmethod
    def respelt(self, row: Row, changes: Mapping[str, str]) -> Row: ...


def with_flat_lists(table: Table) -> Table:
    """Each list as one word, so that its column can be taken for a label's and never for a text's."""

    def flat(value: object) -> object:
        is_list = isinstance(value, list) or (isinstance(value, str) and _PRINTED_TEXTS.match(value))
        items = as_list(value) if is_list else None
        return value if items is None else "".join(str(items[:1]).split())

    rows = [{name: flat(value) for name, value in row.items()} for row in table.sample]
    return table if rows == table.sample else table.with_rows(rows)


def pooled_columns(table: Table, settings: ReadingSettings, known: Json, **label_kind: bool) -> Columns:
    """`find_columns`, with what the user and the training file have settled."""
    remembered = Columns(tuple(known["text"]), known["label"], known.get("group")) if "text" in known else None
    text, label, group = settings.text_column, settings.label_column, group_choice(settings, known)
    return find_columns(table, text=text, label=label, group=group, remembered=remembered, **label_kind)
