"""A model in use, in torch."""

import copy
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from finetune.data.batching import Collator, MicroBatch
from finetune.data.inference import plan_batches
from finetune.errors import FinetuneError, brief
from finetune.model.adapters.origins import local_bases
from finetune.model.fast.execution import evaluating
from finetune.model.own_head import language_task
from finetune.model.sequential import Model, one_branch
from finetune.model.upstream import Upstream, adapters_of, fast_layers, paths_of
from finetune.prediction.base import BasePredictor
from finetune.prediction.evaluation import Request, Scoring
from finetune.prediction.published import with_label_names
from finetune.reading.reader import Reader
from finetune.runtime.precision import Precision, automatic_precision, warn_if_emulated
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import keeping_random_state
from finetune.schema import Json, Record
from finetune.scoring.scorers import Conditions, DevScorer
from finetune.settings.options import TrainingSettings
from finetune.tasks.choosing import spec_named, task_of
from finetune.tasks.model import FileTask, TaskModel
from heads import EmptyHeads

_LABEL_KEYS = ("label", "labels")
_ROOM_ON_A_CPU, _ROOM_ELSEWHERE = 1024, 8192  # tokens in a batch; fewer leave matrix products short of their speed


class Predictor(BasePredictor):
    """Predicts and scores on the model's device. One that `load` returns may serve several threads.

    In fp32 a result does not depend on its batch beyond the sixth digit; half `precision` is faster on a GPU.
    """

    def __init__(
        self,
        model: Model,
        *,
        batch_size: int | None = None,
        collate_fn: Collator | None = None,
        precision: str = "fp32",
        head_name: str | None = None,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise FinetuneError(f"--batch-size (batch_size=) must be at least 1, not {batch_size}.")
        self.model = model = one_branch(model, head_name)
        self._task = task = task_of(model)
        self._codec, self._task_name, self._takes_rows_as_they_are = task.codec, task.name, collate_fn is not None
        self._began_earlier = any(isinstance(each, Upstream) and each.earlier_encoding for each in model.modules())
        self._batch_size = batch_size or task.rules().batch_size
        self._batcher, self._collate_fn = task.batcher(collate_fn), collate_fn
        device, name = next(model.parameters()).device, TrainingSettings.of({"precision": precision}).precision
        width = model.upstream.hidden_size if isinstance(model.upstream, Upstream) else 0
        self._precision = Precision(automatic_precision(device, width) if name == "auto" else name, device)
        warn_if_emulated(self._precision.name, device)
        for adapter in adapters_of(model) if device.type == "cpu" and self._precision.half_type is None else ():
            adapter.widen()
        self._room = 0
        if isinstance(model.upstream, Upstream):
            if batch_size is None and collate_fn is None and language_task(model.upstream.transformer) is None:
                self._room = _ROOM_ON_A_CPU if device.type == "cpu" else _ROOM_ELSEWHERE
            model.upstream.choose_path()  # now, so that threads never race to do it
            if self._precision.half_type is not None and device.type == "cuda":
                paths_of(model.upstream).use_flash(self._precision.half_type)

    def _named(self, options: Json) -> "Predictor":
        """A copy, if `label_names` names the labels of a model that has none: other threads may be using this one."""
        if (model := with_label_names(self.model, options)) is self.model:
            return self
        named = copy.copy(self)
        named.model, named._task = model, task_of(model)
        named._codec, named._batcher = named._task.codec, named._task.batcher(self._collate_fn)
        return named

    @contextmanager
    def _scoring(self, request: Request, data: object) -> Iterator[Scoring]:
        task = copy.copy(self._task)
        task.codec = copy.copy(task.codec)
        task.codec.suit(data)
        runtime = Runtime(str(next(self.model.parameters()).device), alone=True)
        evaluators = task.evaluators(request.evaluator)
        conditions = Conditions(runtime, self._batch_size, self._precision.autocast)

        def scorer(sets: Mapping[str, object]) -> DevScorer:
            return DevScorer(self.model, sets, evaluators, task.batcher(self._collate_fn), task, conditions)

        with keeping_random_state(runtime.device), self._noting_novelty(task, request.min_precision is not None):
            yield Scoring(task.codec, evaluators, scorer)

    def _noting_novelty(self, task: TaskModel, is_wanted: bool) -> AbstractContextManager[None]:
        return task.noting_novelty() if is_wanted and self._collate_fn is None else nullcontext()

    def _bases(self) -> list[str]:
        bases = [base for adapter in adapters_of(self.model) for base in local_bases(adapter.origin.name)]
        source = getattr(getattr(self.model.upstream, "transformer", None), "name_or_path", None)
        return list(map(str, [*bases, source] if source else bases))

    def _reader(self) -> Reader:
        if not isinstance(self._task, FileTask):
            raise FinetuneError("This model has a head of its own, so no way to read a file is known. Pass rows.")
        return spec_named(self._task.name, self.model.metadata.get("task_is_plugin", False)).reader

    def _collate(self, examples: list) -> MicroBatch:
        """A user's collator gets labels only if it fails without them: the rows' own, or else stand-ins."""
        if self._collate_fn is None or not all(isinstance(row, Mapping) for row in examples):
            return self._batcher.collate(examples)
        try:
            return self._batcher.collate(list(map(self._task.codec.as_row, examples)))
        except Exception as error:
            key = "labels" if isinstance(error, KeyError) and error.args == ("labels",) else "label"
        is_bare = [row.keys().isdisjoint(_LABEL_KEYS) for row in examples]
        try:
            batch = self._batcher.collate(
                [{**row, key: 0} if bare else {**row} for row, bare in zip(examples, is_bare, strict=True)]
            )
        except Exception as error:
            if not any(is_bare):
                raise
            raise FinetuneError(
                f"The collator fails on rows without labels ({brief(error)}). If it needs them, give each row one "
                "of the usual form; it has no effect on the prediction."
            ) from error
        if isinstance(self.model.upstream, Upstream) and isinstance(batch.features, MutableMapping):
            for name in _LABEL_KEYS if isinstance(self.model.head, EmptyHeads) else ():  # they may be out of range
                batch.features.pop(name, None)
        return batch

    def _decoded(self, examples: list, options: Json, notes_novelty: bool) -> list[Record]:
        records: dict[int, Record] = {}
        task = copy.copy(self._task)  # other threads may be using it
        with (
            evaluating(self.model),
            fast_layers(self.model),
            self._precision.autocast(),
            self._noting_novelty(task, notes_novelty),
        ):
            for positions in plan_batches(examples, self._batch_size, room=self._room):
                batch = self._collate([examples[i] for i in positions])
                records.update(zip(positions, task.predict(batch, self._batcher, **options), strict=True))
        return [records[i] for i in range(len(examples))]
