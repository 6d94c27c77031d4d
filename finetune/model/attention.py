"""Attention over the packed layout, supplied to transformers models through `AttentionInterface`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from finetune.model.dropout import dropout
from heads.layout import Layout, LengthGroup

IMPLEMENTATION = "finetune_packed"
EAGER_IMPLEMENTATION = "finetune_packed_or_eager"  # direct calls still return attention weights

# Arguments that change the result and that we do not implement.
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    packed_layout: Layout | None = None,
    plain: Callable[..., Any] = sdpa_attention_forward,
    **options: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, tokens, size]` to `[1, tokens, heads, size]`; each sequence attends to itself alone."""
    if packed_layout is None:  # the model is called directly, with padding
        return plain(module, query, key, value, attention_mask, *args, **options)
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
    blocks = []
    for group in packed_layout.groups:
        queries, keys, values = (group.take(states).transpose(1, 2) for states in by_token)
        allowed = _allowed(group, causal, options.get("sliding_window"))
        block = _attend(queries, keys, values, allowed, causal, options.get("dropout", 0.0), options.get("scaling"))
        blocks.append(block.transpose(1, 2))
    return packed_layout.ungroup(blocks)[None], None


def _attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    allowed: Tensor | None,
    causal: bool,
    rate: float,
    scale: float | None,
) -> Tensor:
    causal = causal and allowed is None
    is_grouped = keys.shape[1] != queries.shape[1]
    if not rate or is_grouped or queries.device.type != "cpu" or queries.dtype != torch.float32:
        return functional.scaled_dot_product_attention(
            queries, keys, values, allowed, rate, is_causal=causal, scale=scale, enable_gqa=is_grouped
        )
    # With dropout, torch has no fused kernel for a CPU and does this too, with its slow masks.
    scores = queries * (queries.shape[-1] ** -0.5 if scale is None else scale) @ keys.transpose(2, 3)
    if causal:
        allowed = torch.ones(scores.shape[2:], dtype=torch.bool).tril()
    if allowed is not None:
        scores = scores + torch.where(allowed, 0.0, -torch.inf)
    return dropout(scores.softmax(-1), rate) @ values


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


def _eager_attention(module: nn.Module, *args: Any, **options: Any) -> Any:
    """Each model file of transformers has its own."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


AttentionInterface.register(EAGER_IMPLEMENTATION, partial(packed_attention, plain=_eager_attention))
AttentionMaskInterface.register(EAGER_IMPLEMENTATION, eager_mask)
AttentionInterface.register(IMPLEMENTATION, packed_attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
