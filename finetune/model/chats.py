"""Finds the answers in what a chat template writes, whether or not it marks them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import Any

Messages = Sequence[Mapping[str, Any]]

_STAND_IN = "\ue000answer\ue000"  # private-use characters, which no template writes
# Some templates write today's date, which would change a run's data overnight.
_TODAY = date(2025, 1, 1)


class ChatTemplate:
    """Its methods raise a ValueError that says what is wrong with a chat."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def turns(self, messages: Any, tools: Any = None) -> list[tuple[str, str]]:
        """For each answer: all that the model has read by then, and what it writes, without the end of the turn."""
        _check(messages)
        turns = []
        for place, message in enumerate(messages):
            if message["role"] == "assistant" and place:  # nothing asks for a greeting that opens the chat
                prompt, ending = self._around_answer(messages[:place], tools)
                written = self._render(messages[: place + 1], tools)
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

    def prompt(self, messages: Any, tools: Any = None) -> str:
        """The chat up to where the next answer starts. A last answer that it holds is left out."""
        _check(messages)
        has_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
        return self._around_answer(messages[:-1] if has_answer else messages, tools)[0]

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

    def _around_answer(self, messages: Messages, tools: Any) -> tuple[str, str]:
        written = self._render([*messages, {"role": "assistant", "content": _STAND_IN}], tools)
        before, found, after = written.partition(_STAND_IN)
        if not found:
            raise ValueError("the model's chat template leaves out the answers. Use a model with another template")
        return before.rstrip(" "), after  # a space is part of the token that follows it

    def _render(self, messages: Messages, tools: Any) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError(
                "this is a chat, but the model has no chat template. "
                "Use a chat model, or give a prompt and a completion in each row"
            )
        try:
            return self._tokenizer.apply_chat_template(
                list(messages), tools=tools or None, tokenize=False, strftime_now=_TODAY.strftime
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the model's chat template refuses this chat ({error}). Correct its messages") from error


def _check(messages: Any) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("a chat must be a list of messages, each with a 'role' and a 'content'")
    for number, message in enumerate(messages, 1):
        has_role = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not (has_role and (isinstance(message.get("content"), str) or message.get("tool_calls"))):
            raise ValueError(f"message {number} needs a text under 'role' and one under 'content'")
