"""A model's scores and their details, by dev set, evaluator or head."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune.reports.wording import is_finite, is_number, number
from finetune.schema import Scores
from finetune.scores import interval_text, without_intervals
from finetune.texts import clipped

_MOST_CLASSES, _MOST_PAIRS, _LARGEST_MATRIX, _LONGEST_DETAIL = 1000, 12, 12, 5000
_SHADES = 5


class Confusion(NamedTuple):
    label: str
    predicted: str
    times: int
    share: float  # of the label's examples


@dataclass
class ScoreSet:
    prefix: str
    numbers: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, str] = field(default_factory=dict)
    classes: list[tuple[str, Mapping[str, float]]] = field(default_factory=list)  # the weakest first
    class_count: int = 0
    pairs: list[Confusion] = field(default_factory=list)
    matrix: list[tuple[str, list[tuple[int, int]]]] = field(default_factory=list)  # each cell's count and shade
    details: dict[str, str] = field(default_factory=dict)  # of a kind that only their evaluator knows


def score_sets(scores: Scores) -> list[ScoreSet]:
    sets: dict[str, ScoreSet] = {}
    for key, value in without_intervals(scores).items():
        prefix, _, name = key.rpartition("/")
        found = sets.setdefault(prefix, ScoreSet(prefix))
        if is_number(value):
            found.numbers[name], found.intervals[name] = value, interval_text(scores, key, number)
        elif name == "per_class" and is_per_class(value):
            found.classes = sorted(value.items(), key=_weakness)[:_MOST_CLASSES]
            found.class_count = len(value)
        elif name == "confusion_matrix" and _is_matrix(value):
            _add_confusions(found, list(map(str, value["labels"])), value["counts"])
        else:
            text = value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False)
            found.details[name] = clipped(text, _LONGEST_DETAIL)
    return list(sets.values())


def is_per_class(value: object) -> bool:
    """As the built-in evaluators write it. A user's may put anything under that name."""
    names = {"precision", "recall", "f1", "support"}
    return isinstance(value, dict) and all(
        isinstance(each, dict) and each.keys() == names and all(map(is_number, each.values()))
        for each in value.values()
    )


def _weakness(entry: tuple[str, Mapping[str, float]]) -> tuple[float, float]:
    return entry[1]["f1"] if is_finite(entry[1]["f1"]) else 0.0, -entry[1]["support"]


def _is_matrix(value: object) -> bool:
    if not (isinstance(value, dict) and all(isinstance(value.get(key), list) for key in ("labels", "counts"))):
        return False
    size = len(value["labels"])
    return len(value["counts"]) == size and all(
        isinstance(row, list) and len(row) == size and all(isinstance(count, int) and count >= 0 for count in row)
        for row in value["counts"]
    )


def _add_confusions(found: ScoreSet, labels: list[str], counts: list[list[int]]) -> None:
    totals = [sum(row) or 1 for row in counts]
    pairs = (
        Confusion(labels[i], labels[j], count, count / totals[i])
        for i, row in enumerate(counts)
        for j, count in enumerate(row)
        if count and i != j
    )
    found.pairs = sorted(pairs, key=lambda pair: (-pair.times, -pair.share))[:_MOST_PAIRS]
    if len(labels) <= _LARGEST_MATRIX:
        found.matrix = [
            (label, [(count, -(-count * _SHADES // total)) for count in row])
            for label, row, total in zip(labels, counts, totals, strict=True)
        ]
