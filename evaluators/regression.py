"""Scores for one number per example."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evaluators.base import Evaluator


class RegressionEvaluator(Evaluator):
    """Pearson's and Spearman's correlation, and errors in the targets' units. A correlation with a constant is NaN."""

    resamples = 100

    def __init__(self, metric: str = "pearson") -> None:
        self.metric = metric

    def evaluate(self, predictions: Sequence, references: Sequence) -> Mapping[str, float]:
        found, true = (np.asarray(values, dtype=np.float64).ravel() for values in (predictions, references))
        if len(found) != len(true) or not len(true):
            raise ValueError(f"There are {len(found)} predictions for {len(true)} references.")
        return {
            **correlations(found, true),
            "rmse": math.sqrt(np.mean((found - true) ** 2)),
            "mae": float(np.mean(np.abs(found - true))),
        }


def correlations(*both: Sequence | np.ndarray) -> dict[str, float]:
    from scipy.stats import rankdata

    return {"pearson": _pearson(np.asarray(both)), "spearman": _pearson(rankdata(both, axis=1))}


def _pearson(both: np.ndarray) -> float:
    is_defined = both.size and np.isfinite(both).all() and np.ptp(both, axis=1).all()
    return float(np.corrcoef(both)[0, 1]) if is_defined else math.nan
