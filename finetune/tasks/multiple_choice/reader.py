"""Reads questions with their choices."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from string import ascii_lowercase
from typing import TypeVar

from finetune.errors import FinetuneError
from finetune.notices import Tally, logger
from finetune.reading.column_names import canonical, list_columns, name_words
from finetune.reading.column_profiles import NO_LABEL_MARKS
from finetune.reading.columns import choose_columns, column_named
from finetune.reading.earlier import is_earlier
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading, Sample, Stream, group_column
from finetune.reading.tables import Cells, Table
from finetune.schema import Example, Json, Row
from finetune.settings.options import ReadingSettings
from finetune.tasks.multiple_choice.questions import FORMS, Question, text_of, unpacked

T = TypeVar("T")

_NAMES = {
    "question": ("question", "question_stem", "stem", "query", "prompt", "goal", "startphrase", "sentence", "text"),
    "context": ("context", "ctx", "passage", "article", "paragraph", "premise", "text"),
    "label": ("label", "answer_key", "answer_idx", "answer_index", "answer", "correct_answer", "correct", "target"),
    "choices": ("choices", "options", "endings"),
}
_UNANSWERED = NO_LABEL_MARKS | {"", "-1"}
_PLAIN_STEMS = ("choice", "option", "ending")
_CHOICE_STEMS = (*_PLAIN_STEMS, "answer", "ans", "opt", "candidate", "alternative")


class MultipleChoiceReader(Reader):
    """Rows of {"question", "context", "choices", "label", "origin", ["group"]}; the label is an index from 0."""

    unit = kept_apart = "questions"
    has_precedence = True  # an answer's text would also do as a text to write

    def recognise(self, sample: Sample) -> str | None:
        table, settings = sample.table, sample.settings
        if table is None or settings.label_names or settings.label_columns or settings.label_separator:
            return None
        columns, fitting = _find_columns(table, settings, {}, labelled=True), 0
        if len(choices := columns["choices"]) == 2 and name_words(choices[0])[0] not in _PLAIN_STEMS:
            return None  # such as a pair of texts to classify
        stem = name_words(choices[0])[:-1]
        are_aside = choices[2:] and stem and stem[0] not in _CHOICE_STEMS and not is_earlier()
        if are_aside and canonical(columns["text"][0]) in ("text", "sentence"):
            return None  # such as extra_1 to extra_3
        for cells in table.head:
            with suppress(ValueError):
                fitting += bool(_question(cells, columns).places(cells[columns["label"]]))
        return "its labels name one of each question's choices" if fitting > len(table.head) / 2 else None

    def stream(self, data: Input, known: Json, labelled: bool) -> Stream:
        table = data.table("question", "choices", *known.get("text", ()), *known.get("choices", ()), known.get("label"))
        columns = _find_columns(table, data.settings, known, labelled)
        group = group_column(table, data.settings, known)
        if len(columns["text"]) < len(known.get("text", ())):
            logger.warning("The model was trained with the context %r, which %s lacks.", known["text"][1], data.name)
        if labelled:
            table = _answered(table, columns)
        form = columns["label_form"] = _label_form(table, columns, known.get("label_form")) if labelled else None

        def row(asked: Question, cells: Cells) -> Row:
            choices = {"text": asked.choices, "label": asked.keys} if asked.keys and not labelled else asked.choices
            made: Row = {"question": asked.question, "context": asked.context, "choices": choices}
            if not labelled:
                return made | {"cells": cells}
            label = cells[columns["label"]]
            made |= {"label": asked.places(label)[form] if form else asked.place(label)}
            return made | ({"group": text_of(cells[group])} if group else {})

        return (made | {"origin": origin} for origin, made in _each(table, columns, row)), columns

    def describe(self, reading: Reading) -> str:
        decided = reading.decided
        texts = ", ".join(f"{role} {name!r}" for role, name in zip(_NAMES, decided["text"], strict=False))
        form = FORMS.get(decided["label_form"], "a mix of indices from 0, letters and texts")
        return f"{texts}, choices {list_columns(decided['choices'])}, label {decided['label']!r} as {form}"

    def target_of(self, row: Example) -> str:
        return row["choices"][row["label"]]

    def split_key(self, row: Example) -> Row:
        """A question such as "Which is true?" is another one with other choices."""
        text, choices = f"{row['context']} {row['question']}", " ".join(sorted(row["choices"]))
        return {"text": text, "text_pair": choices, "group": row.get("group", row["context"])}


def _find_columns(table: Table, settings: ReadingSettings, known: Json, labelled: bool) -> Json:
    """Each is the one asked for, else the one that training used, else one of a usual name."""

    def named(role: str, trained: Sequence[str | None] = ()) -> list[str]:
        by_name = {canonical(name.rpartition(".")[2]): name for name in table.columns}
        by_name |= {canonical(name): name for name in table.columns}
        found = [column_named(table, name) for name in trained] + [by_name.get(name) for name in _NAMES[role]]
        return [name for name in found if name is not None][:1]

    def needed(found: list[str], what: str, remedy: str) -> list[str]:
        if not found:
            raise FinetuneError(f"{table.path}: none of {list_columns(table.columns)} seems to hold {what}. {remedy}.")
        return found

    trained = known.get("text", ())
    texts = choose_columns(table, settings.text_column or (), "--text-column")
    if len(texts) > 2:
        raise FinetuneError("For multiple choice, --text-column takes the question's column, then any context's.")
    # A model that was trained without a context gets none.
    context = named("context", trained[1:]) if len(trained) != 1 else []
    texts = texts or list(dict.fromkeys(named("question", trained[:1]) + context))
    needed(texts, "the question", "Name it with --text-column")
    is_nested = any(_nested(row[texts[0]]) for row in table.head[:1])
    choices = texts[:1] if is_nested else named("choices") or _series(set(table.columns) - set(texts))
    needed(choices, "the choices", "Call a column of lists 'choices', or several columns choice1, choice2 and so on")
    if not labelled:
        return {"text": texts, "choices": choices}
    given = choose_columns(table, [settings.label_column] if settings.label_column else (), "--label-column")
    [label] = needed(given or named("label", [known.get("label")]), "the label", "Name it with --label-column")
    return {"text": texts, "choices": choices, "label": label}


def _series(names: set[str]) -> list[str]:
    """Columns that differ only in a last number or letter, which runs without a gap from 0, 1 or A."""
    by_stem: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for name in names:
        *stem, last = name_words(name) or [""]
        if (stem and last.isdecimal()) or (len(last) == 1 and last in ascii_lowercase):
            by_stem["_".join(stem)].append((int(last) if last.isdecimal() else ascii_lowercase.index(last), name))
    found = {}
    for kind, members in by_stem.items():
        places = sorted(place for place, _ in members)
        if len(places) > 1 and places in (list(range(first, first + len(places))) for first in (0, 1)):
            found[kind] = [name for _, name in sorted(members)]
    plain = [each for kind, each in found.items() if kind in _PLAIN_STEMS] or list(found.values())
    return plain[0] if len(plain) == 1 else []


def _nested(cell: object) -> Row | None:
    """A question that holds its choices, as `{stem, choices}`."""
    if not (isinstance(value := unpacked(cell), Mapping) and "choices" in value):
        return None
    return {"question": next(filter(None, map(value.get, _NAMES["question"])), None), "choices": value["choices"]}


def _question(cells: Cells, columns: Json) -> Question:
    row = {role: cells[name] for role, name in zip(_NAMES, columns["text"], strict=False)}
    choices = [cells[name] for name in columns["choices"]]
    return Question.of(row | (_nested(row["question"]) or {"choices": choices if choices[1:] else choices[0]}))


def _answered(table: Table, columns: Json) -> Table:
    """Without the rows whose label is empty or a mark for none, unless it is the text of a choice."""

    def has_none(cells: Cells) -> bool:
        text = "" if (label := cells[columns["label"]]) is None else str(label).strip()
        if text.casefold() not in _UNANSWERED:
            return False
        with suppress(ValueError):
            return not (text and _question(cells, columns).places(label))
        return True

    skipped, count = Tally(), 0
    for count, (place, cells) in enumerate(table.entries(), 1):  # noqa: B007
        if has_none(cells):
            skipped.add(place)
    if not skipped:
        return table
    if skipped.count == count:
        raise FinetuneError(f"{table.path}: no row has a label in {columns['label']!r}. Use a file with labels.")
    logger.warning("%s: skipped %s.", table.path, skipped.describe("with no label", table.path))
    return table.expanded(lambda _, cells: [] if has_none(cells) else [cells])


def _each(table: Table, columns: Json, take: Callable[[Question, Cells], T]) -> Iterator[tuple[str, T]]:
    for place, cells in table.entries():
        try:
            yield str(place), take(_question(cells, columns), cells)
        except ValueError as error:
            raise FinetuneError(f"{place}: {error}.") from None


def _label_form(table: Table, columns: Json, trained: str | None) -> str | None:
    """The form in which every label names a choice; None if there is none, and each label must speak for itself."""
    counts, doubts, rows = Counter[str](), dict[str, str](), 0
    for origin, places in _each(table, columns, lambda asked, cells: asked.places(cells[columns["label"]])):
        rows += 1
        counts.update(places.keys())
        for form in places:
            if places.get("text", places[form]) != places[form]:
                doubts.setdefault(form, origin)
    fitting = [form for form in FORMS if counts[form] == rows]
    if not fitting:
        logger.warning("%s: no one form fits all labels, so each is read as an index, a letter or a text.", table.path)
        return None
    if trained in fitting:
        return trained
    form = fitting[0]
    if "text" in fitting and form != "key" and form in doubts:
        raise FinetuneError(
            f"{doubts[form]}: the labels of this file could be {FORMS[form]} or {FORMS['text']}, which here name "
            f"different choices. Write them as {FORMS['index' if form == 'letter' else 'letter']}."
        )
    if form == "index" and "number" in fitting:
        logger.warning(
            "%s: no label is 0, but they are read as indices from 0. If they count from 1, write letters.", table.path
        )
    elif form == "number":
        logger.warning(
            "%s: the labels are read as numbers from 1, since they run up to the count of choices.", table.path
        )
    return form
