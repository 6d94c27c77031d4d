"""Evaluators that wrap a plain function, or another evaluator."""

import functools
import inspect
import json
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evaluators.base import Evaluator, Scores

Function = Callable[..., object]

_PADDING = -100
_NAMES_FOR_REFERENCES = ("y_true", "labels_true", "references")


class FunctionEvaluator(Evaluator):
    """Scores with `function(predictions, references)`, which returns a mapping or one number.

    One number is named `metric`, or else after the function. A function whose first parameter is called `y_true`,
    `labels_true` or `references`, like scikit-learn's, gets the references first.
    """

    def __init__(self, function: Function, metric: str | None = None, greater_is_better: bool | None = None) -> None:
        self.function = function
        self.metric = metric
        self.greater_is_better = greater_is_better

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        parameters = _required_positionals(self.function)
        if parameters and parameters[0] in _NAMES_FOR_REFERENCES:
            result = self.function(references, predictions)
        else:
            result = self.function(predictions, references)
        return _named_scores(result, self.function, self.metric)


class EvalPrediction(NamedTuple):
    """Stands in for transformers' class of this name."""

    predictions: np.ndarray | tuple | None
    label_ids: np.ndarray | tuple | None


class ComputeMetrics(Evaluator):
    """Scores with a `compute_metrics(eval_pred)` written for `transformers.Trainer`.

    The Trainer's `eval_` prefix is dropped from `metric` and from the names returned.
    """

    needs = "outputs"

    def __init__(self, function: Function, metric: str | None = None, greater_is_better: bool | None = None) -> None:
        self.function = function
        self.metric = metric and metric.removeprefix("eval_")
        self.greater_is_better = greater_is_better

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        result = self.function(EvalPrediction(_stack(predictions), _stack(references)))
        scores = _named_scores(result, self.function, self.metric)
        return {name.removeprefix("eval_"): value for name, value in scores.items()}


class SavePredictions(Evaluator):
    """Scores as `evaluator` does, and writes a JSON line of `prediction` and `reference` for each example.

    Each evaluation replaces the file.
    """

    def __init__(self, evaluator: Evaluator | Function, path: str | os.PathLike[str]) -> None:
        self.evaluator, self._path = as_evaluator(evaluator), Path(path)
        if self.evaluator.needs == "loss":
            raise ValueError(
                f"{type(self.evaluator).__name__} scores the loss alone, so it has no predictions to save."
            )
        self.metric, self.greater_is_better = self.evaluator.metric, self.evaluator.greater_is_better
        self.needs = self.evaluator.needs

    def evaluate(self, predictions: Sequence, references: Sequence) -> Scores:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        encoder = json.JSONEncoder(ensure_ascii=False, default=lambda value: getattr(value, "tolist", value.__str__)())
        with self._path.open("w", encoding="utf-8") as file:
            for prediction, reference in zip(predictions, references, strict=True):
                file.write(encoder.encode({"prediction": prediction, "reference": reference}) + "\n")
        return self.evaluator.evaluate(predictions, references)

    def scores_of_loss(self, loss: float) -> Mapping[str, float]:
        return self.evaluator.scores_of_loss(loss)


def as_evaluator(candidate: object) -> Evaluator:
    """Return an evaluator as it is, and wrap a function by the number of arguments that it needs."""
    if isinstance(candidate, Evaluator):
        return candidate
    if isinstance(candidate, type) and issubclass(candidate, Evaluator):
        raise TypeError(f"The evaluator is a class. Pass an instance of it: {candidate.__name__}().")
    if callable(candidate) and not isinstance(candidate, type):
        match _required_positionals(candidate):
            case [_]:
                return ComputeMetrics(candidate)
            case [_, _]:
                return FunctionEvaluator(candidate)
    raise TypeError(
        f"{candidate!r} is not an evaluator. Pass an instance of an evaluators.Evaluator subclass, "
        "a function(predictions, references) or a compute_metrics(eval_pred) function."
    )


def _required_positionals(function: Function) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some compiled functions have no signature.
        return []
    return [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty
    ]


def _named_scores(result: object, function: Function, metric: str | None) -> Scores:
    if isinstance(result, Mapping):
        return {str(name): _plain(value) for name, value in result.items()}
    if not isinstance(_plain(result), numbers.Real):
        raise TypeError(
            f"The evaluator {function!r} returned {type(result).__name__}. Return one number or a dictionary of scores."
        )
    # "loss" is the trainer's own score, so choosing it must not rename the function's.
    return {metric if metric and metric != "loss" else _score_name(function): _plain(result)}


def _score_name(function: Function) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "score"


def _plain(value: object) -> object:
    """Turn numpy and torch values into Python's, which JSON can hold."""
    return value.tolist() if hasattr(value, "tolist") else value


def _stack(examples: Sequence) -> np.ndarray | tuple | None:
    """The whole-set arrays that `transformers.Trainer` would give: ragged ones are padded, and tuples stay tuples."""
    if len(examples) == 0:
        return np.empty(0)
    if examples[0] is None:
        return None
    if isinstance(examples[0], tuple):
        return tuple(_stack(part) for part in zip(*examples, strict=True))
    arrays = [np.asarray(example) for example in examples]
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    if len({len(shape) for shape in shapes}) > 1:
        raise ValueError(f"Examples differ in their number of axes and cannot be stacked: {sorted(shapes)[:5]}.")
    # An empty list has no type of its own, and int8 widens the types that cannot hold the padding.
    dtype = np.result_type(np.int8, *{array.dtype for array in arrays if array.size})
    stacked = np.full((len(arrays), *map(max, *shapes)), _PADDING, dtype=dtype)
    for row, array in zip(stacked, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return stacked
