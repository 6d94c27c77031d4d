"""Finds the character that separates a file's fields."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from finetune.data.delimited import NO_DELIMITER, Record, sample_records
from finetune.data.headers import is_column_name
from finetune.errors import FinetuneError

_SAMPLE_SIZE = 200
# In order of preference: a semicolon file may well have a decimal comma on every line.
_CANDIDATES = "\t;,|"
_THOUSANDS = re.compile(r"\d{3}\b")
_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "bar": "|", "pipe": "|"}


def parse_delimiter(option: str) -> str:
    delimiter = _SPELLED_OUT.get(option.lower(), option)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise FinetuneError(f"--delimiter must be one character, or comma, semicolon, tab or bar; got {option!r}.")
    return delimiter


def find_delimiter(text: str, expected: str | None, known_columns: Sequence[str]) -> str:
    """The delimiter that fits best, or NO_DELIMITER for one column. `expected` is what the extension suggests."""
    if is_column_name(text.lstrip().partition("\n")[0].strip('" '), known_columns, whole_line=True):
        return NO_DELIMITER
    fits = {}
    for delimiter in _CANDIDATES:
        records, sound_quoting = sample_records(text, delimiter, _SAMPLE_SIZE)
        if not records:
            continue
        widths = Counter(len(record.fields) for record in records if len(record.fields) > 1)
        regularity = max(widths.values(), default=0) / len(records)
        first = records[0].fields
        named = len(first) > 1 and any(is_column_name(field, known_columns) for field in first)
        if _separates_fields(records, delimiter, named=named, regular=regularity >= 0.8, expected=expected):
            fits[delimiter] = (named, regularity, sound_quoting or delimiter == "\t")
    return max(fits, key=fits.__getitem__, default=NO_DELIMITER)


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
