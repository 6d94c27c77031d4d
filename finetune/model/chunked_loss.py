"""A language model's loss without its full logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from heads.layout import IGNORED_LABEL

# Each chunk reads the whole output matrix, so it must be large enough to pay for that.
_CPU_LOGITS_IN_A_CHUNK, _GPU_LOGITS_IN_A_CHUNK = 1 << 23, 1 << 26


def chunked_cross_entropy(states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    """`cross_entropy(linear(states, weight, bias), labels)`. It can be differentiated once."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        summed = _Summed.apply(states, weight, bias, labels, dtype, torch.is_grad_enabled())
    return summed / (labels != IGNORED_LABEL).sum()


class _Summed(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that they are neither kept nor computed again."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        dtype: torch.dtype,
        trains: bool,
    ) -> Tensor:
        for_states, for_weight, for_bias = (trains and needed for needed in context.needs_input_grad[:3])
        matrix, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        most = _CPU_LOGITS_IN_A_CHUNK if states.device.type == "cpu" else _GPU_LOGITS_IN_A_CHUNK
        chunks = max(-(-len(states) * len(weight) // most), 1)
        total = states.new_zeros((), dtype=torch.float32)
        of_states, of_weight, of_bias = [], None, None
        for rows, targets in zip(states.to(dtype).chunk(chunks), labels[:, None].chunk(chunks), strict=True):
            counts, targets = targets != IGNORED_LABEL, targets.masked_fill(targets == IGNORED_LABEL, 0)
            scores = functional.linear(rows, matrix, offset).log_softmax(1, dtype=torch.float32)
            total -= (scores.gather(1, targets) * counts).sum()
            if not (for_states or for_weight or for_bias):
                continue
            errors = scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, -1.0)).to(dtype)
            if for_states:
                of_states.append(errors @ matrix * counts)
            if for_weight:
                of_weight = _add_product(of_weight, errors.T, rows * counts)
            if for_bias:
                of_bias = _add_product(of_bias, counts.T.to(dtype), errors)
            del scores, errors  # before the next chunk's are made
        context.gradients = (
            torch.cat(of_states).float() if of_states else None,
            of_weight,
            None if of_bias is None else of_bias[0],
        )
        return total

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.gradients
        del context.gradients  # autograd copies a gradient that is held elsewhere
        return *(None if each is None else each.mul_(scale) for each in gradients), None, None, None


def _add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return (left @ right).float()
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
