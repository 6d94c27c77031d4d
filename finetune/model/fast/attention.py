"""Attention over the packed layout, supplied to transformers models through `AttentionInterface`."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from finetune.model.fast.flash_attention import FlashAttention
from finetune.model.fast.grouped_attention import GroupedAttention, Pattern
from finetune.model.fast.swaps import Swap

_IMPLEMENTATION = "finetune_packed"
_EAGER_IMPLEMENTATION = "finetune_packed_or_eager"  # direct calls still return attention weights

# Arguments that change the result and that we do not implement.
_UNSUPPORTED = ("s_aux", "position_bias", "head_mask")


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: object,
    packed_kernel: FlashAttention | GroupedAttention | None = None,
    plain: Callable[..., tuple[Tensor, None]] = sdpa_attention_forward,
    **options: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, tokens, size]` to `[1, tokens, heads, size]`; each sequence attends to itself alone."""
    if packed_kernel is None:  # the model is called directly, with padding
        return plain(module, query, key, value, attention_mask, *args, **options)
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    cap = options.get("softcap")
    if cap is not None and not caps_scores(module.config):  # then nothing has kept the flash kernel away
        raise NotImplementedError("its attention uses softcap")
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    pattern = Pattern(causal, options.get("sliding_window"), options.get("dropout", 0.0), options.get("scaling"))
    if plain is not sdpa_attention_forward:  # which alone leaves the cap out
        pattern = pattern._replace(cap=cap)
    # Not `states[0]`, whose gradient is a copy into fresh zeros.
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return packed_kernel(query, key, value, pattern).unsqueeze(0), None


def caps_scores(config: PreTrainedConfig) -> bool:
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def packed_attention_for(config: PreTrainedConfig, is_eager: bool = False) -> list[Swap]:
    """For each config apart: transformers' setter gives the inner ones the outer's value, and so cannot be undone."""
    is_eager = is_eager or config._attn_implementation in ("eager", _EAGER_IMPLEMENTATION)
    is_eager |= caps_scores(config) and config._attn_implementation not in ("sdpa", _IMPLEMENTATION)
    inner = (each for name in config.sub_configs if (each := getattr(config, name, None)) is not None)
    own = config, "_attn_implementation_internal", _EAGER_IMPLEMENTATION if is_eager else _IMPLEMENTATION
    return [own, *(swap for each in inner for swap in packed_attention_for(each, is_eager))]


def _eager_attention(module: nn.Module, *args: object, **options: object) -> tuple[Tensor, None]:
    """Each model file of transformers has its own."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


AttentionInterface.register(_EAGER_IMPLEMENTATION, partial(packed_attention, plain=_eager_attention))
AttentionMaskInterface.register(_EAGER_IMPLEMENTATION, eager_mask)
AttentionInterface.register(_IMPLEMENTATION, packed_attention)
AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
