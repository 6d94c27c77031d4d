"""Plain functions as evaluators."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from evaluators.base import Evaluator
from evaluators.stacking import stack

_NAMES_FOR_REFERENCES = ("y_true", "labels_true", "references")


class FunctionEvaluator(Evaluator):
    """Scores with `function(predictions, references)`, which returns a mapping or one number.

    One number is named `metric`, or else after the function. A function whose first parameter is called `y_true`,
    `labels_true` or `references`, like scikit-learn's, gets the references first.
    """

    def __init__(
        self, function: Callable[..., Any], metric: str | None = None, greater_is_better: bool | None = None
    ) -> None:
        self.function = function
        self.metric = metric
        self.greater_is_better = greater_is_better

    def evaluate(self, predictions: Sequence, references: Sequence) -> Mapping[str, Any]:
        parameters = _required_positionals(self.function)
        if parameters and parameters[0] in _NAMES_FOR_REFERENCES:
            result = self.function(references, predictions)
        else:
            result = self.function(predictions, references)
        return _named_scores(result, self.function, self.metric)


class EvalPrediction(NamedTuple):
    """Stands in for transformers' class of this name."""

    predictions: Any
    label_ids: Any


class ComputeMetrics(Evaluator):
    """Scores with a `compute_metrics(eval_pred)` written for `transformers.Trainer`.

    The Trainer's "eval_" prefix is dropped from `metric` and from the names returned.
    """

    needs = "outputs"

    def __init__(
        self, function: Callable[..., Any], metric: str | None = None, greater_is_better: bool | None = None
    ) -> None:
        self.function = function
        self.metric = metric and metric.removeprefix("eval_")
        self.greater_is_better = greater_is_better

    def evaluate(self, predictions: Sequence, references: Sequence) -> Mapping[str, Any]:
        result = self.function(EvalPrediction(stack(predictions), stack(references)))
        scores = _named_scores(result, self.function, self.metric)
        return {name.removeprefix("eval_"): value for name, value in scores.items()}


def as_evaluator(candidate: Any) -> Evaluator:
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


def _required_positionals(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some compiled functions have no signature.
        return []
    return [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) and p.default is p.empty
    ]


def _named_scores(result: Any, function: Callable[..., Any], metric: str | None) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return {str(name): _plain(value) for name, value in result.items()}
    if not isinstance(_plain(result), numbers.Real):
        raise TypeError(
            f"The evaluator {function!r} returned {type(result).__name__}. Return one number or a dictionary of scores."
        )
    # "loss" is the trainer's own score, so choosing it must not rename the function's.
    return {metric if metric and metric != "loss" else _score_name(function): _plain(result)}


def _score_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "score"


def _plain(value: Any) -> Any:
    """Turn numpy and torch values into Python's, which JSON can hold."""
    return value.tolist() if hasattr(value, "tolist") else value
