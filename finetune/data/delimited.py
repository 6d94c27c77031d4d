"""Splits delimited text into records.

The csv module is not used: its field limit is process-wide, and it cannot tell which fields were quoted.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from finetune.errors import FinetuneError

logger = logging.getLogger("finetune")

# A line holds no line feed, so with this delimiter each line is one field.
NO_DELIMITER = "\n"

_QUOTED = re.compile(r' *+"((?:[^"]++|"")*+)" *+')
_OPENING_QUOTE = re.compile(r' *+"')


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    fields: list[str]
    blank: bool = False
    spans_lines: bool = False
    # A field opened with a quote but went on after the closing one, and was kept as typed.
    stray_quote: bool = False
    # A quote stood in an unquoted field, which no CSV writer produces.
    bare_quote: bool = False


class _UnclosedQuote(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def split_csv(text: str, delimiter: str, path: str) -> list[Record]:
    """Records of a file in which quotes enclose fields."""
    try:
        records = list(_quoted_records(text, delimiter))
    except _UnclosedQuote as error:
        raise FinetuneError(
            f"{path}, line {error.line}: a field opens with a quote that is never properly closed. "
            'Close it, and double any quote inside the field ("").'
        ) from None
    if strays := [record.line for record in records if record.stray_quote]:
        logger.warning(
            "%s, line %d: a field goes on after its closing quote, so it is kept as typed (%d in all).",
            path,
            strays[0],
            len(strays),
        )
    return records


def split_tsv(text: str, delimiter: str) -> list[Record]:
    """Records of a file in which a quote may be just a character: unquoted only if the whole file is quoted well."""
    literal = split_literally(text, delimiter)
    if '"' not in text:
        return literal
    try:
        quoted = list(_quoted_records(text, delimiter))
    except _UnclosedQuote:
        return literal
    if _first_ragged_line(literal) is not None:
        # If both readings are ragged, the one that gets further points at the real fault.
        return max(quoted, literal, key=lambda records: _first_ragged_line(records) or len(literal) + 1)
    if _first_ragged_line(quoted) is not None or any(record.spans_lines or record.stray_quote for record in quoted):
        return literal
    return literal if any(record.bare_quote for record in quoted) and '""' not in text else quoted


def split_literally(text: str, delimiter: str) -> list[Record]:
    """One record for each line; quotes mean nothing."""
    return [_literal_record(number, line, delimiter) for number, line in enumerate(text.split("\n"), start=1)]


def sample_records(text: str, delimiter: str, count: int) -> tuple[list[Record], bool]:
    """The first records that are not blank, and whether their quoting is sound with this delimiter."""
    try:
        records = list(islice((record for record in _quoted_records(text, delimiter) if not record.blank), count))
    except _UnclosedQuote:
        start = "\n".join(text.lstrip("\n").split("\n", count)[:count])
        return [record for record in split_literally(start, delimiter) if not record.blank], False
    return records, not any(record.stray_quote for record in records)


def _first_ragged_line(records: Sequence[Record]) -> int | None:
    filled = [record for record in records if not record.blank]
    return next((record.line for record in filled if len(record.fields) != len(filled[0].fields)), None)


def _literal_record(number: int, line: str, delimiter: str) -> Record:
    return Record(number, line.split(delimiter), blank=delimiter not in line and not line.strip())


def _quoted_records(text: str, delimiter: str) -> Iterator[Record]:
    field_end = re.compile(rf"[{re.escape(delimiter)}\n]|\Z")
    position, number = 0, 1
    while position < len(text):
        end = text.find("\n", position)
        end = len(text) if end < 0 else end
        line = text[position:end]
        if '"' in line:
            record, end = _quoted_record(text, position, number, field_end)
            yield record
            number += text.count("\n", position, end)
        else:
            yield _literal_record(number, line, delimiter)
        position, number = end + 1, number + 1


def _quoted_record(text: str, start: int, number: int, field_end: re.Pattern[str]) -> tuple[Record, int]:
    """The record that begins at `start`, and the position of its line end."""
    fields = []
    spans_lines = stray_quote = bare_quote = False
    position = start
    while True:
        quoted = _QUOTED.match(text, position)
        if quoted and field_end.match(text, quoted.end()):
            end = quoted.end()
            fields.append(quoted[1].replace('""', '"'))
            spans_lines |= "\n" in quoted[1]
        else:
            if _OPENING_QUOTE.match(text, position):
                if not quoted or "\n" in quoted[1]:
                    raise _UnclosedQuote(number + text.count("\n", start, position))
                stray_quote = True
            end = next(field_end.finditer(text, position)).start()
            fields.append(text[position:end])
            bare_quote |= '"' in fields[-1]
        if end == len(text) or text[end] == "\n":
            return Record(number, fields, spans_lines=spans_lines, stray_quote=stray_quote, bare_quote=bare_quote), end
        position = end + 1
