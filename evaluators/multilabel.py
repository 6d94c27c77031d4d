"""Scores for a set of labels per example, and the threshold that makes the best of them."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from evaluators.base import Evaluator, Label, Scores, mean, scores_by_class, scores_of_counts


class MultilabelEvaluator(Evaluator):
    """Micro and macro F1, micro precision and recall, the share of wholly right examples, and per-class scores.

    An example's labels are a list of names or ids. The classes are those that occur on either side.
    """

    resamples = 50

    def __init__(self, metric: str = "f1_micro") -> None:
        self.metric = metric

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        pairs = [(_label_set(found), _label_set(true)) for found, true in zip(predictions, references, strict=True)]
        correct = Counter(label for found, true in pairs for label in found & true)
        predicted = Counter(label for found, _ in pairs for label in found)
        support = Counter(label for _, true in pairs for label in true)
        classes = scores_by_class(correct, predicted, support)
        micro = scores_of_counts(correct.total(), predicted.total(), support.total())
        return {
            "f1_micro": micro["f1"] if classes else math.nan,
            "f1_macro": mean(each["f1"] for each in classes.values()),
            "precision_micro": micro["precision"],
            "recall_micro": micro["recall"],
            "exact_match": mean(found == true for found, true in pairs),
            "per_class": classes,
        }


def best_threshold(probabilities: np.ndarray, truth: np.ndarray) -> float | None:
    """The threshold with the highest micro F1, midway between two probabilities. None where the data cannot say."""
    if not truth.any() or not np.isfinite(probabilities).all():
        return None
    order = np.argsort(-probabilities, axis=None)
    ranked = probabilities.ravel()[order].astype(np.float64)
    below = np.append(ranked[1:], 0.0)
    f1 = 2 * truth.ravel()[order].cumsum() / (np.arange(1, len(ranked) + 1) + truth.sum())
    f1[:-1][ranked[:-1] == below[:-1]] = -1  # no threshold parts equal probabilities
    best = f1.argmax()
    return float((ranked[best] + below[best]) / 2)


def _label_set(labels: object) -> set[Label]:
    if not isinstance(labels, list | tuple | set | frozenset):
        raise ValueError(f"MultilabelEvaluator takes a list of labels for each example, but got {labels!r:.80}.")
    return set(labels)
