"""Predictions to scores, whatever has made them. Imports no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from evaluators import Evaluator, SavePredictions
from evaluators.base import is_greater_better, resamples_of
from finetune.errors import brief
from finetune.notices import logger
from finetune.schema import Metadata, Pairs, Row, Scored, Scores, Shown
from finetune.scores import as_number, numbers_of, plain_scores
from finetune.scoring.intervals import Parts, Resampled

_SAMPLES = 20


class Finisher(Protocol):
    def calibrate(self, pairs: Pairs) -> object: ...
    def finish(self, pairs: Pairs) -> Pairs: ...


class Completer(Protocol):
    def completed(self, pairs: Pairs, rows: Sequence[Row], run: Callable[[list[Row]], Pairs]) -> Pairs: ...


class Scorer(ABC):
    """What the loop needs of an evaluation."""

    name: str
    metric: str | None = None
    greater_is_better: bool | None = None
    sizes: Sequence[int] = ()  # the examples of each dev set, where they are known
    samples: Sequence[Row] = ()  # of the latest predictions, on the main process
    examples: Sequence[Row] = ()  # likewise, what each head's task picked from them
    resampled: Resampled | None = None  # likewise, the deciding score

    @abstractmethod
    def score(self, should_stop: Callable[[], bool] = bool) -> Scores | None:
        """The same scores on every process, or None if `should_stop` cut the evaluation short."""

    def trial(self, batches: int, should_stop: Callable[[], bool] = bool) -> Scores | None:
        """Scores of a few batches, where that can be done. They tune no threshold and leave no examples."""
        return None

    def pick(self) -> None:  # noqa: B027
        """The `examples`, from the latest predictions."""

    def resample_at_least(self, times: int) -> None:  # noqa: B027
        """Even an evaluator that asks for no interval."""

    def fingerprint(self) -> str | None:
        return None

    def direction_of(self, metric: str | None) -> bool | None:
        """Whether greater is better, where an evaluator has said so."""
        return self.greater_is_better if metric == self.metric else None

    def prefers_greater(self, metric: str) -> bool:
        return is_greater_better(metric) if (declared := self.direction_of(metric)) is None else declared


class Inferred(NamedTuple):
    records: list[Any]  # in input order, each example's pairs: one for each thing that the evaluators need
    losses: list[tuple[float, float]]  # each batch's sum and targets
    parts: Parts  # of those batches
    rows: Sequence[Row]
    items: Sequence[Any]  # the same, encoded

    def loss(self, batches: Iterable[int] | None = None) -> float | None:
        chosen = self.losses if batches is None else [self.losses[place] for place in batches]
        targets = sum(count for _, count in chosen)
        return sum(loss for loss, _ in chosen) / targets if targets else None

    @classmethod
    def joined(cls, folds: Sequence["Inferred"]) -> "Inferred":
        if len(folds) == 1:
            return folds[0]
        records, losses, _, rows, items = (list(chain.from_iterable(each)) for each in zip(*folds, strict=True))
        parts = Parts(np.concatenate([each.parts.of_rows for each in folds]), sum(each.parts.groups for each in folds))
        return cls(records, losses, parts, rows, items)


class PairScorer(Scorer):
    """`sets` and `evaluators` go by the prefixes of their scores. The first of each decides."""

    takes_samples = False
    _least_resamples = 0
    scored: Scored | None = None  # the latest predictions of the first set, on the main process
    inferred: Inferred | None = None  # what those were made of, if it `keeps_records`
    keeps_records = False
    pick_examples: Callable[[Scored], Shown | None] | None = None

    def __init__(
        self, sets: Sequence[str], evaluators: Mapping[str, Evaluator], finisher: Finisher, saved: Metadata
    ) -> None:
        self.evaluators, self._finisher, self._saved = evaluators, finisher, saved
        self._needs = list(dict.fromkeys(str(each.needs) for each in evaluators.values() if each.needs != "loss"))
        self._directions = {
            set_prefix + prefix + each.metric if each.metric else None: each.greater_is_better
            for set_prefix in reversed(sets)
            for prefix, each in reversed(list(evaluators.items()))
        }
        prefix, first = next(iter(evaluators.items()))
        self.metric = first.metric and sets[0] + prefix + first.metric
        functions = ((getattr(each, "function", None), type(each).__name__) for each in evaluators.values())
        self.name = ", ".join(getattr(function, "__name__", name) for function, name in functions)

    def direction_of(self, metric: str | None) -> bool | None:
        return self._directions.get(metric)

    def resample_at_least(self, times: int) -> None:
        self._least_resamples = times

    def pooled(self, folds: Sequence[Inferred]) -> Scores:
        """The scores of several models' predictions together, with one threshold for all. For one process."""
        self.resampled = None
        scores = self.scores_of(folds, calibrates=True, is_trial=False)
        self.look_at(*folds)
        return scores

    def pick(self) -> None:
        scored, self.examples = self.scored, []
        if self.pick_examples and scored and scored.rows and len(scored.examples) == len(scored.decoded):
            try:
                self.examples = [picked] if (picked := self.pick_examples(scored)) else []
            except Exception as error:  # a user's rows or head can hold anything, and the run matters more
                self.pick_examples = None
                logger.warning("The report will show no examples (%s).", brief(error))

    def look_at(self, *folds: Inferred) -> None:
        inferred = Inferred.joined(folds)
        self.inferred = inferred if self.keeps_records else None
        if "decoded" not in self._needs or not inferred.records:
            return
        decoded = self._pairs(inferred, "decoded")
        self.scored = scored = Scored(inferred.rows, inferred.items, decoded, self._finished(folds))
        if self.takes_samples:
            self.samples = list(map(plain_scores, _samples_of(scored)))
        self.pick()

    def completed(self, inferred: Inferred, codec: Completer, infer: Callable[[list[Row]], Inferred]) -> Inferred:
        if "decoded" not in self._needs or not 0 < len(inferred.records) == len(inferred.rows):
            return inferred
        place, pairs = self._needs.index("decoded"), self._pairs(inferred, "decoded")
        if (found := codec.completed(pairs, inferred.rows, lambda more: self._pairs(infer(more), "decoded"))) is pairs:
            return inferred
        records = [
            (*each[:place], pair, *each[place + 1 :]) for each, pair in zip(inferred.records, found, strict=True)
        ]
        return inferred._replace(records=records)

    def _pairs(self, inferred: Inferred, needs: str) -> Pairs:
        place = self._needs.index(needs)
        return [record[place] for record in inferred.records]

    def _finished(self, folds: Sequence[Inferred]) -> Pairs:
        """Each fold alone, since one model's embeddings cannot be ranked among another's."""
        return [pair for each in folds for pair in self._finisher.finish(self._pairs(each, "decoded"))]

    def scores_of(self, folds: Sequence[Inferred], calibrates: bool, is_trial: bool) -> Scores:
        inferred = Inferred.joined(folds)
        pairs: dict[str, Pairs] = {needs: self._pairs(inferred, needs) for needs in self._needs}
        if "decoded" in pairs:
            if calibrates:
                self._finisher.calibrate(pairs["decoded"])
            pairs["decoded"] = self._finished(folds)
        scores: Scores = {}
        for prefix, evaluator in self.evaluators.items():
            self._before_evaluator()
            found = scores_by(evaluator, given := pairs.get(evaluator.needs, []))
            if (loss := inferred.loss()) is not None:
                found |= evaluator.scores_of_loss(loss)
                found.setdefault("loss", loss)
            if not is_trial and (resampled := self._resampled(prefix, found, given, inferred)):
                found = with_interval(found, resampled)
                self.resampled = self.resampled or resampled._replace(name=prefix + resampled.name)
            scores |= {prefix + name: value for name, value in found.items()}
        return scores

    def _before_evaluator(self) -> None:
        """One may draw random numbers."""

    def _deciding(self, prefix: str) -> list[str | None]:
        """The names that may be an evaluator's deciding score, the user's choice first."""
        chosen = self._saved.get("metric", "").rpartition("/")[2]
        return [chosen, chosen.removeprefix("eval_"), self.evaluators[prefix].metric]

    def is_by_loss(self, prefix: str) -> bool:
        return self.evaluators[prefix].needs == "loss" or next(filter(None, self._deciding(prefix)[1:]), "") == "loss"

    def _resampled(self, prefix: str, found: Scores, pairs: Pairs, inferred: Inferred) -> Resampled | None:
        evaluator, numbers = self.evaluators[prefix], numbers_of(found)
        if not (name := next((each for each in (*self._deciding(prefix), *numbers) if each in numbers), None)):
            return None
        if not self.is_by_loss(prefix):
            evaluator = evaluator.evaluator if isinstance(evaluator, SavePredictions) else evaluator
            return resample(
                evaluator, name, numbers[name], pairs, inferred.rows, resamples_of(evaluator) or self._least_resamples
            )

        def score(batches: np.ndarray) -> float:
            loss = inferred.loss(batches)
            return math.nan if loss is None else {"loss": loss, **evaluator.scores_of_loss(loss)}.get(name, math.nan)

        return inferred.parts.resampled(name, numbers[name], score)


def tell_of_groups(rows: Sequence[Row]) -> bool:
    """Whether there are any."""
    if (groups := Parts.dealt(rows, len(rows), 1).groups) < len(rows):
        effect = "and intervals count each as one" if groups > 1 else "so their scores get no interval"
        logger.info("The %d rows to score are in %d group%s, %s.", len(rows), groups, "s" * (groups > 1), effect)
    return groups < len(rows)


def scores_by(evaluator: Evaluator, pairs: Pairs) -> Scores:
    return plain_scores(_evaluated(evaluator, pairs))


def resample(
    evaluator: Evaluator, name: str, value: float, pairs: Pairs, rows: Sequence[Row], times: int
) -> Resampled | None:
    def score(places: np.ndarray) -> float:
        return as_number(_evaluated(evaluator, [pairs[place] for place in places.tolist()]).get(name, math.nan))

    # A mean over classes needs the rare ones in every part, and a user's score may need anything.
    alone = "macro" not in name and type(evaluator).__module__.startswith("evaluators.") and resamples_of(evaluator) > 0
    return Parts.dealt(rows, len(pairs), times, alone).resampled(name, value, score, alone) if times > 1 else None


def with_interval(scores: Scores, resampled: Resampled | None) -> Scores:
    """Its ends come right after the score."""
    if resampled is None:
        return scores
    before = list(scores.items())[: list(scores).index(resampled.name) + 1]
    return dict(before) | resampled.as_scores() | scores


def _evaluated(evaluator: Evaluator, pairs: Pairs) -> Mapping[str, object]:
    return evaluator.evaluate([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _samples_of(scored: Scored) -> Iterator[Row]:
    """Spread evenly, with their texts where each pair has one example."""
    finished = scored.finished
    has_texts = len(scored.examples) == len(scored.decoded) == len(finished)
    for place in range(0, len(finished), -(-len(finished) // _SAMPLES)):
        fields = scored.examples[place] if has_texts and isinstance(scored.examples[place], Mapping) else {}
        texts = {name: fields[name] for name in ("text", "text_pair") if isinstance(fields.get(name), str)}
        yield texts | dict(zip(("prediction", "reference"), finished[place], strict=True))
