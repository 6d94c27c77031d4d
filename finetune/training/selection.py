"""The best score so far, and the patience that is left."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from evaluators.base import is_greater_better
from finetune.errors import FinetuneError
from finetune.training.scoring import Scores, numbers_of


@dataclass
class Selection:
    metric: str | None
    greater_is_better: bool | None
    patience: int

    best_score: float | None = None
    best_step: int | None = None
    misses: int = 0
    saved_folder: str | None = None  # under best/
    saved_step: int | None = None
    saved_scores: Scores = field(default_factory=dict)

    _STATE = ("best_score", "best_step", "misses", "saved_folder", "saved_step", "saved_scores")

    @property
    def is_exhausted(self) -> bool:
        return 0 < self.patience <= self.misses

    def deciding_score(self, scores: Scores) -> float:
        values = numbers_of(scores)
        if self.metric is None:
            self.metric = next(iter(values), None)
        elif self.metric not in values and self.metric.removeprefix("eval_") in values:  # as transformers names them
            self.metric = self.metric.removeprefix("eval_")
        if self.metric not in values:
            raise FinetuneError(
                f"The evaluator returns no number named {self.metric!r}. "
                f"Set --metric (metric=) to one of its scores: {', '.join(values) or 'it has none'}."
            )
        return values[self.metric]

    def consider(self, scores: Scores, step: int) -> bool:
        """Whether these scores are the best so far. A tie is not, and neither is a score that is not finite."""
        score = self.deciding_score(scores)
        greater = is_greater_better(str(self.metric)) if self.greater_is_better is None else self.greater_is_better
        best = self.best_score
        improved = math.isfinite(score) and (best is None or (score > best if greater else score < best))
        if improved:
            self.best_score, self.best_step, self.misses = score, step, 0
        else:
            self.misses += 1
        return improved

    def forget_best_score(self) -> None:
        self.best_score, self.best_step, self.misses = None, None, 0

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STATE}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self._STATE:
            setattr(self, name, state[name])
