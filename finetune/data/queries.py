"""Reads queries with their candidates and relevances."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from finetune.data.column_guessing import ColumnGuesser, list_columns
from finetune.data.column_names import is_id_name
from finetune.data.columns import Columns, find_columns, labelled_rows, text_rows
from finetune.data.pairs import chosen, named, named_triplet, number, remembered_texts, score_column
from finetune.data.tables import Table
from finetune.errors import FinetuneError
from finetune.settings import ReadingSettings

_QUERY_NAMES = ("query", "question", "query_text", "anchor")
_CANDIDATE_NAMES = ("candidate", "candidates", "passage", "passages", "document", "documents", "doc", "docs")


def read_queries(
    table: Table, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Rows of {"query", "candidates", "labels", "origin", ["group"]}, and the columns that they came from.

    Without labels there is a row of {"text", "text_pair"} for each candidate, in the file's order.
    """
    group = None if known else chosen(table, getattr(settings, "group_column", None), "--group-column")
    texts: tuple[str, ...]
    label: str | None
    if len(triplet := named_triplet(table)) == 3 and not settings.text_column and not settings.label_column:
        table, texts, label = _with_relevances(table, *triplet[1:]), (triplet[0], "candidate"), "relevance"
    else:
        texts = _text_columns(table, settings, known)
        label = score_column(table, settings, known, (*texts, group)) if labelled else None
        table = _flattened(table, texts[1], label)
    decided = {"text": list(texts), "label": label}
    if not labelled:
        rows = text_rows(table, Columns(texts, None))
        return [{"text": row["text"], "text_pair": row["text_pair"]} for row in rows], decided
    if label is None:
        raise FinetuneError(
            f"{table.path}: found no relevances among {list_columns(table.columns)}. Name them with --label-column."
        )
    queries: dict[str, dict[str, Any]] = {}
    for row in labelled_rows(table, Columns(texts, label, group)):
        origin, text = f"{table.path}, line {row['line']}", row["text"].strip()
        query = queries.setdefault(text, {"query": text, "candidates": [], "labels": [], "origin": origin})
        query["candidates"].append(row["text_pair"])
        query["labels"].append(relevance(row["label"], origin))
        if row.get("group") and query.setdefault("group", row["group"]) != row["group"]:
            raise FinetuneError(
                f"{origin}: this query is also in the group {query['group']!r}, but a query is never split. "
                "Give all its rows one group, or leave --group-column out."
            )
    return list(queries.values()), decided


def relevance(value: Any, origin: str) -> float:
    if (result := number(value, origin, "relevance")) < 0:
        raise FinetuneError(f"{origin}: the relevance {result:g} is negative. Write 0 for an irrelevant candidate.")
    return result


def has_candidate_lists(table: Table) -> bool:
    columns = (named(table, _CANDIDATE_NAMES[:2]), *named_triplet(table)[2:])
    lists = [value for column in columns if column and isinstance(value := table.rows[0][column], list) and value]
    return named(table, _QUERY_NAMES) is not None and any(isinstance(each[0], str) for each in lists)


def _text_columns(table: Table, settings: ReadingSettings, known: Mapping[str, Any]) -> tuple[str, ...]:
    if settings.text_column:
        if len(settings.text_column) != 2:
            raise FinetuneError("For ranking, --text-column takes two columns: the query's, then the candidate's.")
        return find_columns(table, text=settings.text_column, need_label=False).text
    if texts := remembered_texts(table, known):
        return texts
    query, candidate = named(table, _QUERY_NAMES), named(table, _CANDIDATE_NAMES)
    if query and candidate:
        return query, candidate
    profiles = ColumnGuesser(table).profiles
    label = _label_among(table, settings)
    found = [name for name, column in profiles.items() if column.has_letters and name != label]
    found = [name for name in found if not is_id_name(name)]
    if len(found) > 2:
        found = [name for name in found if profiles[name].mean_words >= 1.5]
    if len(found) != 2:
        raise FinetuneError(
            f"{table.path}: cannot tell which of {list_columns(table.columns)} hold the query and the candidate. "
            "Name them, in that order, with --text-column."
        )
    return tuple(sorted(found, key=lambda name: (name != query, profiles[name].distinct)))  # a query repeats


def _label_among(table: Table, settings: ReadingSettings) -> str | None:
    """A relevance may be written in letters, as true or false."""
    return chosen(table, settings.label_column, "--label-column") or named(table, ("label", "relevance", "relevant"))


def _flattened(table: Table, candidate: str, label: str | None) -> Table:
    """A row for each candidate, where a row lists several."""
    rows, lines = [], []
    for row, line in zip(table.rows, table.lines, strict=True):
        parts = [row]
        if isinstance(row[candidate], list):
            columns = [candidate] if label is None else [candidate, label]
            if not row[candidate] or not all(_is_list_like(row[name], row[candidate]) for name in columns):
                raise FinetuneError(
                    f"{table.path}, line {line}: {list_columns(columns)} must list one or more values, "
                    "one for each candidate. Correct or remove the row."
                )
            parts = [row | {name: row[name][i] for name in columns} for i in range(len(row[candidate]))]
        rows += parts
        lines += [line] * len(parts)
    return dataclasses.replace(table, rows=rows, lines=lines)


def _is_list_like(value: Any, other: list[Any]) -> bool:
    return isinstance(value, list) and len(value) == len(other)


def _with_relevances(table: Table, positive: str, negative: str) -> Table:
    """A row for each of the positives and negatives, with the columns `candidate` and `relevance`."""
    rows, lines = [], []
    for row, line in zip(table.rows, table.lines, strict=True):
        for column, grade in ((positive, 1), (negative, 0)):
            for text in row[column] if isinstance(row[column], list) else [row[column]]:
                rows.append(row | {"candidate": text, "relevance": grade})
                lines.append(line)
    return dataclasses.replace(table, rows=rows, lines=lines)
