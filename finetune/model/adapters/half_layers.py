"""Frozen linear layers and experts that keep their matrices in bf16, and still compute in fp32 outside autocast."""

import copy
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from finetune.runtime import shards

HALVES = (torch.float16, torch.bfloat16)


class HalfLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, _for(input, self.weight), self.bias)


class HalfConv1D(Conv1D):
    """GPT-2's linear layer, whose matrix is transposed."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, _for(x, self.weight).T, self.bias)


_HALF: dict[type, type] = {nn.Linear: HalfLinear, Conv1D: HalfConv1D}
_STOCK = {half: stock for stock, half in _HALF.items()}


def are_experts(layer: nn.Module) -> bool:
    """All the experts of one block, whose matrices transformers stacks."""
    return hasattr(layer, "is_transposed") and any(weight.dim() == 3 for weight in layer.parameters(recurse=False))


def is_half(layer: nn.Module) -> bool:
    return type(layer) in _STOCK or getattr(vars(layer).get("forward"), "func", None) is _run_experts


def matrices_of(layer: nn.Module) -> list[Tensor]:
    dimensions = 3 if are_experts(layer) else 2
    return [weight for weight in layer.parameters(recurse=False) if weight.dim() == dimensions]


def halve(layer: nn.Module) -> bool:
    """Returns whether it is such a layer now."""
    if type(layer) in _HALF:
        layer.__class__ = _HALF[type(layer)]
    elif are_experts(layer):  # each family has a class of its own, and a subclass made here could not be pickled
        layer.forward = partial(_run_experts, layer)
    for weight in matrices_of(layer) if is_half(layer) else ():
        shards.convert(weight, torch.bfloat16)
    return is_half(layer)


def widen(model: nn.Module) -> None:
    for layer in filter(is_half, model.modules()):
        if any(map(shards.is_sharded, matrices_of(layer))):
            continue
        if type(layer) in _STOCK:
            layer.__class__ = _STOCK[type(layer)]
        else:
            del layer.forward
        for weight in matrices_of(layer):
            shards.convert(weight, torch.float32)


@contextmanager
def seeming_fp32(model: nn.Module) -> Iterator[None]:
    """peft would round an adapter's first values to the type of its layer."""
    kept = {weight: weight.data for layer in filter(is_half, model.modules()) for weight in matrices_of(layer)}
    try:
        for weight in kept:
            weight.data = weight.new_zeros((), dtype=torch.float32).expand_as(weight)
        yield
    finally:
        for weight, values in kept.items():
            weight.data = values


def make_fp32(module: nn.Module, but: Container[Tensor] = frozenset()) -> None:
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype in HALVES and tensor not in but:
            tensor.data = tensor.data.float()


def _for(input: Tensor, weight: Tensor) -> Tensor:
    return weight if torch.is_autocast_enabled(input.device.type) else weight.to(input.dtype)


def _run_experts(layer: nn.Module, states: Tensor, *args: object, **options: object) -> Tensor:
    """transformers computes in the type of the experts' matrices, whatever autocast says."""
    device = states.device.type
    if not (torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16):
        layer = copy.copy(layer)
        vars(layer)["_parameters"] = {name: each.float() for name, each in layer.named_parameters(recurse=False)}
    return type(layer).forward(layer, states, *args, **options)
