"""Predictions and references in, scores out."""

from evaluators.base import Evaluator
from evaluators.classification import ClassificationEvaluator
from evaluators.functions import ComputeMetrics, FunctionEvaluator
from evaluators.loss import LossEvaluator
from evaluators.saving import SavePredictions

__all__ = [
    "ClassificationEvaluator",
    "ComputeMetrics",
    "Evaluator",
    "FunctionEvaluator",
    "LossEvaluator",
    "SavePredictions",
]
