"""What the trainer asks of an evaluator."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Literal

Scores = Mapping[str, object]
Label = str | int

_MINIMISED_WORDS = frozenset(
    {"loss", "losses", "logloss", "nll", "perplexity", "ppl", "bpb", "bpc", "deviance", "divergence", "distance"}
    | {"error", "errors", "err", "mse", "rmse", "msle", "rmsle", "mae", "mape", "smape", "brier", "ece"}
    | {"wer", "cer", "ter", "eer", "mistakes", "cost"}
)


class Evaluator(ABC):
    """Scores a whole dev set. A subclass writes `evaluate` and need not call `super().__init__`.

    Attributes:
        metric: The score that decides early stopping and the best model. None means the first one returned.
        greater_is_better: That score's direction. None means by its name: losses and errors are minimised.
        needs: What `evaluate` is given for each example.
            "decoded": small records, such as label names.
            "outputs": the head's raw output as numpy arrays, and the raw labels.
            "loss": nothing; both lists are empty.
        resamples: How many more times `evaluate` may be called, on parts of the rows, for the deciding score's
            interval. 0 gives none; 50 is plenty. It counts only in the class that defines `evaluate`, or below.
    """

    metric: str | None = None
    greater_is_better: bool | None = None
    needs: Literal["decoded", "outputs", "loss"] = "decoded"
    resamples: int = 0

    @abstractmethod
    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        """Return scores (scalars) and details (other JSON values) by name. The trainer adds `loss`."""

    def scores_of_loss(self, loss: float) -> Mapping[str, float]:
        """Scores that follow from the mean loss over all targets, such as perplexity."""
        return {}


def resamples_of(evaluator: Evaluator) -> int:
    """An `evaluate` of the user's may be slow or keep a state, whatever class it builds on."""
    for owner in (evaluator, *type(evaluator).__mro__):
        if {"resamples", "evaluate"} & set(vars(owner)):
            return vars(owner).get("resamples", 0)
    return 0


def is_greater_better(name: str) -> bool:
    """Tell a score's direction from the words of its name."""
    return _MINIMISED_WORDS.isdisjoint(re.split(r"[^a-z0-9]+", name.lower()))


def scores_of_counts(correct: int, predicted: int, support: int) -> dict[str, float]:
    """Each is 0 where there is nothing to count."""
    f1 = 2 * correct / max(predicted + support, 1)
    return {"precision": correct / max(predicted, 1), "recall": correct / max(support, 1), "f1": f1}


def scores_by_class(correct: Counter, predicted: Counter, support: Counter) -> dict[Label, dict[str, float]]:
    """For the classes that occur on either side. Ids come in their order, and before any names."""
    return {
        label: scores_of_counts(correct[label], predicted[label], support[label]) | {"support": support[label]}
        for label in sorted(predicted | support, key=lambda label: (isinstance(label, str), label))
    }


def mean(values: Iterable[float]) -> float:
    """NaN of nothing."""
    return fmean(listed) if (listed := list(values)) else math.nan
