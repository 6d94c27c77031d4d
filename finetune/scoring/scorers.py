"""Scoring a model on dev data, with the same result on any number of processes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from evaluators import Evaluator, SavePredictions
from evaluators.base import is_greater_better, resamples_of
from finetune.data.batching import Batcher, MicroBatch
from finetune.data.inference import Decode, infer, plan_batches
from finetune.data.sources import read_all, report_truncation
from finetune.digest import digest
from finetune.errors import FinetuneError, brief
from finetune.model.fast.execution import evaluating
from finetune.model.saving import is_built_in
from finetune.model.sequential import Model
from finetune.model.upstream import fast_layers
from finetune.notices import Notices, logger, recording
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import seed_all
from finetune.schema import Pairs, Row, Scored, Scores, Shown, count_truncated
from finetune.scores import as_number, numbers_of, plain_scores
from finetune.scoring.intervals import Parts, Resampled

_SAMPLES = 20
_PARTS_FOR_A_LOSS = 20


class Decoder(Protocol):
    """What scoring needs of a task."""

    def pairs_for(self, evaluator: Evaluator) -> Decode: ...
    def ignores_output(self, batch: MicroBatch) -> bool: ...
    def calibrate(self, pairs: Pairs) -> None: ...
    def finish(self, pairs: Pairs) -> Pairs: ...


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


class Conditions(NamedTuple):
    """Where and how the dev batches are run."""

    runtime: Runtime
    batch_size: int
    autocast: Callable[[], AbstractContextManager[object]] = nullcontext
    calibrates: bool = False  # whether the first dev set also chooses the task's thresholds


class _DevSet(NamedTuple):
    items: list[Any]
    holds_batches: bool
    rows: Sequence[Row] = ()  # before encoding
    origins: Sequence[Row] = ()  # the row of each item, where groups need that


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


class DevScorer(Scorer):
    """Batches are cut once for all processes and dealt out in turn, so no example is repeated or dropped.

    `data` and `evaluators` map the prefixes of their scores to dev sets and evaluators. The first of each decides.
    """

    takes_samples = False
    _least_resamples = 0
    scored: Scored | None = None  # the latest predictions of the first set, on the main process
    inferred: Inferred | None = None  # what those were made of, if it `keeps_records`
    keeps_records = False
    pick_examples: Callable[[Scored], Shown | None] | None = None

    def __init__(
        self,
        model: Model,
        data: Mapping[str, object],
        evaluators: Mapping[str, Evaluator],
        batcher: Batcher,
        decoder: Decoder,
        conditions: Conditions,
    ) -> None:
        self._model, self._evaluators, self._batcher, self._decoder = model, evaluators, batcher, decoder
        self._runtime, self._batch_size, self._autocast, self._calibrates = conditions
        self._decodes = {each.needs: decoder.pairs_for(each) for each in evaluators.values() if each.needs != "loss"}
        self._directions = {
            set_prefix + prefix + each.metric if each.metric else None: each.greater_is_better
            for set_prefix in reversed(list(data))
            for prefix, each in reversed(list(evaluators.items()))
        }
        prefix, first = next(iter(evaluators.items()))
        self.metric = first.metric and next(iter(data)) + prefix + first.metric
        functions = ((getattr(each, "function", None), type(each).__name__) for each in evaluators.values())
        self.name = ", ".join(getattr(function, "__name__", name) for function, name in functions)
        self._notices = Notices()
        self._sets = {prefix: self._read(rows) for prefix, rows in data.items()}
        self.sizes = [len(each.items) for each in self._sets.values() if not each.holds_batches]

    def score(self, should_stop: Callable[[], bool] = bool) -> Scores | None:
        self.scored = self.resampled = self.inferred = None
        return self._score_all(self._sets, should_stop, is_trial=False)

    def trial(self, batches: int, should_stop: Callable[[], bool] = bool) -> Scores | None:
        def part(dev_set: _DevSet) -> _DevSet:
            items, holds_batches, *_ = dev_set
            wanted = batches * (1 if holds_batches else self._batch_size)
            # Spread over the whole set, which may be sorted by label.
            return _DevSet(items[:: max(1, len(items) // wanted)], holds_batches)

        return self._score_all({prefix: part(each) for prefix, each in self._sets.items()}, should_stop, is_trial=True)

    def fingerprint(self) -> str:
        return "; ".join(
            f"{prefix}{len(items)} rows, digest {digest(items)}" for prefix, (items, *_) in self._sets.items()
        )

    def direction_of(self, metric: str | None) -> bool | None:
        return self._directions.get(metric)

    def resample_at_least(self, times: int) -> None:
        self._least_resamples = times

    def pooled(self, folds: Sequence[Inferred]) -> Scores:
        """The scores of several models' predictions together, with one threshold for all. For one process."""
        self.resampled = None
        scores = self.scores_of(folds, calibrates=True, is_trial=False)
        self._look_at(*folds)
        return scores

    def pick(self) -> None:
        scored, self.examples = self.scored, []
        if self.pick_examples and scored and scored.rows and len(scored.examples) == len(scored.decoded):
            try:
                self.examples = [picked] if (picked := self.pick_examples(scored)) else []
            except Exception as error:  # a user's rows or head can hold anything, and the run matters more
                self.pick_examples = None
                logger.warning("The report will show no examples (%s).", brief(error))

    def _read(self, data: object) -> _DevSet:
        seed_all(self._runtime.device, "dev")
        rows, holds_batches = read_all(data, "dev")
        if holds_batches:
            return _DevSet(rows, True)
        if not (items := self._batcher.varied(self._batcher.encode(rows))):
            raise FinetuneError("No dev row has anything to score. Check the rows and --max-length.")
        report_truncation(count_truncated(items), len(items), "evaluation")
        if (groups := Parts.dealt(rows, len(rows), 1).groups) == len(rows):
            return _DevSet(items, False, rows)
        effect = "and intervals count each as one" if groups > 1 else "so their scores get no interval"
        logger.info("The %d rows to score are in %d group%s, %s.", len(rows), groups, "s" * (groups > 1), effect)
        if len(items) == len(rows) or not any(map(self._is_by_loss, self._evaluators)):
            return _DevSet(items, False, rows, rows)
        with recording():  # a second time
            return _DevSet(items, False, rows, [row for row in rows for _ in self._batcher.encode([row])])

    def _score_all(self, sets: Mapping[str, _DevSet], should_stop: Callable[[], bool], is_trial: bool) -> Scores | None:
        scores: Scores = {}
        for number, (prefix, dev_set) in enumerate(sets.items()):
            if (inferred := self._infer(dev_set, should_stop)) is None:
                return None
            decides = not number and not is_trial
            found = self._runtime.on_main(partial(self.scores_of, [inferred], self._calibrates and decides, is_trial))
            scores |= {prefix + name: value for name, value in found.items()}
            if decides and self._runtime.is_main:
                self._look_at(inferred)
        return scores

    def _infer(self, dev_set: _DevSet, should_stop: Callable[[], bool]) -> Inferred | None:
        runtime, (items, holds_batches, rows, _) = self._runtime, dev_set
        (plan, parts), own = self._plan(dev_set), {}
        with evaluating(self._model), fast_layers(self._model), self._autocast():
            for number in range(runtime.rank, len(plan), runtime.processes):
                if should_stop():
                    break
                seed_all(runtime.device, "dev", number)  # a random collator draws the same at every evaluation
                chosen = [items[i] for i in plan[number]]
                with (found := Notices()).gathering():  # batches of rows are encoded at each evaluation
                    batch = self._batcher.ready(chosen[0]) if holds_batches else self._batcher.collate(chosen)
                self._notices.follow(found, batch.size, is_last=number + runtime.processes >= len(plan))
                if batch.size:
                    own[number] = (batch.targets, *self.infer_batch(batch))
                else:
                    logger.warning("Dev batch %d is None and is skipped.", number + 1)
                    own[number] = (0.0, None, [])
        gathered = {number: result for part in runtime.gather(own) for number, result in part.items()}
        if len(gathered) < len(plan):
            return None
        results = [gathered[number] for number in range(len(plan))]
        records = [record for _, _, batch_records in results for record in batch_records]
        if records and not holds_batches:
            positions = [
                position for batch, result in zip(plan, results, strict=True) if result[2] for position in batch
            ]
            records = [record for _, record in sorted(zip(positions, records, strict=True), key=lambda entry: entry[0])]
        losses = [(0.0, 0.0) if loss is None else (loss, targets) for targets, loss, _ in results]
        return Inferred(records, losses, parts, rows, () if holds_batches else items)

    def _plan(self, dev_set: _DevSet) -> tuple[list[list[int]], Parts]:
        """A loss is known by the batch. So where it decides, no batch spans two of the parts that give its interval."""
        items, holds_batches, _, origins = dev_set
        size, keeps_order = 1 if holds_batches else self._batch_size, holds_batches or self._batcher.couples_examples
        is_users = self._batcher.has_own_collator or not all(map(is_built_in, self._model))  # may mind its batches
        if keeps_order or is_users or not any(map(self._is_by_loss, self._evaluators)):
            plan = plan_batches(items, size, keeps_order)
            return plan, Parts.dealt((), len(plan), _PARTS_FOR_A_LOSS)
        parts, plan = Parts.dealt(origins, len(items), _PARTS_FOR_A_LOSS), []
        for members in (np.flatnonzero(parts.of_rows == part) for part in np.unique(parts.of_rows)):
            plan += [members[batch].tolist() for batch in plan_batches([items[i] for i in members], size)]
        return plan, parts._replace(of_rows=parts.of_rows[[batch[0] for batch in plan]])

    def infer_batch(self, batch: MicroBatch) -> tuple[float | None, list[Any]]:
        def decode(output: Any, part: MicroBatch) -> list[Any]:
            return list(zip(*(each(output, part) for each in self._decodes.values()), strict=True))

        loss_only = all(needs != "outputs" and self._decoder.ignores_output(batch) for needs in self._decodes)
        return infer(self._model, batch, self._batcher, self._runtime.device, decode, loss_only)

    def _look_at(self, *folds: Inferred) -> None:
        inferred = Inferred.joined(folds)
        self.inferred = inferred if self.keeps_records else None
        if "decoded" not in self._decodes or not inferred.records:
            return
        decoded = self._pairs(inferred, "decoded")
        self.scored = scored = Scored(inferred.rows, inferred.items, decoded, self._finished(folds))
        if self.takes_samples:
            self.samples = list(map(plain_scores, _samples_of(scored)))
        self.pick()

    def _pairs(self, inferred: Inferred, needs: str) -> Pairs:
        place = list[str](self._decodes).index(needs)
        return [record[place] for record in inferred.records]

    def _finished(self, folds: Sequence[Inferred]) -> Pairs:
        """Each fold alone, since one model's embeddings cannot be ranked among another's."""
        return [pair for each in folds for pair in self._decoder.finish(self._pairs(each, "decoded"))]

    def scores_of(self, folds: Sequence[Inferred], calibrates: bool, is_trial: bool) -> Scores:
        inferred = Inferred.joined(folds)
        pairs: dict[str, Pairs] = {needs: self._pairs(inferred, needs) for needs in self._decodes}
        if "decoded" in pairs:
            if calibrates:
                self._decoder.calibrate(pairs["decoded"])
            pairs["decoded"] = self._finished(folds)
        scores: Scores = {}
        for prefix, evaluator in self._evaluators.items():
            seed_all(self._runtime.device, "evaluator")
            found = scores_by(evaluator, given := pairs.get(evaluator.needs, []))
            if (loss := inferred.loss()) is not None:
                found |= evaluator.scores_of_loss(loss)
                found.setdefault("loss", loss)
            if not is_trial and (resampled := self._resampled(prefix, found, given, inferred)):
                found = with_interval(found, resampled)
                self.resampled = self.resampled or resampled._replace(name=prefix + resampled.name)
            scores |= {prefix + name: value for name, value in found.items()}
        return scores

    def _deciding(self, prefix: str) -> list[str | None]:
        """The names that may be an evaluator's deciding score, the user's choice first."""
        chosen = self._model.metadata.get("metric", "").rpartition("/")[2]
        return [chosen, chosen.removeprefix("eval_"), self._evaluators[prefix].metric]

    def _is_by_loss(self, prefix: str) -> bool:
        return self._evaluators[prefix].needs == "loss" or next(filter(None, self._deciding(prefix)[1:]), "") == "loss"

    def _resampled(self, prefix: str, found: Scores, pairs: Pairs, inferred: Inferred) -> Resampled | None:
        evaluator, numbers = self._evaluators[prefix], numbers_of(found)
        if not (name := next((each for each in (*self._deciding(prefix), *numbers) if each in numbers), None)):
            return None
        if not self._is_by_loss(prefix):
            evaluator = evaluator.evaluator if isinstance(evaluator, SavePredictions) else evaluator
            return resample(
                evaluator, name, numbers[name], pairs, inferred.rows, resamples_of(evaluator) or self._least_resamples
            )

        def score(batches: np.ndarray) -> float:
            loss = inferred.loss(batches)
            return math.nan if loss is None else {"loss": loss, **evaluator.scores_of_loss(loss)}.get(name, math.nan)

        return inferred.parts.resampled(name, numbers[name], score)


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
