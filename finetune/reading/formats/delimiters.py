"""Finds the character that separates a file's fields."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise, product

from finetune.errors import FinetuneError
from finetune.reading.formats.delimited import NO_DELIMITER, Record, UnclosedQuote, split_records
from finetune.reading.formats.headers import is_column_name

_SAMPLE_SIZE = 200
# In order of preference: a semicolon file may well have a decimal comma on every line.
_CANDIDATES = "\t;,|"
_THOUSANDS = re.compile(r"\d{3}\b")
DELIMITER_NAMES = {",": "comma", ";": "semicolon", "\t": "tab", "|": "bar", " ": "space"}
_SPELLED_OUT = {name: mark for mark, name in DELIMITER_NAMES.items()} | {"\\t": "\t", "pipe": "|"}


def parse_delimiter(option: str) -> str:
    delimiter = _SPELLED_OUT.get(option.lower(), option)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise FinetuneError(
            f"--delimiter must be one character, or comma, semicolon, tab, bar or space; got {option!r}."
        )
    return delimiter


def find_delimiter(lines: Callable[[], Iterable[str]], expected: str | None, known_columns: Sequence[str]) -> str:
    """The delimiter that fits best, or NO_DELIMITER for one column. `expected` is what the extension suggests."""
    first_line = next(filter(str.strip, lines()), "")
    if is_column_name(first_line.strip('" '), known_columns, whole_line=True):
        return NO_DELIMITER
    fits: dict[tuple[str, str], tuple[bool, float, bool]] = {}
    for quote, delimiter in product("\"'", _CANDIDATES):
        records, sound_quoting = _first_records(lines, delimiter, quote)
        if not records or (quote == "'" and not (sound_quoting and any(record.quoted for record in records))):
            continue
        widths = Counter(len(record.fields) for record in records if len(record.fields) > 1)
        regularity = max(widths.values(), default=0) / len(records)
        named = _has_names(records, known_columns)
        if _separates_fields(records, delimiter, named=named, regular=regularity >= 0.8, expected=expected):
            fits[delimiter, quote] = (named, regularity, sound_quoting or delimiter == "\t")
    return max(fits, key=fits.__getitem__, default=(NO_DELIMITER,))[0]


def _first_records(lines: Callable[[], Iterable[str]], delimiter: str, quote: str | None) -> tuple[list[Record], bool]:
    """Those that are not blank, and whether their quoting is sound with this delimiter."""
    filled = (record for record in split_records(lines(), delimiter, quote) if not record.blank)
    try:
        records = list(islice(filled, _SAMPLE_SIZE))
    except UnclosedQuote:
        return _first_records(lines, delimiter, None)[0], False
    return records, not any(record.stray_quote for record in records)


def _has_names(records: Sequence[Record], known_columns: Sequence[str]) -> bool:
    """In the first record, or two of them in one that may lie below a title."""
    counts = [sum(is_column_name(field, known_columns) for field in record.fields[:100]) for record in records[:10]]
    return (len(records[0].fields) > 1 and counts[0] > 0) or max(counts) > 1


def _separates_fields(
    records: Sequence[Record], delimiter: str, *, named: bool, regular: bool, expected: str | None
) -> bool:
    """Whether the character is a delimiter here, and not just punctuation in a column of texts."""
    if delimiter == expected and (named or regular or not _is_prose(records[0])):
        return True
    if named or delimiter not in ",;":
        return sum(len(record.fields) > 1 for record in records) > len(records) / 2
    return sum(not _is_prose(record) for record in records) > len(records) / 2


def _is_prose(record: Record) -> bool:
    """In running text a comma or semicolon comes before a space, ends the line or groups thousands."""
    return all(
        not after or after[0].isspace() or (before[-1:].isdigit() and _THOUSANDS.match(after))
        for before, after in pairwise(record.fields)
    )
