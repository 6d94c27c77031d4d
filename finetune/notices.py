"""Places in the data, and warnings that count them in bounded memory."""

from __future__ import annotations

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeVar

logger = logging.getLogger("finetune")

_SHOWN = 5
_ROWS_TO_JUDGE_BY = 256


class Place(NamedTuple):
    path: str
    number: int = 0  # from 1; 0 is the whole file
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.path}, {self.unit} {self.number}" if self.number else self.path


class Tally:
    """How often something occurs, and its first places."""

    def __init__(self) -> None:
        self.count = 0
        self.places: list[Any] = []

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, place: Any) -> None:
        self.count += 1
        if self.count <= _SHOWN:
            self.places.append(place)

    def absorb(self, other: Tally) -> None:
        self.count += other.count
        self.places = (self.places + other.places)[:_SHOWN]

    def describe(self, fault: str, path: str) -> str:
        """Such as "2 rows with no text (lines 3, 5)", in a message that has named `path`."""
        plural, unit = "s" * (self.count > 1), self.places[0].unit
        if all(place.path == path and place.unit == unit for place in self.places):
            shown = f"{unit}{plural} " + ", ".join(str(place.number) for place in self.places)
        else:
            shown = "; ".join(map(str, self.places))
        return f"{self.count} row{plural} {fault} ({shown}{', ...' * (self.count > _SHOWN)})"


def describe_each(tallies: Mapping[str, Tally], path: str) -> str:
    """Tallies by their faults, in one phrase."""
    return " and ".join(tally.describe(fault, path) for fault, tally in tallies.items())


class Finding(Protocol):
    """Counts that are judged once they are added up, such as a share."""

    def absorb(self, other: Any) -> None: ...

    def message(self) -> str | None: ...


Found = TypeVar("Found", bound=Finding)


class Notices:
    """One warning for each kind of fault, with its count and its first places."""

    def __init__(self) -> None:
        self.rows = 0
        self.tallies: dict[tuple[str, str], Tally] = defaultdict(Tally)
        self.findings: dict[type, Any] = {}
        self._given: set[object] = set()

    def add(self, fault: str, place: str, wording: str = "{fault} ({count} in all): {places}.") -> None:
        """`wording` may also use {first} and {rows}."""
        self.tallies[fault, wording].add(place)

    def finding(self, kind: type[Found]) -> Found:
        return self.findings.setdefault(kind, kind())

    def messages(self) -> list[str]:
        return list(self._by_kind().values())

    def warn(self) -> None:
        """Of each kind once, however often it is called."""
        for kind, message in self._by_kind().items():
            if kind not in self._given:
                self._given.add(kind)
                logger.warning("%s", message)

    def follow(self, part: Notices, rows: int, is_last: bool = False) -> None:
        """Add the next `rows` of data that may never end, and warn as soon as there is enough to judge by."""
        self.rows += rows
        for key, tally in part.tallies.items():
            self.tallies[key].absorb(tally)
        for kind, finding in part.findings.items():
            self.finding(kind).absorb(finding)
        if is_last or self.rows >= _ROWS_TO_JUDGE_BY:
            self.warn()

    def _by_kind(self) -> dict[object, str]:
        messages: dict[object, str] = {
            (fault, wording): wording.format(
                fault=fault, count=each.count, rows=self.rows, first=each.places[0], places="; ".join(each.places[:3])
            )
            for (fault, wording), each in self.tallies.items()
        }
        return messages | {kind: message for kind, each in self.findings.items() if (message := each.message())}

    @contextmanager
    def gathering(self) -> Iterator[None]:
        """Takes what `noticing` is given meanwhile, so that data handled in chunks gets each warning once."""
        token = _gatherer.set(self)
        try:
            yield
        finally:
            _gatherer.reset(token)


_gatherer: ContextVar[Notices | None] = ContextVar("gatherer", default=None)


@contextmanager
def noticing(rows: int) -> Iterator[Notices]:
    """For the faults of so many rows. Warns at the end, unless they are being gathered."""
    notices = _gatherer.get() or Notices()
    notices.rows += rows
    yield notices
    if notices is not _gatherer.get():
        notices.warn()


@contextmanager
def recording(of: logging.Logger = logger) -> Iterator[list[logging.LogRecord]]:
    """Keeps what this thread logs meanwhile, in place of showing it."""
    records: list[logging.LogRecord] = []
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread:
            return True
        records.append(record)
        return False

    of.filters.insert(0, keep)
    try:
        yield records
    finally:
        of.removeFilter(keep)


def report_truncation(truncated: int, total: int, name: str) -> None:
    if truncated:
        logger.warning(
            "%d of %d %s texts are longer than the input limit and were cut. "
            "Train with a higher --max-length (max_length=) if the model takes more. "
            "A classifier that is trained with --windows reads them whole.",
            *(truncated, total, name),
        )
