"""Judging a language model by how well it predicts tokens."""

import math
from collections.abc import Mapping

from evaluators.loss import LossEvaluator


class PerplexityEvaluator(LossEvaluator):
    """The exponential of the mean loss over all target tokens. No prediction is kept."""

    metric = "perplexity"

    def scores_of_loss(self, loss: float) -> Mapping[str, float]:
        try:
            return {"perplexity": math.exp(loss)}
        except OverflowError:
            return {"perplexity": math.inf}
