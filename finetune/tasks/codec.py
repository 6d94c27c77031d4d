"""Rows to examples, and a head's outputs to predictions and scores. Imports no torch, and holds no model."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from evaluators import Evaluator, LossEvaluator
from finetune.errors import FinetuneError
from finetune.model.text.tokenization import Tokenizing
from finetune.model.text.unknown_tokens import Vocabulary
from finetune.schema import (
    Calibration,
    Example,
    HeadConfig,
    Metadata,
    Pairs,
    Record,
    Row,
    Scored,
    Shown,
    Tokenizer,
    sequences_of,
)
from finetune.scoring.calibration import Answers, calibrated, least_score

Arrays = Sequence[Any]
"""A head's outputs or its targets, as numpy values: an entry for each example."""

_INPUT_KEYS = (
    *("text", "text_pair", "texts", "query", "candidates"),
    *("question", "context", "choices", "source", "fields"),
)


class Codec(ABC):
    """`saved` and `head` are what a saved model's `finetune.json` and its head's folder hold.

    Without `text`, a user's upstream reads the rows itself. A batch that came ready has no `examples`.
    """

    options: ClassVar[tuple[str, ...]] = ()
    """Those that a prediction takes."""

    varies_examples = False
    """Whether `vary` does anything."""

    counts_unknown_labels = False
    """Whether a label that the head lacks is a mistake to score, and not an error."""

    gives_details = False
    """Whether `details`, `answers` or `doubts` will be asked for, so that `pairs` must keep what they need."""

    def __init__(self, saved: Metadata, head: HeadConfig, text: Tokenizing | None) -> None:
        self.saved, self.head, self.tokenizing = saved, head, text

    @property
    def tokenizer(self) -> Tokenizer:
        """None where there is none."""
        return None if self.tokenizing is None else self.tokenizing.tokenizer

    @property
    def text(self) -> Tokenizing:
        if self.tokenizing is None or self.tokenizer is None:
            raise FinetuneError("This task needs an Upstream with a tokenizer. Pass tokenizer=.")
        return self.tokenizing

    def encode(self, rows: Sequence[Row]) -> list[Row]:
        """Examples for training and scoring. A row may give several."""
        if self.tokenizing is None:
            return list(rows)
        for row in rows:
            if not isinstance(row, Mapping):
                raise FinetuneError(
                    f"Each row must be a dictionary, such as {{'text': ..., 'label': ...}}; got {row!r:.80}."
                )
        examples = self.tokenizing.encode(rows)
        Vocabulary(self.tokenizing.tokenizer).check_examples(examples)
        return examples

    def vary(self, example: Row, generator: random.Random, training: bool) -> Row:
        """A copy with this draw's random choices. The generator is fresh each epoch, and fixed for scoring."""
        return example

    def encode_inputs(self, inputs: Sequence[object], **options: int) -> list[Row]:
        """Exactly one example for each thing to predict."""
        return self.encode(list(map(self.as_row, inputs)))

    def as_row(self, item: object) -> Row:
        """A text, a pair of texts or a row, as a row without labels."""
        if isinstance(item, Mapping):
            return without(item, "label", "labels")
        trained_on = len(self.saved.get("columns", {}).get("text", ()))
        texts = texts_of(item, [trained_on] if trained_on else [1, 2])
        return dict(zip(("text", "text_pair"), texts, strict=False))

    def decode(self, outputs: Arrays, examples: Sequence[Row] = (), **options: int) -> list[Record]:
        return list(outputs)

    def pairs(self, outputs: Arrays, targets: Arrays, examples: Sequence[Row]) -> Pairs:
        """A prediction and a reference for each example, as `calibrate` and `finish` take them."""
        return list(zip(outputs, targets, strict=True))

    def sequences_to_run(self, example: Row) -> Sequence[Example]:
        return sequences_of(example)

    def joined(self, outputs: list[np.ndarray], example: Row) -> Any:
        """What `decode` or `pairs` takes, from a graph's output for each of those sequences, with any padding."""
        return np.stack(outputs)

    def target_of(self, example: Row) -> Any:
        """As `pairs` takes it, where no batch has collated it."""
        return None if (target := example.get("labels", example.get("label"))) is None else np.asarray(target)

    def suit(self, data: object) -> None:  # noqa: B027
        """Before a copy of it scores this data."""

    def completed(self, pairs: Pairs, rows: Sequence[Row], run: Callable[[list[Row]], Pairs]) -> Pairs:
        """The pairs of a whole set, where they depend on more examples, which `run` takes. Called on every process."""
        return pairs

    def calibrate(self, pairs: Pairs) -> dict[str, float]:
        """What depends on the whole dev set, such as a threshold, by the name of the head's buffer that keeps it."""
        return {}

    def finish(self, pairs: Pairs) -> Pairs:
        """The pairs of a whole set, as evaluators get them."""
        return pairs

    def details(self, scored: Scored) -> Iterable[Row]:
        """What is saved beside each finished pair: its row's texts and `place`, and any `confidence`."""
        is_aligned = len(scored.rows) == len(scored.examples) == len(scored.finished)
        pairs = zip(scored.rows, scored.decoded, scored.finished, strict=True) if is_aligned else ()
        for row, (decoded, _), (finished, _) in pairs:
            confidence = self.confidence(decoded, finished)
            yield about(row) | ({} if confidence is None else {"confidence": confidence})

    def confidence(self, decoded: Record, finished: Record) -> float | None:
        """A prediction's probability, from what `pairs` and `finish` made of it."""
        return None

    def doubts(self, scored: Scored) -> list[float] | None:
        """For each finished pair, how strongly the model disagrees with its reference."""
        return None

    @abstractmethod
    def evaluator(self) -> Evaluator: ...

    @abstractmethod
    def mistakes(self, scored: Scored) -> Shown | None:
        """A few dev examples for the report."""


class CalibratedCodec(Codec):
    """For a task whose *answers*, such as labels or entities, are right or wrong and have a probability."""

    @property
    def needs_to_withhold(self) -> dict[str, int]:
        """The options for `decode` without which `sure_part` cannot tell."""
        return {}

    @property
    def temperature(self) -> float:
        return self.saved["calibration"]["temperature"] if "calibration" in self.saved else 1.0

    def calibration_from(self, scored: Scored) -> Calibration | None:
        return calibrated(self.chances(scored.decoded), self.answers(scored.decoded), len(scored.finished))

    @abstractmethod
    def answers(self, pairs: Pairs) -> Answers: ...

    def chances(self, pairs: Pairs) -> Answers:
        """The probabilities that the temperature must suit."""
        return self.answers(pairs)

    def answer_counts(self, pairs: Pairs) -> Sequence[int]:
        """How many of the `answers` each pair has, for a task that knows novelty."""
        return [1] * len(pairs)

    def withheld(self, record: Record, example: Row, min_precision: float) -> Record:
        """Without the answers that are not sure enough for that precision."""
        least, why = least_score(self.saved.get("calibration"), min_precision), None
        if self.is_unfamiliar(example):
            least, why = math.inf, "unfamiliar"
        guess, kept = self.sure_part(record, least)
        why = why or (None if record | kept == record else "unsure")
        novelty = {} if (found := _novelty_of(example)) is None else {"novelty": found}
        return record | kept | {"best_guess": guess, "withheld": why} | novelty

    def is_unfamiliar(self, example: Row) -> bool:
        return (novelty := _novelty_of(example)) is not None and novelty > self.saved["calibration"]["most_novelty"]

    @abstractmethod
    def sure_part(self, record: Record, least: float) -> tuple[object, Row]:
        """The record's answers, and its entries with only those that score at least so much."""


def _novelty_of(example: Row) -> float | None:
    known = example.get("for_decoding") if isinstance(example, Mapping) else None
    return known.get("novelty") if isinstance(known, dict) else None


class RawCodec(Codec):
    """For a head about which nothing is known."""

    def evaluator(self) -> Evaluator:
        return LossEvaluator()

    def mistakes(self, scored: Scored) -> None:
        return None


class PlainCodec(RawCodec):
    def as_row(self, item: object) -> Any:
        """A plain module's inputs, with no targets after them."""
        return super().as_row(item) if isinstance(item, Mapping) else (*item, ()) if isinstance(item, tuple) else item


def texts_of(item: object, counts: Sequence[int]) -> list[str]:
    """A text or several, of which the model takes one of `counts`."""
    texts = [item] if isinstance(item, str) else list(item) if isinstance(item, list | tuple) else []
    if len(texts) not in counts:
        wanted = " or ".join("a text" if count == 1 else f"{count} texts" for count in counts)
        raise FinetuneError(f"This model takes {wanted} for each prediction; got {item!r:.80}.")
    return texts


def about(row: object) -> Row:
    """Its `place` in a file, and what the model read."""
    if not isinstance(row, Mapping):
        return {}
    place = {"place": row["origin"]} if "origin" in row else {}
    return place | {key: row[key] for key in _INPUT_KEYS if row.get(key) is not None}


def without(row: Example, *keys: str) -> Row:
    return {key: value for key, value in row.items() if key not in keys}


def softmax(logits: np.ndarray) -> np.ndarray:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)
