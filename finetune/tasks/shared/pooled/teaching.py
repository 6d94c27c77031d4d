"""A model learns from another's probabilities, which say more than a label does, and need none."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from finetune.data.batching import MicroBatch
from finetune.data.inference import call_model
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.objective import Loss
from finetune.schema import State
from finetune.tasks.shared.pooled.fitting import FittedStart, Material
from finetune.tasks.shared.pooled.linear import Fitter, Layer

_SHARE_OF_A_LABEL = 0.5  # in its row's target
_ROWS_AT_ONCE, _SECONDS_BETWEEN_LINES = 256, 15


class Teacher(Protocol):
    def __call__(self, places: Sequence[int]) -> np.ndarray:
        """Its probabilities for the examples at these places."""

    def close(self) -> None: ...


class Teaching(FittedStart):
    """`for_decoding` has an example's `row` among all, and whether it is `labelled`.

    The teacher is asked once. Checkpoints keep its answers, so a run goes on without it.
    """

    capturable = False

    def __init__(self, material: Material, teacher: Teacher, is_multilabel: bool, fits_head: bool) -> None:
        super().__init__(material)
        self._teacher, self._is_multilabel, self._fits_head = teacher, is_multilabel, fits_head
        self._targets = torch.zeros(0)

    def loss(self, model: Model, batch: MicroBatch) -> Loss:
        logits = call_model(model, batch.on(self.device))[1]
        targets = self._targets_of(batch.examples or ()).to(logits)
        measure = functional.binary_cross_entropy_with_logits if self._is_multilabel else functional.cross_entropy
        return Loss(measure(logits, targets))

    def settle(self, is_start: bool, is_whole: bool, should_stop: Callable[[], bool]) -> bool:
        if not len(self._targets) and not self._ask(should_stop):
            return False
        if not (is_start and self._fits_head):
            return True
        examples = self.trained_on(is_whole)
        vectors = self.vectors_of(examples, should_stop)
        fit = partial(self._fit, self._targets_of(examples).double())
        return vectors is not None and self.fit_head(fit, vectors, examples, should_stop)

    def state_dict(self) -> State:
        return {"targets": self._targets, "of": self.material.examples.digest}

    def load_state_dict(self, state: State) -> None:
        if state["of"] != self.material.examples.digest:
            raise FinetuneError("The teacher's answers are for the rows that the run began with. Start a new run.")
        self._targets = state["targets"]

    def _targets_of(self, examples: Sequence) -> Tensor:
        return self._targets[[each["for_decoding"]["row"] for each in examples]].float()

    def _ask(self, should_stop: Callable[[], bool]) -> bool:
        examples, runtime, own, told_at = self.material.examples.examples, self.runtime, {}, time.monotonic()
        starts = range(0, len(examples), _ROWS_AT_ONCE)
        for start in starts[runtime.rank :: runtime.processes]:
            if should_stop():
                break
            with torch.autocast(self.device.type, enabled=False):
                own[start] = torch.tensor(self._teacher(range(len(examples))[start : start + _ROWS_AT_ONCE])).float()
            if time.monotonic() - told_at >= _SECONDS_BETWEEN_LINES:
                told_at = time.monotonic()
                logger.info("The teacher has read %d of %d texts.", start + len(own[start]), len(examples))
        parts = {start: part for each in runtime.gather(own) for start, part in each.items()}
        if len(parts) < len(starts):
            return False
        self._teacher.close()
        targets = torch.cat([parts[start] for start in starts])
        for target, example in zip(targets, examples, strict=True):
            if example["for_decoding"]["labelled"]:
                given = torch.tensor(example.get("labels", example.get("label")))
                target.lerp_(
                    (given if self._is_multilabel else functional.one_hot(given, len(target))).float(),
                    _SHARE_OF_A_LABEL,
                )
        self._targets = targets
        return True

    def _fit(self, targets: Tensor, fitter: Fitter, vectors: Tensor, _: Tensor) -> Layer:
        if self._is_multilabel:
            return fitter.flags(vectors, targets, self.model.head.classifier.bias is not None)
        return fitter.classes(vectors, targets, targets.shape[1], torch.ones(len(targets), dtype=torch.float64))
