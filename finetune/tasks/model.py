"""A task's side in torch: it joins a model to the task's codec."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from evaluators import Evaluator
from finetune.data.batching import Batcher, Collator, MicroBatch
from finetune.data.inference import Decode, Output, infer
from finetune.errors import FinetuneError
from finetune.model.plain import PlainModel
from finetune.model.saving import config_of
from finetune.model.sequential import Model
from finetune.model.stock.heads import layers_of, stock_weights
from finetune.model.stock.trained_heads import TrainedHead
from finetune.model.upstream import Upstream
from finetune.objective import Objective
from finetune.reading.storage import Rows
from finetune.schema import Example, HeadConfig, Pairs, Record, Rules
from finetune.scoring.named import evaluators_for
from finetune.settings.options import RunSettings
from finetune.tasks.codec import Arrays, Codec, PlainCodec, RawCodec
from finetune.tasks.export import Export, WholeExport
from heads import EmptyHeads
from heads.base import Head, counterpart_of
from heads.layout import find_labels


class TaskModel:
    """As it is, it serves a head about which nothing is known."""

    name: ClassVar[str] = ""
    codec_class: ClassVar[type[Codec]] = RawCodec
    export_class: ClassVar[type[Export]] = WholeExport
    head_class: ClassVar[type] = object

    head_methods: ClassVar[tuple[str, ...]] = ()
    """Those that the codec has too. Where a user's subclass of the head overrides one, that one counts."""

    outputs_by_sequence: ClassVar[bool] = False
    """Whether the head's output has a row for each sequence, of which an example may have several."""

    def __init__(self, model: Model) -> None:
        self.model = model
        reads_rows = isinstance(model.upstream, Upstream) and model.upstream.collates_natively
        self.codec = self.codec_class(model.metadata, self.head_config(), model.upstream if reads_rows else None)
        for name in self.head_methods:
            if getattr(type(model.head), name) is not getattr(self.head_class, name):
                setattr(self.codec, name, getattr(model.head, name))

    def head_config(self) -> HeadConfig:
        return _LiveConfig(self.model.head)

    def batcher(self, collate_fn: Collator | None = None) -> Batcher:
        vary = self.codec.vary if self.codec.varies_examples else None
        return Batcher(self.model, self.codec.encode, collate_fn, vary)

    def rules(self) -> Rules:
        """For the settings that the user leaves open."""
        return Rules(head_lr=None) if isinstance(self.model.head, EmptyHeads) else Rules()

    def objective(self) -> Objective:
        return Objective()

    def expect(self, data: object) -> None:
        """Before a run: rows that it will train on or score, for a task that shows them to the starting model."""

    def begin(self, checkpoint: Path | None, head_name: str) -> None:
        """Before a run starts, or goes on from a checkpoint whose release may have trained and scored otherwise."""

    def check_stock_head(self) -> None:
        """For `--stock-head`: refuse, before training, a head whose export would need code of its own."""
        counterpart = counterpart_of(self.model.head)
        if counterpart and stock_weights(self.model, layers_of(self.model)) is None:
            raise FinetuneError(
                f"--stock-head: for {self.model.upstream.transformer.config.model_type}, transformers has no "
                f"{counterpart.auto_class} with a head like ours. Leave it out, or give another --model."
            )

    def adapt_kept_head(self, trained: TrainedHead, fresh: Head) -> bool:
        """Fit the head, which has just taken `trained`'s weights, to the data. Says if the body's rate will do."""
        return trained.had_bodys_rate

    def evaluators(self, given: object) -> dict[str, Evaluator]:
        return evaluators_for(given, self.codec.evaluator)

    def sampler(self, dev_data: object) -> Callable[[], list[dict[str, str]]] | None:
        """What gives a few `prompt`s, each with the `text` that the model writes for it now."""
        return None

    def outputs(self, output: Output, batch: MicroBatch) -> Arrays:
        offsets = batch.features.get("example_offsets") if self.outputs_by_sequence else None
        if offsets is None:
            return by_example(output, batch.size)
        return np.split(output.detach().cpu().numpy(), offsets[1:-1].tolist())

    def targets(self, batch: MicroBatch) -> Arrays:
        features = batch.features if isinstance(batch.features, Mapping) else batch.features[0]
        labels = find_labels(features) if isinstance(features, Mapping) else None
        if labels is None and isinstance(features, Mapping) and "start_positions" in features:
            labels = features["start_positions"], features["end_positions"]
        return by_example(labels, batch.size)

    def pairs_for(self, evaluator: Evaluator) -> Decode:
        """How a batch's output becomes the (prediction, reference) of each example that `evaluator` asks for."""
        return self.raw_pairs if evaluator.needs == "outputs" else self.decoded_pairs

    def raw_pairs(self, output: Output, batch: MicroBatch) -> Pairs:
        return list(zip(self.outputs(output, batch), self.targets(batch), strict=True))

    def decoded_pairs(self, output: Output, batch: MicroBatch) -> Pairs:
        return self.codec.pairs(self.outputs(output, batch), self.targets(batch), batch.examples or ())

    def ignores_output(self, batch: MicroBatch) -> bool:
        """Whether this batch is decoded without the head's output, which then need not be computed."""
        return False

    def calibrate(self, pairs: Pairs) -> None:
        for name, value in self.codec.calibrate(pairs).items():
            self.model.head.get_buffer(name).fill_(value)

    def finish(self, pairs: Pairs) -> Pairs:
        return self.codec.finish(pairs)

    def centres(self, seen: Callable[[], list[Example]]) -> str | None:
        """Of the classes among the training examples that are `seen`, for a task that can tell novel texts."""
        return None

    def novelties(self, examples: Sequence[Example], centres: str) -> np.ndarray:
        raise NotImplementedError

    def noting_novelty(self) -> AbstractContextManager[None]:
        """Meanwhile each example that is decoded gets its `for_decoding["novelty"]`, if the model knows it."""
        return nullcontext()

    def predict(self, batch: MicroBatch, batcher: Batcher, **options: int) -> list[Record]:
        def decode(output: Output, part: MicroBatch) -> list[Record]:
            return self.codec.decode(self.outputs(output, part), part.examples or (), **options)

        return infer(self.model, batch, batcher, next(self.model.parameters()).device, decode)[1]


class PlainTask(TaskModel):
    codec_class = PlainCodec

    def targets(self, batch: MicroBatch) -> Arrays:
        return by_example(PlainModel.targets_of(batch.features), batch.size)


class FileTask(TaskModel, ABC):
    """A task that `finetune train` can run from a file."""

    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `TaskSettings` that it reads. Giving any other is an error."""

    trains_on_hold_out: ClassVar[bool] = True
    """Whether a small hold-out is worth more as training data than for choosing a model."""

    scores_the_start: ClassVar[bool] = False
    """Whether the model can do the task before any training, so that a run shows that score."""

    def __init_subclass__(cls) -> None:
        given = {name for base in cls.__mro__ if base not in FileTask.__mro__ for name in vars(base)}
        if "name" in given and (lacking := {"codec_class", "export_class", "head_class"} - given):
            raise TypeError(f"{cls.__name__} lacks {', '.join(sorted(lacking))}.")

    @classmethod
    def fits(cls, model: Model) -> bool:
        """Whether a model that was built from parts is one for this task."""
        return isinstance(model.head, cls.head_class)

    @classmethod
    @abstractmethod
    def build(cls, settings: RunSettings, rows: Rows) -> Model:
        """The default model for these rows: those of the training file, before any hold-out.

        They may be too many to hold, so take passes over them and keep little.
        """

    def usual_objective(self, settings: RunSettings, rows: Rows) -> Objective:
        """For a run from files, with one head."""
        return self.objective()

    @classmethod
    def rebuild(cls, settings: RunSettings, rows: Rows, checkpoint: Path, head_name: str) -> Model:
        """For a run that continues, where `build` would take more from --model than the run began with."""
        return cls.build(settings, rows)


class _LiveConfig(Mapping[str, object]):
    """A head's configuration under its attributes, which training and scripts may change."""

    def __init__(self, head: nn.Module) -> None:
        self._head = head

    def __getitem__(self, name: str) -> object:
        if isinstance(value := getattr(self._head, name, self._head), nn.Module):  # it has none, or a layer
            return config_of(self._head)[name]
        return value.tolist() if isinstance(value, Tensor) else value

    def __iter__(self) -> Iterator[str]:
        return iter(config_of(self._head))

    def __len__(self) -> int:
        return len(config_of(self._head))


def by_example(value: Output, size: int) -> Arrays:
    """A batch's tensors, alone or in a tuple or dictionary, as arrays for each example."""
    if value is None:
        return [None] * size
    if isinstance(value, Tensor) and value.dim() and len(value) == size:
        array = (value.float() if value.dtype in (torch.bfloat16, torch.float16) else value).cpu().numpy()
        return [row.copy() for row in array]
    if isinstance(value, Mapping):
        return [dict(zip(value, row, strict=True)) for row in by_example(tuple(value.values()), size)]
    if isinstance(value, tuple):
        return list(zip(*(by_example(part, size) for part in value), strict=True))
    if isinstance(value, list) and len(value) == size:
        return value
    found = f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"the type {type(value).__name__}"
    raise FinetuneError(f"A head's output needs a row for each of the batch's {size} examples, but has {found}.")
