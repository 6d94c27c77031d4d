"""Task heads: token states to a loss and outputs."""

from heads.base import Head
from heads.classification import ClassificationHead
from heads.empty import EmptyHeads
from heads.multilabel import MultilabelHead
from heads.pooling import Pooling
from heads.ranking import RankingHead
from heads.regression import RegressionHead
from heads.similarity import SimilarityHead
from heads.span import SpanHead
from heads.tagging import TaggingHead

__all__ = [
    "ClassificationHead",
    "EmptyHeads",
    "Head",
    "MultilabelHead",
    "Pooling",
    "RankingHead",
    "RegressionHead",
    "SimilarityHead",
    "SpanHead",
    "TaggingHead",
]
