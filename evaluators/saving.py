"""Keeping the predictions that an evaluator scored."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluators.base import Evaluator
from evaluators.functions import as_evaluator


class SavePredictions(Evaluator):
    """Scores as `evaluator` does, and writes a JSON line of `prediction` and `reference` for each example.

    Each evaluation replaces the file.
    """

    def __init__(self, evaluator: Evaluator | Callable[..., Any], path: str | os.PathLike[str]) -> None:
        self._evaluator, self._path = as_evaluator(evaluator), Path(path)
        if self._evaluator.needs == "loss":
            raise ValueError(
                f"{type(self._evaluator).__name__} scores the loss alone, so it has no predictions to save."
            )
        self.metric, self.greater_is_better = self._evaluator.metric, self._evaluator.greater_is_better
        self.needs = self._evaluator.needs

    def evaluate(self, predictions: Sequence, references: Sequence) -> Mapping[str, Any]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("w", encoding="utf-8") as file:
            for prediction, reference in zip(predictions, references, strict=True):
                record = {"prediction": prediction, "reference": reference}
                file.write(json.dumps(record, ensure_ascii=False, default=_plain) + "\n")
        return self._evaluator.evaluate(predictions, references)

    def scores_of_loss(self, loss: float) -> Mapping[str, float]:
        return self._evaluator.scores_of_loss(loss)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
