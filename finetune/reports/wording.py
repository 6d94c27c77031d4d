"""Values as a report shows them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

ABSENT = "–"
_LONGEST_ORIGIN = 120


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_finite(value: Any) -> bool:
    return is_number(value) and abs(value) < math.inf


def number(value: Any, digits: int = 4) -> str:
    if not is_number(value):
        return ABSENT if value is None else str(value)
    if isinstance(value, int):
        return f"{value:,}"
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "∞" if value > 0 else "-∞"
    if value and not 10 ** (1 - digits) <= abs(value) < 1e12 and (digits > 3 or abs(value) > 1):
        return f"{value:.3g}"
    return f"{value:,.{digits if abs(value) < 10 else 2 if abs(value) < 1000 else 0}f}"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def file_name(path: Any) -> str:
    return re.split(r"[/\\]", str(path).rstrip("/\\"))[-1]


def origin_of(origin: Any, place: int) -> str:
    """Where to find a row: its file's name and line, or else its number."""
    return file_name(origin)[-_LONGEST_ORIGIN:] if isinstance(origin, str) else f"Row {place + 1}"


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Evenly over all of them, since data is often sorted."""
    count = min(most, len(items))
    return [items[len(items) * place // count] for place in range(count)]
