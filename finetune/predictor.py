"""A model in use."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from evaluators import Evaluator
from evaluators.functions import as_evaluator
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
from finetune.training.scoring import DevScorer, Scores
from heads import ClassificationHead

_LABEL_KEYS = ("label", "labels")


class Predictor:
    """Predicts and scores in fp32, on the model's device. One that `load` returns may serve several threads."""

    def __init__(self, model: Model, *, batch_size: int = 32, collate_fn: Callable[[Any], Any] | None = None) -> None:
        if batch_size < 1:
            raise FinetuneError(f"--batch-size (batch_size=) must be at least 1, not {batch_size}.")
        self.model = model
        self._batch_size = batch_size
        self._task = task_of(model)
        self._batcher = Batcher(model, self._task.encode, collate_fn)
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
        rows = [self._as_row(item) for item in inputs]
        examples = self._batcher.encode(rows)
        report_truncation(count_truncated(examples), len(examples), "input")
        decode = partial(self._task.predictions, **options)
        records: dict[int, Any] = {}
        with evaluating(self.model):
            for positions in plan_batches(examples, self._batch_size):
                batch = self._batcher.collate([examples[i] for i in positions])
                _, found = infer(self.model, batch, self._batcher, self._device(), decode)
                records.update(zip(positions, found, strict=True))
        return [records[i] for i in range(len(examples))]

    def predict_file(self, path: str | os.PathLike[str], **options: Any) -> list[Any]:
        """A record for each row of a file. Takes the options of `predict` and those for reading files."""
        reading = {name: options.pop(name) for name in ReadingSettings().part(ReadingSettings) if name in options}
        return self.predict(self._read(path, reading, labelled=False), **options)

    def evaluate(self, data: Any, evaluator: Evaluator | Callable[..., Any] | None = None, **reading: Any) -> Scores:
        """The scores and details of a file or of rows."""
        if isinstance(data, str | os.PathLike):
            data = self._read(data, reading, labelled=True)
        elif reading:
            raise FinetuneError(f"{', '.join(reading)}: these options are for files, but rows were given.")
        chosen = self._task.default_evaluator() if evaluator is None else as_evaluator(evaluator)
        runtime = Runtime(str(self._device()), alone=True)
        pair = self._task.pairs_for(chosen)
        with keeping_random_state(runtime.device):
            scores = DevScorer(self.model, data, chosen, self._batcher, pair, runtime, self._batch_size).score()
        assert scores is not None
        return scores

    def _read(self, path: str | os.PathLike[str], reading: Mapping[str, Any], labelled: bool) -> list[Any]:
        if not isinstance(self._task, FileTask):
            raise FinetuneError("This model has a head of its own, so no way to read a file is known. Pass rows.")
        known = self.model.metadata.get("columns", {})
        return self._task.read(os.fspath(path), ReadingSettings.of(reading), known, labelled)[0]

    def _as_row(self, item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: value for key, value in item.items() if key not in _LABEL_KEYS}
        texts = [item] if isinstance(item, str) else list(item) if isinstance(item, list | tuple) else []
        inputs = self.model.head.get_config()["inputs"] if isinstance(self.model.head, ClassificationHead) else 1
        trained_on = len(self.model.metadata.get("columns", {}).get("text", ()))
        allowed = [inputs] if inputs > 1 else [trained_on] if trained_on else [1, 2]
        if len(texts) not in allowed:
            wanted = " or ".join("a text" if count == 1 else f"{count} texts" for count in allowed)
            raise FinetuneError(f"This model takes {wanted} for each prediction; got {item!r:.80}.")
        return {"texts": texts} if inputs > 1 else dict(zip(("text", "text_pair"), texts, strict=False))

    def _device(self) -> Any:
        return next(self.model.parameters()).device


def load(
    folder: str | os.PathLike[str], *, parts: Iterable[Any] = (), device: str | None = None, batch_size: int = 32
) -> Predictor:
    """Open the best model of a run, or a saved model. `parts` holds your own classes, as for `Model.load`."""
    chosen = choose_device(device)
    return Predictor(Model.load(folder, parts).to(chosen), batch_size=batch_size)
