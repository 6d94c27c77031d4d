"""Dropout for CPUs, where torch spends a tenth of a small model's step on drawing a double for every element."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

_LEVELS = 1 << 16


def dropout(values: Tensor, rate: float) -> Tensor:
    """Draws 16 bits an element, so the rate is met to 1 in 65,536. The scale keeps the mean exact."""
    dropped = round(rate * _LEVELS)
    if values.device.type != "cpu" or dropped in (0, _LEVELS):
        return functional.dropout(values, rate)
    words = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: values.numel()].view(values.shape)
    factors = (draws >= dropped - _LEVELS // 2).float().mul_(_LEVELS / (_LEVELS - dropped))
    return (values * factors).to(values.dtype)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def use_cheap_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = Dropout  # the same object, so that references to it and its hooks stay
