"""From gradients to new weights: unscale, clip and step, unless the numbers are bad. Nothing is read on the host."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from finetune.errors import brief
from finetune.settings import TrainingSettings
from finetune.training.acceleration import Acceleration
from finetune.training.precision import Precision

logger = logging.getLogger("finetune")


class Update:
    def __init__(
        self, optimizer: Optimizer, precision: Precision, fast: Acceleration, settings: TrainingSettings
    ) -> None:
        self._optimizer, self._precision, self._fast, self._settings = optimizer, precision, fast, settings
        self.weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        self._is_fused_adam = is_fused and isinstance(optimizer, torch.optim.Adam)
        is_stock = type(optimizer).__module__.startswith(("torch.", "finetune."))
        has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        self._is_known = self._can_replay = self._is_fused_adam and is_stock and not has_hooks
        if fast.graphs and not self._can_replay:
            logger.info("The update runs outside the CUDA graphs: only torch's fused Adam, with no hooks, is replayed.")

    def apply(self, loss: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Returns `Outcome.values`, the weights that had a gradient, and the norm of each of those."""
        used = [weight for weight in self.weights if weight.grad is not None]
        if self._fast.graphs and self._can_replay and used:
            try:
                values, norms = self._replayed(loss, used)
                return values, used, norms
            except RuntimeError as error:  # in recording, which changes nothing
                logger.info("The update goes on outside the CUDA graphs: %s.", brief(error))
                self._can_replay = False
        values, norms = self._compute(loss, used)
        return values, used, norms

    def _replayed(self, loss: Tensor, used: list[Tensor]) -> tuple[Tensor, Tensor]:
        assert self._fast.graphs is not None
        groups = self._optimizer.param_groups

        def work(inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            with self._rates_on_device(inputs[1]):
                return self._compute(inputs[0], used)

        options = repr([[group[name] for name in ("betas", "eps", "weight_decay")] for group in groups])
        rates = torch.tensor([float(group["lr"]) for group in groups])
        return self._fast.graphs.update(work, (loss, rates), (tuple(map(id, used)), options))

    @contextmanager
    def _rates_on_device(self, rates: Tensor) -> Iterator[None]:
        groups = self._optimizer.param_groups
        before = [{"lr": group["lr"], "capturable": group["capturable"]} for group in groups]
        try:
            for group, rate in zip(groups, rates.unbind(), strict=True):
                group.update(lr=rate, capturable=True)
            yield
        finally:
            for group, options in zip(groups, before, strict=True):
                group.update(options)

    def _compute(self, loss: Tensor, used: list[Tensor]) -> tuple[Tensor, Tensor]:
        settings, scale = self._settings, self._precision.scale.clone()
        norms = _norms([self._fast.tables.nonzero_part(weight) for weight in used] or [torch.zeros_like(loss)]) / scale
        norm = torch.linalg.vector_norm(norms)
        is_bad = ~(loss.isfinite() & norm.isfinite())
        if settings.skip_grad_norm is not None:
            is_bad |= norm > settings.skip_grad_norm
        clipping = ((norm + 1e-6) / settings.max_grad_norm).clamp(min=1) if settings.max_grad_norm else 1
        if used:
            self._step(used, scale * clipping, is_bad)
        return torch.stack([loss, norm, is_bad.float(), self._precision.adapt(loss, norm).float(), scale]), norms

    def _step(self, used: list[Any], divisor: Tensor, is_bad: Tensor) -> None:
        optimizer: Any = self._optimizer
        if not self._is_known:
            self._fast.tables.expect_any_change()
        if self._is_fused_adam:
            # The fused kernel unscales, clips and skips in its one pass.
            optimizer.grad_scale, optimizer.found_inf = divisor, is_bad.float()
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        elif not is_bad:
            torch._foreach_div_([weight.grad for weight in used], divisor)
            optimizer.step()


def _norms(gradients: list[Tensor]) -> Tensor:
    if gradients[0].device.type == "cpu":  # where a dot product is several times as fast as torch's norm
        flat = (gradient.flatten().float() for gradient in gradients)
        return torch.stack([values @ values for values in flat]).sqrt()
    return torch.stack(torch._foreach_norm(gradients)).float()
