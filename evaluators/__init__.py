"""Predictions and references in, scores out."""

from evaluators.base import Evaluator
from evaluators.classification import ClassificationEvaluator
from evaluators.functions import ComputeMetrics, FunctionEvaluator, SavePredictions
from evaluators.generation import GenerationEvaluator
from evaluators.loss import LossEvaluator, PerplexityEvaluator
from evaluators.multilabel import MultilabelEvaluator
from evaluators.qa import QAEvaluator
from evaluators.ranking import RankingEvaluator
from evaluators.regression import RegressionEvaluator
from evaluators.similarity import RetrievalEvaluator, SearchEvaluator, SimilarityEvaluator
from evaluators.tagging import TaggingEvaluator

__all__ = [
    "ClassificationEvaluator",
    "ComputeMetrics",
    "Evaluator",
    "FunctionEvaluator",
    "GenerationEvaluator",
    "LossEvaluator",
    "MultilabelEvaluator",
    "PerplexityEvaluator",
    "QAEvaluator",
    "RankingEvaluator",
    "RegressionEvaluator",
    "RetrievalEvaluator",
    "SavePredictions",
    "SearchEvaluator",
    "SimilarityEvaluator",
    "TaggingEvaluator",
]
