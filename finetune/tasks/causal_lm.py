"""Predicting the next token of plain texts, of completions, or of the answers in chats."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from finetune.errors import FinetuneError
from finetune.model.chats import ChatTemplate
from finetune.model.execution import evaluating
from finetune.model.generation import generate
from finetune.model.sequential import Model
from finetune.reading.storage import Rows
from finetune.reading.tasks.language import row_of_prompt
from finetune.settings import RunSettings
from finetune.tasks.base import texts_of
from finetune.tasks.language import (
    Example,
    Ids,
    LanguageTask,
    even_parts,
    is_tokenized,
)
from finetune.training.callbacks import Callback, Run
from finetune.training.defaults import Rules
from heads.layout import IGNORED_LABEL

logger = logging.getLogger("finetune")

_BLOCK_LENGTH = 512  # plain text is split at this length and loses nothing
_ANSWERED_LENGTH = 1024  # prompts and answers are cut
_NEW_TOKENS = 256
_SAMPLES, _SAMPLE_TOKENS, _SAMPLE_OPENING, _SHOWN_CHARACTERS = 3, 32, 60, 100


class CausalLM(LanguageTask):
    name = "causal-lm"
    options = ("max_new_tokens",)
    row_keys = "a 'text', a 'prompt' and a 'completion', 'messages'"

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        model = cls.load_model(settings, _BLOCK_LENGTH if "text" in rows[0] else _ANSWERED_LENGTH)
        model.metadata["max_new_tokens"] = settings.max_new_tokens
        cls(model).new_tokens({}, _NEW_TOKENS)  # refuses a number that the model cannot take
        return model

    def own_rules(self) -> Rules:
        # Every token is a target, so a small batch holds many, and a few passes are enough to overfit.
        return Rules(head_lr=None, batch_size=8, wanted_steps=1000, fewest_epochs=2, most_epochs=4)

    def texts_to_learn(self, row: Mapping[str, Any]) -> list[str]:
        """A plain text; or for each answer its prompt, both together, and the answer alone."""
        if row.get("messages") is not None:
            turns = self._template.turns(row["messages"], row.get("tools"))
        elif row.get("prompt") is None:
            return [self.text_in(row, "text")]
        else:
            prompt = self.text_in(row, "prompt")
            # The model learns to write the space itself, so a prompt needs nothing added when it is in use.
            gap = " " if prompt[-1:].strip() else ""
            turns = [(prompt, (gap if text[:1].strip() else "") + text) for text in self.texts_in(row, "completion")]
        return [text for prompt, answer in turns for text in (prompt, prompt + answer, answer)]

    def examples_of(self, row: Mapping[str, Any], ids: list[Ids]) -> list[Example]:
        if len(ids) == 1:
            return self._blocks(ids[0])
        turns = [(ids[place], _following(*ids[place : place + 3])) for place in range(0, len(ids), 3)]
        if row.get("messages") is not None:
            return self._chat_examples(turns)
        return [self._answered(self._opened(prompt), [*answer, self.ends[0]]) for prompt, answer in turns]

    def as_row(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return super().as_row(item)
        if isinstance(item, list) and item and isinstance(item[0], Mapping):
            return {"messages": item}
        return row_of_prompt(texts_of(item, [1])[0], self.model.metadata.get("columns", {}).get("form", "text"))

    def input_text(self, row: Mapping[str, Any]) -> str:
        if row.get("messages") is not None:
            return self._template.prompt(row["messages"], row.get("tools"))
        return self.text_in(row, "prompt", "text")

    def input_of(self, row: Mapping[str, Any], ids: Ids, **options: Any) -> Example:
        new_tokens = self.new_tokens(options, _NEW_TOKENS)
        room = min(self.max_length, self.positions - new_tokens) if self.positions else self.max_length
        if row.get("messages") is not None:
            form = "chat"
        else:
            ids, form = self._opened(ids), "text" if row.get("prompt") is None else "pairs"
        kept = _shortened(ids, room, len(self.frame[0]) if form == "text" else room // 2)
        return {"input_ids": kept, "truncated": len(kept) < len(ids), "for_decoding": {"form": form}}

    def records_of(self, examples: Sequence[Example], **options: Any) -> list[Any]:
        prompts = [example["input_ids"] for example in examples]
        forms = [example["for_decoding"]["form"] for example in examples]
        ends = [self._end_of_turn, *self.ends] if "chat" in forms else self.ends
        written = generate(self.transformer, prompts, self.new_tokens(options, _NEW_TOKENS), ends)
        records = []
        for prompt, ids, form in zip(prompts, written, forms, strict=True):
            # Decoded alone, new tokens can lose the space that they start with.
            before, whole = self.decoded(prompt), self.decoded(prompt + ids)
            text = whole[len(before) :] if whole.startswith(before) else self.decoded(ids)
            records.append({"text": {"text": text, "pairs": text.removeprefix(" "), "chat": text.strip()}[form]})
        return records

    def callbacks(self, dev_data: Any) -> list[Callback]:
        if not (isinstance(dev_data, list | tuple) or hasattr(dev_data, "select")):  # a stream is not read twice
            return []
        count = min(_SAMPLES, len(dev_data))
        rows = [dev_data[len(dev_data) * number // count] for number in range(count)]
        if any(map(is_tokenized, rows)):
            return []
        options = {"max_new_tokens": min(_SAMPLE_TOKENS, self.new_tokens({}, _NEW_TOKENS))}
        try:
            examples = self.encode_inputs([_with_opening_only(row) for row in rows], **options)
        except FinetuneError:  # rows for a user's collator; a fault in ours is reported when they are scored
            return []
        return [SampleGenerations(self, examples, options)] if examples else []

    def _blocks(self, ids: Ids) -> list[Example]:
        """Each block starts with the last token of the one before, so that every token is a target once."""
        if not ids:
            return []
        start = self.frame[0]
        ids = [*start, *ids, self.ends[0]]
        first = max(len(start), 1)
        examples = []
        for part in even_parts(len(ids) - first, self.max_length - len(start) - 1):
            begin, end = first + part.start, first + part.stop
            examples.append(self._answered([*start, ids[begin - 1]] if part.start else ids[:first], ids[begin:end]))
        return examples

    def _chat_examples(self, turns: list[tuple[Ids, Ids]]) -> list[Example]:
        """One example, unless the chat is too long or the template writes past turns differently from the last."""
        examples: list[Example] = []
        for prompt, answer in turns:
            example = self._answered(prompt, [*answer, self._end_of_turn])
            if examples and not (example["truncated"] or examples[-1]["truncated"]):
                earlier = examples[-1]["input_ids"]
                if example["input_ids"][: len(earlier)] == earlier:
                    example["labels"][: len(earlier)] = examples.pop()["labels"]
            examples.append(example)
        return examples

    def _answered(self, context: list[int], answer: list[int]) -> Example:
        """With loss on the answer alone. If they are too long, each keeps at least half of the room."""
        length = len(context) + len(answer)
        answer = answer[: max(self.max_length - len(context), self.max_length // 2)]  # a cut takes the end token too
        room = self.max_length - len(answer)
        context = _shortened(context, room, room // 2)
        labels = [IGNORED_LABEL] * len(context) + answer
        return {"input_ids": context + answer, "labels": labels, "truncated": length > self.max_length}

    def _opened(self, ids: Ids) -> Ids:
        """With the tokenizer's start token. A model needs something to go on from, even for an empty text."""
        start = self.tokenizer.bos_token_id
        return self.frame[0] + ids or [self.ends[0] if start is None else start]

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @property
    def _end_of_turn(self) -> int:
        return self.ends[0] if self._template.end_of_turn is None else self._template.end_of_turn


class SampleGenerations(Callback):
    """Logs what the model writes for a few dev rows."""

    def __init__(self, task: CausalLM, examples: list[Example], options: Mapping[str, Any]) -> None:
        self._task, self._examples, self._options = task, examples, options

    def on_evaluation_end(self, run: Run, scores: Mapping[str, Any]) -> None:
        if not run.is_main:
            return
        with evaluating(run.model):
            records = self._task.records_of(self._examples, **self._options)
        prompts = [self._task.decoded(example["input_ids"]) for example in self._examples]
        run.log_table("generations", [{"prompt": each} | record for each, record in zip(prompts, records, strict=True)])
        for prompt, record in zip(prompts, records, strict=True):
            shown = prompt if len(prompt) <= _SHOWN_CHARACTERS else "..." + prompt[-_SHOWN_CHARACTERS:]
            logger.info("Sample at step %d: %r -> %r", run.step, shown, record["text"])


def _following(prompt: Ids, whole: Ids, alone: Ids) -> Ids:
    """The tokens of an answer as they are after the prompt, unless one would span the two."""
    return whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone


def _with_opening_only(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A plain text is cut short, so that there is something to go on with."""
    if not isinstance(text := row.get("text"), str):
        return row
    return {**row, "text": text[: min(len(text) // 2, _SAMPLE_OPENING)].rsplit(" ", 1)[0]}


def _shortened(ids: list[int], length: int, head: int) -> list[int]:
    """Cut after the first `head` tokens: a prompt's start holds its instruction, and its end the cue to answer."""
    return ids if len(ids) <= length else ids[:head] + ids[len(ids) - length + head :]
