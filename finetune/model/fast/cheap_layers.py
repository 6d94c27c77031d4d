"""Layers that compute what the stock ones do, for less."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation

from finetune.model.fast.swaps import Swap

_LEVELS = 1 << 16


def dropout(values: Tensor, rate: float, kept: Tensor | None = None) -> Tensor:
    """`kept` is a part of a `kept_mask` that was drawn before."""
    if kept is None and (not values.is_cpu or (kept := kept_mask(values.shape, rate)) is None):
        return functional.dropout(values, rate)
    return _Masking.apply(values, kept, _LEVELS / (_LEVELS - round(rate * _LEVELS)))  # this scale keeps the mean exact


def kept_mask(shape: torch.Size, rate: float) -> Tensor | None:
    """On a CPU torch draws a double for each element. This draws 16 bits, so the rate is met to 1 in 65,536."""
    if torch.compiler.is_compiling() or (dropped := round(rate * _LEVELS)) in (0, _LEVELS):
        return None
    # The seed comes from torch's generator, which is the one that seeding and gradient checkpointing restore.
    words = np.random.SFC64(int(torch.empty((), dtype=torch.int64).random_())).random_raw((shape.numel() + 3) // 4)
    return torch.from_numpy((words.view(np.uint16)[: shape.numel()] >= dropped).view(np.uint8)).view(shape)


class _Masking(torch.autograd.Function):
    """Keeps a byte an element for the backward pass, where a product would keep four."""

    @staticmethod
    def forward(context: Any, values: Tensor, kept: Tensor, scale: float) -> Tensor:
        context.save_for_backward(kept)
        context.scale = scale
        return kept.float().mul_(scale).mul_(values).to(values.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Masking.apply(gradient, *context.saved_tensors, context.scale), None, None


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


class FusedGELU(NewGELUActivation):
    """GPT-2's activation in one kernel. transformers spells it out in eight, and keeps most of their results."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(input, approximate="tanh")


_CHEAP: dict[type, type] = {nn.Dropout: Dropout, NewGELUActivation: FusedGELU}


def cheap_layers_for(model: nn.Module) -> list[Swap]:
    """Each stays the same object, so that references to it and its hooks hold."""
    return [(module, "__class__", _CHEAP[type(module)]) for module in model.modules() if type(module) in _CHEAP]
