"""Scores for embeddings: agreement with graded pairs, and retrieval of positives."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from evaluators.base import Evaluator, Scores
from evaluators.regression import correlations

_MOST_COSINES_AT_ONCE = 1 << 22

SEARCH_DEPTH = 100
"""The documents that a search gives for a query."""


class SimilarityEvaluator(Evaluator):
    """The Spearman and Pearson correlations of each pair's cosine with its score; NaN where either is constant."""

    resamples = 100

    def __init__(self, metric: str = "spearman") -> None:
        self.metric = metric

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        scores = correlations(predictions, references)
        is_finite = np.isfinite(predictions).all()
        return {name: scores[name] if is_finite else math.nan for name in ("spearman", "pearson")}


class RetrievalEvaluator(Evaluator):
    """MRR and recall at each of `ks`, from what `rank_positives` gives. Ties count by their mean over all orders."""

    resamples = 20

    def __init__(self, metric: str = "mrr", ks: Sequence[int] = (1, 5, 10)) -> None:
        self.metric, self.ks = metric, tuple(ks)

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        names = ["mrr", *(f"recall_at_{k}" for k in self.ks)]
        if not predictions or any(record["rank"] is None for record in predictions):
            return dict.fromkeys(names, math.nan)
        spans = (record["rank"] + np.arange(record["ties"] + 1) for record in predictions)
        scores = [[(1 / ranks).mean(), *((ranks <= k).mean() for k in self.ks)] for ranks in spans]
        return dict(zip(names, np.mean(scores, axis=0).tolist(), strict=True))


class SearchEvaluator(Evaluator):
    """trec_eval's nDCG@10, reciprocal rank and recall at each of `ks`, as means over the queries.

    There is a pair for each relevant document of a query. Its reference has the `query` and the `relevance`, which is
    nDCG's gain. Its prediction has the `position` among the first 100 results or None, and the `documents` searched.
    """

    resamples = 20

    def __init__(self, metric: str = "ndcg_at_10", ks: Sequence[int] = (1, 5, 10, SEARCH_DEPTH)) -> None:
        if max(ks, default=0) > SEARCH_DEPTH:
            raise ValueError(f"A search gives {SEARCH_DEPTH} documents, so no k may be larger.")
        self.metric, self.ks = metric, tuple(ks)

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        found: dict[Hashable, dict[Hashable, tuple[float, float]]] = defaultdict(dict)
        for place, (record, reference) in enumerate(zip(predictions, references, strict=True)):
            hit = record["position"] or math.inf, reference["relevance"]
            found[reference["query"]][reference.get("document", place)] = hit  # a repeated row counts once
        names = ["ndcg_at_10", "mrr", *(f"recall_at_{k}" for k in self.ks)]
        means = [math.nan] * len(names)
        if predictions and all(record["rank"] is not None for record in predictions):  # or an embedding is not finite
            means = np.mean([self._of_a_query(list(each.values())) for each in found.values()], axis=0).tolist()
        documents = max((record["documents"] for record in predictions), default=0)
        return dict(zip(names, means, strict=True)) | {"queries": len(found), "documents": documents}

    def _of_a_query(self, hits: list[tuple[float, float]]) -> list[float]:
        positions, gains = zip(*hits, strict=True)
        ndcg = _dcg_at_10(hits) / _dcg_at_10(enumerate(sorted(gains, reverse=True), 1))
        return [ndcg, 1 / min(positions), *(sum(each <= k for each in positions) / len(hits) for k in self.ks)]


def _dcg_at_10(hits: Iterable[tuple[float, float]]) -> float:
    return sum(gain / math.log2(position + 1) for position, gain in hits if position <= 10)


def rank_positives(embeddings: Sequence[np.ndarray], ids: Sequence[Sequence[Hashable]]) -> list[dict[str, int | None]]:
    """Where each row's anchor finds its positive among the distinct positives and negatives of all rows.

    A row is an anchor, a positive and any negatives, as unit vectors and as ids that are equal for equal texts. The
    anchor's own text and its other partners do not compete. `rank` counts from 1, and `ties` more texts score the same.
    """
    corpus: dict[Hashable, np.ndarray] = {}
    partners: dict[Hashable, set[Hashable]] = defaultdict(set)
    for vectors, row in zip(embeddings, ids, strict=True):
        corpus.update(zip(row[1:], vectors[1:], strict=True))
        partners[row[0]].update(row[:2])
        partners[row[1]].add(row[0])
    columns = {text: column for column, text in enumerate(corpus)}
    matrix = np.stack(list(corpus.values()))
    size = max(1, _MOST_COSINES_AT_ONCE // len(matrix))
    records = []
    for start in range(0, len(ids), size):
        anchors = np.stack([vectors[0] for vectors in embeddings[start : start + size]])
        for cosines, row in zip(anchors @ matrix.T, ids[start : start + size], strict=True):
            own = cosines[columns[row[1]]]
            cosines[[columns[text] for text in partners[row[0]] if text in columns]] = -np.inf
            rank = 1 + int((cosines > own).sum()) if np.isfinite(own) else None
            records.append({"rank": rank, "ties": int((cosines == own).sum())})
    return records
