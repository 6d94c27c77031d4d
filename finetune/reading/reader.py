"""What the reader of a task is given, and what it provides."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from finetune.errors import FinetuneError
from finetune.notices import Notices, logger
from finetune.reading.column_names import folded, list_columns
from finetune.reading.columns import chosen_column, column_named
from finetune.reading.formats import beir
from finetune.reading.holdout import folds_of, hold_out
from finetune.reading.inputs import Input
from finetune.reading.storage import Rows, collect
from finetune.reading.tables import Table
from finetune.schema import Json, Row
from finetune.settings.options import JobSettings, ReadingSettings

Stream = tuple[Iterator[Row], Json]


class Reading(NamedTuple):
    name: str
    rows: Rows
    decided: Json
    labels: Counter[str]


@dataclass
class Sample:
    """What is known of a run before its task is."""

    data: Input
    find_architecture: Callable[[], str] | None = None  # slow, and only language tasks ask
    is_embedder: Callable[[], bool] = bool  # whether the model is a sentence-transformers one

    @property
    def settings(self) -> ReadingSettings:
        return self.data.settings

    @cached_property
    def table(self) -> Table | None:
        """None if the data is no table."""
        try:
            return self.data.table()
        except FinetuneError:
            return None

    def suits(self, architecture: str) -> str | None:
        """How to say that the model is an encoder, a decoder or an encoder-decoder; None if it is not."""
        if self.find_architecture is None:
            return "with no --model a decoder is assumed" if architecture == "decoder" else None
        article = "a" if architecture == "decoder" else "an"
        return f"the model is {article} {architecture}" if self.find_architecture() == architecture else None


class Reader(ABC):
    """`known` is always what was decided for the training file, and is empty for that file itself."""

    unit: ClassVar[str] = "rows"
    kept_apart: ClassVar[str] = "texts"
    """What the `text` of its `split_key` is."""

    target: ClassVar[str] = ""
    """The key of what should be equal in rows with the same text, if anything should."""

    has_classes: ClassVar[bool] = False
    takes_corpus: ClassVar[bool] = False
    has_precedence: ClassVar[bool] = False
    """Whether its claim on a file outweighs those of others."""

    def recognise(self, sample: Sample) -> str | None:
        """What in the training file leaves no doubt that it is for this task, such as "its labels are lists"."""
        return None

    def has_precedence_on(self, sample: Sample) -> bool:
        """For a reader that has it on some files only."""
        return self.has_precedence

    @abstractmethod
    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        """The rows, one at a time, and what was decided about the file. An unlabelled row has its `cells` too."""

    def read(self, data: Input, known: Json) -> Reading:
        """All rows, with their labels."""
        if data.settings.corpus and not self.takes_corpus:
            raise FinetuneError("--corpus is for the task similarity. Leave it out, or check --task.")
        stream, decided = self.stream(data, known, labelled=True)
        self._warn_of_other_columns(data, known, decided)
        labels = Counter[str]()

        def counted(row: Row) -> Row:
            for label in self.labels_of(row):
                labels[label] += 1
            return row

        rows = collect(map(counted, stream))
        more = {"tool": data.tool, "group_column": None if "group" in decided else data.settings.group_column}
        return Reading(data.name, rows, decided | {key: value for key, value in more.items() if value}, labels)

    def inputs(self, data: Input, known: Json) -> Iterator[Row]:
        """A row for each thing to predict."""
        if data.settings.corpus:
            raise FinetuneError("--corpus is for training and scoring, not for predicting. Leave it out.")
        stream, decided = self.stream(data, known, labelled=False)
        self._warn_of_other_columns(data, known, decided)
        return stream

    @abstractmethod
    def describe(self, reading: Reading) -> str:
        """Which columns were taken for what."""

    def check(self, reading: Reading) -> None:  # noqa: B027
        """Refuse a training file from which nothing can be learnt."""

    def foresee_notices(self, rows: Rows, notices: Notices) -> None:  # noqa: B027
        """Add those warnings of tokenizing that need no model."""

    def count_records(self, reading: Reading) -> int:
        """Before any grouping."""
        return len(reading.rows)

    def labels_of(self, row: Row) -> Iterable[str]:
        return ()

    def target_of(self, row: Row) -> object:
        return row.get(self.target)

    def text_columns(self, decided: Json) -> Sequence[str]:
        return decided.get("text", ())

    def used_columns(self, decided: Json, table: Table) -> Iterable[str]:
        """Those that are read. By default, all that `decided` names."""
        for key, value in decided.items():
            if key not in ("labels", "label_names", "names", "form", "format", "label_form"):
                yield from (
                    name for name in (value if isinstance(value, list | tuple) else [value]) if isinstance(name, str)
                )

    def split_key(self, row: Row) -> Row:
        """What the hold-out goes by: a `label` to stratify; `text`, `text_pair` and `group` to keep together."""
        return row

    def hold_out(self, rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
        return hold_out(rows, fraction=fraction, seed=seed, key=self.split_key)

    def folds(self, rows: Rows, count: int, seed: int) -> np.ndarray:
        return folds_of(rows, count, seed, self.split_key)

    def _warn_of_other_columns(self, data: Input, known: Json, decided: Json) -> None:
        if not known or data.settings.text_column or data.columns in ([], ["1"]) or data.format == beir.FORMAT:
            return
        trained, taken = self.text_columns(known), self.text_columns(decided)
        old, new = set(map(folded, trained)), set(map(folded, taken))
        if not all(map(str.isdecimal, trained)) and old - new and new - old:
            logger.warning(
                "The model was trained on %s, but %s has no such column, so %s is read. --text-column chooses another.",
                *(list_columns(trained), data.name, list_columns(taken)),
            )


def group_choice(settings: ReadingSettings, known: Json) -> str | None:
    """A run's dev and test files need not have the column."""
    return None if known and isinstance(settings, JobSettings) else settings.group_column


def group_column(table: Table, settings: ReadingSettings, known: Json) -> str | None:
    if choice := group_choice(settings, known):
        return chosen_column(table, choice, "--group-column")
    name = known.get("group_column", "")
    return None if name.isdecimal() else column_named(table, name or None)
