"""The log-probability that a language model gives each of some tokens, without its full logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

TOKEN_SCORES = "token_scores"
"""The key of a prepared batch that asks for these as the output, in place of a loss."""

# Each chunk reads the whole output matrix, so it must be large enough to pay for that.
_CPU_LOGITS_IN_A_CHUNK, _GPU_LOGITS_IN_A_CHUNK = 1 << 23, 1 << 26


def token_scores(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None) -> Tensor:
    """`linear(states, weight, bias).log_softmax(1)` at each row's target, in fp32. It can be differentiated once."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        return _Scores.apply(states.to(dtype), weight, bias, targets, softcap, torch.is_grad_enabled())


class _Scores(torch.autograd.Function):
    """A row's gradient waits only for its factor. A trained layer's is a sum over rows, and needs the logits again."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softcap: float | None,
        trains: bool,
    ) -> Tensor:
        context.recomputes, context.softcap = any(context.needs_input_grad[1:3]), softcap
        is_eager = trains and context.needs_input_grad[0] and not context.recomputes
        matrix, scores, of_states = weight.to(states.dtype), [], []
        for _, found, slopes in _chunks(states, matrix, bias, targets, softcap, is_eager):
            scores.append(found)
            of_states += [] if slopes is None else [slopes @ matrix]
        context.save_for_backward(*[torch.cat(of_states)] if is_eager else (states, weight, bias, targets))
        return torch.cat(scores)

    @staticmethod
    @once_differentiable
    def backward(context: Any, factors: Tensor) -> tuple[Tensor | None, ...]:
        if not context.recomputes:
            return context.saved_tensors[0] * factors[:, None], None, None, None, None, None
        states, weight, bias, targets = context.saved_tensors
        matrix, of_states = weight.to(states.dtype), []
        of_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias) if context.needs_input_grad[2] else None
        for rows, _, slopes in _chunks(states, matrix, bias, targets, context.softcap, with_slopes=True):
            assert slopes is not None
            of_states.append(slopes @ matrix * factors[rows, None])
            weighted = (states[rows] * factors[rows, None]).to(slopes.dtype)
            if of_weight is not None and of_weight.dtype == slopes.dtype:
                of_weight.addmm_(slopes.T, weighted)
            elif of_weight is not None:
                of_weight += slopes.T @ weighted
            if of_bias is not None:
                of_bias += factors[rows].to(slopes.dtype) @ slopes
        return torch.cat(of_states), of_weight, of_bias, None, None, None


def _chunks(
    states: Tensor, matrix: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None, with_slopes: bool
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Some rows, their scores, and the gradient of each by its logits, which the next chunk overwrites."""
    most = _CPU_LOGITS_IN_A_CHUNK if states.is_cpu else _GPU_LOGITS_IN_A_CHUNK
    count = -(-len(states) * len(matrix) // most)
    size = -(-len(states) // count)
    memory = states.new_empty(size, len(matrix))
    for start in range(0, len(states), size):
        rows = slice(start, start + size)
        places = targets[rows, None]
        logits = torch.mm(states[rows], matrix.T, out=memory[: len(places)]).float()
        if bias is not None:
            logits += bias
        of_cap = None
        if softcap:
            logits.div_(softcap).tanh_()
            of_cap = 1 - logits.square() if with_slopes else None
            logits *= softcap
        logits -= logits.amax(1, keepdim=True)
        chosen = logits.gather(1, places)
        sums = logits.exp_().sum(1, keepdim=True)
        slopes = None
        if with_slopes:
            slopes = logits.div_(-sums).scatter_add_(1, places, torch.ones_like(chosen))
            slopes = (slopes if of_cap is None else slopes.mul_(of_cap)).to(states.dtype)
        yield rows, (chosen - sums.log())[:, 0], slopes
