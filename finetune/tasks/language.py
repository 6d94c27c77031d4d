"""What the tasks share whose head is the upstream's own, and predicts tokens."""

from __future__ import annotations

import logging
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from evaluators import Evaluator
from evaluators.perplexity import PerplexityEvaluator
from finetune.data.batching import MicroBatch
from finetune.data.language_columns import choose_columns, holds_free_text
from finetune.data.language_files import holds_lines
from finetune.errors import FinetuneError
from finetune.model import own_head
from finetune.model.generation import end_tokens
from finetune.model.pretrained import load_language_model
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream, pretrained_location
from finetune.settings import RunSettings
from finetune.tasks.base import FileTask
from finetune.tasks.sample import Sample
from finetune.training.defaults import Rules
from heads import EmptyHeads

logger = logging.getLogger("finetune")

Example = dict[str, Any]

# JSON can hold half of an emoji, which tokenizers refuse.
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class LanguageTask(FileTask):
    """Rows that come tokenized pass through. Examples made from text are known by their `for_decoding`."""

    row_keys: ClassVar[str]
    """What a row holds, in the words of an error message."""

    @classmethod
    def fits(cls, model: Model) -> bool:
        upstream = model.upstream
        return (
            len(model) == 2
            and isinstance(model.head, EmptyHeads)
            and isinstance(upstream, Upstream)
            and upstream.collates_natively
            and upstream.tokenizer is not None
            and own_head.language_task(upstream.transformer) == cls.name
        )

    @classmethod
    def recognise(cls, sample: Sample) -> str | None:
        try:
            return cls.reason_for(sample)
        except FinetuneError:  # whichever task is chosen reports it
            return None

    @classmethod
    @abstractmethod
    def reason_for(cls, sample: Sample) -> str | None: ...

    @classmethod
    def load_model(cls, settings: RunSettings, longest: int) -> Model:
        """Logits take length x vocabulary numbers, so without --max-length a sequence is at most `longest`."""
        location = pretrained_location(str(settings.model))
        upstream = Upstream(load_language_model(location, cls.name), location, max_length=settings.max_length)
        if settings.max_length is None:
            upstream.max_length = min(upstream.max_length, longest)
        return Model(upstream)

    def rules(self) -> Rules:
        """A model from parts may be a ported script's, and keeps the general rules."""
        return self.own_rules() if self.model.metadata.get("task") == self.name else super().rules()

    @abstractmethod
    def own_rules(self) -> Rules: ...

    def default_evaluator(self) -> Evaluator:
        return PerplexityEvaluator()

    def encode(self, rows: Sequence[Any]) -> list[Any]:
        examples: list[Any] = []
        barren = []
        for row in rows:
            made = super().encode([row]) if is_tokenized(row) else self._naming_faults(self.examples_of, row)
            examples += made
            if not made:
                barren.append(row)
        if barren:
            logger.warning("%s has no token to predict and is skipped (%d in all).", _origin(barren[0]), len(barren))
        return examples

    def encode_inputs(self, inputs: Sequence[Any], **options: Any) -> list[Any]:
        examples = []
        for row in map(self.as_row, inputs):
            if is_tokenized(row):
                examples += super().encode([row])
            else:
                examples.append(self._naming_faults(self.input_of, row, **options))
        return examples

    def predict_batch(self, batch: MicroBatch, **options: Any) -> list[Any] | None:
        return self.records_of(examples, **options) if (examples := own_examples(batch)) else None

    @abstractmethod
    def examples_of(self, row: Mapping[str, Any]) -> list[Example]:
        """For training and scoring. A ValueError says what is wrong with the row."""

    @abstractmethod
    def input_of(self, row: Mapping[str, Any], **options: Any) -> Example: ...

    @abstractmethod
    def records_of(self, examples: Sequence[Example], **options: Any) -> list[Any]: ...

    @property
    def tokenizer(self) -> Any:
        return self.model.upstream.tokenizer

    @property
    def transformer(self) -> Any:
        return self.model.upstream.transformer

    @property
    def max_length(self) -> int:
        return self.model.upstream.max_length

    @cached_property
    def positions(self) -> int | None:
        """The longest sequence that the model takes, if it has a limit."""
        limit = getattr(self.transformer.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        inner = [place for place, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
        return encoded["input_ids"][: inner[0]], encoded["input_ids"][inner[-1] + 1 :]

    @cached_property
    def ends(self) -> list[int]:
        if not (found := end_tokens(self.transformer, self.tokenizer)):
            raise FinetuneError("This model has no end token, so it cannot learn to stop. Set tokenizer.eos_token.")
        return found

    def ids(self, text: str) -> list[int]:
        """Without special tokens, and never cut."""
        return self.tokenizer(encodable(text), add_special_tokens=False, verbose=False)["input_ids"]

    def decoded(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def text_in(self, row: Mapping[str, Any], *keys: str) -> str:
        """The value of the first of `keys` that the row has."""
        text = next((row[key] for key in keys if row.get(key) is not None), None)
        if not isinstance(text, str):
            raise ValueError(f"a row needs {self.row_keys}, or 'input_ids'. Rename its fields, or pass collate_fn=")
        return text

    def texts_in(self, row: Mapping[str, Any], key: str) -> list[str]:
        """A text, or a list of alternatives."""
        given = row.get(key)
        return [self.text_in({key: each}, key) for each in (given if isinstance(given, list) and given else [given])]

    def new_tokens(self, options: Mapping[str, Any], default: int) -> int:
        """The longest text to generate: as the options of a prediction say, or else as training was told."""
        refuse_options(options, "max_new_tokens")
        wanted = options.get("max_new_tokens")
        if wanted is None:
            wanted = self.model.metadata.get("max_new_tokens")
        if wanted is None:
            return min(default, self.positions // 2) if self.positions else default
        most = self.positions and self.positions - 2
        if not isinstance(wanted, int) or not 1 <= wanted <= (most or wanted):
            bounds = f"from 1 to {most} for this model" if most else "of at least 1"
            raise FinetuneError(f"--max-new-tokens (max_new_tokens=) must be a number {bounds}, not {wanted!r}.")
        return wanted

    def _naming_faults(self, make: Any, row: Mapping[str, Any], **options: Any) -> Any:
        try:
            return make(row, **options)
        except FinetuneError:
            raise
        except ValueError as error:
            raise FinetuneError(f"{_origin(row)}: {error}.") from None


def is_tokenized(row: Any) -> bool:
    """What is no dictionary counts too, and gets the general task's error."""
    return not isinstance(row, Mapping) or "input_ids" in row or "labels" in row


def own_examples(batch: MicroBatch) -> list[Example]:
    """Those of a batch that was made from text. One from tokenized rows or a user's collator has none."""
    examples = batch.examples or []
    return examples if all(map(is_own, examples)) else []


def is_own(example: Any) -> bool:
    return isinstance(example, Mapping) and "for_decoding" in example


def encodable(text: str) -> str:
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def refuse_options(options: Mapping[str, Any], *known: str) -> None:
    if unknown := [name for name in options if name not in known]:
        raise FinetuneError(f"This model has no use for the option {', '.join(unknown)}.")


def even_parts(length: int, longest: int) -> list[slice]:
    """As few parts as possible, of like length, so that the last is not left without context."""
    count = -(-length // longest)
    return [slice(length * part // count, length * (part + 1) // count) for part in range(count)]


def is_running_text(sample: Sample) -> bool:
    """Whether the file is lines of prose, with nothing that could be a label."""
    if not holds_lines(sample.path, sample.settings, {}) or "\t" in sample.text or "__label__" in sample.text:
        return False
    table = sample.table
    if table is None or len(table.columns) > 1:
        return False
    lines = [line for line in sample.text[:100_000].split("\n") if line.strip()]
    return sum(len(line.split()) for line in lines) >= 6 * len(lines) and holds_free_text(table, table.columns[0])


def has_written_targets(sample: Sample) -> bool:
    """Whether the file pairs texts with texts to write, and has no column that could be a label."""
    table = sample.table
    if table is None or len(table.columns) < 2:
        return False
    target = choose_columns(table, sample.settings, {}, with_target=True).target
    has_labels = any(name != target and name.casefold() in ("label", "labels", "score") for name in table.columns)
    if not sample.settings.label_column and (has_labels or len(sample.settings.text_column or ()) == 2):
        return False
    return target is not None and holds_free_text(table, target)


def _origin(row: Mapping[str, Any]) -> str:
    return row.get("origin") or f"Row {str(row)[:120]}"
