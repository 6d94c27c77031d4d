"""Attention on packed tokens with ordinary kernels: sequences of like length form one padded block."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from finetune.model.fast.cheap_layers import dropout, kept_mask
from finetune.model.fast.chunked_loss import capped
from heads.layout import Layout, LengthGroup

_CPU_SCORES_AT_ONCE = 1 << 20


class Pattern(NamedTuple):
    """How a layer attends."""

    causal: bool
    window: int | None
    dropout: float
    scale: float | None
    bias: Callable[[Tensor, Tensor], Tensor] | None = None  # for the scores of a block, from its queries and keys
    cap: float | None = None  # within which tanh keeps the scores


class _Route(NamedTuple):
    """Between the rows of `[tokens x heads, size]` and those of the groups' `[sequences x heads x length, size]`."""

    to_blocks: Tensor
    to_tokens: Tensor
    is_real_slot: Tensor
    is_real_token: Tensor | None  # None where there is no filler


class GroupedAttention:
    """For one forward pass: its layers share the routes and masks."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._routes: dict[int, _Route] = {}
        self._masks: dict[tuple[bool, int | None], list[Tensor | None]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
        """Each is `[tokens, heads, size]`, as is the result."""
        if query.is_cpu and torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):  # half precision would compile a kernel for each group's shape
                return self(query.float(), key.float(), value.float(), pattern).to(value.dtype)
        kind, [first, *others] = (pattern.causal, pattern.window), self._layout.groups
        if kind not in self._masks:
            self._masks[kind] = [_allowed(group, *kind) for group in self._layout.groups]
        if not (others or first.is_ragged or self._layout.has_fixed_shape):  # of one length, they are a block already
            query, key, value = (each.unflatten(0, first.mask.shape).transpose(1, 2) for each in (query, key, value))
            return _attend(query, key, value, self._masks[kind][0], pattern).transpose(1, 2).flatten(0, 1)
        inputs = zip(self._blocks(query), self._blocks(key), self._blocks(value), self._masks[kind], strict=True)
        rows = [_attend(*each, pattern=pattern).flatten(0, 2) for each in inputs]
        route = self._route(query.shape[1])
        joined = rows[0] if len(rows) == 1 else torch.cat(rows)
        return _Gather.apply(joined, route.to_tokens, route.to_blocks, route.is_real_slot).unflatten(0, query.shape[:2])

    def _blocks(self, states: Tensor) -> list[Tensor]:
        """One copy puts every group in the order that batched matrix products take."""
        heads, route = states.shape[1], self._route(states.shape[1])
        rows = _Gather.apply(states.flatten(0, 1), route.to_blocks, route.to_tokens, route.is_real_token)
        shapes = [group.mask.shape for group in self._layout.groups]
        parts = rows.split([count * heads * length for count, length in shapes]) if len(shapes) > 1 else [rows]
        return [part.view(count, heads, length, -1) for part, (count, length) in zip(parts, shapes, strict=True)]

    def _route(self, heads: int) -> _Route:
        if heads not in self._routes:
            layout = self._layout
            each_head = torch.arange(heads, device=layout.offsets.device)[:, None]
            to_blocks, is_real, slots, used = [], [], [], 0
            for group in layout.groups:
                rows = group.index[:, None] * heads + each_head  # [sequences, heads, length]
                to_blocks.append(rows.flatten())
                is_real.append(group.mask[:, None].expand_as(rows).flatten())
                slots.append(torch.arange(used, used + rows.numel(), device=rows.device).view_as(rows).transpose(1, 2))
                used += rows.numel()
            is_token = (layout.sequence_ids < layout.sequences)[:, None].expand(-1, heads).reshape(-1, 1)
            self._routes[heads] = _Route(
                *(torch.cat(to_blocks), layout.ungroup(slots).flatten(), torch.cat(is_real)[:, None]),
                is_token if layout.has_fixed_shape else None,
            )
        return self._routes[heads]


class _Gather(torch.autograd.Function):
    """`rows[index]` where no row counts twice, so that the gradient is gathered too. torch would add it row by row."""

    @staticmethod
    def forward(context: Any, rows: Tensor, index: Tensor, inverse: Tensor, counts: Tensor | None) -> Tensor:
        context.save_for_backward(inverse, counts)
        return rows.index_select(0, index)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        inverse, counts = context.saved_tensors
        rows = gradient.contiguous().index_select(0, inverse)
        return rows if counts is None else rows.mul_(counts.to(rows.dtype)), None, None, None


def _attend(queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None, pattern: Pattern) -> Tensor:
    causal, rate = pattern.causal and allowed is None, pattern.dropout
    is_grouped = keys.shape[1] != queries.shape[1]
    # On a GPU, only flash and the quadratic kernel take grouped queries.
    if is_grouped and (pattern.cap or not queries.is_cpu):
        keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
        is_grouped = False
    if pattern.bias is not None:
        bias = pattern.bias(queries, keys).to(queries.dtype)
        allowed = bias.contiguous() if allowed is None else bias.where(allowed, -torch.inf)
    if not pattern.cap and (not rate or is_grouped or queries.device.type != "cpu"):
        return functional.scaled_dot_product_attention(
            queries, keys, values, allowed, rate, is_causal=causal, scale=pattern.scale, enable_gqa=is_grouped
        )
    # With dropout, torch has no fused kernel for a CPU and does this too, with its slow masks. None has a cap.
    if causal:
        allowed = torch.ones(queries.shape[2], queries.shape[2], dtype=torch.bool, device=queries.device).tril()
    if allowed is not None and not allowed.is_floating_point():
        allowed = torch.where(allowed, 0.0, -torch.inf)
    shape = torch.Size((*queries.shape[:3], keys.shape[2]))
    if not queries.is_cpu or shape.numel() <= _CPU_SCORES_AT_ONCE or (kept := kept_mask(shape, rate)) is None:
        return _by_softmax(queries, keys, values, allowed, None, pattern)
    # Computing a few sequences' scores twice, in the cache, takes less time than the memory to keep them all.
    count = max(_CPU_SCORES_AT_ONCE // shape[1:].numel(), 1)
    added = torch.zeros(()) if allowed is None else allowed
    inputs = queries, keys, values, added.expand(len(queries), *(1, 1, 1, *added.shape)[-3:]), kept
    parts = zip(*(each.split(count) for each in inputs), strict=True)
    again = partial(checkpoint, _by_softmax, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([again(*part, pattern) for part in parts])


def _by_softmax(
    queries: Tensor, keys: Tensor, values: Tensor, added: Tensor | None, kept: Tensor | None, pattern: Pattern
) -> Tensor:
    scale = queries.shape[-1] ** -0.5 if pattern.scale is None else pattern.scale
    scores = capped(queries * scale @ keys.transpose(2, 3), pattern.cap)
    if added is not None:
        scores += added
    return dropout(scores.softmax(-1), pattern.dropout, kept) @ values


def _allowed(group: LengthGroup, causal: bool, window: int | None) -> Tensor | None:
    """Which keys each query may see, or None where the kernel needs no mask."""
    width = group.mask.shape[1]
    real_keys = group.mask[:, None, None, :]
    if window is None or window >= width:
        # Padding is on the right, where a causal query never looks.
        return real_keys if group.is_ragged and not causal else None
    steps = torch.arange(width, device=group.mask.device)
    distance = steps[:, None] - steps
    near = (distance < window) & (distance >= 0 if causal else distance > -window)
    return near & (real_keys | (distance == 0))  # padding sees itself, so that no row is empty
