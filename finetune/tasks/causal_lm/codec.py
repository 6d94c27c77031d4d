"""Plain texts, completions and chats, with the loss on what the model is to write."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from finetune.model.text.chats import TOOL_CALLS, ChatTemplate
from finetune.model.text.long_texts import both_ends, opening
from finetune.model.text.markers import Markers
from finetune.notices import noticing
from finetune.schema import Example, Record, Row
from finetune.settings.generation import SAMPLING_OPTIONS
from finetune.tasks.codec import Arrays, texts_of
from finetune.tasks.shared.language.codec import Ids, LanguageCodec, even_parts, row_origin
from finetune.tasks.shared.language.messages import messages_of, tools_of
from finetune.tasks.shared.language.reader import row_of_prompt
from heads.labels import IGNORED_LABEL

TEMPLATE_UNUSED = (
    "This model has a chat template, which is not applied to prompts and completions: they are learnt as plain text. "
    "To make each a user's message and its answer, "
)


class CausalLMCodec(LanguageCodec):
    options = ("max_new_tokens", *SAMPLING_OPTIONS)
    usual_new_tokens = 256
    row_keys = "a 'text', a 'prompt' and a 'completion', 'messages'"

    @property
    def form(self) -> str:
        """How a bare text is read: as "text", as the prompt of "pairs", or as a user's message in a "chat"."""
        return "chat" if self.saved.get("chat_template") else self.saved.get("columns", {}).get("form", "text")

    def texts_to_learn(self, row: Example) -> list[str]:
        """A plain text; or for each answer its prompt, both together, and the answer alone."""
        if chats := self._chats(row, is_answered=True):
            turns = [turn for chat in chats for turn in self._turns(chat, row)]
        elif row.get("prompt") is None:
            return [self._tidied(self.text_in(row, "text"))]
        else:
            self._tell_of_unused_template()
            prompt = self._tidied(self.text_in(row, "prompt"), is_open=True)
            # The model learns to write the space itself, so a prompt needs nothing added when it is in use.
            gap = " " if prompt[-1:].strip() else ""
            answers = [self._tidied(self._starts.removed_from(text)) for text in self.texts_in(row, "completion")]
            turns = [(prompt, (gap if text[:1].strip() else "") + text) for text in answers]
        used = [(self._used(prompt), opening(self.tokenizer, answer, self.max_length)) for prompt, answer in turns]
        return [text for prompt, answer in used for text in (prompt, prompt + answer, answer)]

    def targets_among(self, texts: list[tuple[str, Ids]]) -> list[tuple[str, Ids]]:
        return texts if len(texts) == 1 else texts[2::3]

    def examples_of(self, row: Example, ids: list[Ids]) -> list[Row]:
        return self._blocks(ids[0]) if len(ids) == 1 else self.answers(row, ids)

    def answers(self, row: Example, ids: list[Ids], longest: int = 0) -> list[Row]:
        """A prompt is cut as for an answer of at least `longest` tokens, so that other answers can have the same."""
        turns = [(ids[place], answer_tokens(*ids[place : place + 3])) for place in range(0, len(ids), 3)]
        if row.get("messages") is not None:
            return self._chat_examples(turns, longest)
        if self._is_chat(row):
            return [example for turn in turns for example in self._chat_examples([turn], longest)]
        return [self._answered(self._opened(prompt), self._ended(answer), longest) for prompt, answer in turns]

    def as_row(self, item: object) -> Row:
        if isinstance(item, Mapping):
            return super().as_row(item)
        if isinstance(item, list) and item and isinstance(item[0], Mapping):
            return {"messages": item}
        return row_of_prompt(texts_of(item, [1])[0], self.form)

    def input_text(self, row: Example) -> str:
        if chats := self._chats(row, is_answered=False):
            tools = self._tools(row)
            prompt = self._template.prompt(chats[0], tools)
            self._tell_of(self._template.left_out(chats[0], tools, is_learnt=False), row)
            return self._used(prompt)
        return self._used(self._tidied(self.text_in(row, "prompt", "text"), is_open=True))

    def input_of(self, row: Example, ids: Ids, **options: int) -> Row:
        new_tokens = self.new_tokens(options)
        room = min(self.max_length, self.head["positions"] - new_tokens) if self.head["positions"] else self.max_length
        if self._is_chat(row):
            form = "chat"
        else:
            ids, form = self._opened(ids), "text" if row.get("prompt") is None else "pairs"
        kept = _shortened(ids, room, len(self.frame[0]) if form == "text" else room // 2)
        return {"input_ids": kept, "truncated": len(kept) < len(ids), "for_decoding": {"form": form}}

    def ends_of(self, examples: Sequence[Row]) -> Ids:
        is_chat = any(example["for_decoding"]["form"] == "chat" for example in examples)
        return [self.end_of_turn, *self.ends] if is_chat else self.ends

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        records = []
        for ids, example in zip(outputs, examples, strict=True):
            prompt, form = example["input_ids"], example["for_decoding"]["form"]
            # Decoded alone, new tokens can lose the space that they start with.
            before, whole = self.decoded(prompt), self.decoded(prompt + ids)
            text = whole[len(before) :] if whole.startswith(before) else self.decoded(ids)
            records.append({"text": {"text": text, "pairs": text.removeprefix(" "), "chat": text.strip()}[form]})
        return records

    def _blocks(self, ids: Ids) -> list[Row]:
        """Each block starts with the last token of the one before, so that every token is a target once."""
        if not (ids := self._without_start(ids)):
            return []
        start = self.frame[0]
        ids = start + self._ended(ids)
        first = max(len(start), 1)
        examples = []
        for part in even_parts(len(ids) - first, self.max_length - len(start) - 1):
            begin, end = first + part.start, first + part.stop
            examples.append(self._answered([*start, ids[begin - 1]] if part.start else ids[:first], ids[begin:end]))
        return examples

    def _chat_examples(self, turns: list[tuple[Ids, Ids]], longest: int) -> list[Row]:
        """One example, unless the chat is too long or the template writes past turns differently from the last."""
        examples: list[Row] = []
        for prompt, answer in turns:
            example = self._answered(prompt, [*answer, self.end_of_turn], longest)
            if examples and not (example["truncated"] or examples[-1]["truncated"]):
                earlier = examples[-1]["input_ids"]
                if example["input_ids"][: len(earlier)] == earlier:
                    example["labels"][: len(earlier)] = examples.pop()["labels"]
            examples.append(example)
        return examples

    def _answered(self, context: list[int], answer: list[int], longest: int = 0) -> Row:
        """With loss on the answer alone. If they are too long, each keeps at least half of the room."""
        length = len(context) + len(answer)
        most = max(self.max_length - len(context), self.max_length // 2)
        answer = answer[:most]  # a cut takes the end token too
        room = self.max_length - min(max(len(answer), longest), most)
        context = _shortened(context, room, room // 2)
        labels = [IGNORED_LABEL] * len(context) + answer
        return {"input_ids": context + answer, "labels": labels, "truncated": len(labels) < length}

    def _opened(self, ids: Ids) -> Ids:
        """With the tokenizer's start token. A model needs something to go on from, even for an empty text."""
        start = self.tokenizer.bos_token_id
        return self.frame[0] + self._without_start(ids) or [self.ends[0] if start is None else start]

    def _without_start(self, ids: Ids) -> Ids:
        start = self.frame[0]
        while start and not self.text.earlier_encoding and ids[: len(start)] == start:
            ids = ids[len(start) :]
        return ids

    def _ended(self, ids: Ids) -> Ids:
        """A text that has one of the model's end tokens keeps that one."""
        return ids if ids and ids[-1] in self.ends and not self.text.earlier_encoding else [*ids, self.ends[0]]

    def _tidied(self, text: str, is_open: bool = False) -> str:
        """Without white space outside its own start and end tokens, which would hide them."""
        if text.lstrip().startswith(self._starts.starts):
            text = text.lstrip()
        return text.rstrip() if not is_open and text.rstrip().endswith(self._ends.ends) else text

    def _used(self, prompt: str) -> str:
        return both_ends(self.tokenizer, prompt, self.max_length)

    def _is_chat(self, row: Example) -> bool:
        is_templated = bool(self.saved.get("chat_template")) and row.get("prompt") is not None
        return is_templated or row.get("messages") is not None

    def _chats(self, row: Example, is_answered: bool) -> list[list[Row]]:
        """The row's own, or under --chat-template one for each of its completions."""
        if not self._is_chat(row):
            return []
        if row.get("messages") is not None:
            # A reader has done this for a file's rows, but a script passes its own.
            return [row["messages"] if self.text.earlier_encoding else messages_of(row["messages"])]
        asked = [{"role": "user", "content": self.text_in(row, "prompt")}]
        if not is_answered:
            return [asked]
        return [[*asked, {"role": "assistant", "content": text}] for text in self.texts_in(row, "completion")]

    def _tools(self, row: Example) -> object:
        return row.get("tools") if self.text.earlier_encoding else tools_of(row.get("tools"))

    def _turns(self, chat: list[Row], row: Example) -> list[tuple[str, str]]:
        tools = self._tools(row)
        left_out = self._template.left_out(chat, tools, is_learnt=True)
        if TOOL_CALLS in left_out and not self.text.earlier_encoding:
            raise ValueError(
                "this model's chat template cannot write a tool call, so the model would learn to leave it out. Use a "
                "model whose template has tool calls, or write the call into the message's 'content'"
            )
        self._tell_of(left_out, row)
        return self._template.turns(chat, tools)

    def _tell_of(self, left_out: list[str], row: Example) -> None:
        wording = (
            "This model's chat template leaves out {fault}, so the model never sees them ({count} chats; first: "
            "{first}). Move them into a message that it keeps, or use another model."
        )
        with noticing(0) as notices:
            for part in left_out:
                notices.add(part, row_origin(row), wording)

    def _tell_of_unused_template(self) -> None:
        """For a model from parts; `build` has told of any other."""
        if self.tokenizer.chat_template and not self.saved.keys() & {"task", "chat_template"}:
            with noticing(0) as notices:
                notices.add(TEMPLATE_UNUSED, "", '{fault}set model.metadata["chat_template"] = True.')

    @cached_property
    def _starts(self) -> Markers:
        return self.markers(self.frame[0], [])

    @cached_property
    def _ends(self) -> Markers:
        return self.markers([], self.ends)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, is_earlier=self.text.earlier_encoding)

    @property
    def end_of_turn(self) -> int:
        return self.ends[0] if self._template.end_of_turn is None else self._template.end_of_turn


def answer_tokens(prompt: Ids, whole: Ids, alone: Ids) -> Ids:
    """The tokens of an answer as they are after the prompt, unless one would span the two."""
    return whole[len(prompt) :] if whole[: len(prompt)] == prompt else alone


def _shortened(ids: list[int], length: int, head: int) -> list[int]:
    """Cut after the first `head` tokens: a prompt's start holds its instruction, and its end the cue to answer."""
    return ids if len(ids) <= length else ids[:head] + ids[len(ids) - length + head :]
