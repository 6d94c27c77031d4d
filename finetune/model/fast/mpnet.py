"""MPNet on packed tokens. Its attention adds a bias for each distance, and transformers has no way to replace it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers.models.mpnet.modeling_mpnet import MPNetModel, MPNetSelfAttention

from finetune.model.fast.grouped_attention import Pattern
from finetune.model.fast.swaps import Swap, has_hooks


class _Attention(MPNetSelfAttention):
    """On packed tokens, the kernel comes in the place of the mask."""

    def forward(self, hidden_states: Tensor, attention_mask: Any = None, *args: Any, **options: Any) -> Any:
        if not callable(attention_mask):
            return super().forward(hidden_states, attention_mask, *args, **options)
        shape = -1, self.num_attention_heads, self.attention_head_size
        query, key, value = (layer(hidden_states).view(shape) for layer in (self.q, self.k, self.v))
        pattern = Pattern(False, None, self.dropout.p * self.dropout.training, None, bias=args[0])
        return (self.o(attention_mask(query, key, value, pattern).flatten(1)[None]),)


def can_run(body: Any) -> bool:
    """`run` calls neither the body nor its encoder, and so would skip their hooks."""
    return type(body) is MPNetModel and not (has_hooks(body) or has_hooks(body.encoder))


def swaps_for(body: nn.Module) -> list[Swap]:
    return [(module, "__class__", _Attention) for module in body.modules() if type(module) is MPNetSelfAttention]


def run(body: Any, kernel: Callable[..., Tensor], width: int, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    """`width` is that of the kernel's widest block."""
    states = body.embeddings(input_ids=input_ids, position_ids=position_ids)
    bias = body.encoder.compute_position_bias(states.new_empty(1, width))
    for layer in body.encoder.layer:
        states = layer(states, kernel, bias)[0]
    return states
