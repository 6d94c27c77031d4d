"""Scoring a model on dev data, with the same result on any number of processes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from evaluators import Evaluator
from finetune.data.batching import Batcher, MicroBatch
from finetune.data.inference import Decode, infer, plan_batches
from finetune.data.sources import read_all
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model.fast.execution import evaluating
from finetune.model.saving import is_built_in
from finetune.model.sequential import Model
from finetune.model.upstream import fast_layers
from finetune.notices import Notices, logger, recording, report_truncation
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import seed_all
from finetune.schema import Row, Scores, count_truncated
from finetune.scoring.intervals import Parts
from finetune.scoring.judging import Completer, Finisher, Inferred, PairScorer, tell_of_groups

_PARTS_FOR_A_LOSS = 20


class Decoder(Finisher, Protocol):
    """What scoring needs of a task."""

    @property
    def codec(self) -> Completer: ...
    def pairs_for(self, evaluator: Evaluator) -> Decode: ...
    def ignores_output(self, batch: MicroBatch) -> bool: ...


class _Stopped(Exception):
    pass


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


class DevScorer(PairScorer):
    """Batches are cut once for all processes and dealt out in turn, so no example is repeated or dropped.

    `data` and `evaluators` map the prefixes of their scores to dev sets and evaluators. The first of each decides.
    """

    def __init__(
        self,
        model: Model,
        data: Mapping[str, object],
        evaluators: Mapping[str, Evaluator],
        batcher: Batcher,
        decoder: Decoder,
        conditions: Conditions,
    ) -> None:
        super().__init__(list(data), evaluators, decoder, model.metadata)
        self._model, self._batcher, self._decoder = model, batcher, decoder
        self._runtime, self._batch_size, self._autocast, self._calibrates = conditions
        self._decodes = {each.needs: decoder.pairs_for(each) for each in evaluators.values() if each.needs != "loss"}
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

    def _read(self, data: object) -> _DevSet:
        seed_all(self._runtime.device, "dev")
        rows, holds_batches = read_all(data, "dev")
        if holds_batches:
            return _DevSet(rows, True)
        if not (items := self._batcher.varied(self._batcher.encode(rows))):
            raise FinetuneError("No dev row has anything to score. Check the rows and --max-length.")
        report_truncation(count_truncated(items), len(items), "evaluation")
        if not tell_of_groups(rows):
            return _DevSet(items, False, rows)
        if len(items) == len(rows) or not any(map(self.is_by_loss, self.evaluators)):
            return _DevSet(items, False, rows, rows)
        with recording():  # a second time
            return _DevSet(items, False, rows, [row for row in rows for _ in self._batcher.encode([row])])

    def _score_all(self, sets: Mapping[str, _DevSet], should_stop: Callable[[], bool], is_trial: bool) -> Scores | None:
        def whole(dev_set: _DevSet) -> Inferred:
            if (found := self._infer(dev_set, should_stop)) is None:
                raise _Stopped
            return found

        scores: Scores = {}
        for number, (prefix, dev_set) in enumerate(sets.items()):
            try:
                inferred = self.completed(whole(dev_set), self._decoder.codec, lambda more: whole(_DevSet(more, False)))
            except _Stopped:
                return None
            decides = not number and not is_trial
            found = self._runtime.on_main(partial(self.scores_of, [inferred], self._calibrates and decides, is_trial))
            scores |= {prefix + name: value for name, value in found.items()}
            if decides and self._runtime.is_main:
                self.look_at(inferred)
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
        if keeps_order or is_users or not any(map(self.is_by_loss, self.evaluators)):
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

    def _before_evaluator(self) -> None:
        seed_all(self._runtime.device, "evaluator")
