"""Reads texts that belong together: scored pairs, and positive pairs with any number of negatives."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.reading.column_guessing import ColumnGuesser
from finetune.reading.column_names import PLAIN_LABEL_NAMES, canonical, is_id_name, is_label_name, list_columns
from finetune.reading.column_profiles import is_number
from finetune.reading.columns import cell_text, choose_columns, chosen_column, column_named, first_named, usable_rows
from finetune.reading.corpus import corpus_at
from finetune.reading.earlier import is_earlier
from finetune.reading.formats import beir
from finetune.reading.inputs import Input
from finetune.reading.literals import literal
from finetune.reading.no_labels import without_marks
from finetune.reading.reader import Reader, Reading, Sample, Stream, group_column
from finetune.reading.storage import Rows
from finetune.reading.tables import Cells, Table
from finetune.schema import Json, Row
from finetune.settings.options import JobSettings, ReadingSettings, flag

_TRIPLET_NAMES = (
    ("anchor", "query", "question"),
    ("positive", "positives", "pos"),
    ("negative", "negatives", "neg", "hard_negative"),
)
_PASSAGE_NAMES = ("passage", "document")
_FEWEST_SAMPLED, _SAMPLED_FOR_A_ROW = 1000, 10
_NEGATIVE = re.compile(r"(hard_)?(negative|neg)s?(_passages|_\d+)?")
_SCORE_NAMES = PLAIN_LABEL_NAMES | {"score", "scores", "similarity", "similarity_score", "relevance", "relatedness"}


class SimilarityReader(Reader):
    """Rows of {"texts", "origin", ["label",] ["group",] ["corpus"]}. BEIR's also have ids and a "relevance"."""

    target = "label"
    takes_corpus = True

    def recognise(self, sample: Sample) -> str | None:
        table = sample.table
        if table is None or sample.settings.label_column:
            return None
        if table.format == beir.FORMAT:
            return "the folder has BEIR's layout"
        if not (columns := _named_texts(table) or _query_and_passage(sample, table)):
            return None
        others = [name for name in table.columns if name not in columns]
        if others and (is_earlier() or _score_of_pair(table, sample.settings, {}, columns)):
            return None
        if canonical(columns[0]) != "anchor" and any(map(is_label_name, others)):
            return None
        positives = table.profiles[columns[1]]
        is_text = positives.has_letters and positives.distinct > 2 and not positives.like_classes
        holds_lists = any(isinstance(table.head[0][column], list) for column in columns)
        return f"its columns are {list_columns(columns)}" if is_text and not holds_lists else None

    def has_precedence_on(self, sample: Sample) -> bool:
        """A positive would also do as a text to write."""
        return not is_earlier()

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        table, settings = data.table(*known.get("text", ()), known.get("label")), data.settings
        if table.format == beir.FORMAT and labelled:
            return _judged_rows(table, settings, known), {"text": table.columns[:2], "label": None, "has_corpus": True}
        group = group_column(table, settings, known)
        texts = _text_columns(table, settings, known, labelled)
        label = _score_of_pair(table, settings, known, (*texts, group)) if labelled else None
        if len(texts) > 1 and not (label or known.get("label") or settings.text_column or is_earlier()):
            negatives = (name for name in _negatives(table.columns) if not could_be_scores(table, name))
            texts = tuple(dict.fromkeys([*texts, *negatives]))
        if labelled:
            _check_kind(table, texts, label, known, settings)
        rows, decided = _rows(table, texts, label, group, labelled), {"text": list(texts), "label": label}
        if not settings.corpus:
            return rows, decided
        if label is not None:
            raise FinetuneError(
                f"--corpus is for positive pairs, and {table.path} has scores ({label!r}). Leave it out."
            )
        corpus = corpus_at(settings.corpus, settings)
        return (row | {"corpus": corpus} for row in rows), decided | {"has_corpus": True}

    def describe(self, reading: Reading) -> str:
        if "query_id" in (first := reading.rows[0]):
            queries = len({row["query_id"] for row in reading.rows})
            return f"{queries} queries of {first['origin'].rpartition(', ')[0]}, each row with a relevant document"
        label = reading.decided["label"]
        kind = f"score {label!r}" if label else "no score, so the first two are alike"
        return f"texts {list_columns(reading.decided['text'])}; {kind}"

    def check(self, reading: Reading) -> None:
        first = reading.rows[0].get("label")
        if first is not None and all(row["label"] == first for row in reading.rows):
            raise FinetuneError(
                f"Every row of {reading.name} has the score {first:g}. "
                "Check --label-column; if all pairs are positive, remove that column."
            )

    def used_columns(self, decided: Json, table: Table) -> Iterable[str]:
        return table.columns if table.format == beir.FORMAT else super().used_columns(decided, table)

    def hold_out(self, rows: Rows, fraction: float, seed: int) -> tuple[Rows, Rows]:
        kept, held = super().hold_out(rows, fraction, seed)
        if not held or "corpus" not in held[0]:
            return kept, held
        corpus = held[0]["corpus"] | {"sample": max(_FEWEST_SAMPLED, _SAMPLED_FOR_A_ROW * len(held))}
        logger.info(
            "The held-out queries search their own documents and up to %d others. --dev and --test search them all.",
            corpus["sample"],
        )
        return kept, [row | {"corpus": corpus} for row in held]

    def split_key(self, row: Row) -> Row:
        # A scored pair is the same either way round. An anchor keeps all its positives on one side.
        texts = sorted(row["texts"]) if "label" in row else row["texts"][:1]
        return dict(zip(("text", "text_pair"), texts, strict=False)) | {"group": row.get("group")}


def _judged_rows(table: Table, settings: ReadingSettings, known: Json) -> Iterator[Row]:
    if known.get("label") and isinstance(settings, JobSettings):
        raise FinetuneError(f"{table.path} is for positive pairs, but the training file has scores. Give another.")
    for name in () if known else ("text_column", "label_column", "group_column", "header", "delimiter", "quote"):
        if getattr(settings, name) is not None:
            raise FinetuneError(f"{flag(name)} does not apply to a folder in BEIR's layout. Leave it out.")
    if settings.corpus:
        logger.warning("%s has a corpus of its own, to which --corpus adds nothing.", table.path)
    corpus = corpus_at(table.head[0]["corpus"], settings)
    for place, cells in table.entries():
        row = {"texts": [cells["query"], cells["positive"]], **{name: cells[name] for name in table.columns[2:]}}
        yield row | {"group": cells["query_id"], "corpus": corpus, "origin": str(place)}


def _query_and_passage(sample: Sample, table: Table) -> tuple[str, ...]:
    """Such columns are for a search only under an embedding model."""
    query, passage = first_named(table.columns, _TRIPLET_NAMES[0]), first_named(table.columns, _PASSAGE_NAMES)
    if not (query and passage) or is_earlier() or first_named(table.columns, ("answer", "answers")):
        return ()
    return (query, passage) if sample.is_embedder() else ()


def _rows(table: Table, texts: Sequence[str], label: str | None, group: str | None, labelled: bool) -> Iterator[Row]:
    def read(cells: Cells) -> tuple[Row, bool]:
        values = [cell_text(cells, column) for column in texts[:2]]
        values += [cell_text({name: each}, name) for name in texts[2:] for each in _listed(cells[name])]
        row: Row = {"texts": values[:2] + [text for text in values[2:] if text.strip()]}
        row |= {} if label is None else {"label": cell_text(cells, label).strip()}
        return row, all(map(str.strip, values[:2])) and row.get("label") != ""

    columns = list_columns([name for name in (*texts[:2], label) if name])
    refusal = f"no row has values in all of {columns}. Fill them in, or choose others."
    if len(texts) > 1 and label is None:  # each of several positives makes a row
        table = table.expanded(lambda _, cells: [cells | {texts[1]: each} for each in _listed(cells[texts[1]]) or [""]])
    table = table if label is None else without_marks(table, label)
    rows = usable_rows(table, read, group, labelled, "with a missing text or score", refusal)
    return rows if label is None else (row | {"label": number(row["label"], row["origin"], "score")} for row in rows)


def _listed(cell: object) -> list[object]:
    """A cell's texts: one, or a list of them, which a CSV file has in print. One may be an object with a `text`."""
    if isinstance(cell, str) and cell.startswith(('["', "['", "[]")) and not is_earlier():
        with suppress(ValueError):
            cell = found if isinstance(found := literal(cell), list) else cell
    return [
        f"{each.get('title') or ''} {each['text']}".strip() if isinstance(each, dict) and each.get("text") else each
        for each in (cell if isinstance(cell, list) else [cell])
    ]


def _named_texts(table: Table) -> tuple[str, ...]:
    """As `named_triplet`, with all columns of negatives."""
    columns = named_triplet(table)
    return columns if is_earlier() or not columns else (*columns[:2], *_negatives(table.columns))


def _negatives(columns: Sequence[str]) -> list[str]:
    found = [name for name in columns if _NEGATIVE.fullmatch(canonical(name))]
    return sorted(found, key=lambda name: (len(name), name))


def chosen_label(table: Table, settings: ReadingSettings) -> str | None:
    return None if settings.label_column is None else chosen_column(table, settings.label_column, "--label-column")


def named_triplet(table: Table) -> tuple[str, ...]:
    """The anchor's, positive's and any negative's columns, if their names say so."""
    anchor, positive, negative = (first_named(table.columns, names) for names in _TRIPLET_NAMES)
    return tuple(filter(None, (anchor, positive, negative))) if anchor and positive else ()


def remembered_texts(table: Table, known: Json) -> tuple[str, ...]:
    """The training file's text columns, as far as this file has text in them; at least the first two."""
    found = [column_named(table, name) for name in known.get("text", ())]
    usable = [name if name and (table.has_header or table.profiles[name].has_letters) else None for name in found]
    return tuple(filter(None, usable)) if all(usable[:2]) else ()


def score_column(table: Table, settings: ReadingSettings, known: Json, taken: Collection[str | None]) -> str | None:
    """The column that was asked for, else training's, else one with a score's name, else the one of numbers."""
    if (label := chosen_label(table, settings)) is not None:
        if label in taken:
            raise FinetuneError(f"--label-column names {label!r}, which has another use. Choose a different column.")
        return label
    free = [name for name in table.columns if name not in taken]
    if (label := column_named(table, known.get("label"))) in free:
        return label
    candidates = [name for name in free if canonical(name) in _SCORE_NAMES]
    candidates = candidates or [name for name in free if not is_id_name(name) and could_be_scores(table, name)]
    if len(candidates) > 1:
        raise FinetuneError(
            f"{table.path}: the scores could be in any of {list_columns(candidates)}. Choose one with --label-column."
        )
    return next(iter(candidates), None)


def _score_of_pair(table: Table, settings: ReadingSettings, known: Json, taken: Sequence[str | None]) -> str | None:
    """An id is none. Nor, beside a column named as the positive, are numbers that only happen to be there."""
    if is_earlier():
        return score_column(table, settings, known, taken)
    is_positive = canonical(str(taken[1])) in _TRIPLET_NAMES[1]
    wanted = chosen_label(table, settings), column_named(table, known.get("label"))
    others = (name for name in table.columns if name not in wanted and canonical(name) not in _SCORE_NAMES)
    passed = [name for name in others if is_positive or canonical(name) in beir.IDS]
    return score_column(table, settings, known, (*taken, *passed))


def number(value: str | float, origin: str, what: str) -> float:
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


def could_be_scores(table: Table, column: str) -> bool:
    """Mostly numbers, so that one bad value is reported and does not hide the column; but not the rows' numbers."""
    values = [str(row[column]).strip() for row in table.head if row[column] not in (None, "")]
    is_counting = len(values) > 5 and any(values == [str(i + first) for i in range(len(values))] for first in (0, 1))
    numbers = sum(is_number(value) or value.lower() in ("true", "false") for value in values)
    return numbers > len(values) / 2 and not is_counting


def _text_columns(table: Table, settings: ReadingSettings, known: Json, labelled: bool) -> tuple[str, ...]:
    wanted = "two columns, or more for an anchor, a positive and negatives" + ", or one to embed" * (not labelled)
    if settings.text_column:
        texts = tuple(choose_columns(table, settings.text_column, "--text-column"))
        if len(texts) < 1 + labelled or len(set(texts)) < len(texts):
            raise FinetuneError(f"--text-column takes {wanted}, all different; not {list_columns(texts)}.")
        return texts
    if texts := remembered_texts(table, known) or _named_texts(table):
        return texts
    prose = [name for name, column in table.profiles.items() if column.like_prose]
    if len(prose) == len(table.columns) == 3 and not table.has_header:
        return tuple(prose)
    label = chosen_label(table, settings) if labelled else None
    with suppress(FinetuneError):
        texts = ColumnGuesser(table).texts(2 if labelled else None, label=label, group=None)
        if not (labelled and _negatives(texts)) or is_earlier():  # a negative must not be learnt as a match
            return texts
    raise FinetuneError(
        f"{table.path}: cannot tell which of {list_columns(table.columns)} hold the texts. Give --text-column {wanted}."
    )


def _check_kind(table: Table, texts: Sequence[str], label: str | None, known: Json, settings: ReadingSettings) -> None:
    if label and table.has_header and not (known or settings.label_column or canonical(label) in _SCORE_NAMES):
        logger.warning(
            "%s: %r is taken as the pairs' score, since it is the only column of numbers. If every pair is a match, "
            "rename %r to 'positive'.",
            *(table.path, label, texts[1]),
        )
    if label is not None and len(texts) > 2:
        raise FinetuneError(
            f"{table.path} has negatives and a score ({label!r}), but a score is for a pair. "
            "Give --text-column two columns, or remove the scores."
        )
    if known and label is None and known["label"] is not None:
        raise FinetuneError(f"{table.path} has no scores, as the training file had. Name them with --label-column.")
    if known and label is not None and known["label"] is None:
        raise FinetuneError(
            f"{table.path} has scores ({label!r}), but the model is for positive pairs. "
            "Keep the rows that are positive, and remove that column."
        )
