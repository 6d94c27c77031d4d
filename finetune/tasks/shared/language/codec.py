"""Texts to the token ids that a language model reads and writes."""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import ClassVar

from evaluators import Evaluator
from evaluators.loss import PerplexityEvaluator
from finetune.errors import FinetuneError
from finetune.model.text.long_texts import whole_ids
from finetune.model.text.markers import Markers, frame_of
from finetune.model.text.unknown_tokens import Vocabulary
from finetune.notices import noticing
from finetune.schema import Example, Row, Scored, Shown
from finetune.tasks.codec import Codec, texts_of
from finetune.texts import encodable

Ids = list[int]

_CHUNK = 256


class LanguageCodec(Codec):
    """Rows that come tokenized pass through. Examples made from text are known by their `for_decoding`.

    `head` has the model's `ends`, the tokens that end a text, and its `positions` if they have a limit.
    """

    usual_new_tokens: ClassVar[int]
    row_keys: ClassVar[str]
    """What a row holds, in the words of an error message."""
    why_skipped: ClassVar[str] = "has no token to predict and is skipped"

    def evaluator(self) -> Evaluator:
        return PerplexityEvaluator()

    def mistakes(self, scored: Scored) -> Shown | None:
        return None

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        examples: list[Row] = []
        with noticing(len(rows)) as notices, notices.gathering():
            vocabulary = Vocabulary(self.tokenizer)
            for row, texts, ids in self._with_ids(rows, self.texts_to_learn, self.ids_to_learn):
                if texts and row.get("label") is False and "text" not in row and not self.text.earlier_encoding:
                    notices.add("is marked as bad and is skipped", row_origin(row), "{first} {fault} ({count} in all).")
                    continue
                if not texts:
                    examples += super().encode([row])
                    continue
                examples += (made := self.examples_of(row, ids))
                vocabulary.check_examples(made)
                vocabulary.check_targets(row_origin(row), self.targets_among(list(zip(texts, ids, strict=True))))
                if not made:
                    notices.add(self.why_skipped, row_origin(row), "{first} {fault} ({count} in all).")
        return examples

    def encode_inputs(self, inputs: Sequence[object], **options: int) -> list[Row]:
        examples: list[Row] = []
        rows, vocabulary = list(map(self.as_row, inputs)), Vocabulary(self.tokenizer)
        with noticing(0) as notices, notices.gathering():
            for row, _, ids in self._with_ids(rows, lambda row: [self.input_text(row)], self._grouped_ids):
                examples += [self.input_of(row, ids[0], **options)] if ids else super().encode([row])
                vocabulary.check_read(ids)
        return examples

    def as_row(self, item: object) -> Row:
        return super().as_row(item) if isinstance(item, Mapping) else {"text": texts_of(item, [1])[0]}

    def texts_to_learn(self, row: Example) -> list[str]:
        """All whose ids `examples_of` needs. A ValueError says what is wrong with the row."""
        return [self.input_text(row)]

    def ids_to_learn(self, texts: list[list[str]]) -> list[list[Ids]]:
        """For the `texts_to_learn` of several rows."""
        return self._grouped_ids(texts)

    def targets_among(self, texts: list[tuple[str, Ids]]) -> list[tuple[str, Ids]]:
        """Those of a row's `texts_to_learn`, with their ids, that the model learns to write."""
        return []

    @abstractmethod
    def examples_of(self, row: Example, ids: list[Ids]) -> list[Row]:
        """For training and scoring."""

    @abstractmethod
    def input_text(self, row: Example) -> str:
        """What a prediction starts from. A ValueError says what is wrong with the row."""

    @abstractmethod
    def input_of(self, row: Example, ids: Ids, **options: int) -> Row: ...

    @property
    def max_length(self) -> int:
        return self.text.max_length

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        return frame_of(self.tokenizer)

    def markers(self, starts: Ids, ends: Ids) -> Markers:
        """The tokens that this task adds, and that a text may have already."""
        return Markers() if self.text.earlier_encoding else Markers.of(self.tokenizer, starts, ends)

    @cached_property
    def frame_markers(self) -> Markers:
        return self.markers(*self.frame)

    @cached_property
    def ends(self) -> list[int]:
        if not (found := self.head["ends"]):
            raise FinetuneError("This model has no end token, so it cannot learn to stop. Set tokenizer.eos_token.")
        return found

    def decoded(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def text_in(self, row: Example, *keys: str) -> str:
        """The value of the first of `keys` that the row has."""
        text = next((row[key] for key in keys if row.get(key) is not None), None)
        if not isinstance(text, str):
            raise ValueError(f"a row needs {self.row_keys}, or 'input_ids'. Rename its fields, or pass collate_fn=")
        return encodable(text)

    def texts_in(self, row: Example, key: str) -> list[str]:
        """A text, or a list of alternatives."""
        given = row.get(key)
        return [self.text_in({key: each}, key) for each in (given if isinstance(given, list) and given else [given])]

    def new_tokens(self, options: Mapping[str, int]) -> int:
        """The longest text to generate: as the options of a prediction say, or else as training was told."""
        wanted = options.get("max_new_tokens")
        if wanted is None:
            wanted = self.saved.get("max_new_tokens")
        if wanted is None:
            return min(self.usual_new_tokens, (self.head["positions"] or sys.maxsize) // 2)
        most = self.head["positions"] and self.head["positions"] - 2
        if not isinstance(wanted, int) or not 1 <= wanted <= (most or wanted):
            bounds = f"from 1 to {most} for this model" if most else "of at least 1"
            raise FinetuneError(f"--max-new-tokens (max_new_tokens=) must be a number {bounds}, not {wanted!r}.")
        return wanted

    def _grouped_ids(self, texts: list[list[str]]) -> list[list[Ids]]:
        distinct = list(dict.fromkeys(text for group in texts for text in group))
        ids = dict(zip(distinct, whole_ids(self.tokenizer, distinct), strict=True))
        return [[ids[text] for text in group] for group in texts]

    def _with_ids(
        self,
        rows: Sequence[Row],
        texts_of: Callable[[Example], list[str]],
        tokenize: Callable[[list[list[str]]], list[list[Ids]]],
    ) -> Iterator[tuple[Row, list[str], list[Ids]]]:
        """Each row with its texts and their ids, found for many rows at once. A row that came tokenized has none."""
        remaining = iter(rows)
        while chunk := list(islice(remaining, _CHUNK)):
            texts = [[] if is_tokenized(row) else _naming_faults(texts_of, row) for row in chunk]
            ids = iter(tokenize(list(filter(None, texts))) if any(texts) else ())
            yield from ((row, own, next(ids) if own else []) for row, own in zip(chunk, texts, strict=True))


def is_tokenized(row: object) -> bool:
    """What is no dictionary counts too, and gets the general task's error."""
    return not isinstance(row, Mapping) or "input_ids" in row or "labels" in row


def is_own(example: Row) -> bool:
    return isinstance(example, Mapping) and "for_decoding" in example


def even_parts(length: int, longest: int) -> list[slice]:
    """As few parts as possible, of like length, so that the last is not left without context."""
    count = -(-length // longest)
    return [slice(length * part // count, length * (part + 1) // count) for part in range(count)]


def _naming_faults(texts_of: Callable[[Example], list[str]], row: Example) -> list[str]:
    try:
        return texts_of(row)
    except ValueError as error:
        raise FinetuneError(f"{row_origin(row)}: {error}.") from None


def row_origin(row: Example) -> str:
    return row.get("origin") or f"Row {str(row)[:120]}"
