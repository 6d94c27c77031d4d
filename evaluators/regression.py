"""Scores for one number per example."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evaluators.base import Evaluator


class RegressionEvaluator(Evaluator):
    """Pearson's and Spearman's correlation, and errors in the targets' units. A correlation with a constant is NaN."""

    def __init__(self, metric: str = "pearson") -> None:
        self.metric = metric

    def evaluate(self, predictions: Sequence, references: Sequence) -> Mapping[str, float]:
        from scipy.stats import rankdata

        found, true = (np.asarray(values, dtype=np.float64).ravel() for values in (predictions, references))
        if len(found) != len(true) or not len(true):
            raise ValueError(f"There are {len(found)} predictions for {len(true)} references.")
        return {
            "pearson": _correlation(found, true),
            "spearman": _correlation(rankdata(found), rankdata(true)),
            "rmse": math.sqrt(np.mean((found - true) ** 2)),
            "mae": float(np.mean(np.abs(found - true))),
        }


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    is_defined = all(np.isfinite(values).all() and np.ptp(values) > 0 for values in (first, second))
    return float(np.corrcoef(first, second)[0, 1]) if is_defined else math.nan
