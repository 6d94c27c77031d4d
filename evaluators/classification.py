"""Scores for one label per example, all read off one confusion matrix."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from evaluators.base import Evaluator, Label, Scores, scores_by_class


class ClassificationEvaluator(Evaluator):
    """Accuracy, macro and weighted F1 and MCC, with per-class scores and the confusion matrix.

    An example's label is a name, an id, or a vector of logits, which stands for the id of its largest entry.
    As in scikit-learn, the classes are those that occur on either side, and an undefined score is 0.
    """

    resamples = 200

    def __init__(self, metric: str = "accuracy") -> None:
        self.metric = metric

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        found, true = list(map(_label, predictions)), list(map(_label, references))
        labels, counts = _confusion_matrix(found, true)
        correct = Counter(guess for guess, label in zip(found, true, strict=True) if guess == label)
        classes = scores_by_class(correct, Counter(found), Counter(true))
        f1 = [classes[label]["f1"] for label in labels]
        return {
            "accuracy": correct.total() / len(true),
            "f1_macro": float(np.mean(f1)),
            "f1_weighted": float(np.average(f1, weights=counts.sum(axis=1))),
            "mcc": _matthews_correlation(counts),
            "per_class": classes,
            "confusion_matrix": {"labels": labels, "counts": counts.tolist()},
        }


def _label(value: object) -> Label:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, int):
        return value
    array = np.asarray(value)
    if array.ndim == 1 and array.size > 1 and array.dtype.kind in "biuf":
        return int(array.argmax())
    if array.size == 1:
        item = array.item()
        if isinstance(item, str | int):
            return item
        if isinstance(item, float) and item.is_integer():
            return int(item)
    found = repr(value) if array.size == 1 else f"an array of shape {array.shape}"
    raise ValueError(f"ClassificationEvaluator takes a label name, an id or a logit per class, but got {found}.")


def _confusion_matrix(predictions: list[Label], references: list[Label]) -> tuple[list[Label], np.ndarray]:
    """Return the sorted labels and the counts, with a row per reference label."""
    if len(predictions) != len(references):
        raise ValueError(f"There are {len(predictions)} predictions for {len(references)} references.")
    if not references:
        raise ValueError("There are no examples to score.")
    seen = {*predictions, *references}
    if len({isinstance(label, str) for label in seen}) > 1:
        raise ValueError("Label names and ids are mixed. Give predictions and references both as names or both as ids.")
    labels = sorted(seen)
    index = {label: i for i, label in enumerate(labels)}
    counts = np.zeros((len(labels), len(labels)), dtype=np.int64)
    np.add.at(counts, ([index[r] for r in references], [index[p] for p in predictions]), 1)
    return labels, counts


def _matthews_correlation(counts: np.ndarray) -> float:
    support, predicted, total = counts.sum(axis=1), counts.sum(axis=0), int(counts.sum())
    covariance = int(counts.trace()) * total - int(support @ predicted)
    # Python integers, since this product grows as the fourth power of the number of examples.
    variances = (total**2 - int(support @ support)) * (total**2 - int(predicted @ predicted))
    return covariance / math.sqrt(variances) if variances else 0.0
