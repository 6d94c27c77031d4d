"""Reads a column of numbers."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from finetune.data.column_profiles import is_number
from finetune.data.tables import Table

LARGEST_TARGET = 1e38  # what fp32 holds

_SURE_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+,(?:\d{1,2}|\d{4,})|0,\d+)")


def number_reader(table: Table, column: str) -> Callable[[Mapping[str, Any]], float | None]:
    """Takes a row's number, or None for an empty cell. A comma is a decimal mark only if the column proves it."""
    texts = [row[column].strip() for row in table.rows if isinstance(row[column], str)]
    decimal_comma = any(map(_SURE_DECIMAL_COMMA.fullmatch, texts)) and not any("." in text for text in texts)

    def read(row: Mapping[str, Any]) -> float | None:
        value = row[column]
        text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value).strip()
        if not text:
            return None
        if is_number(text) and (decimal_comma or "," not in text):
            number = float(text.replace(",", "."))
            if abs(number) <= LARGEST_TARGET:
                return number
        raise ValueError(
            f"{column!r} must hold a number such as 1234.5, not {value!r:.80}. "
            "Correct it, leave it empty to skip the row, or check --label-column"
        )

    return read
