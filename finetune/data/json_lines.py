"""Recognises and parses JSON Lines."""

import json
import re
from collections import Counter
from typing import Any

from finetune.errors import FinetuneError

_JSON_OPENING = re.compile(r'\s*(?:[\[{]\s*)+"')
_ONE_OBJECT_A_LINE = 'Write one whole JSON object on each line, such as {"text": "...", "label": "..."}.'


def looks_like_json(text: str) -> bool:
    """Whether the text is meant as JSON, even if damaged or not one object a line."""
    lines = [line.strip() for line in text.split("\n", 20)[:20] if line.strip()]
    if lines and _JSON_OPENING.match(text) and lines[0][-1] in "[]{},":
        return True
    objects = [line for line in lines if _JSON_OPENING.match(line) and line.endswith("}")]
    return len(objects) > len(lines) / 3


def parse_json_lines(text: str, path: str) -> dict[int, dict[str, Any]]:
    """The objects by line number."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys)
    objects = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            value = decoder.decode(line)
        except json.JSONDecodeError as error:
            raise FinetuneError(
                f"{where}: not valid JSON at character {error.colno} ({error.msg}). {_ONE_OBJECT_A_LINE}"
            ) from None
        except RecursionError:
            raise FinetuneError(f"{where}: the JSON is nested too deeply. {_ONE_OBJECT_A_LINE}") from None
        except ValueError as error:
            raise FinetuneError(f"{where}: {error}.") from None
        if not isinstance(value, dict):
            found = "list" if isinstance(value, list) else "value"
            raise FinetuneError(f"{where}: found a JSON {found}, not an object. {_ONE_OBJECT_A_LINE}")
        objects[number] = value
    return objects


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears more than once. Keep one of its values")
    return result
