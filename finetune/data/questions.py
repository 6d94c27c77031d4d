"""Reads questions about contexts: SQuAD's JSON, a JSON list, JSON Lines or a table."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from finetune.data.answers import parse_answers, parse_cell
from finetune.data.column_guessing import list_columns
from finetune.data.column_names import folded
from finetune.data.tables import read_table
from finetune.data.text_files import read_text
from finetune.errors import FinetuneError
from finetune.settings import ReadingSettings

Row = dict[str, Any]

_USUAL_NAMES = {
    "question": ("question", "query"),
    "context": ("context", "passage", "paragraph", "document", "text"),
    "answers": ("answers", "answers.text", "answer", "answer_text"),
    "starts": ("answers.answer_start", "answer_start"),
    "group": ("title", "article"),
    "id": ("id",),
}
_REMEDY = "Name the question's and the context's with --text-column, and the answers' with --label-column."
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_DOCUMENT_OPENING = re.compile(r'\s*(?:\[\s*\{|\{\s*(?:"version"\s*:\s*[^,]{1,40},\s*)?"data"\s*:\s*\[|\{\s*\n)')


def read_questions(
    path: str, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool
) -> tuple[list[Row], dict[str, Any]]:
    """Rows of `question`, `context`, `origin` and perhaps `answers`, `group` and `id`; and their columns."""
    entries = _document_entries(read_text(path, settings.encoding), path)
    if entries is None:
        chosen = (*(settings.text_column or ()), settings.label_column, *known.values())
        table = read_table(
            path,
            header=settings.header,
            delimiter=settings.delimiter,
            encoding=settings.encoding,
            known_columns=["question", "context", *(name for name in chosen if name and not name.isdigit())],
        )
        entries = [(f"{path}, line {line}", row) for line, row in zip(table.lines, table.rows, strict=True)]
    if not entries:
        raise FinetuneError(f"{path} holds no questions. Check that it was saved or exported in full.")
    names = list(dict.fromkeys(name for _, entry in entries for name in entry))
    columns = _find_columns(path, names, settings, known, labelled)
    rows = []
    for origin, entry in entries:
        try:
            rows.append(_row(entry, columns, labelled) | {"origin": origin})
        except ValueError as error:
            raise FinetuneError(f"{origin}: {error}.") from None
    return rows, columns


def _document_entries(text: str, path: str) -> list[tuple[str, Row]] | None:
    """The questions of a file that is one JSON document, each with its place. None for any other file."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or not _DOCUMENT_OPENING.match(text):
            return None
        raise FinetuneError(
            f"{path}, line {error.lineno}: not valid JSON at character {error.colno} ({error.msg}). "
            "Check that the file was saved or exported in full."
        ) from None
    if isinstance(document, dict) and "data" not in document:
        return [(f"{path}, line 1", document)]
    entries: list[tuple[str, Row]] = []
    for number, item in _objects(document if isinstance(document, dict) else {"data": document}, "data", path):
        if "paragraphs" in item:
            entries += _article_entries(item, number, path)
        else:
            entries.append((f"{path}, question {number}", item))
    return entries


def _article_entries(article: Row, number: int, path: str) -> Iterator[tuple[str, Row]]:
    title = article.get("title") or f"article {number}"
    for paragraph_number, paragraph in _objects(article, "paragraphs", f"{path}, article {number}"):
        place = f"{path}, article {number}, paragraph {paragraph_number}"
        for question_number, question in _objects(paragraph, "qas", place):
            entry = question | {"context": paragraph.get("context"), "title": title}
            yield f"{place}, question {question_number}", entry


def _objects(parent: Row, key: str, place: str) -> Iterator[tuple[int, Row]]:
    items = parent.get(key)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise FinetuneError(f"{place}: {key!r} is not a list of objects. Follow SQuAD's layout, or write JSON Lines.")
    return enumerate(items, start=1)


def _find_columns(
    path: str, names: Sequence[str], settings: ReadingSettings, known: Mapping[str, Any], labelled: bool
) -> dict[str, Any]:
    """Each column is the one asked for, else the one that training used, else one of a usual name."""
    by_name = {folded(name): name for name in names}
    if settings.text_column and len(settings.text_column) != 2:
        raise FinetuneError("For the task qa, --text-column takes two columns: the question's, then the context's.")
    asked = dict(zip(("question", "context"), settings.text_column or (), strict=False))
    if labelled and settings.label_column:
        asked["answers"] = settings.label_column
    if not known and (group := getattr(settings, "group_column", None)):
        asked["group"] = group

    columns: dict[str, Any] = {}
    numbered = {str(number): name for number, name in enumerate(names, start=1)} | by_name
    for role, choice in asked.items():
        if folded(choice) not in numbered:
            raise FinetuneError(f"{path} has no column {choice!r}. Choose among {list_columns(names)}.")
        columns[role] = numbered[folded(choice)]
    for role, usual in _USUAL_NAMES.items():
        found = (by_name.get(folded(name)) for name in (known.get(role), *usual) if name)
        columns.setdefault(role, next((name for name in found if name and name not in columns.values()), None))
    for role in ("question", "context", "answers") if labelled else ("question", "context"):
        if columns[role] is None:
            raise FinetuneError(f"{path} has no column for the {role} among {list_columns(names)}. {_REMEDY}")
    return columns


def _row(entry: Row, columns: Mapping[str, Any], labelled: bool) -> Row:
    row: Row = {role: _text(entry.get(columns[role]), role, labelled) for role in ("question", "context")}
    row |= {role: entry[columns[role]] for role in ("id", "group") if entry.get(columns[role]) not in (None, "")}
    if not labelled:
        return row
    if str(entry.get("is_impossible")).lower() in ("true", "1"):
        return row | {"answers": []}
    if entry.get(columns["answers"]) is None:
        raise ValueError(f"{columns['answers']!r} is missing. Add it; [] marks a question that has no answer")
    answers = parse_answers(
        parse_cell(entry[columns["answers"]], row["context"]), parse_cell(entry.get(columns["starts"]), "")
    )
    return row | {"answers": [{"text": _whole(text), "answer_start": start} for text, start in answers]}


def _text(value: Any, role: str, required: bool) -> str:
    if not isinstance(value, str | None):
        raise ValueError(f"the {role} is {value!r:.80}, not a text. Write it as one string")
    if required and not (value or "").strip():
        raise ValueError(f"the {role} is empty. Fill it in, or remove the question")
    return _whole(value or "")


def _whole(text: str) -> str:
    """JSON can hold half of an emoji, which tokenizers refuse. Its replacement keeps the offsets."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)
