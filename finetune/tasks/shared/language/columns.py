"""Chooses the columns of a table that a language model learns from."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from finetune.errors import FinetuneError
from finetune.reading.column_guessing import ColumnGuesser, hint_at_fields
from finetune.reading.column_names import canonical, is_id_name, list_columns
from finetune.reading.column_profiles import count_words, profile
from finetune.reading.columns import column_named, find_columns, first_named
from finetune.reading.earlier import is_earlier
from finetune.reading.tables import Table
from finetune.schema import Json
from finetune.settings.options import ReadingSettings
from finetune.tasks.shared.language.marks import mark_columns
from finetune.tasks.shared.language.messages import is_chat, messages_of
from finetune.tasks.shared.language.preferences import is_doubtful, preference_columns, shared_prompt

# The likelier names come first.
SOURCE_NAMES = (
    *("prompt", "instruction", "source", "src", "input_text", "question", "input"),
    *("article", "document", "dialogue", "text"),
)
TARGET_NAMES = (
    *("completion", "response", "output", "target", "tgt", "target_text", "answer"),
    *("summary", "highlights", "translation", "reference", "references", "ref"),
)
PAIRS_SIGN = "its rows are preference pairs"
_CONTEXT_NAMES = ("input", "context")
_CHAT_NAMES = ("messages", "conversations", "conversation")
_TRIED = 10


class TextColumns(NamedTuple):
    source: tuple[str, ...]  # an instruction and its context are two; a pair's answers may hold their prompt
    target: str | None = None
    rejected: str | None = None  # the other answer of a preference pair
    chats: tuple[str, ...] = ()  # those of the above that hold messages
    system: str | None = None
    tools: str | None = None
    marks: tuple[str, ...] = ()  # which say whether an answer is good


def holds_chats(table: Table, column: str) -> bool:
    first = next((row[column] for row in table.head if row[column] and row[column] != "[]"), None)
    if is_earlier():
        return isinstance(first, list) and isinstance(first[0], dict) and "role" in first[0]
    if not any(isinstance(cell := row[column], str) and cell.startswith(("[", "{")) for row in table.head[:_TRIED]):
        return is_chat(first) or any(is_chat(row[column]) for row in table.head[:_TRIED])
    # A printed chat is needed whole, and a damaged one must not hide the others.
    return is_chat(first) or any(map(is_chat, islice(table.values(column), _TRIED)))


def choose_columns(table: Table, settings: ReadingSettings, known: Json, with_target: bool | None) -> TextColumns:
    """Those asked for, else those of training, else the obvious ones. With None, a target is taken if there is one."""
    columns = _preferences(table, settings, known) or _source_and_target(table, settings, known, with_target)
    read = [name for name in (*columns.source, columns.target, columns.rejected) if name]
    # A model that learnt printed messages as plain text goes on reading them so.
    as_text = (*known["source"], known["target"]) if known.get("form") in ("text", "pairs") else ()
    chats = [name for name in read if holds_chats(table, name)]
    chats = [name for name in chats if name not in as_text or not isinstance(table.head[0][name], str)]
    if is_earlier():
        return columns._replace(chats=() if columns.target else tuple(chats))
    _refuse_doubtful_answers(table, settings, known, columns)
    if chats:
        system = first_named(table.columns, ("system", "system_prompt", "system_message"))
        tools = first_named(table.columns, ("tools", "functions"))
        columns = columns._replace(chats=tuple(chats), system=system, tools=tools)
    if chats or columns.target or canonical(columns.source[0]) in TARGET_NAMES:  # else a label is the text's class
        return columns._replace(marks=tuple(mark_columns(table, (*read, settings.group_column))))
    return columns


def chat_sign(table: Table | None, settings: ReadingSettings) -> str | None:
    """How to say that the file is for a model that answers, if its layout leaves no doubt."""
    if table is None:
        return None
    pair, chats = preference_columns(table), [name for name in table.columns if holds_chats(table, name)]
    others = [name for name in table.columns if name not in chats]
    is_to_classify = first_named(others, ["text"]) and first_named(others, ["label"])
    if not (pair or "messages" in chats or (chats and not is_to_classify and not is_earlier())):
        return None
    try:
        columns = choose_columns(table, settings, {}, None)
    except FinetuneError:  # the task's reader says what to name
        columns = None
    if pair and (columns is None or columns.rejected):
        return PAIRS_SIGN
    if columns is None or (columns.chats and (not settings.label_column or columns.target in columns.chats)):
        return "its rows are chats"
    return None


def _refuse_doubtful_answers(table: Table, settings: ReadingSettings, known: Json, columns: TextColumns) -> None:
    """A guess must not fall on an answer that may be a rejected one, nor on its prompt alone."""
    if known or columns.rejected or settings.text_column or settings.label_column:
        return
    taken = columns.target or columns.source[0]
    is_prompt_alone = columns.target is None and canonical(taken) in ("prompt", "instruction", "question")
    if doubtful := [name for name in (table.columns if is_prompt_alone else [taken]) if is_doubtful(table, name)]:
        raise FinetuneError(
            f"{table.path}: {doubtful[0]!r} may hold rejected answers. Put the better answer of each row in a column "
            "'chosen' and the other in 'rejected', or name what to learn with --text-column and --label-column."
        )


def _role(table: Table, column: str, place: int) -> str | None:
    """Of a message in the first chat. A damaged one is reported later, with its row."""
    with suppress(ValueError):
        return messages_of(next((cell for cell in table.values(column) if cell and cell != "[]"), None))[place]["role"]
    return None


def _preferences(table: Table, settings: ReadingSettings, known: Json) -> TextColumns | None:
    """Unless the options or the training file say to read other columns."""
    if (pair := preference_columns(table)) is None:
        return None
    if settings.text_column or settings.label_column:
        asked = _source_and_target(table, settings, {}, None) if settings.text_column else None
        if (asked.target if asked else column_named(table, settings.label_column)) != pair[0]:
            return None
        if asked:
            return TextColumns(asked.source, *pair)
    source, target = tuple(known.get("source", ())), known.get("target")
    if known.get("form") == "text" and source and source[0] in table.columns:
        return None
    is_remembered = bool(source) and set(source) <= set(table.columns) - set(pair)
    if is_remembered and target in (None, *table.columns) and target not in pair:
        return None
    return TextColumns(source if is_remembered else _prompt_of_pair(table, *pair), *pair)


def _prompt_of_pair(table: Table, chosen: str, rejected: str) -> tuple[str, ...]:
    others = [name for name in table.columns if name not in (chosen, rejected) and not is_id_name(name)]
    chats = [name for name in others if holds_chats(table, name)]
    named = _named_source([name for name in others if canonical(name) != "source"])  # mostly where a pair came from
    named = named or tuple(filter(None, [first_named(others, ("query", "context", "problem"))]))
    if named and (named[0] in chats or not chats):
        return named
    prose = [name for name in others if table.profiles[name].like_prose and canonical(name) != "system"]
    if holds_chats(table, chosen):
        role = _role(table, chosen, 0)
        if role != "assistant" and (role or not (chats or prose)):  # a damaged chat is reported with its row
            return ()
    elif not chats:
        starts = [shared_prompt(str(row[chosen] or ""), str(row[rejected] or "")) for row in table.head]
        is_stock_phrase = prose and len(set(starts)) <= len(starts) / 2
        if sum(count_words(each) >= 2 for each in starts) > 0.8 * len(starts) and not is_stock_phrase:
            return ()
    if len(found := chats or prose) != 1:
        raise FinetuneError(
            f"{table.path} holds preference pairs, but it is not clear which of {list_columns(table.columns)} is "
            f"their prompt. Give --text-column its name and --label-column {chosen}, or add a column 'prompt'."
        )
    return (found[0],)


def _source_and_target(table: Table, settings: ReadingSettings, known: Json, with_target: bool | None) -> TextColumns:
    asked = find_columns(table, text=settings.text_column, need_label=False).text if settings.text_column else ()
    if len(asked) == 2 and (settings.label_column or (with_target is False and not known.get("target"))):
        raise FinetuneError("--text-column names two columns, where one is needed. Leave one out.")
    source, target = asked[:1], asked[1] if len(asked) == 2 else None
    remembered = tuple(known.get("source", ()))
    if not source and set(remembered) <= set(table.columns):
        source = remembered
    if with_target is False:
        return TextColumns(source or _lone_source(table, settings, known))

    if settings.label_column is not None:
        return _with_asked_target(table, source, settings.label_column)
    if target or (asked and with_target is None):
        return TextColumns(source, target)
    if source and known.get("target") in set(table.columns) - set(source):
        return TextColumns(source, known["target"])
    if source and with_target is None and not known.get("target"):
        return TextColumns(source)
    chats = None if asked or (with_target and is_earlier()) else _chats(table)
    if chats and (chats.target or not with_target):
        return chats
    pair = _obvious_pair(table, source, settings.group_column, bool(with_target))
    if chats and (not pair or chats.source[0] in (*pair.source, pair.target)):
        return chats
    if pair:
        return pair
    if with_target:
        raise FinetuneError(
            f"{table.path}: cannot tell the source and the target among {list_columns(table.columns)}. "
            f"Name them with --text-column and --label-column.{hint_at_fields(table)}"
        )
    return TextColumns(find_columns(table, need_label=False).text[:1])


def holds_free_text(table: Table, column: str) -> bool:
    """Whether a column holds texts to write, and plainly no labels."""
    values = [row[column] for row in table.sample]
    found = profile([value for value in values if isinstance(value, str)])
    return found.like_prose and found.distinct > found.filled / 2


def _with_asked_target(table: Table, source: tuple[str, ...], choice: str) -> TextColumns:
    if not source:
        others = [name for number, name in enumerate(table.columns, 1) if choice not in (name, str(number))]
        source = _named_source(others) or tuple(name for name in others if holds_chats(table, name))[:1]
    columns = find_columns(table, text=source, label=choice)
    if holds_chats(table, columns.text[0]) and columns.label in mark_columns(table, ()):
        raise FinetuneError(
            f"{table.path}: {columns.label!r} marks the chats as good or bad, and is no answer to learn. "
            "Leave out --label-column; the bad ones are then left out."
        )
    return TextColumns(columns.text, columns.label)


def _lone_source(table: Table, settings: ReadingSettings, known: Json) -> tuple[str, ...]:
    if known.get("form", "text") != "text":
        chats = _chats(table)
        if found := chats.source if chats else _named_source(table.columns):
            return found
    return ColumnGuesser(table).texts(1, label=known.get("target"), group=settings.group_column)


def _obvious_pair(table: Table, source: tuple[str, ...], group: str | None, is_needed: bool) -> TextColumns | None:
    free = [name for name in table.columns if name not in source and name != group and not is_id_name(name)]
    target = first_named(free, TARGET_NAMES)
    others = [name for name in free if name != target]
    source = source or _named_source(others)
    others = [name for name in others if name not in source]
    if source and target:
        return TextColumns(source, target)
    if len(others) != (not source) + (not target):
        return None
    pair = TextColumns(source or (others[0],), target or others[-1])
    return pair if is_needed or target or holds_free_text(table, others[-1]) else None


def _named_source(columns: Sequence[str]) -> tuple[str, ...]:
    if (source := first_named(columns, SOURCE_NAMES)) is None:
        return ()
    context = first_named(columns, _CONTEXT_NAMES) if canonical(source) in ("instruction", "question") else None
    return (source, context) if context else (source,)


def _chats(table: Table) -> TextColumns | None:
    """Whole chats, or prompts and completions of which either are messages."""
    found = [name for name in table.columns if holds_chats(table, name)]
    if not found:
        return None
    whole = first_named(found, _CHAT_NAMES)
    target = first_named([name for name in table.columns if name != whole], TARGET_NAMES)
    source = (whole,) if whole else _named_source([name for name in table.columns if name != target])
    if not is_earlier() and source and target:
        if source[0] in found and (not whole or _role(table, whole, -1) not in ("assistant", None)):
            return TextColumns(source[:1], target)
        if not whole:
            return TextColumns(source, target) if target in found else None
    if whole is None and len(found) > 1:
        raise FinetuneError(f"{table.path}: {list_columns(found)} all hold chats. Choose one with --text-column.")
    return TextColumns((whole or found[0],))
