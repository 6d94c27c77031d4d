"""A language model's loss without its full logits."""

from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from heads.labels import IGNORED_LABEL

# Each chunk reads the whole output matrix, so it must be large enough to pay for that.
_CPU_LOGITS_IN_A_CHUNK, _GPU_LOGITS_IN_A_CHUNK = 1 << 24, 1 << 26
_CPU_LOGITS_IN_THE_CACHE, _CPU_ROWS_IN_A_SLICE = 1 << 20, 512
_FP16_ROOM = 1 << 15


class GradientKeeper(Protocol):
    """Takes an output matrix's gradient in autograd's place, which on a CPU would allocate it twice a step."""

    def memory_for(self, weight: Tensor) -> Tensor | None:
        """Uninitialised. None leaves the gradient to autograd."""

    def add(self, weight: Tensor, gradient: Tensor) -> None: ...


gradient_keeper: ContextVar[GradientKeeper | None] = ContextVar("gradient_keeper", default=None)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    """Bent smoothly to stay within the cap, as in Gemma 2."""
    return logits if cap is None else (logits / cap).tanh() * cap


def chunked_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None = None
) -> Tensor:
    """`cross_entropy(capped(linear(states, weight, bias), cap), labels)`. It can be differentiated once."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    with torch.autocast(device, enabled=False):
        summed = _Summed.apply(states, weight, bias, labels, dtype, torch.is_grad_enabled(), cap)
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
        cap: float | None,
    ) -> Tensor:
        for_states, for_weight, for_bias = (trains and needed for needed in context.needs_input_grad[:3])
        matrix, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        most = _CPU_LOGITS_IN_A_CHUNK if states.is_cpu else _GPU_LOGITS_IN_A_CHUNK
        chunks = max(-(-len(states) * len(weight) // most), 1)
        may_overflow = dtype == torch.float16 and (for_weight or for_bias) and len(states)
        divisor = context.divisor = _divisor(states, -(-len(states) // chunks)) if may_overflow else None
        usual = _SoftmaxInPlace if states.is_cpu else _Softmax
        softmax = usual(matrix, offset) if cap is None else _CappedSoftmax(matrix, offset, cap)
        keeper = gradient_keeper.get()
        memory = keeper.memory_for(weight) if keeper and for_weight else None
        total = states.new_zeros((), dtype=torch.float32)
        of_states, of_weight, of_bias = [], None, None
        for rows, targets in zip(states.to(dtype).chunk(chunks), labels[:, None].chunk(chunks), strict=True):
            counts, targets = targets != IGNORED_LABEL, targets.masked_fill(targets == IGNORED_LABEL, 0)
            total += (softmax.losses(rows, targets) * counts).sum()
            if not (for_states or for_weight or for_bias):
                continue
            errors = softmax.errors(targets)
            if for_states:
                of_states.append(errors @ matrix * counts)
            shares = counts if divisor is None else (counts / divisor).to(dtype)
            if for_weight:
                of_weight = _add_product(of_weight, errors.T, rows * shares, memory)
            if for_bias:
                of_bias = _add_product(of_bias, shares.T.to(dtype), errors)
            del errors  # before the next chunk's are made
        context.give = None if keeper is None or memory is None else partial(keeper.add, weight)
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
        scales = scale, *[scale if context.divisor is None else scale * context.divisor] * 2
        of_states, of_weight, of_bias = (
            None if each is None else each.mul_(factor) for each, factor in zip(gradients, scales, strict=True)
        )
        if context.give:
            context.give(of_weight)
        return of_states, None if context.give else of_weight, of_bias, None, None, None, None


class _Softmax:
    """Cross-entropy for one chunk of rows after another."""

    def __init__(self, matrix: Tensor, offset: Tensor | None) -> None:
        self._matrix, self._offset = matrix, offset
        self._scores: list[Tensor] = []

    def losses(self, rows: Tensor, targets: Tensor) -> Tensor:
        self._scores.clear()
        self._scores.append(functional.linear(rows, self._matrix, self._offset).log_softmax(1, dtype=torch.float32))
        return -self._scores[0].gather(1, targets)

    def errors(self, targets: Tensor) -> Tensor:
        """The gradient of the last losses by their logits."""
        return _less_one(self._scores.pop().exp_(), targets).to(self._matrix.dtype)


class _SoftmaxInPlace(_Softmax):
    """For a CPU, where fresh memory is slow. A few rows at a time become their errors while they are in the cache."""

    def losses(self, rows: Tensor, targets: Tensor) -> Tensor:
        if not self._scores:  # the first chunk is the largest
            self._scores = [rows.new_empty(len(rows), len(self._matrix))]
        logits = torch.mm(rows, self._matrix.T, out=self._scores[0][: len(rows)])
        count = max(_CPU_LOGITS_IN_THE_CACHE // len(self._matrix), 1)
        return torch.cat(list(map(self._losses_leaving_errors, logits.split(count), targets.split(count))))

    def errors(self, targets: Tensor) -> Tensor:
        return self._scores[0][: len(targets)]

    def _losses_leaving_errors(self, logits: Tensor, targets: Tensor) -> Tensor:
        scores = logits.float()
        if self._offset is not None:
            scores += self._offset.float()
        scores -= scores.amax(1, keepdim=True)
        chosen = scores.gather(1, targets)
        sums = scores.exp_().sum(1, keepdim=True)
        logits.copy_(_less_one(scores.div_(sums), targets))
        return sums.log() - chosen


class _CappedSoftmax(_Softmax):
    def __init__(self, matrix: Tensor, offset: Tensor | None, cap: float) -> None:
        super().__init__(matrix, offset)
        self._cap = cap

    def losses(self, rows: Tensor, targets: Tensor) -> Tensor:
        self._scores.clear()
        bent = functional.linear(rows, self._matrix, self._offset).float().div_(self._cap).tanh_()
        self._scores += [bent, (bent * self._cap).log_softmax(1)]
        return -self._scores[1].gather(1, targets)

    def errors(self, targets: Tensor) -> Tensor:
        errors = _less_one(self._scores.pop().exp_(), targets)
        return errors.mul_(self._scores.pop().square_().neg_().add_(1)).to(self._matrix.dtype)


def _divisor(states: Tensor, rows: int) -> Tensor:
    """The least power of two that keeps a sum over a chunk's rows within fp16. The loss scale comes too late for it."""
    largest_sum = states.abs().amax().float().clamp(min=1) * rows
    return (largest_sum / _FP16_ROOM).log2().ceil().clamp(min=0).exp2()


def _less_one(probabilities: Tensor, targets: Tensor) -> Tensor:
    return probabilities.scatter_add_(1, targets, probabilities.new_full(targets.shape, -1.0))


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, memory: Tensor | None = None) -> Tensor:
    """In fp32. Where there is no `total` yet, it starts in `memory`."""
    target = memory if total is None else total
    if target is None:
        return (left @ right).float()
    if left.dtype == target.dtype:
        return torch.mm(left, right, out=target) if total is None else total.addmm_(left, right)
    step = _CPU_ROWS_IN_A_SLICE if target.is_cpu else len(target)  # a CPU widens the product in a copy
    for part, rows in zip(target.split(step), left.split(step), strict=True):
        (part.copy_ if total is None else part.add_)(rows @ right)
    return target
