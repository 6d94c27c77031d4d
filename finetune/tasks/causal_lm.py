"""Predicting the next token of plain texts, of completions, or of the answers in chats."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from finetune.data.language_columns import holds_chats
from finetune.data.language_files import read_language_file
from finetune.errors import FinetuneError
from finetune.model.chats import ChatTemplate
from finetune.model.generation import generate
from finetune.model.sequential import Model
from finetune.settings import ReadingSettings, RunSettings
from finetune.tasks.base import Rows, texts_of
from finetune.tasks.language import (
    Example,
    LanguageTask,
    even_parts,
    has_written_targets,
    is_running_text,
    is_tokenized,
)
from finetune.tasks.sample import Sample
from finetune.training.callbacks import Callback, Run
from finetune.training.defaults import Rules
from finetune.training.inference import evaluating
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
    def reason_for(cls, sample: Sample) -> str | None:
        table, settings = sample.table, sample.settings
        if table is not None and not settings.label_column and table.columns == ["text"]:
            is_plain = sample.path.lower().endswith(".jsonl")  # in a CSV, one column may mean a wrong delimiter
        else:
            is_plain = is_running_text(sample)
        if is_plain:
            return "the file is plain text and the model is a decoder" if sample.architecture == "decoder" else None
        has_chats = table is not None and "messages" in table.columns and holds_chats(table, "messages")
        if has_chats and not settings.label_column and settings.text_column in (None, ("messages",)):
            return "its rows are chats"
        is_clear = has_written_targets(sample) and sample.architecture == "decoder"
        return "its targets are texts and the model is a decoder" if is_clear else None

    @classmethod
    def read(cls, path: str, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool) -> tuple[Rows, dict]:
        rows, decided = read_language_file(path, settings, known, labelled, with_target=None)
        form = (decided if labelled or not known else known)["form"]
        for row in rows:
            if "source" in row:
                row.update(_row_of(row.pop("source"), form))
            if "target" in row:
                row["completion"] = row.pop("target")
        return rows, decided

    @classmethod
    def split_key(cls, row: Mapping[str, Any]) -> dict[str, Any]:
        """The answers to one prompt, or to one opening of a chat, stay together."""
        messages = row.get("messages")
        if isinstance(messages, list):
            asked = (
                place for place, each in enumerate(messages) if isinstance(each, dict) and each.get("role") == "user"
            )
            messages = messages[: next(asked, len(messages)) + 2]
        return {"text": row.get("prompt") or row.get("text") or str(messages), "group": row.get("group")}

    @classmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        model = cls.load_model(settings, _BLOCK_LENGTH if "text" in rows[0] else _ANSWERED_LENGTH)
        model.metadata["max_new_tokens"] = settings.max_new_tokens
        cls(model).new_tokens({}, _NEW_TOKENS)  # refuses a number that the model cannot take
        return model

    def own_rules(self) -> Rules:
        # Every token is a target, so a small batch holds many, and a few passes are enough to overfit.
        return Rules(head_lr=None, batch_size=8, wanted_steps=1000, fewest_epochs=2, most_epochs=4)

    def examples_of(self, row: Mapping[str, Any]) -> list[Example]:
        if row.get("messages") is not None:
            return self._chat_examples(row)
        if row.get("prompt") is None:
            return self._blocks(self.text_in(row, "text"))
        prompt = self.text_in(row, "prompt")
        context, examples = self._opened(prompt), []
        for completion in self.texts_in(row, "completion"):
            # The model learns to write the space itself, so a prompt needs nothing added when it is in use.
            gap = " " if prompt[-1:].strip() and completion[:1].strip() else ""
            examples.append(self._answered(context, [*self._following(prompt, gap + completion), self.ends[0]]))
        return examples

    def as_row(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return super().as_row(item)
        if isinstance(item, list) and item and isinstance(item[0], Mapping):
            return {"messages": item}
        return _row_of(texts_of(item, [1])[0], self.model.metadata.get("columns", {}).get("form", "text"))

    def input_of(self, row: Mapping[str, Any], **options: Any) -> Example:
        new_tokens = self.new_tokens(options, _NEW_TOKENS)
        room = min(self.max_length, self.positions - new_tokens) if self.positions else self.max_length
        if row.get("messages") is not None:
            ids, form = self.ids(self._template.prompt(row["messages"], row.get("tools"))), "chat"
        else:
            ids = self._opened(self.text_in(row, "prompt", "text"))
            form = "text" if row.get("prompt") is None else "pairs"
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

    def _blocks(self, text: str) -> list[Example]:
        """Each block starts with the last token of the one before, so that every token is a target once."""
        if not (ids := self.ids(text)):
            return []
        start = self.frame[0]
        ids = [*start, *ids, self.ends[0]]
        first = max(len(start), 1)
        examples = []
        for part in even_parts(len(ids) - first, self.max_length - len(start) - 1):
            begin, end = first + part.start, first + part.stop
            examples.append(self._answered([*start, ids[begin - 1]] if part.start else ids[:first], ids[begin:end]))
        return examples

    def _chat_examples(self, row: Mapping[str, Any]) -> list[Example]:
        """One example, unless the chat is too long or the template writes past turns differently from the last."""
        examples: list[Example] = []
        for prompt, answer in self._template.turns(row["messages"], row.get("tools")):
            example = self._answered(self.ids(prompt), [*self._following(prompt, answer), self._end_of_turn])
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

    def _opened(self, text: str) -> list[int]:
        """With the tokenizer's start token. A model needs something to go on from, even for an empty text."""
        start = self.tokenizer.bos_token_id
        return self.frame[0] + self.ids(text) or [self.ends[0] if start is None else start]

    def _following(self, prompt: str, text: str) -> list[int]:
        """The tokens of a text as they are after the prompt, unless one would span the two."""
        before, whole = self.ids(prompt), self.ids(prompt + text)
        return whole[len(before) :] if whole[: len(before)] == before else self.ids(text)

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


def _row_of(text: str, form: str) -> dict[str, Any]:
    if form == "chat":
        return {"messages": [{"role": "user", "content": text}]}
    return {"prompt" if form == "pairs" else "text": text}


def _with_opening_only(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """A plain text is cut short, so that there is something to go on with."""
    if not isinstance(text := row.get("text"), str):
        return row
    return {**row, "text": text[: min(len(text) // 2, _SAMPLE_OPENING)].rsplit(" ", 1)[0]}


def _shortened(ids: list[int], length: int, head: int) -> list[int]:
    """Cut after the first `head` tokens: a prompt's start holds its instruction, and its end the cue to answer."""
    return ids if len(ids) <= length else ids[:head] + ids[len(ids) - length + head :]
