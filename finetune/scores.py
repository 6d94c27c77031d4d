"""Scores and logged numbers as plain Python values."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from finetune.errors import FinetuneError
from finetune.schema import Scores

Value = TypeVar("Value")


def is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "item") and value.reshape(-1).shape == (1,))


def as_number(value: Any) -> float:
    return value.item() if hasattr(value, "item") else value


def by_prefix(given: Any) -> dict[str, Any]:
    """One dev set or evaluator has no prefix. Several come by name."""
    if not isinstance(given, Mapping):
        return {"": given}
    if not given:
        raise FinetuneError("A dictionary of dev sets or evaluators is empty. Leave it out, or name at least one.")
    return {f"{name}/": each for name, each in given.items()}


def plain_scores(scores: Any) -> Scores:
    """An evaluator's result with Python values in place of tensors and arrays."""
    if not isinstance(scores, Mapping):
        raise FinetuneError(f"An evaluator must return a dictionary of scores, not a {type(scores).__name__}.")
    return {str(name): _plain(value) for name, value in scores.items()}


def numbers_of(scores: Mapping[str, Any]) -> dict[str, float]:
    """The scores without the details."""
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def interval_names(name: str) -> tuple[str, str]:
    """Of the scores that hold the ends of a score's 95% interval."""
    return f"{name}_ci95_low", f"{name}_ci95_high"


def without_intervals(scores: Mapping[str, Value]) -> dict[str, Value]:
    return {name: value for name, value in scores.items() if not name.endswith(interval_names(""))}


def interval_text(scores: Mapping[str, Any], name: str, number: Callable[[float], str] = "{:.4f}".format) -> str:
    """Such as "95%: 0.8712 to 0.9304". Empty for a score that has none."""
    low, high = (scores.get(each) for each in interval_names(name))
    return "" if low is None or high is None else f"95%: {number(low)} to {number(high)}"


def format_scores(scores: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:{'d' if isinstance(value, int) else '.4f'}}"
        + (f" ({interval})" if (interval := interval_text(scores, name)) else "")
        for name, value in without_intervals(scores).items()
    )


def strict_json(values: object) -> str:
    """JSON has no NaN or infinity, so those become null."""
    try:
        return json.dumps(values, allow_nan=False, default=_plain)
    except ValueError:
        return json.dumps(json.loads(json.dumps(values, default=_plain), parse_constant=lambda _: None))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return plain_scores(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.item() if tuple(value.shape) == (1,) else value.tolist()
    return value if value is None or isinstance(value, str | int | float) else str(value)
