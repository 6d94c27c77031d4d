"""What a user names as data: files, a pattern, a folder, standard input, a hub name or an object."""

import glob
import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from finetune.errors import FinetuneError
from finetune.notices import logger, recording
from finetune.reading.column_names import folded, list_columns
from finetune.reading.earlier import is_earlier
from finetune.reading.formats import beir, hub, sheets, typed
from finetune.reading.formats.files import File
from finetune.reading.formats.folders import open_folder
from finetune.reading.formats.grids import Grid, grid_table
from finetune.reading.formats.json_files import JSON_SUFFIXES, json_table, looks_like_json
from finetune.reading.formats.text_files import TextFile, warn_of_guesses
from finetune.reading.formats.text_tables import text_table
from finetune.reading.layouts.adapting import adapted, tool_of
from finetune.reading.nested import with_nested_fields
from finetune.reading.storage import using_cache
from finetune.reading.tables import Entries, Table
from finetune.schema import Json
from finetune.settings.options import ReadingSettings

Part = TextFile | Grid | Table

STANDARD_INPUT = "-"


class Input:
    """`role` is train, dev or test, and chooses among the splits of a data set. Rows to predict are not `labelled`."""

    def __init__(self, given: object, settings: ReadingSettings, role: str = "train", labelled: bool = True) -> None:
        self.settings, self.role, self._labelled = settings, role, labelled
        if (names := names_in(given)) is None:
            self.name = f"the {type(given).__name__}"
            self._parts: list[Part] = [typed.object_table(given, self.name, role)]
        else:
            self.name = "standard input" if names[0] == STANDARD_INPUT else names[0]
            self.name += f" and {len(names) - 1} more" * (len(names) > 1)
            try:
                self._parts = [part for name in names for part in self._open(name, role)]
            except OSError as error:
                raise FinetuneError(f"{self.name:.200} cannot be read: {error.strerror}. Check the path.") from None
        if len(self._parts) > 1 and any(isinstance(each, Table) and each.format == beir.FORMAT for each in self._parts):
            raise FinetuneError(
                f"{self.name}: a folder in BEIR's layout cannot be read with other data. Give it alone."
            )
        texts = [part for part in self._parts if isinstance(part, TextFile)]
        warn_of_guesses(texts, settings.encoding)
        if len(self._parts) > 1:
            logger.info("%s: reading %d files as one.", self.name, len(self._parts))
        if settings.sheet is not None and role == "train" and not any(isinstance(part, Grid) for part in self._parts):
            raise FinetuneError(f"--sheet is for spreadsheets, and {self.name} is none. Leave it out.")
        self.texts = texts if len(texts) == len(self._parts) else []
        """Its files, if all of them are text."""
        self.encoding = ", ".join(dict.fromkeys(text.encoding for text in texts)) or None
        self.format: str | None = None
        self.columns: list[str] = []
        self.tool: Json = {}
        self.last_table: Table | None = None
        """With `format` and `columns`: how it was last read."""
        self._tables: dict[tuple[str, ...], tuple[Table, list[logging.LogRecord]]] = {}

    @property
    def suffix(self) -> str:
        return self.texts[0].suffix if self.texts else ""

    @property
    def has_structure(self) -> bool:
        """Whether it can only be a table, and not lines of text or words."""
        return not self.texts or self.suffix in JSON_SUFFIXES or looks_like_json(self.texts[0])

    def table(self, *known_columns: str | None) -> Table:
        """A first row that holds a column's name, as asked for or as known from training, is a header."""
        names = (*(self.settings.text_column or ()), self.settings.label_column, *known_columns)
        key = tuple(name for name in names if name and not name.isdigit())
        if key not in self._tables:
            with recording() as notices:  # to be shown also if the first call only tried whether this is a table
                named = (*key, *(self.settings.label_columns or ()), self.settings.group_column)
                table = with_nested_fields(self._joined(key), [str(each) for each in named if each])
                self._tables[key] = table, notices
        table, notices = self._tables[key]
        for notice in notices:
            logger.handle(notice)
        self.format, self.columns, self.tool, self.last_table = table.format, table.columns, table.tool, table
        return table

    def _open(self, name: str, role: str) -> list[Part]:
        if name == STANDARD_INPUT:
            return [self._part(File.copy_of(sys.stdin.buffer, "standard input"))]
        if beir.beir_folder(name):
            plain = ReadingSettings(encoding=self.settings.encoding)
            return [beir.beir_table(name, role, lambda path: Input(path, plain, labelled=False).table())]
        if hub.is_saved_data_set(name) or hub.is_hub_name(name):
            return [hub.data_set_table(name, role)]
        if Path(name).is_dir():
            found = open_folder(name, self.settings.encoding)
            return [found] if isinstance(found, Table) else list(map(self._part, found))
        if Path(name).is_fifo():
            with Path(name).open("rb") as pipe:
                return [self._part(File.copy_of(pipe, name))]
        if found_split := _file_and_split(name):
            path, split = found_split
            text = self._part(File(path))
            if not (isinstance(text, TextFile) and looks_like_json(text)):
                sheet = f", and pass --sheet {split!r}" * isinstance(text, Grid)
                raise FinetuneError(f"{path} has no splits. Leave out :{split}{sheet}.")
            warn_of_guesses([text], self.settings.encoding)
            return [json_table(text, self.settings.header, role, split)]
        return [self._part(File(path)) for path in _matches(name) or [name]]

    def _part(self, file: File) -> Part:
        if file.suffix == ".ann" and Path(file.name).with_suffix(".txt").exists() and not is_earlier():
            raise FinetuneError(f"{file.name} is one of brat's files. Give its folder, {Path(file.name).parent}.")
        if typed.is_parquet(file):
            return typed.parquet_table(file)
        if sheets.is_workbook(file):
            return sheets.sheet_grid(file, self.settings.sheet)
        text = TextFile(file, self.settings.encoding)
        text.refuse_empty()
        return text

    def _table_of(self, part: Part, known_columns: Sequence[str]) -> Table:
        if isinstance(part, TextFile):
            part = text_table(part, self.settings, known_columns, self.role)
        elif isinstance(part, Grid):
            part = grid_table(part, self.settings.header, known_columns)
        _refuse_empty(part)
        return part

    def _joined(self, known_columns: Sequence[str]) -> Table:
        first = self._table_of(self._parts[0], known_columns)
        if first.format == beir.FORMAT:
            return first
        if len(self._parts) == 1:
            return adapted(first, known_columns, self._labelled)
        parts = [first, *(self._table_of(part, [*known_columns, *first.columns]) for part in self._parts[1:])]
        if (tool := tool_of(first)) and all(each.columns == first.columns or tool_of(each) is tool for each in parts):
            # Each person's answers may be in a file of their own.
            whole = Table.of_objects(self.name, lambda: (row for each in parts for row in each.entries()), first.format)
            return adapted(whole, known_columns, self._labelled)
        first, *_ = tables = [adapted(each, known_columns, self._labelled) for each in parts]
        renamings = [_renaming(table, first) for table in tables]
        absent = dict.fromkeys(name for renaming in renamings for name in renaming.values())

        def entries() -> Entries:
            for table, renaming in zip(tables, renamings, strict=True):
                for place, row in table.entries():
                    yield place, absent | {renaming.get(name, name): value for name, value in row.items()}

        formats = ", ".join(dict.fromkeys(table.format for table in tables))
        return Table(self.name, list(absent), entries, formats, first.has_header, first.tool)


def names_in(given: object) -> list[str] | None:
    """The paths or hub names that were given; None for an object that holds the rows itself."""
    items = given if isinstance(given, list | tuple) and given else [given]
    names = [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]
    return names if len(names) == len(items) else None


def is_pipe(name: str) -> bool:
    return name == STANDARD_INPUT or Path(name).is_fifo()


def could_exist(name: str) -> bool:
    """A quick check, before the slow start of a run."""
    try:
        is_local = Path(name).exists() or _matches(name) or _file_and_split(name) or beir.beir_folder(name)
        return bool(is_local) or hub.is_saved_data_set(name) or hub.is_hub_name(name)
    except OSError:
        return False


def absolute(name: str) -> str:
    """The same data from any working directory."""
    if hub.is_hub_name(name):
        return name
    return str(Path(glob.escape(str(Path.cwd())), name) if _matches(name) else Path(name).absolute())


def file_of(data: object, role: str) -> str:
    """Rows that a program passed, as JSON Lines in the cache, which a resumed run and other processes can open."""
    table, hasher = typed.object_table(data, f"the {type(data).__name__}", role), hashlib.blake2b(digest_size=8)
    _refuse_empty(table)
    with using_cache("copies") as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        written = Path(scratch, "rows")
        with written.open("wb") as file:
            for _, cells in table.entries():
                row = cells if table.has_header else list(cells.values())
                line = json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"
                hasher.update(line)
                file.write(line)
        path = written.replace(folder / f"{role}-{hasher.hexdigest()}.jsonl")
    logger.info("So that the run can resume, %s for %s= is copied to %s.", table.path, role, path)
    return str(path)


def _file_and_split(name: str) -> tuple[str, str] | None:
    path, _, split = name.rpartition(":")
    return (path, split) if path and Path(path).is_file() and not Path(name).exists() else None


def _matches(pattern: str) -> list[str]:
    if Path(pattern).exists():
        return []
    found = glob.glob(pattern, recursive=True)  # noqa: PTH207 (pathlib takes no absolute pattern)
    return sorted(path for path in found if Path(path).is_file())


def _refuse_empty(table: Table) -> None:
    if not table.columns or next(table.entries(), None) is None:
        raise FinetuneError(f"{table.path} has no rows. Check that it was saved or exported in full.")


def _renaming(table: Table, first: Table) -> dict[str, str]:
    """The first file's name for each column of another."""
    if not table.has_header and len(table.columns) == len(first.columns):
        return dict(zip(table.columns, first.columns, strict=True))
    spellings = {folded(name): name for name in first.columns}
    renaming = {name: name if name in first.columns else spellings.get(folded(name), name) for name in table.columns}
    own, wanted = set(renaming.values()), set(first.columns)
    # A key that few JSON objects have may be missing from a whole file.
    may_differ = table.format.startswith("JSON") and first.format.startswith("JSON") and bool(own & wanted)
    if own != wanted and not may_differ:
        raise FinetuneError(
            f"{table.path} has the columns {list_columns(table.columns)}, but {first.path} has "
            f"{list_columns(first.columns)}. Files that are read as one need the same columns. Rename or add some."
        )
    return renaming
