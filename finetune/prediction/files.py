"""Writes predictions beside the columns of their input."""

import csv
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.digest import plain
from finetune.errors import FinetuneError
from finetune.files.destinations import writing_file
from finetune.reading.column_profiles import is_number
from finetune.schema import Record, Row

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")


@contextmanager
def writing_output(path: Path, overwrite: bool) -> Iterator[Path]:
    """The file appears only when it is whole."""
    with writing_file(path, "--output") as file:
        _refuse_taken(path, overwrite)
        yield file


def check_output(path: Path, overwrite: bool) -> None:
    """For `write_predictions`."""
    if path.suffix.lower() in _OTHER_FORMATS:
        raise FinetuneError(f"--output cannot be a {path.suffix} file. End its name with .csv, .tsv or .jsonl.")
    _refuse_taken(path, overwrite)


def _refuse_taken(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise FinetuneError(f"{path} is not a plain file. Give --output a file's name, or leave it out to print.")
    if os.path.lexists(path) and not overwrite:
        raise FinetuneError(f"{path} exists already. Pass --overwrite to replace it, or choose another --output.")


def write_predictions(predictions: Iterable[tuple[Row, Record]], path: Path, overwrite: bool) -> int:
    """Takes each row with its record."""
    check_output(path, overwrite)
    with writing_output(path, overwrite) as file:
        count, columns = _write_lines(predictions, file)
        if delimiter := _DELIMITERS.get(path.suffix.lower()):
            _as_table(file, columns, delimiter).replace(file)
    return count


def add_details(path: Path, details: Iterable[Row]) -> None:
    """To each line of JSON. A task that knows none gives none."""
    fuller, each = path.with_name(f"{path.name}.fuller"), iter(details)
    with (
        path.open(encoding="utf-8", newline="\n") as lines,
        fuller.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file,
    ):
        for line in lines:
            file.write(json.dumps(json.loads(line) | next(each, {}), ensure_ascii=False, default=plain) + "\n")
    fuller.replace(path)


def _write_lines(predictions: Iterable[tuple[Row, Record]], path: Path) -> tuple[int, list[str]]:
    """Not all records have the same keys, so a table's columns are known only at the end."""
    columns: Row = {}
    count = 0
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for given, record in predictions:
            row = dict(given["cells"])
            for key, value in record.items():
                while key in row:
                    key = f"predicted_{key}"
                row[key] = value
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            columns |= row
            count += 1
    return count, list(columns)


def _as_table(lines: Path, columns: list[str], delimiter: str) -> Path:
    table = lines.with_name("table")
    # Without a byte-order mark, Excel does not read UTF-8.
    with (
        lines.open(encoding="utf-8", newline="\n") as source,
        table.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(name)) for name in columns] for row in map(json.loads, source))
    return table


def _cell(value: object) -> str:
    """A text that a spreadsheet would run as a formula gets the apostrophe that keeps it text."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@＝＋－＠"))
    return f"'{value}" if is_formula and not is_number(value) else value
