"""What a task provides, with defaults that suit a head about which nothing is known."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from evaluators import Evaluator, LossEvaluator
from finetune.data.batching import MicroBatch
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.model.upstream import Upstream
from finetune.settings import ReadingSettings, RunSettings
from finetune.training.inference import Decode
from heads.layout import find_labels

Rows = list[dict[str, Any]]


class Task:
    """Turns rows into examples for one model, and its outputs into small records."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def encode(self, rows: Sequence[Any]) -> list[Any]:
        upstream = self.model.upstream
        if not isinstance(upstream, Upstream) or not upstream.collates_natively:
            return list(rows)
        for row in rows:
            if not isinstance(row, Mapping):
                raise FinetuneError(
                    f"Each row must be a dictionary, such as {{'text': ..., 'label': ...}}; got {row!r:.80}."
                )
        return upstream.encode(rows)

    def default_evaluator(self) -> Evaluator:
        return LossEvaluator()

    def pairs_for(self, evaluator: Evaluator) -> Decode:
        """How a batch's output becomes the (prediction, reference) of each example that `evaluator` asks for."""
        return self.raw_pairs if evaluator.needs == "outputs" else self.decoded_pairs

    def raw_pairs(self, output: Any, batch: MicroBatch) -> list[tuple[Any, Any]]:
        features = batch.features if isinstance(batch.features, Mapping) else batch.features[0]
        labels = find_labels(features) if isinstance(features, Mapping) else None
        if labels is None and isinstance(features, Mapping) and "start_positions" in features:
            labels = features["start_positions"], features["end_positions"]
        return list(zip(by_example(output, batch.size), by_example(labels, batch.size), strict=True))

    def decoded_pairs(self, output: Any, batch: MicroBatch) -> list[tuple[Any, Any]]:
        return self.raw_pairs(output, batch)

    def predictions(self, output: Any, batch: MicroBatch, **options: Any) -> list[Any]:
        if options:
            raise FinetuneError(f"This model's head has no use for {', '.join(options)}.")
        return by_example(output, batch.size)


class FileTask(Task, ABC):
    """A task that `finetune train` can run from a file."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def fits(cls, model: Model) -> bool: ...

    @classmethod
    @abstractmethod
    def read(cls, path: str, settings: ReadingSettings, known: Mapping[str, Any], labelled: bool) -> tuple[Rows, dict]:
        """The rows of a file, and what was decided about it. `known` is what was decided for the training file."""

    @classmethod
    @abstractmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        """The default model for these training rows."""


def by_example(value: Any, size: int) -> list[Any]:
    """A batch's tensors, alone or in a tuple or dictionary, as arrays for each example."""
    if value is None:
        return [None] * size
    if isinstance(value, Tensor) and value.dim() and len(value) == size:
        array = (value.float() if value.is_floating_point() else value).cpu().numpy()
        return [row.copy() for row in array]
    if isinstance(value, Mapping):
        return [dict(zip(value, row, strict=True)) for row in by_example(tuple(value.values()), size)]
    if isinstance(value, tuple):
        return list(zip(*(by_example(part, size) for part in value), strict=True))
    if isinstance(value, list) and len(value) == size:
        return value
    found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"the type {type(value).__name__}"
    raise FinetuneError(f"A head's output needs a row for each of the batch's {size} examples, but has {found}.")
