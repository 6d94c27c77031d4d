"""Finds the answers in what a chat template writes, whether or not it marks them."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from datetime import date
from functools import cached_property

from finetune.model.text.markers import Markers
from finetune.schema import Json, Tokenizer
from finetune.texts import encodable

Messages = Sequence[Json]

TOOL_CALLS = "tool calls"
CONTEXT_ONLY = "context_only"  # the key that marks an answer which is read and not learnt

REASONING = ("reasoning_content", "reasoning", "thinking")
_REASONING_KINDS = [f"the thoughts under {key!r}" for key in REASONING]
_ANSWER = {"role": "assistant", "content": "a"}
_REMEMBERED = 1000
_STAND_IN = "\ue000answer\ue000"  # private-use characters, which no template writes
# Some templates write today's date, which would change a run's data overnight.
_TODAY = date(2025, 1, 1)


class ChatTemplate:
    """Its methods raise a ValueError that says what is wrong with a chat."""

    def __init__(self, tokenizer: Tokenizer, is_earlier: bool = False) -> None:
        self._tokenizer, self._is_earlier = tokenizer, is_earlier
        self._probed: dict[str, list[str]] = {}

    def turns(self, messages: object, tools: object = None) -> list[tuple[str, str]]:
        """For each answer: all that the model has read by then, and what it writes, without the end of the turn."""
        chat, turns = self._without_markers(messages), []
        for place in learnt_places(chat):
            prompt, ending = self._around_answer(chat[:place], tools)
            written = self._render(chat[: place + 1], tools)
            if not written.startswith(prompt):
                prompt = os.path.commonprefix([prompt, written])  # noqa: RUF071 (they are no paths)
            answer = written[len(prompt) :]
            if self._closing and self._closing in answer[-len(ending) :]:
                answer = answer[: answer.index(self._closing, max(len(answer) - len(ending), 0))]
            else:
                answer = answer.removesuffix(ending)
            turns.append((prompt, answer))
        if not turns:
            raise ValueError("the chat has no answer to learn. Add a message with the role 'assistant' after another")
        return turns

    def prompt(self, messages: object, tools: object = None) -> str:
        """The chat up to where the next answer starts. A last answer that it holds is left out."""
        return self._around_answer(_before_answer(self._without_markers(messages)), tools)[0]

    def left_out(self, messages: object, tools: object, is_learnt: bool) -> list[str]:
        """The kinds of thing in a chat that the template does not write: in training, or else in its prompt.

        Each text gives way to a number, which is looked for in the result, as the text itself may occur elsewhere.
        """
        chat = _checked(messages)
        probe = _Probe(chat if is_learnt else [*_before_answer(chat), _ANSWER], tools)
        if (key := repr([is_learnt, probe.messages, probe.tools])) not in self._probed:
            if len(self._probed) == _REMEMBERED:
                self._probed.clear()
            self._probed[key] = list(dict.fromkeys(self._missing(probe, is_learnt)))
        return self._probed[key]

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token that the template puts after an answer, which need not be the tokenizer's end token."""
        return self._tokenizer.convert_tokens_to_ids(self._closing) if self._closing else None

    @cached_property
    def _closing(self) -> str:
        ending = self._around_answer([{"role": "user", "content": "Hello"}], None)[1]
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        found = [token for token in added if token.strip() and token in ending]
        return min(found, key=lambda token: (ending.index(token), -len(token)), default="")

    def _missing(self, probe: _Probe, is_learnt: bool) -> Iterator[str]:
        """An answer is judged as the last message, which is how it is learnt; all else when the chat is whole."""
        answers = learnt_places(probe.messages)
        for last in answers if is_learnt else answers[-1:]:
            try:
                written = self._render(probe.messages[: last + 1], probe.tools)
            except ValueError:  # the real chat will be refused with the reason, if it has the same fault
                continue
            for mark, (place, kind) in probe.marks.items():
                # Templates leave out the reasoning of earlier turns by design.
                is_context = last == answers[-1] and place < last and kind not in _REASONING_KINDS
                if (place == last or is_context) and mark not in written:
                    yield f"earlier {kind}" if is_context and kind == TOOL_CALLS else kind

    def _without_markers(self, messages: object) -> Messages:
        """Without the start and end tokens that the template adds itself."""
        return [
            {**each, "content": self._markers.removed_from(each["content"])}
            if isinstance(each.get("content"), str)
            else each
            for each in _checked(messages)
        ]

    @cached_property
    def _markers(self) -> Markers:
        if self._is_earlier:
            return Markers()
        return Markers([self._tokenizer.bos_token], [self._closing, self._tokenizer.eos_token])

    def _around_answer(self, messages: Messages, tools: object) -> tuple[str, str]:
        written = self._render([*messages, {"role": "assistant", "content": _STAND_IN}], tools)
        before, found, after = written.partition(_STAND_IN)
        if not found:
            raise ValueError("the model's chat template leaves out the answers. Use a model with another template")
        return before.rstrip(" "), after  # a space is part of the token that follows it

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Most templates write a call's arguments as JSON themselves. Others fail on an object, or print Python's."""
        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {"key": "value"}}}
        chat: Messages = [{"role": "user", "content": "Hello"}, {**_ANSWER, "content": "", "tool_calls": [call]}]
        try:
            return "{'key'" in self._written(chat, None)
        except ValueError:
            with suppress(ValueError):
                return '{"key"' in self._written(list(map(_with_arguments_as_text, chat)), None)
            return False

    def _render(self, messages: Messages, tools: object) -> str:
        if not self._is_earlier and any(each.get("tool_calls") for each in messages) and self._takes_arguments_as_text:
            messages = list(map(_with_arguments_as_text, messages))
        return self._written(messages, tools)

    def _written(self, messages: Messages, tools: object) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                "this is a chat, but the model has no chat template. "
                "Use a chat model, or give a prompt and a completion in each row"
            )
        try:
            written = self._tokenizer.apply_chat_template(
                list(messages), tools=tools or None, tokenize=False, strftime_now=_TODAY.strftime
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the model's chat template refuses this chat ({error}). Correct its messages") from error
        return encodable(written)


class _Probe:
    """A chat of the same shape, whose `marks` each have a message's place and what they stand for."""

    def __init__(self, messages: Messages, tools: object) -> None:
        self.marks: dict[str, tuple[int, str]] = {}
        self.messages = [self._message(message, place) for place, message in enumerate(messages)]
        self.tools = [self._tool(each) for each in tools] if isinstance(tools, list | tuple) else tools

    def _message(self, message: Json, place: int) -> Json:
        role, made = message["role"], {**message, "content": ""}
        kinds = {"content": f"the texts of {role!r} messages"} | dict(zip(REASONING, _REASONING_KINDS, strict=True))
        for key, kind in kinds.items():
            if isinstance(message.get(key), str) and message[key].strip():
                made[key] = self._mark(place, kind)
        if calls := message.get("tool_calls"):
            made["tool_calls"] = [self._call(each, place) for each in (calls if isinstance(calls, list) else [calls])]
        return made

    def _call(self, call: object, place: int) -> object:
        if not isinstance(call, Mapping):
            return self._mark(place, TOOL_CALLS)
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": self._call(call["function"], place)}
        made = {**call, "name": self._mark(place, TOOL_CALLS)}
        if (given := call.get("arguments")) and given != "{}":
            arguments = {"value": self._mark(place, TOOL_CALLS)}
            made["arguments"] = json.dumps(arguments) if isinstance(given, str) else arguments
        return made

    def _tool(self, tool: object) -> object:
        if not isinstance(tool, Mapping):  # a function, which transformers describes
            return tool
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self._tool(tool["function"])}
        return {**tool, "name": self._mark(-1, "the descriptions under 'tools'")}

    def _mark(self, place: int, kind: str) -> str:
        mark = f"70913{len(self.marks)}31907"  # digits, which neither a change of case nor JSON alters
        self.marks[mark] = place, kind
        return mark


def learnt_places(messages: Messages) -> list[int]:
    """Where the answers to learn are. Nothing asks for a greeting that opens the chat."""
    return [i for i, each in enumerate(messages) if i and each["role"] == "assistant" and not each.get(CONTEXT_ONLY)]


def _with_arguments_as_text(message: Json) -> Json:
    calls = deepcopy(message.get("tool_calls"))
    for function in (call["function"] for call in calls or ()):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message | {"tool_calls": calls} if calls else message


def _before_answer(messages: Messages) -> Messages:
    return messages[:-1] if len(messages) > 1 and messages[-1]["role"] == "assistant" else messages


def _checked(messages: object) -> Messages:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("a chat must be a list of messages, each with a 'role' and a 'content'")
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not (has_role and (isinstance(message.get("content"), str) or message.get("tool_calls"))):
            raise ValueError(f"message {number} needs a text under 'role' and one under 'content'")
    return messages
