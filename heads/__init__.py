"""Task heads: token states to a loss and outputs."""

from heads.base import Head
from heads.classification import ClassificationHead
from heads.empty import EmptyHeads
from heads.pooling import Pooling

__all__ = ["ClassificationHead", "EmptyHeads", "Head", "Pooling"]
