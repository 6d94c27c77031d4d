"""Reads texts that belong together: scored pairs, positive pairs and triplets."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from finetune.data.column_guessing import ColumnGuesser, list_columns
from finetune.data.column_names import PLAIN_LABEL_NAMES, canonical, is_id_name
from finetune.data.column_profiles import is_number
from finetune.data.columns import cell_text, chosen_column, column_named, describe_rows
from finetune.data.tables import Table
from finetune.errors import FinetuneError
from finetune.settings import ReadingSettings

logger = logging.getLogger("finetune")

ANCHOR_NAMES = ("anchor", "query", "question")
POSITIVE_NAMES = ("positive", "positives", "pos")
NEGATIVE_NAMES = ("negative", "negatives", "neg", "hard_negative")
_SCORE_NAMES = PLAIN_LABEL_NAMES | {"score", "scores", "similarity", "similarity_score", "relevance", "relatedness"}


def read_pairs(
    table: Table, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Rows of {"texts", "origin", ["label",] ["group"]}, and the columns that they came from."""
    group = None if known else chosen(table, getattr(settings, "group_column", None), "--group-column")
    texts = _text_columns(table, settings, known, labelled)
    label = score_column(table, settings, known, (*texts, group)) if labelled else None
    if labelled:
        _check_kind(table, texts, label, known)
    rows, incomplete = [], []
    for cells, line in zip(table.rows, table.lines, strict=True):
        values = [cell_text(table, cells, line, column) for column in texts]
        row: dict[str, Any] = {"texts": values[:2] + [text for text in values[2:] if text.strip()]}
        score = None if label is None else cell_text(table, cells, line, label).strip()
        if score == "" or not all(map(str.strip, values[:2])):
            incomplete.append(line)
            if labelled:
                continue
        row["origin"] = f"{table.path}, line {line}"
        if score is not None:
            row["label"] = number(score, row["origin"], "score")
        if group is not None:
            row["group"] = cell_text(table, cells, line, group).strip()
        rows.append(row)
    if not rows:
        columns = list_columns([name for name in (*texts[:2], label) if name])
        raise FinetuneError(f"{table.path}: no row has values in all of {columns}. Fill them in, or choose others.")
    if incomplete and labelled:
        logger.warning("%s: skipped %s.", table.path, describe_rows(incomplete, "with a missing text or score"))
    elif incomplete:
        logger.warning("%s: using an empty text for %s.", table.path, describe_rows(incomplete, "with no text"))
    return rows, {"text": list(texts), "label": label}


def named(table: Table, names: Sequence[str]) -> str | None:
    """The column that has the first of these names."""
    columns = {canonical(column): column for column in table.columns}
    return next((columns[name] for name in names if name in columns), None)


def chosen(table: Table, choice: str | None, flag: str) -> str | None:
    return None if choice is None else chosen_column(table, choice, flag)


def named_triplet(table: Table) -> tuple[str, ...]:
    """The anchor's, positive's and any negative's columns, if their names say so."""
    anchor, positive, negative = (named(table, names) for names in (ANCHOR_NAMES, POSITIVE_NAMES, NEGATIVE_NAMES))
    return tuple(filter(None, (anchor, positive, negative))) if anchor and positive else ()


def remembered_texts(table: Table, known: Mapping[str, Any]) -> tuple[str, ...]:
    """The training file's text columns, as far as this file has text in them; at least the first two."""
    profiles = ColumnGuesser(table).profiles
    found = [column_named(table, name) for name in known.get("text", ())]
    usable = [name if name and (table.has_header or profiles[name].has_letters) else None for name in found]
    return tuple(filter(None, usable)) if all(usable[:2]) else ()


def score_column(
    table: Table, settings: ReadingSettings, known: Mapping[str, Any], taken: Collection[str | None]
) -> str | None:
    """The column that was asked for, else training's, else one with a score's name, else the one of numbers."""
    if (label := chosen(table, settings.label_column, "--label-column")) is not None:
        if label in taken:
            raise FinetuneError(f"--label-column names {label!r}, which has another use. Choose a different column.")
        return label
    free = [name for name in table.columns if name not in taken]
    if (label := column_named(table, known.get("label"))) in free:
        return label
    candidates = [name for name in free if canonical(name) in _SCORE_NAMES]
    candidates = candidates or [name for name in free if not is_id_name(name) and _could_be_scores(table, name)]
    if len(candidates) > 1:
        raise FinetuneError(
            f"{table.path}: the scores could be in any of {list_columns(candidates)}. Choose one with --label-column."
        )
    return next(iter(candidates), None)


def number(value: Any, origin: str, what: str) -> float:
    """A finite number, also from true or false, or from text with a decimal comma."""
    if isinstance(value, str):
        text = value.strip().lower()
        value = text.replace(",", ".") if is_number(text) else {"true": 1, "false": 0}.get(text, value)
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError):
        pass
    raise FinetuneError(f"{origin}: the {what} {value!r:.60} is not a number. Correct it, or check --label-column.")


def _could_be_scores(table: Table, column: str) -> bool:
    """Mostly numbers, so that one bad value is reported and does not hide the column; but not the rows' numbers."""
    values = [str(row[column]).strip() for row in table.rows if row[column] not in (None, "")]
    is_counting = len(values) > 5 and any(values == [str(i + first) for i in range(len(values))] for first in (0, 1))
    numbers = sum(is_number(value) or value.lower() in ("true", "false") for value in values)
    return numbers > len(values) / 2 and not is_counting


def _text_columns(table: Table, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool) -> tuple[str, ...]:
    wanted = "two columns, or three for an anchor, a positive and a negative" + (
        "" if labelled else ", or one to embed"
    )
    if settings.text_column:
        texts = tuple(chosen_column(table, choice, "--text-column") for choice in settings.text_column)
        if not 1 + labelled <= len(texts) <= 3 or len(set(texts)) < len(texts):
            raise FinetuneError(f"--text-column takes {wanted}, all different; not {list_columns(texts)}.")
        return texts
    if texts := remembered_texts(table, known) or named_triplet(table):
        return texts
    guesser = ColumnGuesser(table)
    prose = [name for name, column in guesser.profiles.items() if column.like_prose]
    if len(prose) == len(table.columns) == 3 and not table.has_header:
        return tuple(prose)
    label = chosen(table, settings.label_column, "--label-column") if labelled else None
    try:
        return guesser.texts(2 if labelled else None, label=label, group=None)
    except FinetuneError:
        raise FinetuneError(
            f"{table.path}: cannot tell which of {list_columns(table.columns)} hold the texts. "
            f"Give --text-column {wanted}."
        ) from None


def _check_kind(table: Table, texts: Sequence[str], label: str | None, known: Mapping[str, Any]) -> None:
    if label is not None and len(texts) == 3:
        raise FinetuneError(
            f"{table.path} has three texts and a score ({label!r}), but a score is for a pair. "
            "Give --text-column two columns, or remove the scores."
        )
    if known and label is None and known["label"] is not None:
        raise FinetuneError(f"{table.path} has no scores, as the training file had. Name them with --label-column.")
    if known and label is not None and known["label"] is None:
        raise FinetuneError(
            f"{table.path} has scores ({label!r}), but the model is for positive pairs. "
            "Keep the rows that are positive, and remove that column."
        )
