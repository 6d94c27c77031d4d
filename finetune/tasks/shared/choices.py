"""What classification and multiple choice share: each example gets the likeliest of several options."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from finetune.schema import Pairs, Record, Scored
from finetune.scoring.calibration import Answers
from finetune.tasks.codec import CalibratedCodec, softmax
from heads.labels import Label


class Guess(NamedTuple):
    label: Label
    probability: float
    logits: np.ndarray | None  # only where details are wanted
    target: int  # the place of the right one among them; negative if it has none


class ChoosingCodec(CalibratedCodec):
    options = ("top_k", "probabilities", "min_precision")

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits / self.temperature)

    def guess(self, logits: np.ndarray, labels: Sequence[Label], target: int) -> Guess:
        kept = logits if self.gives_details else None
        return Guess(labels[int(logits.argmax())], float(self.probabilities(logits).max()), kept, target)

    def finish(self, pairs: Pairs) -> Pairs:
        return [(guess.label, label) for guess, label in pairs]

    def confidence(self, decoded: Record, finished: Record) -> float:
        return decoded.probability if decoded.logits is None else float(self.probabilities(decoded.logits).max())

    def confident_mistakes(self, scored: Scored) -> dict[int, float]:
        pairs = enumerate(scored.decoded)
        return {place: self.confidence(guess, label) for place, (guess, label) in pairs if guess.label != label}

    def answers(self, pairs: Pairs) -> Answers:
        return likeliest(logits_of(pairs), np.array([guess.target for guess, _ in pairs]))

    def doubts(self, scored: Scored) -> list[float]:
        return [1 - float(self.probabilities(guess.logits)[guess.target]) for guess, _ in scored.decoded]


def logits_of(pairs: Pairs) -> np.ndarray:
    """Padded, where examples differ in their number of options."""
    logits = np.full((len(pairs), max(len(guess.logits) for guess, _ in pairs)), -np.inf)
    for row, (guess, _) in zip(logits, pairs, strict=True):
        row[: len(guess.logits)] = guess.logits
    return logits


def likeliest(logits: np.ndarray, targets: np.ndarray) -> Answers:
    return lambda temperature: (softmax(logits / temperature).max(1), logits.argmax(1) == targets)
