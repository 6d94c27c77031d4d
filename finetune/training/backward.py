"""The gradient of a window's mean loss, whatever its micro-batches, the memory and the level of execution."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from finetune.data.batching import Batcher, MicroBatch
from finetune.data.randomness import seed_all
from finetune.data.windows import Window
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.training.acceleration import Acceleration
from finetune.training.inference import call_model
from finetune.training.precision import Precision
from finetune.training.runtime import Runtime

logger = logging.getLogger("finetune")


class Backward:
    def __init__(
        self, model: Model, batcher: Batcher, precision: Precision, runtime: Runtime, fast: Acceleration, seed: int
    ) -> None:
        self._model, self._batcher, self._precision = model, batcher, precision
        self._runtime, self._fast, self._seed = runtime, fast, seed
        self._weights = list(model.parameters())
        saved = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in saved]
        self._buffers_before: list[Tensor] = []
        self._largest_batch: int | None = None  # known only after running out of memory
        self._is_clear = False

    def run(self, window: Window, weights: Sequence[Tensor]) -> tuple[Tensor, float]:
        """Returns the loss and the number of targets, both over all processes."""
        self._buffers_before = [buffer.clone() for buffer in self._buffers()]
        loss, targets = self._accumulate_or_retry(window)
        if self._runtime.processes > 1:
            self._fast.tables.expect_any_change()
        return self._runtime.average_gradients(weights, loss, targets)

    def finish(self, is_bad: Tensor) -> None:
        """After the update. A bad step must leave no trace in buffers either, such as in running statistics."""
        self.clear()
        for buffer, before in zip(self._buffers(), self._buffers_before, strict=True):
            buffer.copy_(torch.where(is_bad, before, buffer))
        self._runtime.share(self._buffers())

    def clear(self) -> None:
        if not self._is_clear:
            self._fast.clear_gradients()
        for weight in self._weights:
            weight.grad = None
        self._is_clear = True

    def state_dict(self) -> dict[str, Any]:
        return {"largest_batch": self._largest_batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._largest_batch = state["largest_batch"]

    def _accumulate_or_retry(self, window: Window) -> tuple[Tensor, float]:
        while True:
            # After a failure, part of the gradient has been added, so the window starts over.
            self.clear()
            self._is_clear = False
            seed_all(self._runtime.device, self._seed, "step", window.step, self._runtime.rank)
            batches = self._within_limit(window.micro_batches)  # collates again, which may draw random numbers
            try:
                with self._fast.training_passes():
                    return self._accumulate(batches)
            except Exception as error:
                if not self._fast.fall_back(error):
                    if not isinstance(error, torch.OutOfMemoryError):
                        raise
                    self._lower_limit(window, batches, error)
            for buffer, before in zip(self._buffers(), self._buffers_before, strict=True):
                buffer.copy_(before)

    def _lower_limit(self, window: Window, batches: list[MicroBatch], error: Exception) -> None:
        largest = max(batches, key=lambda batch: batch.size)
        if self._batcher.halve(largest) is None:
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
            halves = self._batcher.halve(batch) if batch.size > (self._largest_batch or batch.size) else None
            parts += self._within_limit(halves) if halves else [batch]
        return parts

    def _accumulate(self, batches: list[MicroBatch]) -> tuple[Tensor, float]:
        """The gradient and the loss of the mean over all targets in `batches`."""
        targets, scale = sum(batch.targets for batch in batches), self._precision.scale
        total = torch.zeros((), device=self._runtime.device)
        for batch in batches:
            if not batch.targets:  # a mean over nothing is NaN
                continue
            batch, share = self._batcher.prepared(batch, loss_only=True), batch.targets / targets
            if self._fast.graphs:
                total += self._fast.graphs.backward(self._loss, batch.features, share, scale)
                continue
            part = self._loss(batch.on(self._runtime.device)).float() * share
            if part.requires_grad:
                (part * scale).backward()
            total += part.detach()
        return total, targets

    def _loss(self, features: Any) -> Tensor:
        with self._precision.autocast(caches=not self._fast.graphs):
            loss, _ = call_model(self._model, features)
        if loss is None:
            raise FinetuneError("The model returned no loss. Give every training row a 'label' or 'labels'.")
        return loss

    def _buffers(self) -> list[Tensor]:
        return [self._model.get_buffer(name).detach() for name in self._buffer_names]
