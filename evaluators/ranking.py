"""Scores for the order of each query's candidates."""

import math
from collections.abc import Sequence

import numpy as np

from evaluators.base import Evaluator, Scores

_NAMES = ("map", "mrr", "ndcg", "ndcg_at_10")


class RankingEvaluator(Evaluator):
    """MAP, MRR and nDCG from a list of scores and a list of relevances for each query.

    A relevance above 0 is relevant, and is nDCG's gain. Tied scores count by the mean over all their orders.
    A query that lacks a relevant or an irrelevant candidate is left out, and counted in `skipped_queries`.
    """

    resamples = 20

    def __init__(self, metric: str = "map") -> None:
        self.metric = metric

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        scored = [
            _score_query(np.asarray(scores, float), np.asarray(relevances, float))
            for scores, relevances in zip(predictions, references, strict=True)
            if can_be_scored(relevances)
        ]
        means = np.mean(scored, axis=0).tolist() if scored else [math.nan] * len(_NAMES)
        counts = {"queries": len(scored), "skipped_queries": len(references) - len(scored)}
        return dict(zip(_NAMES, means, strict=True)) | counts


def can_be_scored(relevances: Sequence[float]) -> bool:
    return len(relevances) > 0 and min(relevances) <= 0 < max(relevances)


def _score_query(scores: np.ndarray, relevances: np.ndarray) -> list[float]:
    if len(scores) != len(relevances):
        raise ValueError(f"A query has {len(scores)} scores for {len(relevances)} candidates.")
    if np.isnan(scores).any():
        return [math.nan] * len(_NAMES)
    gains = relevances.clip(min=0)
    _, block_of, sizes = np.unique(-scores, return_inverse=True, return_counts=True)  # blocks of ties, the best first
    hits = np.bincount(block_of, gains > 0)

    # From here on, arrays have a value for each rank.
    ranks = np.arange(1, len(scores) + 1)
    size, hit = np.repeat(sizes, sizes), np.repeat(hits, sizes)
    place = ranks - 1 - np.repeat(sizes.cumsum() - sizes, sizes)
    # Given a relevant candidate at this rank, the block's other ones are spread evenly over its other places.
    hits_so_far = np.repeat(hits.cumsum() - hits, sizes) + 1 + place * (hit - 1) / np.maximum(size - 1, 1)
    average_precision = (hit / size * hits_so_far / ranks).sum() / hits.sum()

    chance_if_none_before = np.minimum(hit / (size - place), 1)
    none_before = np.concatenate([[1], np.cumprod(1 - chance_if_none_before)[:-1]])
    reciprocal_rank = (none_before * chance_if_none_before / ranks).sum()

    discounts = 1 / np.log2(ranks + 1)
    found = np.repeat(np.bincount(block_of, gains) / sizes, sizes) * discounts
    ideal = np.sort(gains)[::-1] * discounts
    return [average_precision, reciprocal_rank, found.sum() / ideal.sum(), found[:10].sum() / ideal[:10].sum()]
