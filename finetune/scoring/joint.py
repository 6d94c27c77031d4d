"""The scores of several heads, each under its name."""

import math
from collections.abc import Callable, Mapping

from finetune.schema import Scores
from finetune.scores import interval_names
from finetune.scoring.judging import Scorer

MEAN = "mean_score"


class JointScorer(Scorer):
    """Their weighted mean decides where each head's score is known to rise as it gets better; otherwise the first."""

    def __init__(self, scorers: Mapping[str, Scorer], weights: Mapping[str, float]) -> None:
        self._scorers, self._weights = scorers, {name: weights[name] for name in scorers}
        self.name = "; ".join(f"{name}: {scorer.name}" for name, scorer in scorers.items())
        self.sizes = [size for scorer in scorers.values() for size in scorer.sizes]
        self._has_mean = len(scorers) > 1 and all(map(_is_maximised, scorers.values()))
        name, first = next(iter(scorers.items()))
        self.metric = MEAN if self._has_mean else first.metric and f"{name}/{first.metric}"

    def score(self, should_stop: Callable[[], bool] = bool) -> Scores | None:
        scores = self._joined(lambda scorer: scorer.score(should_stop))
        self.samples = [{"head": name, **row} for name, scorer in self._scorers.items() for row in scorer.samples]
        self.pick()
        return scores

    def pick(self) -> None:
        for scorer in self._scorers.values():
            scorer.pick()
        self.examples = [{"head": name, **each} for name, scorer in self._scorers.items() for each in scorer.examples]

    def trial(self, batches: int, should_stop: Callable[[], bool] = bool) -> Scores | None:
        return self._joined(lambda scorer: scorer.trial(batches, should_stop))

    def fingerprint(self) -> str:
        return "; ".join(f"{name}: {scorer.fingerprint()}" for name, scorer in self._scorers.items())

    def direction_of(self, metric: str | None) -> bool | None:
        name, _, rest = (metric or f"{next(iter(self._scorers))}/").partition("/")
        return self._scorers[name].direction_of(rest or None) if name in self._scorers else metric == MEAN or None

    def _joined(self, score: Callable[[Scorer], Scores | None]) -> Scores | None:
        scores: Scores = {}
        for name, scorer in self._scorers.items():
            if (found := score(scorer)) is None:
                return None
            scores |= {f"{name}/{key}": value for key, value in found.items()}
        deciding = {f"{name}/{scorer.metric}": self._weights[name] for name, scorer in self._scorers.items()}
        if not self._has_mean or not deciding.keys() <= scores.keys():
            return scores
        shares = {key: weight / sum(deciding.values()) for key, weight in deciding.items()}
        mean = sum(scores[key] * weight for key, weight in deciding.items()) / sum(deciding.values())
        return {MEAN: mean} | _interval_of(mean, shares, scores) | scores


def _interval_of(mean: float, shares: Mapping[str, float], scores: Scores) -> Scores:
    """The heads' rows are independent, so their distances to each end add up in squares."""
    ends: Scores = {}
    for end, (name, sign) in enumerate(zip(interval_names(MEAN), (-1, 1), strict=True)):
        gaps = (share * (scores.get(interval_names(key)[end], math.nan) - scores[key]) for key, share in shares.items())
        ends[name] = mean + sign * math.hypot(*gaps)
    return ends if all(map(math.isfinite, ends.values())) else {}


def _is_maximised(scorer: Scorer) -> bool:
    return scorer.metric is not None and scorer.prefers_greater(scorer.metric)
