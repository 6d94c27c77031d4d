"""Reads a CSV, TSV or JSON Lines file into rows with named columns."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.data.delimited import NO_DELIMITER, Record, split_csv, split_literally, split_tsv
from finetune.data.delimiters import find_delimiter, parse_delimiter
from finetune.data.headers import refuse_title, starts_with_header
from finetune.data.json_lines import looks_like_json, parse_json_lines
from finetune.data.text_files import read_text
from finetune.errors import FinetuneError

logger = logging.getLogger("finetune")

_DELIMITER_BY_SUFFIX = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_EXCEL_DELIMITER_LINE = re.compile(r'sep=([^"\n])\n')


@dataclass(frozen=True)
class Table:
    path: str
    columns: list[str]
    rows: list[dict[str, Any]]  # every row has every column; a key that a JSON object lacks is None
    lines: list[int]  # the line on which each row starts, from 1
    has_header: bool


def read_table(
    path: str | os.PathLike,
    *,
    header: bool | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    known_columns: Sequence[str] = (),
) -> Table:
    """Read a file, judging from its content whatever is left as None.

    Delimited values stay strings, and columns with no header are named "1", "2" and so on.
    A first row that holds one of `known_columns` is a header.
    """
    path = os.fspath(path)
    text = read_text(path, encoding)
    suffix = Path(path).suffix.lower()
    expected = _DELIMITER_BY_SUFFIX.get(suffix)
    if looks_like_json(text) and (delimiter is None or expected is None):
        return _json_table(text, path)

    if declared := _EXCEL_DELIMITER_LINE.match(text):
        delimiter = delimiter or declared[1]
        text = "\n" + text[declared.end() :]
    delimiter = find_delimiter(text, expected, known_columns) if delimiter is None else parse_delimiter(delimiter)
    if suffix in _JSON_SUFFIXES and (delimiter == NO_DELIMITER or text.lstrip().startswith(("{", "["))):
        return _json_table(text, path)

    plain_text = delimiter == NO_DELIMITER and expected is None
    if plain_text:
        records = split_literally(text, delimiter)
    elif delimiter in "\t|" or (delimiter == NO_DELIMITER and expected == "\t"):
        records = split_tsv(text, delimiter)
    else:
        records = split_csv(text, delimiter, path)

    records = _without_blank_lines(records)
    if not records:
        raise FinetuneError(f"{path} has no rows. Check that it was saved or exported in full.")
    if header is None:
        refuse_title(records, path)
        header = starts_with_header(records, known_columns, path, plain_text=plain_text)
    return _delimited_table(records, delimiter, path, has_header=header)


def _json_table(text: str, path: str) -> Table:
    objects = parse_json_lines(text, path)
    absent = dict.fromkeys(key for row in objects.values() for key in row)
    return Table(path, list(absent), [absent | row for row in objects.values()], list(objects), has_header=True)


def _delimited_table(records: list[Record], delimiter: str, path: str, *, has_header: bool) -> Table:
    records = _without_trailing_empty_columns(records)
    _refuse_ragged_rows(records, delimiter, path)
    first = records[0]
    columns = _column_names(first.fields if has_header else [""] * len(first.fields), path)
    if has_header:
        records = _rows_below_header(records, path)
    rows = [dict(zip(columns, record.fields, strict=True)) for record in records]
    return Table(path, columns, rows, [record.line for record in records], has_header)


def _is_empty(record: Record) -> bool:
    return not any(map(str.strip, record.fields))


def _without_blank_lines(records: list[Record]) -> list[Record]:
    """Inside a one-column table a blank line is the only way to write an empty row, so there it stays."""
    filled = [index for index, record in enumerate(records) if not _is_empty(record)]
    if not filled:
        return []
    width = len(records[filled[0]].fields)
    if width == 1:
        last = max(index for index, record in enumerate(records) if not record.blank)
        return [replace(record, fields=[""]) if record.blank else record for record in records[filled[0] : last + 1]]
    # Spreadsheets leave rows of bare delimiters around the data.
    inner = (record for record in records[filled[0] : filled[-1] + 1] if not record.blank)
    return [replace(record, fields=[""] * width) if _is_empty(record) else record for record in inner]


def _without_trailing_empty_columns(records: list[Record]) -> list[Record]:
    used = max(_used_width(record.fields) for record in records)
    # Unless the rows are alike, an extra empty field may be a missing value pushed along by an unquoted delimiter.
    widths = {len(record.fields) for record in records[1:]} or {len(records[0].fields)}
    if len(widths) > 1 or max(*widths, len(records[0].fields)) == used:
        return records
    return [replace(record, fields=record.fields[:used]) for record in records]


def _used_width(fields: list[str]) -> int:
    width = len(fields)
    while width and not fields[width - 1].strip():
        width -= 1
    return width


def _refuse_ragged_rows(records: list[Record], delimiter: str, path: str) -> None:
    first = records[0]
    for record in records:
        if len(record.fields) != len(first.fields):
            found = len(record.fields)
            raise FinetuneError(
                f"{path}, line {record.line}: {found} field{'s' * (found != 1)}, but line {first.line} has "
                f"{len(first.fields)}. Give every row the same fields, put quotes around any that holds {delimiter!r} "
                "or a line break, and remove titles and notes; if the delimiter is wrong, pass --delimiter."
            )


def _column_names(fields: list[str], path: str) -> list[str]:
    names: dict[str, None] = {}
    for number, field in enumerate(fields, start=1):
        name = field.strip() or str(number)
        while name in names:
            name = f"{name} ({number})"
            logger.warning("%s: column %d repeats a name, so it is called %r.", path, number, name)
        names[name] = None
    return list(names)


def _rows_below_header(records: list[Record], path: str) -> list[Record]:
    header, *rows = records
    if len(header.fields) > 1 and (repeats := [row.line for row in rows if row.fields == header.fields]):
        logger.warning("%s, line %d repeats the header and is left out (%d in all).", path, repeats[0], len(repeats))
        rows = [row for row in rows if row.fields != header.fields]
    if not rows:
        raise FinetuneError(f"{path} has a header but no rows. If line {header.line} is data, pass --no-header.")
    named = _used_width(header.fields)
    if spilled := [row.line for row in rows if _used_width(row.fields) > named]:
        logger.warning(
            "%s, line %d has values to the right of the named columns (%d in all). Check for a text split in two.",
            path,
            spilled[0],
            len(spilled),
        )
    return rows
