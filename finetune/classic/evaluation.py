"""A classic evaluator, which runs the model over a loader by itself, as the loop's scorer."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from evaluators import Evaluator
from finetune.data.batching import Collator
from finetune.data.sources import read_all
from finetune.data.workers import owning_workers
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.model.fast.execution import evaluating
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import seed_all
from finetune.schema import Scores
from finetune.scores import numbers_of, plain_scores
from finetune.scoring.judging import Scorer
from finetune.training.callbacks import Run

_MINIMISED = ("loss", "perplexity")


def is_classic(evaluator: object) -> bool:
    has_marks = hasattr(evaluator, "early_stop_on") or hasattr(evaluator, "reset_dataloader")
    return has_marks and not isinstance(evaluator, Evaluator)


def check_classic(evaluator: object, dev_data: object) -> None:
    """It gets no trial, so what can be seen now must not wait for the first evaluation."""
    if isinstance(evaluator, type):
        raise FinetuneError(f"dev_evaluator is a class. Pass an instance of it: {evaluator.__name__}().")
    if not callable(evaluator):
        raise FinetuneError("dev_evaluator needs a method __call__(model, collate_fn, output_path, epoch, steps).")
    if not isinstance(getattr(evaluator, "early_stop_on", None), str):
        raise FinetuneError("dev_evaluator needs an attribute early_stop_on: the name of the score that decides.")
    if dev_data is not None and not hasattr(evaluator, "reset_dataloader"):
        raise FinetuneError("dev_evaluator needs a method reset_dataloader(loader), which gives it dev_dataset.")
    if dev_data is None and getattr(evaluator, "dataloader", "its own") is None:
        raise FinetuneError("dev_evaluator has no data to score. Pass dev_dataset=.")


class ClassicScorer(Scorer):
    """Without `data`, the evaluator is taken to bring its own."""

    def __init__(
        self, evaluator: Any, data: object, collate_fn: Collator, run: Run, runtime: Runtime, batch_size: int
    ) -> None:
        self._evaluator, self._collate_fn, self._run, self._runtime = evaluator, collate_fn, run, runtime
        self.name = type(evaluator).__name__
        self.metric = evaluator.early_stop_on
        self.greater_is_better = self.metric not in _MINIMISED
        self._fingerprint: str | None = None
        if data is not None:
            seed_all(runtime.device, "dev")
            items, holds_batches = read_all(data, "dev")
            self.sizes = () if holds_batches else [len(items)]
            self._fingerprint = f"{len(items)} rows, digest {digest(items)}"
            evaluator.reset_dataloader(self._loader(data, items, None if holds_batches else batch_size))

    def score(self, should_stop: Callable[[], bool] = bool) -> Scores | None:
        if self._runtime.sum([should_stop()])[0]:  # once begun, it cannot be cut short
            return None
        return self._runtime.on_main(self._evaluate)

    def fingerprint(self) -> str | None:
        return self._fingerprint

    def _loader(self, data: object, items: list[object], batch_size: int | None) -> DataLoader:
        if isinstance(data, DataLoader):
            return data
        # Evaluators read attributes of `loader.dataset`, so it is the script's own wherever torch can load that.
        is_loadable = isinstance(data, IterableDataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))
        dataset: Any = data if is_loadable else items
        return DataLoader(dataset, batch_size, collate_fn=self._collate_fn)

    def _evaluate(self) -> Scores:
        run = self._run
        seed_all(self._runtime.device, "evaluator")
        with evaluating(run.model), owning_workers(self._evaluator):
            result = self._evaluator(
                run.model, self._collate_fn, output_path=str(run.output), epoch=run.epoch, steps=run.step_in_epoch
            )
        scores = plain_scores(result)
        if self.metric not in numbers_of(scores):
            raise FinetuneError(
                f"{self.name} returned no number named {self.metric!r}. "
                f"Set its early_stop_on to one of its scores: {', '.join(numbers_of(scores)) or 'it has none'}."
            )
        return scores
