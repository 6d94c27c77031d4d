"""Splits lines of delimited text into records.

The csv module is not used: its field limit is process-wide, and it cannot tell which fields were quoted.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from finetune.reading.formats import text_files

# A line holds no line feed, so with this delimiter each line is one field.
NO_DELIMITER = "\n"

_OPENING = {quote: re.compile(f" *+{quote}") for quote in "\"'"}
_INSIDE = {quote: re.compile(f"(?:[^{quote}]++|{quote}{quote})*+") for quote in "\"'"}
_SPACES = re.compile(" *+")


@dataclass(slots=True)
class Record:
    line: int
    fields: list[str]
    blank: bool = False
    quoted: bool = False
    # A quoted field holds a delimiter, a quote or a line break.
    needs_quotes: bool = False
    spans_lines: bool = False
    # A field opened with a quote but went on after the closing one, and was kept as typed.
    stray_quote: bool = False
    # A quote stood in an unquoted field, which no CSV writer produces.
    bare_quote: bool = False

    @property
    def is_empty(self) -> bool:
        return not any(map(str.strip, self.fields))


class UnclosedQuote(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def split_records(lines: Iterable[str], delimiter: str, quote: str | None) -> Iterator[Record]:
    """With no `quote`, each line is a record and quotes mean nothing."""
    numbered = enumerate(lines, start=1)
    for number, line in numbered:
        if quote and quote in line:
            yield _quoted_record(number, line, numbered, delimiter, quote)
        else:
            yield Record(number, line.split(delimiter), delimiter not in line and not line.strip())


def _quoted_record(number: int, line: str, rest: Iterator[tuple[int, str]], delimiter: str, quote: str) -> Record:
    record, position = Record(number, []), 0
    while True:
        is_quoted = False
        if opening := _OPENING[quote].match(line, position):
            parts, line, end = _up_to_closing_quote(number, line, opening.end(), rest, quote)
            end = _SPACES.match(line, end + 1).end()  # type: ignore[union-attr]
            is_quoted = end == len(line) or line[end] == delimiter
            if not is_quoted and len(parts) > 1:
                raise UnclosedQuote(number)
            record.stray_quote |= not is_quoted
        if is_quoted:
            field = "\n".join(parts).replace(quote * 2, quote)
            number += len(parts) - 1
            record.quoted = True
            record.spans_lines |= len(parts) > 1
            record.needs_quotes |= len(parts) > 1 or delimiter in field or quote in field
        else:
            end = found if (found := line.find(delimiter, position)) >= 0 else len(line)
            field = line[position:end]
            record.bare_quote |= quote in field
        record.fields.append(field)
        if end == len(line):
            return record
        position = end + 1


def _up_to_closing_quote(
    number: int, line: str, start: int, rest: Iterator[tuple[int, str]], quote: str
) -> tuple[list[str], str, int]:
    """The field's part of each line, the last of those lines, and the quote's position in it."""
    parts, size = [], 0
    while True:
        end = _INSIDE[quote].match(line, start).end()  # type: ignore[union-attr]
        parts.append(line[start:end])
        if end < len(line):
            return parts, line, end
        size += end - start + 1
        if size > text_files.LONGEST_RECORD or (following := next(rest, None)) is None:
            raise UnclosedQuote(number)
        line, start = following[1], 0
