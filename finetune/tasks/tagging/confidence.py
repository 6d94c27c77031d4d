"""How likely a word's tag or a whole entity is, summed over all sequences of tags that the scheme allows."""

from collections.abc import Sequence

import numpy as np

from evaluators.tagging import Entity, continues
from heads.tags import Transitions

_LEAST_LOG = -200.0  # so that no allowed sequence rounds to 0


class Chances:
    """The forward and backward algorithm, on a whole text's `[words, tags]`."""

    def __init__(self, scores: np.ndarray, transitions: Transitions[np.ndarray] | None, temperature: float = 1) -> None:
        scores = np.asarray(scores, np.float64) / temperature
        self._factors = np.exp(np.maximum(scores - scores.max(-1, keepdims=True), _LEAST_LOG))
        self._forward = self._factors / self._factors.sum(-1, keepdims=True)
        self._backward = np.ones_like(scores)
        if transitions is None:
            return
        self._start, self._step, end = (np.exp(each.astype(np.float64) / temperature) for each in transitions)
        self._sums, reaching = np.empty(len(scores)), self._start
        for word, factor in enumerate(self._factors):
            self._sums[word] = reaching @ factor
            self._forward[word] = reaching * factor / self._sums[word]
            reaching = self._forward[word] @ self._step
        self._backward[-1] = end / (self._forward[-1] @ end)
        for word in range(len(scores) - 1, 0, -1):
            self._backward[word - 1] = self._step @ self._leaving(word)

    def of_tags(self, path: Sequence[int]) -> list[float]:
        return (self._forward * self._backward)[np.arange(len(path)), path].clip(0, 1).tolist()

    def of_entities(self, entities: Sequence[Entity], tags: Sequence[str], joins: np.ndarray) -> list[float]:
        """That there is one of this label, with exactly this start and end. `joins` is `joins_of(tags)`."""
        inside, across, chances = self._step * joins, self._step * ~joins, []
        for label, start, end in entities:
            reaching = self._forward[start - 1] @ across if start else self._start
            paths = reaching * [tag != "O" and tag[2:] == label for tag in tags]
            for word in range(start, end):
                paths = (paths @ inside if word > start else paths) * self._factors[word] / self._sums[word]
            after = across @ self._leaving(end) if end < len(self._sums) else self._backward[-1]
            chances.append(min(float(paths @ after), 1.0))
        return chances

    def _leaving(self, word: int) -> np.ndarray:
        return self._factors[word] * self._backward[word] / self._sums[word]


def joins_of(tags: Sequence[str]) -> np.ndarray:
    """`[before, after]`: whether two neighbours with these tags are in one entity."""
    return np.array([[continues(before, after) for after in tags] for before in tags])
