"""Variable-length flash attention. torch's public function for it has no dropout, so this calls the private one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from finetune.errors import brief
from finetune.model.grouped_attention import GroupedAttention, Pattern
from heads.layout import Layout

_PROBE_LENGTHS = (5, 150, 1, 19)
_TOLERANCE = 0.05  # bf16 rounding gives a fifth of this; a window that is wrong by one gives several times it


class FlashAttention:
    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        self._boundaries, self._width, self._dtype = layout.boundaries, layout.width, dtype

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
        """Each is `[tokens, heads, size]`, as is the result."""
        window = {}
        if pattern.window is not None:
            reach = pattern.window - 1
            window = {"window_size_left": reach, "window_size_right": 0 if pattern.causal else reach}
        return torch.ops.aten._flash_attention_forward(
            *(states.to(self._dtype) for states in (query, key, value)),
            *(self._boundaries, self._boundaries, self._width, self._width, pattern.dropout, pattern.causal, False),
            scale=pattern.scale,
            **window,
        )[0]


def check(config: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernel cannot serve this model here, or None if its outputs and gradients equal plain attention's."""
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    tokens = sum(_PROBE_LENGTHS) + 9
    layout = Layout.fixed(_PROBE_LENGTHS, tokens, 192, most_filler=400).to(device)  # with empty filler sequences
    generator = torch.Generator().manual_seed(0)
    *inputs, weights = (
        torch.randn(tokens, count, size, generator=generator).to(device, dtype).float()
        for count in (heads, key_heads, key_heads, heads)
    )
    is_real = (layout.sequence_ids < layout.sequences)[:, None, None]

    def results(attend: Any, pattern: Pattern) -> list[Tensor]:
        given = [each.clone().requires_grad_() for each in inputs]
        output = attend(*given, pattern).float() * is_real
        return [output.detach(), *torch.autograd.grad((output * weights).sum(), given)]

    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            for pattern in (Pattern(causal, window, 0.0, None) for causal in (False, True) for window in (None, 4)):
                found, expected = (
                    results(FlashAttention(layout, dtype), pattern),
                    results(GroupedAttention(layout), pattern),
                )
                errors = [(ours - plain).norm() / plain.norm() for ours, plain in zip(found, expected, strict=True)]
                if not (error := float(torch.stack(errors).max())) <= _TOLERANCE:
                    return f"its results differ from plain attention's by {error:.1e}"
    except Exception as failure:  # an older GPU, a head size or a torch release: each refuses in its own way
        return brief(failure)
    return None
