"""Reads the files of language models: lines of text, sources with their targets, and chats."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.data.columns import find_columns
from finetune.data.json_lines import looks_like_json
from finetune.data.language_columns import SOURCE_NAMES, TARGET_NAMES, TextColumns, choose_columns, holds_chats
from finetune.data.tables import Table, read_table
from finetune.data.text_files import read_text
from finetune.errors import FinetuneError
from finetune.settings import ReadingSettings

logger = logging.getLogger("finetune")

Rows = list[dict[str, Any]]

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson"}


def read_language_file(
    path: str, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool, with_target: bool | None
) -> tuple[Rows, dict[str, Any]]:
    """Rows of `origin` and either `messages` or `source` (and `target`), with what was decided about the file.

    `with_target` says whether the task needs targets; None leaves it to the file.
    """
    if not labelled:
        with_target = False
    elif known and with_target is None:
        with_target = {"pairs": True, "text": False}.get(known["form"])
    if not with_target and holds_lines(path, settings, known):
        lines = enumerate(read_text(path, settings.encoding).split("\n"), 1)
        rows = [{"source": line, "origin": f"{path}, line {number}"} for number, line in lines if line.strip()]
        if not known:
            logger.info("Read %d rows from %s: each line that is not blank is a text.", len(rows), path)
        return rows, {"form": "text", "source": [], "target": None}

    table = open_language_table(path, settings, known)
    columns = choose_columns(table, settings, known, with_target)
    is_chat = columns.target is None and holds_chats(table, columns.source[0])
    rows = _rows(table, columns, is_chat, None if known else getattr(settings, "group_column", None))
    if labelled:
        rows = _complete(rows, path)
    if not known:
        target = f", target {columns.target!r}" if columns.target else ""
        source = " and ".join(map(repr, columns.source))
        logger.info("Read %d rows from %s: %s %s%s.", len(rows), path, "chat" if is_chat else "text", source, target)
    form = "chat" if is_chat else "pairs" if columns.target else "text"
    return rows, {"form": form, "source": list(columns.source), "target": columns.target}


def open_language_table(path: str, settings: ReadingSettings, known: Mapping[str, Any]) -> Table:
    names = (*(settings.text_column or ()), settings.label_column, *known.get("source", ()), known.get("target"))
    return read_table(
        path,
        header=settings.header,
        delimiter=settings.delimiter,
        encoding=settings.encoding,
        known_columns=[name for name in (*names, *SOURCE_NAMES, *TARGET_NAMES) if name and not name.isdigit()],
    )


def holds_lines(path: str, settings: ReadingSettings, known: Mapping[str, Any]) -> bool:
    """Whether a file is plain text, whose commas and quotes mean nothing."""
    if Path(path).suffix.lower() in _TABLE_SUFFIXES:
        return False
    text = read_text(path, settings.encoding).lstrip()
    if text.startswith(("{", "[{")) and looks_like_json(text):
        return False
    if not known:
        return not (settings.text_column or settings.label_column or settings.delimiter or settings.header)
    first = text.partition("\n")[0]
    if not known["source"]:
        return True
    return (settings.delimiter or "\t") not in first and known["source"][0] not in first.split(",")


def _rows(table: Table, columns: TextColumns, is_chat: bool, group: str | None) -> Rows:
    group = group and find_columns(table, text=columns.source, group=group, need_label=False).group
    rows = []
    for values, line in zip(table.rows, table.lines, strict=True):
        row: dict[str, Any] = {"origin": (origin := f"{table.path}, line {line}")}
        if is_chat:
            row |= {"messages": values[columns.source[0]], "tools": values.get("tools")}
        else:
            parts = (_text(values[name], name, origin) for name in columns.source)
            row["source"] = "\n\n".join(filter(str.strip, parts))
        if (name := columns.target) is not None:
            given = values[name] if isinstance(values[name], list) else [values[name]]
            targets = [text for each in given if (text := _text(each, name, origin)).strip()]
            row["target"] = targets[0] if len(targets) == 1 else targets
        if group:
            row["group"] = _text(values[group], group, origin).strip()
        rows.append(row)
    return rows


def _complete(rows: Rows, path: str) -> Rows:
    def is_complete(row: Mapping[str, Any]) -> bool:
        return all(row.get(key, True) for key in ("source", "target", "messages"))

    kept = list(filter(is_complete, rows))
    if not kept:
        raise FinetuneError(
            f"{path}: every row has an empty text. Choose other columns with --text-column and --label-column."
        )
    if len(kept) < len(rows):
        first = next(row["origin"] for row in rows if not is_complete(row))
        logger.warning("%s has an empty text and is skipped (%d in all).", first, len(rows) - len(kept))
    return kept


def _text(value: Any, column: str, origin: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict):
        raise FinetuneError(
            f"{origin}: {column!r} holds a list or an object, where a text is needed. "
            "Flatten it, or choose another column."
        )
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else json.dumps(value)
