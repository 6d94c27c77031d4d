"""The numbers that users log: Python's own, or tensors and arrays of one element."""

from __future__ import annotations

from typing import Any


def is_one_number(value: Any) -> bool:
    return isinstance(value, int | float) or (hasattr(value, "item") and value.reshape(-1).shape == (1,))


def as_number(value: Any) -> float:
    return value.item() if hasattr(value, "item") else value
