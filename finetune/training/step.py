"""What one optimizer step does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from finetune.data.windows import Window
from finetune.model.sequential import Model
from finetune.training.backward import Backward
from finetune.training.optimization import peak_rates
from finetune.training.update import Update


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
    def __init__(
        self, model: Model, optimizer: Optimizer, curve: Callable[[int], float], backward: Backward, update: Update
    ) -> None:
        self._optimizer, self._curve, self._backward, self._update = optimizer, curve, backward, update
        self._peak_rates = peak_rates(optimizer)
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}

    def run(self, window: Window) -> Outcome:
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * self._curve(window.step)
        loss, targets = self._backward.run(window, self._update.weights)
        values, used, norms = self._update.apply(loss)
        self._backward.finish(values[2].bool())
        lr, names = self._optimizer.param_groups[0]["lr"], [self._names[weight] for weight in used]
        return Outcome(window.step + 1, window.epoch, window.ids, lr, targets, values, names, norms)
