"""Scoring a model on dev data, with the same result on any number of processes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from evaluators import Evaluator
from finetune.data.batching import Batcher, count_truncated
from finetune.data.digest import digest
from finetune.data.randomness import seed_all
from finetune.data.sources import read_all, report_truncation
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.training.callbacks import Run
from finetune.training.inference import Decode, evaluating, infer, plan_batches
from finetune.training.runtime import Runtime

Scores = dict[str, Any]


class Scorer(ABC):
    """What the loop needs of an evaluation."""

    name: str
    metric: str | None = None
    greater_is_better: bool | None = None

    @abstractmethod
    def score(self, run: Run | None = None, should_stop: Callable[[], bool] = bool) -> Scores | None:
        """The same scores on every process, or None if `should_stop` cut the evaluation short."""

    def trial(self, batches: int) -> Scores | None:
        """Scores of a few batches, where that can be done."""
        return None

    def fingerprint(self) -> str | None:
        return None


class DevScorer(Scorer):
    """Batches are cut once for all processes and dealt out in turn, so no example is repeated or dropped.

    `pair` turns a batch's output into a (prediction, reference) for each example.
    """

    def __init__(
        self,
        model: Model,
        data: Any,
        evaluator: Evaluator,
        batcher: Batcher,
        pair: Decode,
        runtime: Runtime,
        batch_size: int,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._model, self._evaluator, self._batcher, self._runtime = model, evaluator, batcher, runtime
        self._pair: Decode = (lambda output, batch: []) if evaluator.needs == "loss" else pair
        self._batch_size, self._autocast = batch_size, autocast
        self.metric, self.greater_is_better = evaluator.metric, evaluator.greater_is_better
        self.name = getattr(getattr(evaluator, "function", None), "__name__", type(evaluator).__name__)
        seed_all(runtime.device, "dev")
        self._items, self._holds_batches = read_all(data, "dev")
        if not self._holds_batches:
            self._items = batcher.encode(self._items)
            report_truncation(count_truncated(self._items), len(self._items), "evaluation")

    def score(self, run: Run | None = None, should_stop: Callable[[], bool] = bool) -> Scores | None:
        return self._score(self._items, should_stop)

    def trial(self, batches: int) -> Scores | None:
        wanted = batches * (1 if self._holds_batches else self._batch_size)
        # Spread over the whole set, which may be sorted by label.
        return self._score(self._items[:: max(1, len(self._items) // wanted)], bool)

    def fingerprint(self) -> str:
        return f"{len(self._items)} rows, digest {digest(self._items)}"

    def _score(self, items: Sequence[Any], should_stop: Callable[[], bool]) -> Scores | None:
        runtime = self._runtime
        size = 1 if self._holds_batches else self._batch_size
        plan = plan_batches(items, size, keep_order=self._holds_batches or self._batcher.couples_examples)
        results = {}
        with evaluating(self._model), self._autocast():
            for number in range(runtime.rank, len(plan), runtime.processes):
                if should_stop():
                    break
                seed_all(runtime.device, "dev", number)  # a random collator draws the same at every evaluation
                chosen = [items[i] for i in plan[number]]
                batch = self._batcher.ready(chosen[0]) if self._holds_batches else self._batcher.collate(chosen)
                results[number] = (batch.targets, *infer(self._model, batch, self._batcher, runtime.device, self._pair))
        results = {number: result for part in runtime.gather(results) for number, result in part.items()}
        if len(results) < len(plan):
            return None
        return runtime.on_main(lambda: self._evaluate(plan, [results[number] for number in range(len(plan))]))

    def _evaluate(self, plan: list[list[int]], results: list[tuple[float, float | None, list[Any]]]) -> Scores:
        pairs = [pair for _, _, records in results for pair in records]
        if pairs and not self._holds_batches:
            positions = [position for batch in plan for position in batch]
            pairs = [pair for _, pair in sorted(zip(positions, pairs, strict=True), key=lambda entry: entry[0])]
        seed_all(self._runtime.device, "evaluator")
        scores = plain_scores(self._evaluator.evaluate([pair[0] for pair in pairs], [pair[1] for pair in pairs]))
        losses = [(loss, targets) for targets, loss, _ in results if loss is not None]
        if targets := sum(count for _, count in losses):
            scores.setdefault("loss", sum(loss for loss, _ in losses) / targets)
        return scores


def plain_scores(scores: Any) -> Scores:
    """An evaluator's result with Python values in place of tensors and arrays."""
    if not isinstance(scores, Mapping):
        raise FinetuneError(f"An evaluator must return a dictionary of scores, not a {type(scores).__name__}.")
    return {str(name): _plain(value) for name, value in scores.items()}


def numbers_of(scores: Mapping[str, Any]) -> dict[str, float]:
    """The scores without the details."""
    return {name: value for name, value in scores.items() if isinstance(value, int | float)}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return plain_scores(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.item() if tuple(value.shape) == (1,) else value.tolist()
    return value if value is None or isinstance(value, str | int | float) else str(value)
