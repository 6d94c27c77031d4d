"""How far a score would move on other rows like these, by the jackknife. Imports no torch.

The rows are dealt into parts, and the score is computed again without each part. That takes any evaluator a few dozen
calls, where a bootstrap takes thousands, and two models that were scored on the same rows pair up part by part.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from evaluators.base import is_greater_better
from finetune.scores import interval_names

RESAMPLES_TO_COMPARE = 50  # where models are compared, even if their evaluator asks for none
_CONFIDENCE = 0.95
_FEWEST_PARTS, _ROWS_TO_SCORE = 20, 50_000  # over all calls
_ROWS_TO_SCORE_ALONE = 100  # in a part
_DOUBTED_GROUPS = 0.25
_FROM_MINUS_ONE = re.compile(r"pearson|spearman|kendall|mcc|matthews|kappa|corr|r2")


class Interval(NamedTuple):
    low: float
    high: float


class Lead(NamedTuple):
    difference: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0

    def as_json(self) -> dict[str, float | bool]:
        return self._asdict() | {"is_clear": self.is_clear}


class Resampled(NamedTuple):
    name: str
    value: float
    without: list[float]  # each part
    rows: int
    groups: int

    def interval(self) -> Interval:
        """Wilson's for a score with bounds, at the number of rows that its variance implies. So 8 of 8 is not sure."""
        from scipy.special import ndtri

        variance, parts = _variance(self.without), len(self.without)
        if (floor := self._floor()) is None:
            reach = _reach(parts) * math.sqrt(variance)
            if self.value > 0 and not is_greater_better(self.name):  # an error's size, which is skewed
                factor = math.exp(min(reach / self.value, 20))
                return Interval(self.value / factor, self.value * factor)
            return Interval(self.value - reach, self.value + reach)
        width = 1 - floor
        share, variance = (self.value - floor) / width, variance / width**2
        is_plain_share = parts == self.rows and not floor  # whose variance follows from its value
        # A few mistakes cannot show whether they come by the group, so a little of one is assumed.
        doubt = _DOUBTED_GROUPS / self.groups * (self.groups < self.rows)
        count = (share * (1 - share) + doubt) / (variance + doubt / self.groups) if variance > 1e-20 else 0
        count = count * (parts / (parts - 1) if is_plain_share else 1) or self.groups
        low, high = wilson(share, count, ndtri((1 + _CONFIDENCE) / 2) if is_plain_share else _reach(parts))
        return Interval(floor + width * float(low), floor + width * float(high))

    def as_scores(self) -> dict[str, float]:
        return dict(zip(interval_names(self.name), self.interval(), strict=True))

    def lead_over(self, other: "Resampled", rivals: int = 2) -> Lead:
        """The difference on the same rows. Its interval allows for picking these two out of so many `rivals`."""
        variance = _variance(np.subtract(self.without, other.without))
        if (floor := self._floor()) == 0:  # or a lead of four rows to none would pass for certain
            variance += self.rows**-2
        lead, reach = self.value - other.value, _reach(len(self.without), rivals) * math.sqrt(variance)
        most = math.inf if floor is None or other._floor() is None else 1 - floor
        return Lead(lead, max(lead - reach, -most), min(lead + reach, most))

    def _floor(self) -> int | None:
        """Of a score that ends at 1."""
        floor = -1 if _FROM_MINUS_ONE.search(self.name.rpartition("/")[2].lower()) else 0
        return floor if is_greater_better(self.name) and floor <= self.value <= 1 else None


class Parts(NamedTuple):
    of_rows: np.ndarray
    groups: int

    @classmethod
    def dealt(cls, rows: Sequence[object], count: int, most: int, alone: bool = False) -> "Parts":
        """`count` things into `most` parts at random. If they are the `rows`, those of a group stay together."""
        keys = map(_group_of, rows) if len(rows) == count else [None] * count
        numbers: dict[object, int] = {}
        groups = np.array([numbers.setdefault(key or place, len(numbers)) for place, key in enumerate(keys)], int)
        most = min(most, max(_FEWEST_PARTS, _ROWS_TO_SCORE // max(count, 1), count // _ROWS_TO_SCORE_ALONE * alone))
        return cls(np.random.RandomState(0).permutation(len(numbers))[groups] % most, len(numbers))

    def resampled(
        self, name: str, value: float, score: Callable[[np.ndarray], float], alone: bool = False
    ) -> Resampled | None:
        """`score` is given the places of some rows. None where they are too few to say anything.

        With `alone`, large parts are scored themselves, which tells as much for the cost of one call on all rows.
        """
        if self.groups < 2 or not math.isfinite(value):
            return None
        sizes, rows, without = np.bincount(self.of_rows), len(self.of_rows), [math.nan]
        if alone and rows >= _ROWS_TO_SCORE_ALONE * len(sizes):
            own = np.array([score(np.flatnonzero(self.of_rows == part)) for part in range(len(sizes))])
            without = (value + (own @ sizes / rows - own) * sizes / (rows - sizes)).tolist()
        if not np.isfinite(without).all():
            without = [score(np.flatnonzero(self.of_rows != part)) for part in range(len(sizes))]
        return Resampled(name, value, without, rows, self.groups) if np.isfinite(without).all() else None


def verdict(best: str, other: str, metric: str, lead: Lead) -> str:
    figures = f"{lead.difference:+.4f} (95%: {lead.low:+.4f} to {lead.high:+.4f})"
    if lead.is_clear:
        return f"{best} is better than {other}: its {metric} differs by {figures}."
    return f"{best} and {other} cannot be told apart on these rows: {figures} in {metric} is within noise."


def wilson(share: float | np.ndarray, count: float | np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The ends of Wilson's interval, `reach` standard errors wide. scipy's takes whole counts only."""
    pull = reach**2 / count
    middle, half = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.clip((middle - half) / (1 + pull), 0, share), np.clip((middle + half) / (1 + pull), share, 1)


def _group_of(row: object) -> str | None:
    """Questions about one context are a group too."""
    if not isinstance(row, Mapping):
        return None
    key = row.get("context") if row.get("group") in (None, "") else row["group"]
    return None if key is None else str(key)


def _variance(without: Sequence[float] | np.ndarray) -> float:
    return float(np.var(without)) * (len(without) - 1)


def _reach(parts: int, rivals: int = 2) -> float:
    """In standard errors: Student's t, or Tukey's range for the widest of several differences."""
    if rivals > 2:
        from scipy.stats import studentized_range

        return float(studentized_range.ppf(_CONFIDENCE, rivals, parts - 1)) / math.sqrt(2)
    from scipy.special import stdtrit

    return float(stdtrit(parts - 1, (1 + _CONFIDENCE) / 2))
