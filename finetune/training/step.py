"""What one optimizer step does."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from finetune.data.batching import Batcher, MicroBatch
from finetune.data.randomness import seed_all
from finetune.data.windows import Window
from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.settings import TrainingSettings
from finetune.training.inference import call_model
from finetune.training.optimization import peak_rates
from finetune.training.precision import Precision
from finetune.training.runtime import Runtime

logger = logging.getLogger("finetune")


@dataclass
class Outcome:
    """A step's numbers, still on the device."""

    step: int
    epoch: int
    ids: list[int]
    lr: float
    targets: float
    values: Tensor  # loss, gradient norm, was skipped, the loss scale was too high, the loss scale
    names: list[str]
    norms: Tensor  # of the gradient of each of `names`


class Step:
    """Accumulates a window's gradient, then clips it and updates, unless its numbers are bad."""

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        curve: Callable[[int], float],
        batcher: Batcher,
        precision: Precision,
        runtime: Runtime,
        settings: TrainingSettings,
    ) -> None:
        self._model, self._optimizer, self._curve, self._batcher = model, optimizer, curve, batcher
        self._precision, self._runtime, self._settings = precision, runtime, settings
        self._peak_rates = peak_rates(optimizer)
        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        self._is_fused_adam = is_fused and isinstance(optimizer, torch.optim.Adam)
        self._names = {weight: name for name, weight in model.named_parameters()}
        self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        saved = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in saved]
        self._largest_batch: int | None = None  # known only after running out of memory

    def run(self, window: Window) -> Outcome:
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * self._curve(window.step)
        buffers_before = [buffer.clone() for buffer in self._buffers()]
        loss, targets = self._accumulate_within_memory(window, buffers_before)
        loss, targets = self._runtime.average_gradients(self._weights, loss, targets)

        used = [weight for weight in self._weights if weight.grad is not None]
        gradients: list[Any] = [weight.grad for weight in used]
        scale = self._precision.scale.clone()
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        norms = torch.stack(torch._foreach_norm(dense or [torch.zeros_like(loss)])).float() / scale
        norm = torch.linalg.vector_norm(norms)
        is_bad = ~(loss.isfinite() & norm.isfinite())
        if self._settings.skip_grad_norm is not None:
            is_bad |= norm > self._settings.skip_grad_norm
        clipping = ((norm + 1e-6) / self._settings.max_grad_norm).clamp(min=1) if self._settings.max_grad_norm else 1
        if gradients:
            self._update(gradients, scale * clipping, is_bad)
        self._model.zero_grad()

        for buffer, before in zip(self._buffers(), buffers_before, strict=True):  # such as running statistics
            buffer.copy_(torch.where(is_bad, before, buffer))
        self._runtime.share(self._buffers())
        values = torch.stack([loss, norm, is_bad.float(), self._precision.adapt(loss, norm).float(), scale])
        lr = self._optimizer.param_groups[0]["lr"]
        names = [self._names[weight] for weight in used]
        return Outcome(window.step + 1, window.epoch, window.ids, lr, targets, values, names, norms)

    def state_dict(self) -> dict[str, Any]:
        return {"largest_batch": self._largest_batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._largest_batch = state["largest_batch"]

    def _accumulate_within_memory(self, window: Window, buffers_before: list[Tensor]) -> tuple[Tensor, float]:
        while True:
            # After a failure, part of the gradient has been added, so the window starts over.
            self._model.zero_grad()
            seed_all(self._runtime.device, self._settings.seed, "step", window.step, self._runtime.rank)
            batches = self._within_limit(window.micro_batches)  # collates again, which may draw random numbers
            try:
                return self._accumulate(batches)
            except torch.OutOfMemoryError as error:
                largest = max(batches, key=lambda batch: batch.size)
                if self._batcher.halve(largest) is None:
                    raise FinetuneError(
                        f"Step {window.step + 1} ran out of device memory, and its micro-batch of {largest.size} "
                        "cannot be split. Lower --batch-size or --max-length, or use a smaller model."
                    ) from error
            self._largest_batch = (largest.size + 1) // 2
            logger.warning(
                "Step %d ran out of device memory. Going on with the same steps, in parts of at most %d examples.",
                *(window.step + 1, self._largest_batch),
            )
            for buffer, before in zip(self._buffers(), buffers_before, strict=True):
                buffer.copy_(before)

    def _within_limit(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        parts = []
        for batch in batches:
            halves = self._batcher.halve(batch) if batch.size > (self._largest_batch or batch.size) else None
            parts += self._within_limit(halves) if halves else [batch]
        return parts

    def _accumulate(self, batches: list[MicroBatch]) -> tuple[Tensor, float]:
        """The gradient and the loss of the mean over all targets in `batches`."""
        targets = sum(batch.targets for batch in batches)
        total = torch.zeros((), device=self._runtime.device)
        for batch in batches:
            if not batch.targets:  # a mean over nothing is NaN
                continue
            with self._precision.autocast():
                loss, _ = call_model(self._model, batch.on(self._runtime.device))
            if loss is None:
                raise FinetuneError("The model returned no loss. Give every training row a 'label' or 'labels'.")
            share = loss.float() * (batch.targets / targets)
            if share.requires_grad:
                (share * self._precision.scale).backward()
            total += share.detach()
        return total, targets

    def _update(self, gradients: list[Tensor], divisor: Tensor, is_bad: Tensor) -> None:
        optimizer: Any = self._optimizer
        if self._is_fused_adam:
            # The fused kernel unscales, clips and skips in its one pass, with no read on the host.
            optimizer.grad_scale, optimizer.found_inf = divisor, is_bad.float()
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        elif not is_bad:
            torch._foreach_div_(gradients, divisor)
            optimizer.step()

    def _buffers(self) -> list[Tensor]:
        return [self._model.get_buffer(name).detach() for name in self._buffer_names]
