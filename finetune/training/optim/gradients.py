"""The gradient of a window's mean loss, whatever its micro-batches, the memory and the level of execution."""

import dataclasses
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from finetune.data.batching import Batcher, MicroBatch
from finetune.data.windows import Window
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.notices import logger
from finetune.objective import Loss, Objective, Totals
from finetune.runtime import shards
from finetune.runtime.precision import Precision
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import seed_all
from finetune.schema import State
from finetune.training.fast.acceleration import Acceleration
from finetune.training.optim.reduction import Reduction
from finetune.training.profile import Profile
from finetune.training.sharded import sharding
from finetune.training.steps import StepObjective


class Backward:
    def __init__(
        self,
        model: Model,
        objective: Objective,
        weights: Iterable[Tensor],
        batcher: Batcher,
        precision: Precision,
        runtime: Runtime,
        fast: Acceleration,
        profile: Profile,
        seed: int,
    ) -> None:
        self._model, self.objective, self.batcher, self._precision = model, objective, batcher, precision
        self._runtime, self._fast, self._profile, self._seed = runtime, fast, profile, seed
        self._weights = list(weights)
        self._frozen_at_start = [place for place, weight in enumerate(self._weights) if not weight.requires_grad]
        saved = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in saved]
        self._buffers_before: list[Tensor] = []
        self._largest_batch: int | None = None  # known only after running out of memory
        self._is_clear = False
        self._reduction: Reduction | None = None
        self._may_overlap, self._overlaps = not isinstance(objective, StepObjective), False  # which may skip a batch
        self._last: MicroBatch | None = None
        self._boost = 1.0

    def begin(self) -> None:
        self._buffers_before = [buffer.clone() for buffer in self._buffers()]

    def seed(self, step: int, *place: int) -> None:
        seed_all(self._runtime.device, self._seed, "step", step, self._runtime.rank, *place)

    def run(self, window: Window, weights: Sequence[Tensor], place: tuple[int, ...]) -> Totals:
        """Over all processes. `place` tells the updates of one step apart."""
        if self._runtime.processes == 1:
            return self._accumulate_or_retry(window, place)._replace(counts=window.counts)
        present, counted = sharding(), sum(batch.targets for batch in window.micro_batches)
        self._boost, factor = 1.0, counted
        if present:  # FSDP takes the mean of the processes' gradients as they come, so they are weighed beforehand
            factor = self._runtime.sum([counted])[0] / self._runtime.processes
            self._boost = counted / (factor or 1)
        updated = set(weights)
        in_order = [weight for weight in self._weights if shards.local(weight) in updated]  # that of the layers
        reduced, self._overlaps = None, self._may_overlap and not present
        while reduced is None:
            self._reduction = Reduction(in_order, factor)
            with present.training() if present else nullcontext():
                loss, targets, extras, _ = self._accumulate_or_retry(window, place)
            self._fast.tables.expect_any_change()
            with self._profile("backward"):
                numbers, used = [len(extras), *window.counts], present.used if present else set()
                reduced = self._reduction.finish(factor if present else targets, loss, targets, numbers, used)
            if reduced is None:
                self._may_overlap, self._overlaps = self._may_overlap and not self._reduction.was_surprised, False
                self._restore_buffers()
        self._reduction = None
        if present:
            present.hand_over_gradients()
        has_extras, examples, tokens = reduced.sums
        extras = [entry for each in self._runtime.gather(extras) for entry in each] if has_extras else []
        return Totals(reduced.loss, reduced.targets, extras, (int(examples), int(tokens)))

    def finish(self, is_bad: Tensor) -> None:
        self.clear()
        self.undo_if(is_bad)
        self.objective.finish_step(is_bad)

    def undo_if(self, is_bad: Tensor) -> None:
        """A bad step must leave no trace in buffers either, such as in running statistics."""
        for buffer, before in zip(self._buffers(), self._buffers_before, strict=True):
            buffer.copy_(torch.where(is_bad, before, buffer))
        self._runtime.share(self._buffers())

    def clear(self) -> None:
        if not self._is_clear:
            self._fast.clear_gradients()
        for weight in self._weights:
            weight.grad = shards.local(weight).grad = None
        self._is_clear = True

    def state_dict(self) -> State:
        frozen = [place for place, weight in enumerate(self._weights) if not weight.requires_grad]
        return {"largest_batch": self._largest_batch, "frozen_at_start": self._frozen_at_start, "frozen": frozen}

    def load_state_dict(self, state: State) -> None:
        self._largest_batch = state["largest_batch"]
        if state.get("frozen_at_start") == self._frozen_at_start:  # then any other change was a callback's
            frozen = set(state["frozen"])
            for place, weight in enumerate(self._weights):
                weight.requires_grad_(place not in frozen)

    def _accumulate_or_retry(self, window: Window, place: tuple[int, ...]) -> Totals:
        while True:
            # After a failure, part of the gradient has been added, so the window starts over.
            self.clear()
            self._is_clear = False
            self.seed(window.step, *place)
            batches = self._within_limit(window.micro_batches)  # collates again, which may draw random numbers
            try:
                with self._fast.training_passes():
                    return self._accumulate(batches)
            except Exception as error:
                if not self._fast.fall_back(error):
                    if not isinstance(error, torch.OutOfMemoryError):
                        raise
                    if sharding():
                        raise FinetuneError(shards.NO_RETRY) from error
                    self._lower_limit(window, batches, error)
            if self._reduction is not None:
                self._reduction.start_over()
            self._overlaps = False
            self._restore_buffers()

    def _restore_buffers(self) -> None:
        for buffer, before in zip(self._buffers(), self._buffers_before, strict=True):
            buffer.copy_(before)

    def _lower_limit(self, window: Window, batches: list[MicroBatch], error: Exception) -> None:
        largest = max(batches, key=lambda batch: batch.size)
        if self._halve(largest) is None:
            raise FinetuneError(
                f"Step {window.step + 1} ran out of device memory, and its micro-batch of {largest.size} cannot be "
                "split. Lower --batch-size or --max-length, add --gradient-checkpointing, or use a smaller model."
            ) from error
        self._largest_batch = (largest.size + 1) // 2
        logger.warning(
            "Step %d ran out of device memory. Going on with the same steps, in parts of at most %d examples.",
            *(window.step + 1, self._largest_batch),
        )

    def _within_limit(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        parts = []
        for batch in batches:
            halves = self._halve(batch) if batch.size > (self._largest_batch or batch.size) else None
            parts += self._within_limit(halves) if halves else [batch]
        return parts

    def _halve(self, batch: MicroBatch) -> list[MicroBatch] | None:
        return self.batcher.halve(batch) if self.objective.splittable else None

    def _accumulate(self, batches: list[MicroBatch]) -> Totals:
        self._last = next((batch for batch in reversed(batches) if batch.targets), None)
        totals = self.objective.accumulate(batches, self._backward)
        if 0 < totals.targets < (counted := sum(batch.targets for batch in batches)):  # a batch was skipped
            for tensor in (totals.loss, *(weight.grad for weight in self._weights if weight.grad is not None)):
                tensor.mul_(counted / totals.targets)
        return totals

    def _backward(self, batch: MicroBatch, share: float) -> Loss | None:
        scale, reduction = self._precision.scale, self._reduction if self._overlaps and batch is self._last else None
        if self.objective.capturable:
            with self._profile("data"):
                batch = self.batcher.prepared(batch, loss_only=True)
        if self._fast.graphs:
            with self._profile("forward and backward"):
                return Loss(self._fast.graphs.backward(partial(self._captured, batch), batch.features, share, scale))
        with self._profile("forward"):
            if (loss := self._loss(batch)) is None:
                return None
        part = loss.value.float().reshape(()) * share
        with self._profile("backward"):
            if part.requires_grad and (present := sharding()):
                present.backward(part * scale * self._boost)
            elif part.requires_grad:
                with reduction.sending_during(part) if reduction else nullcontext():
                    (part * scale).backward()
        return Loss(part.detach(), loss.extras)

    def _loss(self, batch: MicroBatch) -> Loss | None:
        with self._precision.autocast(caches=self.objective.capturable and not self._fast.graphs):
            return self.objective.loss(self._model, batch)

    def _captured(self, batch: MicroBatch, features: object) -> Tensor:
        loss = self._loss(dataclasses.replace(batch, features=features, stays_in_place=True))
        assert loss is not None
        return loss.value

    def _buffers(self) -> list[Tensor]:
        return [self._model.get_buffer(name).detach() for name in self._buffer_names]
