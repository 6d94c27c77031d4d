"""Reads the files of language models: lines of text, sources with their targets, and chats."""

import re
from collections.abc import Iterator, Sequence
from typing import ClassVar

from finetune.notices import logger
from finetune.reading.column_names import canonical
from finetune.reading.column_profiles import count_words
from finetune.reading.earlier import is_earlier
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading, Sample, Stream, group_column
from finetune.schema import Json, Row
from finetune.tasks.shared.language.columns import (
    SOURCE_NAMES,
    TARGET_NAMES,
    chat_sign,
    choose_columns,
    holds_free_text,
)
from finetune.tasks.shared.language.rows import language_rows, pair_rows

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".json", ".jsonl", ".ndjson"}
_NAME = re.compile(r"(\w+( \w+)?)?")


class LanguageReader(Reader):
    """Rows of `origin` and either `messages` or `source` (and `target`)."""

    needs_target: ClassVar[bool | None]
    """None leaves it to the file."""
    needs_rejected: ClassVar[bool] = False
    """Whether the rows of a preference file are whole pairs instead."""

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        with_target = self.needs_target if labelled else False
        if known and with_target is None:
            with_target = {"pairs": True, "text": False}.get(known["form"])
        if not with_target and _holds_lines(data, known):
            data.format, data.columns = "plain text", []
            return _lines(data, labelled), {"form": "text", "source": [], "target": None}

        # A header is known by these. Naming `answer` would have Prodigy's verdicts read as a plain column.
        usual = [name for name in (*SOURCE_NAMES, *TARGET_NAMES) if name != "answer"]
        usual = [] if data.texts and data.has_structure else usual
        table = data.table(*known.get("source", ()), known.get("target"), *usual)
        columns = choose_columns(table, data.settings, known, with_target)
        if not labelled:
            columns = columns._replace(marks=())
        form = "chat" if columns.chats else "pairs" if columns.target else "text"
        decided: Json = {"form": form, "source": list(columns.source), "target": columns.target}
        decided |= {key: value for key in ("rejected", "system", "tools") if (value := getattr(columns, key))}
        decided |= {"marks": list(columns.marks)} if columns.marks else {}
        group = group_column(table, data.settings, known)
        if self.needs_rejected:
            return pair_rows(table, columns, group), decided
        if labelled and columns.rejected and self.needs_target is not False:
            logger.warning(
                "%s holds preference pairs. Only the chosen answers (%r) are learnt and scored; the model is not "
                "taught to avoid the rejected ones (%r). For that, train a decoder with --task preference.",
                *(table.path, columns.target, columns.rejected),
            )
        return language_rows(table, columns, group, labelled), decided

    def has_precedence_on(self, sample: Sample) -> bool:
        """Lists of messages are no labels, and two answers no pair to classify."""
        return not is_earlier() and chat_sign(sample.table, sample.settings) is not None

    def text_columns(self, decided: Json) -> Sequence[str]:
        return decided["source"]

    def describe(self, reading: Reading) -> str:
        form, source, target = (reading.decided[key] for key in ("form", "source", "target"))
        if not source and not target:
            return "each line that is not blank is a text"
        named = f"{'chat' if form == 'chat' else 'text'} {' and '.join(map(repr, source))}"
        named = named if source else "the prompt is the start that both answers share"
        if self.needs_rejected:
            return f"{named}, chosen {target!r}, rejected {reading.decided['rejected']!r}"
        return named + (f", target {target!r}" if target else "")


def row_of_prompt(text: str, form: str) -> Row:
    if form == "chat":
        return {"messages": [{"role": "user", "content": text}]}
    return {"prompt" if form == "pairs" else "text": text}


def _holds_lines(data: Input, known: Json) -> bool:
    """Whether a file is plain text, whose commas and quotes mean nothing."""
    if not data.texts or data.suffix in _TABLE_SUFFIXES:
        return False
    start, settings = data.texts[0].start.lstrip(), data.settings
    if start.startswith(("{", "[{", "[\n")) and data.has_structure:
        return False
    if settings.text_column or settings.label_column or settings.delimiter or settings.header:
        return False
    first, trained = start.partition("\n")[0], known.get("source")
    fields = [field.strip('"') for field in re.split("[,;|\t]", first)]
    names = (*SOURCE_NAMES, *TARGET_NAMES)
    if len(fields) > 1 and all(map(_NAME.fullmatch, fields)) and any(canonical(field) in names for field in fields):
        return False
    return not trained or ("\t" not in first and trained[0] not in fields)


def _lines(data: Input, labelled: bool) -> Iterator[Row]:
    for file in data.texts:
        for number, line in enumerate(file.lines(), 1):
            if line.strip() or not labelled:
                row: Row = {"source": line, "origin": f"{file.name}, line {number}"}
                yield row if labelled else row | {"cells": {"input": line}}


def is_plain_text(sample: Sample) -> bool:
    """Whether the data is prose, with nothing that could be a label."""
    data, table = sample.data, sample.table
    if table is None or len(table.columns) > 1 or sample.settings.label_column:
        return False
    if data.has_structure:  # in a CSV, one column may mean a wrong delimiter
        return table.columns == ["text"]
    if not _holds_lines(data, {}) or "\t" in data.texts[0].start:
        return False
    lines = list(filter(str.strip, data.texts[0].first_lines))
    return sum(map(count_words, lines)) >= 6 * len(lines) and holds_free_text(table, table.columns[0])


def reason_to_write(sample: Sample, architecture: str) -> str | None:
    """If the file pairs texts with texts to write, and has no column that could be a label."""
    table, settings = sample.table, sample.settings
    if table is None or len(table.columns) < 2:
        return None
    columns = choose_columns(table, settings, {}, with_target=True)
    source, target = columns.source, columns.target
    if columns.chats or columns.rejected:  # `chat_sign` has judged these
        return None
    if columns.marks and canonical(str(target)) == "completion" and not settings.text_column:
        return (model := sample.suits(architecture)) and f"its completions are marked as good or bad and {model}"
    is_named = settings.label_column or canonical(source[0]) in SOURCE_NAMES
    if not is_named and table.profiles[source[0]].like_classes:  # a label before its text
        return None
    has_labels = any(name != target and name.casefold() in ("label", "labels", "score") for name in table.columns)
    if not settings.label_column and (has_labels or len(settings.text_column or ()) == 2):
        return None
    model = sample.suits(architecture) if target is not None and holds_free_text(table, target) else None
    return model and f"its targets are texts and {model}"
