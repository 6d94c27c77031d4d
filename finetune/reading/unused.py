"""Names the columns that are not read, and warns of those that look as if they change what a row means."""

from collections.abc import Sequence

from finetune.notices import logger
from finetune.reading.column_names import SPLIT_NAMES, folded, is_id_name, is_label_name, list_columns, name_words
from finetune.reading.columns import chosen_column
from finetune.reading.inputs import Input
from finetune.reading.reader import Reader, Reading, group_choice
from finetune.reading.tables import Table

_VERDICTS = frozenset(
    {"accept", "accepted", "reject", "rejected", "approved", "ignore", "ignored", "skip", "skipped", "discard"}
    | {"discarded", "exclude", "excluded", "invalid", "incorrect", "wrong", "cancelled", "canceled", "deleted"}
)
_VERDICT_NAMES = _VERDICTS | {"verdict", "keep", "include", "valid", "correct", "flagged", "decision", "validated"}
_ANSWER_NAMES = frozenset(
    {"label", "labels", "answer", "answers", "response", "responses", "output", "outputs", "completion", "target"}
    | {"reference", "references", "ref", "chosen", "rejected", "positive", "negative", "negatives", "tags", "spans"}
    | {"entities", "annotation", "annotations", "score", "rating", "stars", "reward"}
)
_INPUT_NAMES = frozenset(
    {"context", "system", "history", "input", "instruction", "premise", "hypothesis", "text", "sentence", "question"}
)
_SPLITS = frozenset(sum(SPLIT_NAMES.values(), ()))
_EMPTY = frozenset({"", "none", "[]", "{}"})


def unused_columns(reader: Reader, data: Input, reading: Reading) -> list[str]:
    table, group = _table(data), group_choice(data.settings, {})
    used = set(reader.used_columns(reading.decided, table))
    used |= {chosen_column(table, group, "--group-column")} if group and table.columns else set()
    # An object whose fields are columns is spoken for by them, and they by it if it is read whole.
    opened = {name for name in table.columns if _is_opened(name, table)}
    read_whole = tuple(f"{each}." for each in opened & used)
    return [name for name in table.columns if not (name in used or name in opened or name.startswith(read_whole))]


def tell_of_unused_columns(reader: Reader, data: Input, reading: Reading, use: str = "learnt") -> None:
    if not (unused := unused_columns(reader, data, reading)):
        return
    line, table = f"{data.name}: columns not used: {list_columns(unused)}.", _table(data)
    used = [name for name in table.columns if name not in unused and not _is_opened(name, table)]
    if doubts := [f"{name!r} ({kind})" for name in unused if (kind := _meaning(name, table, used, reader.has_classes))]:
        logger.warning(
            "%s Check %s, which may change what a row means: every row is %s as it stands. "
            "If that is wrong, remove those rows, or choose other columns.",
            *(line, ", ".join(doubts[:10]), use),
        )
    else:
        logger.info("%s", line)


def _table(data: Input) -> Table:
    """With no rows if the data was last read as something else, such as CoNLL."""
    table = data.last_table
    return table if table and table.columns == data.columns else Table(data.name, data.columns, lambda: iter(()), "")


def _is_opened(name: str, table: Table) -> bool:
    has_fields = any(other.startswith(f"{name}.") for other in table.columns)
    return has_fields and any(isinstance(row[name], dict | list) for row in table.head)


def _meaning(name: str, table: Table, used: Sequence[str], has_classes: bool) -> str | None:
    cells = [folded(str(row[name])[:100]) for row in table.sample]
    values, words = set(cells) - _EMPTY, _stem(name.rpartition(".")[2]) or _stem(name) or [""]
    last, varies = words[-1], len(set(cells)) > 1
    if not values or is_id_name(name) or words[0] == "plausible":  # the wrong answers to a question that has none
        return None
    if varies and (values <= _SPLITS or last in ("split", "partition") or words in (["is", each] for each in _SPLITS)):
        return "a split"
    if len(values) <= 5 and (values & _VERDICTS or (varies and last in _VERDICT_NAMES)):
        return "a verdict"
    if varies and last in ("weight", "weights"):
        return "a weight"
    if any(_repeats(name, other, table) for other in used):
        return None
    if last in _INPUT_NAMES and len(words) == 1:
        is_inside = any(
            all(_letters(row[name])[:100] in _letters(row[other]) for row in table.head[:50]) for other in used
        )
        return None if is_inside else "more text"
    is_like_used = any(_stem(other) == words for other in used)
    is_answer = last in _ANSWER_NAMES or words[0] in ("label", "answer") or (has_classes and is_label_name(name))
    return "more answers or labels" if is_answer or is_like_used else None


def _letters(cell: object) -> str:
    """The same for a text and for the list of its words."""
    return "".join(filter(str.isalnum, str(cell)[:5000]))


def _stem(name: str) -> list[str]:
    return [word for word in name_words(name) if not word.isdigit()]


def _repeats(name: str, other: str, table: Table) -> bool:
    """Whether it says the same as a column that is read, as `label_text` does beside `label`."""
    pairs = {(str(row[name]), str(row[other])) for row in table.sample}
    is_one_to_one = len(pairs) == len({own for own, _ in pairs}) == len({theirs for _, theirs in pairs})
    return all(own == theirs for own, theirs in pairs) or (is_one_to_one and len(pairs) <= len(table.sample) / 2)
