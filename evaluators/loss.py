"""Judging a model by its dev loss alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from evaluators.base import Evaluator


class LossEvaluator(Evaluator):
    """Decides by the dev loss, which the trainer computes itself, so no prediction is kept."""

    metric = "loss"
    needs = "loss"

    def evaluate(self, predictions: Sequence, references: Sequence) -> Mapping[str, Any]:
        return {}
