"""A table's rows as texts, as sources with their targets, or as chats."""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from finetune.model.text.chats import CONTEXT_ONLY, REASONING, learnt_places
from finetune.reading.column_names import canonical
from finetune.reading.columns import LeftOut, RowReader, cell_text, usable_rows
from finetune.reading.earlier import is_earlier
from finetune.reading.tables import Cells, Table
from finetune.schema import Json, Row
from finetune.tasks.shared.language.columns import TextColumns
from finetune.tasks.shared.language.marks import is_marked_bad
from finetune.tasks.shared.language.messages import NotText, is_chat, messages_of, parsed, tools_of
from finetune.tasks.shared.language.preferences import shared_prompt

_MEDIA = ("image", "audio", "video")
_WORD = re.compile(r"\w\w", re.ASCII)


def language_rows(table: Table, columns: TextColumns, group: str | None, labelled: bool) -> Iterator[Row]:
    """Those with nothing that may be learnt are left out and counted, unless they are only to be predicted."""
    refusal = "every row has an empty text. Choose other columns with --text-column and --label-column."
    return usable_rows(table, _reader(table, columns, labelled), group, labelled, "with an empty text", refusal)


def pair_rows(table: Table, columns: TextColumns, group: str | None) -> Iterator[Row]:
    """A `prompt`, a `chosen` and a `rejected`: three texts, or three lists of messages."""
    swapped = columns._replace(target=columns.rejected, rejected=columns.target)
    sides = [_reader(table, each, labelled=True) for each in (columns, swapped)]

    def read(cells: Cells) -> tuple[Row, bool]:
        (chosen, is_complete), (rejected, has_other) = (side(cells) for side in sides)  # they leave out bad rows
        if not columns.chats:
            row = _pair_of_texts(cells, columns)
        elif is_complete and has_other:
            row = _pair_of_chats(chosen["messages"], rejected["messages"]) | {"tools": chosen["tools"]}
        else:
            return {}, False
        if row["chosen"] and _gist(row["chosen"]) == _gist(row["rejected"]):
            raise LeftOut("whose two answers are the same")
        return row, all(str(row[key]).strip() for key in ("prompt", "chosen", "rejected"))

    refusal = "no row has a prompt and two answers. Fill them in; a whole dialogue starts with a user's message."
    return usable_rows(table, read, group, True, "with no prompt or an empty answer", refusal)


def _pair_of_texts(cells: Cells, columns: TextColumns) -> Row:
    answers = []
    for name in map(str, (columns.target, columns.rejected)):
        given = cells[name] if isinstance(cells[name], list) else [cells[name]]
        if len(given) > 1:
            raise ValueError(f"{name!r} holds {len(given)} answers. Give each pair a row of its own")
        answers.append(cell_text({name: next(iter(given), None)}, name).lstrip(" "))
    prompt = _source(cells, columns) if columns.source else shared_prompt(*answers)
    splits_a_word = any(_WORD.fullmatch(each[len(prompt) - 1 : len(prompt) + 1]) for each in answers)
    if all(each.startswith(prompt) for each in answers) and not splits_a_word:  # and so both are whole texts
        answers = [each.removeprefix(prompt).removeprefix(" ") for each in answers]
    return {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}


def _pair_of_chats(chosen: list[Json], rejected: list[Json]) -> Row:
    both = zip(_gist(chosen[:-1]), _gist(rejected[:-1]), strict=False)
    shared = len(list(takewhile(lambda pair: pair[0] == pair[1], both)))
    if not shared or not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise LeftOut("whose two dialogues differ before an answer, or have none after their shared start")
    prompt = [{key: value for key, value in each.items() if key != CONTEXT_ONLY} for each in chosen[:shared]]
    return {"prompt": prompt, "chosen": chosen[shared:], "rejected": rejected[shared:]}


def _gist(said: str | list[Json]) -> Sequence[object]:
    """Without outer white space, or the ids and times that a tool gives each message."""
    if isinstance(said, str):
        return said.strip()
    return [(each["role"], each["content"].strip(), *map(each.get, ("tool_calls", *REASONING))) for each in said]


def _reader(table: Table, columns: TextColumns, labelled: bool) -> RowReader:
    media = {name: f"<{kind}>" for name in table.columns if (kind := canonical(name).removesuffix("s")) in _MEDIA}

    def read(cells: Cells) -> tuple[Row, bool]:
        if is_marked_bad(cells, columns.marks):
            raise LeftOut(f"with an answer that {' or '.join(map(repr, columns.marks))} marks as bad")
        if not columns.chats:
            return _texts(cells, columns, labelled)
        if is_earlier():
            return {"messages": cells[columns.source[0]], "tools": cells.get("tools")}, bool(cells[columns.source[0]])
        try:
            row, is_complete = _chat(cells, columns, labelled)
            if shown := [name for name, mark in media.items() if cells[name] and mark in str(row["messages"])]:
                raise NotText(f"the chat shows what is in {shown[0]!r}, and only text can be read. Remove that row")
        except NotText:
            if labelled:
                raise LeftOut("with an image or another part that is not text") from None
            raise
        if labelled and is_complete and not learnt_places(row["messages"]):
            raise LeftOut("with no assistant's answer to learn")
        return row, is_complete

    return read


def _source(cells: Cells, columns: TextColumns) -> str:
    return "\n\n".join(filter(str.strip, (cell_text(cells, name) for name in columns.source)))


def _texts(cells: Cells, columns: TextColumns, labelled: bool) -> tuple[Row, bool]:
    row: Row = {"source": _source(cells, columns)}
    if (name := columns.target) is not None:
        given = cells[name] if isinstance(cells[name], list) else [cells[name]]
        targets = [text for each in given if (text := cell_text({name: each}, name)).strip()]
        row["target"] = targets[0] if len(targets) == 1 else targets
        if columns.rejected and len(targets) == 1 and isinstance(rejected := cells[columns.rejected], str):
            chosen, rejected = targets[0].lstrip(" "), rejected.lstrip(" ")
            prompt = row["source"] = row["source"] if columns.source else shared_prompt(chosen, rejected)
            if rejected.startswith(prompt):  # and so both are whole texts
                row["target"] = chosen.removeprefix(prompt).removeprefix(" ")
    if not labelled:
        row.pop("target", None)
    return row, all(row.values())


def _chat(cells: Cells, columns: TextColumns, labelled: bool) -> tuple[Row, bool]:
    request = parsed(cells[columns.source[0]]) if columns.source else None
    if columns.source and columns.source[0] in columns.chats:
        chat = _said(request, None if columns.target is None else "user")
    else:
        chat = _said(_source(cells, columns), "user")
    is_complete = bool(chat)
    if columns.target is not None:
        chat, answer = _before_and_after(chat, cells, columns)
        is_complete = bool(chat) and (not labelled or any(each["content"] or len(each) > 2 for each in answer))
        if labelled:
            chat = [each | {CONTEXT_ONLY: True} if each["role"] == "assistant" else each for each in chat] + answer
    if not is_complete:
        chat = [{"role": "user", "content": ""}]
    if columns.system and (system := _system(cells, columns.system)).strip():
        own = chat.pop(0)["content"] if chat[0]["role"] == "system" else ""
        chat.insert(0, {"role": "system", "content": own if system.strip() in own else f"{system}\n\n{own}".strip()})
    tools = cells[columns.tools] if columns.tools else None
    if not tools and isinstance(request, dict):
        tools = request.get("tools")
    return {"messages": chat, "tools": tools_of(tools)}, is_complete


def _system(cells: Cells, column: str) -> str:
    if isinstance(parts := cells[column], list):
        return messages_of([{"role": "system", "content": parts}])[0]["content"]
    return cell_text(cells, column)


def _said(cell: object, role: str | None) -> list[Json]:
    """The messages in a cell. With a `role`, it may also hold a bare text."""
    if cell is None or (isinstance(cell, str) and cell.strip() in ("", "[]")):
        return []
    is_text = role and not isinstance(cell, list | dict) and not is_chat(cell) and not str(cell).startswith("[{")
    return [{"role": role, "content": cell_text({"": cell}, "")}] if is_text else messages_of(cell)


def _before_and_after(prompt: list[Json], cells: Cells, columns: TextColumns) -> tuple[list[Json], list[Json]]:
    """A prompt and its completion, which may be given as the whole chat."""

    def answer_in(column: str) -> list[Json]:
        if column in columns.chats:
            return _said(cells[column], "assistant")
        return [{"role": "assistant", "content": text} for text in [cell_text(cells, column)] if text.strip()]

    answer = answer_in(str(columns.target))
    if not answer or answer[0]["role"] not in ("system", "user"):
        return prompt, answer
    if columns.rejected:
        other = answer_in(columns.rejected)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(answer[:-1], other, strict=False))))
    else:
        shared = len(prompt) if answer[: len(prompt)] == prompt else 0
    # A prompt beside whole chats mostly repeats their start, and is kept where it does not.
    said = {each["content"] for each in answer}
    return [each for each in prompt if each["content"] not in said] + answer[: shared or 1], answer[shared or 1 :]
