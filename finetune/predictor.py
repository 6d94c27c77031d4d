"""A model in use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from evaluators import SavePredictions
from finetune.data.batching import Batcher, count_truncated
from finetune.data.randomness import keeping_random_state
from finetune.data.sources import report_truncation
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream
from finetune.settings import ReadingSettings
from finetune.tasks import FileTask, task_of
from finetune.training.inference import evaluating, infer, plan_batches
from finetune.training.runtime import Runtime, choose_device
from finetune.training.scoring import DevScorer, Scores, by_prefix


class Predictor:
    """Predicts and scores in fp32, on the model's device. One that `load` returns may serve several threads."""

    def __init__(
        self, model: Model, *, batch_size: int | None = None, collate_fn: Callable[[Any], Any] | None = None
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise FinetuneError(f"--batch-size (batch_size=) must be at least 1, not {batch_size}.")
        self.model = model
        self._task = task = task_of(model)
        self._batch_size = batch_size or task.rules().batch_size
        self._batcher = Batcher(model, task.encode, collate_fn, task.vary if task.varies_examples else None)
        self._has_collator = collate_fn is not None
        if isinstance(model.upstream, Upstream):
            model.upstream.choose_path()  # now, so that threads never race to do it

    def predict(self, inputs: Iterable[Any], **options: Any) -> list[Any]:
        """A record for each text, pair of texts or row, in order.

        A classifier's has `label` and `score`; `top_k=N` adds the N likeliest, `probabilities=True` all of them.
        """
        if isinstance(inputs, str | Mapping):
            raise FinetuneError("predict takes a list. For one text, pass [text]; for a file, use predict_file.")
        if options.get("top_k") is not None and options["top_k"] < 1:
            raise FinetuneError(f"--top-k (top_k=) must be at least 1, not {options['top_k']}.")
        task, inputs = self._task, list(inputs)
        examples = list(map(task.as_row, inputs)) if self._has_collator else task.encode_inputs(inputs, **options)
        report_truncation(count_truncated(examples), len(examples), "input")
        decode = partial(self._task.predictions, **options)
        records: dict[int, Any] = {}
        with evaluating(self.model):
            for positions in plan_batches(examples, self._batch_size):
                batch = self._batcher.collate([examples[i] for i in positions])
                if (found := task.predict_batch(batch, **options)) is None:
                    _, found = infer(self.model, batch, self._batcher, self._device(), decode)
                records.update(zip(positions, found, strict=True))
        return [records[i] for i in range(len(examples))]

    def predict_file(self, path: str | os.PathLike[str], **options: Any) -> list[Any]:
        """A record for each row of a file. Takes the options of `predict` and those for reading files."""
        reading = {name: options.pop(name) for name in ReadingSettings().part(ReadingSettings) if name in options}
        return self.predict(self._read(path, reading, labelled=False), **options)

    def rank(self, query: str, candidates: Iterable[str]) -> list[dict[str, Any]]:
        """For a ranking model: the `index`, `text` and `score` of each candidate, the best first."""
        if getattr(self._task, "name", None) != "ranking":
            raise FinetuneError("rank needs a model that was trained with the task ranking. Use predict.")
        if isinstance(candidates, str):
            raise FinetuneError("rank takes a query and a list of candidates.")
        texts = list(candidates)
        scores = [record["score"] for record in self.predict([(query, text) for text in texts])]
        order = sorted(range(len(texts)), key=lambda index: -scores[index])
        return [{"index": index, "text": texts[index], "score": scores[index]} for index in order]

    def evaluate(
        self,
        data: Any,
        evaluator: Any = None,
        *,
        save_predictions: str | os.PathLike[str] | None = None,
        **reading: Any,
    ) -> Scores:
        """The scores and details of a file or of rows. `save_predictions` names a JSON Lines file to write."""
        if isinstance(data, str | os.PathLike):
            data = self._read(data, reading, labelled=True)
        elif reading:
            raise FinetuneError(f"{', '.join(reading)}: these options are for files, but rows were given.")
        evaluators = self._task.evaluators(evaluator)
        if save_predictions is not None:
            prefix, first = next(iter(evaluators.items()))
            if first.needs == "loss":
                raise FinetuneError("This model is scored by its loss alone, so there are no predictions to save.")
            if Path(save_predictions).exists():
                raise FinetuneError(f"{save_predictions} exists already. Give --save-predictions a new file.")
            evaluators[prefix] = SavePredictions(first, save_predictions)
        runtime = Runtime(str(self._device()), alone=True)
        with keeping_random_state(runtime.device):
            parts = self.model, by_prefix(data), evaluators, self._batcher, self._task, runtime
            scores = DevScorer(*parts, self._batch_size).score()
        assert scores is not None
        return scores

    def _read(self, path: str | os.PathLike[str], reading: Mapping[str, Any], labelled: bool) -> list[Any]:
        if not isinstance(self._task, FileTask):
            raise FinetuneError("This model has a head of its own, so no way to read a file is known. Pass rows.")
        known = self.model.metadata.get("columns", {})
        return self._task.read(os.fspath(path), ReadingSettings.of(reading), known, labelled)[0]

    def _device(self) -> Any:
        return next(self.model.parameters()).device


def load(
    folder: str | os.PathLike[str],
    *,
    parts: Iterable[Any] = (),
    device: str | None = None,
    batch_size: int | None = None,
) -> Predictor:
    """Open the best model of a run, or a saved model. `parts` holds your own classes, as for `Model.load`."""
    chosen = choose_device(device)
    return Predictor(Model.load(folder, parts).to(chosen), batch_size=batch_size)
