"""Where each encoder of BERT's build keeps its parts, and what it adds to its attention scores."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from finetune.model.fast.grouped_attention import Pattern


class Parts(NamedTuple):
    """Of one layer. Each `_end` is the linear layer, dropout and norm that close a half of it."""

    projections: tuple[nn.Module, nn.Module, nn.Module]
    attention: Any  # read, but never called
    attention_end: tuple[nn.Module, nn.Module | None, nn.Module]
    widening: tuple[nn.Module, Callable[[Tensor], Tensor]]
    feed_forward_end: tuple[nn.Module, nn.Module, nn.Module]


class Family(NamedTuple):
    parts_of: Callable[[Any], Parts]
    stack: str = "encoder"
    distances: Callable[[Any, Tensor], Any] | None = None  # what the layers share, given the encoder and a widest row
    with_distances: Callable[[Pattern, Any, Any], Pattern] | None = None  # given a layer's attention and that


def _end(output: Any) -> tuple[nn.Module, nn.Module, nn.Module]:
    return output.dense, output.dropout, output.LayerNorm


def _feed_forward(layer: Any) -> tuple[Any, Any]:
    return (layer.intermediate.dense, layer.intermediate.intermediate_act_fn), _end(layer.output)


def _bert(layer: Any) -> Parts:
    own = layer.attention.self
    return Parts((own.query, own.key, own.value), own, _end(layer.attention.output), *_feed_forward(layer))


def _distilbert(layer: Any) -> Parts:
    own, wide = layer.attention, layer.ffn
    end, last = (own.out_lin, None, layer.sa_layer_norm), (wide.lin2, wide.dropout, layer.output_layer_norm)
    return Parts((own.q_lin, own.k_lin, own.v_lin), own, end, (wide.lin1, wide.activation), last)


def _mpnet(layer: Any) -> Parts:
    outer, own = layer.attention, layer.attention.attn
    return Parts((own.q, own.k, own.v), own, (own.o, outer.dropout, outer.LayerNorm), *_feed_forward(layer))


def _mpnet_distances(encoder: Any, row: Tensor) -> Tensor:
    return encoder.compute_position_bias(row)


def _mpnet_pattern(pattern: Pattern, attention: Any, bias: Tensor) -> Pattern:
    return pattern._replace(bias=lambda queries, keys: bias[..., : keys.shape[2], : keys.shape[2]])


def _deberta(layer: Any) -> Parts:
    own = layer.attention.self
    projections = own.query_proj, own.key_proj, own.value_proj
    return Parts(projections, own, _end(layer.attention.output), *_feed_forward(layer))


def _deberta_distances(encoder: Any, row: Tensor) -> tuple[Tensor, Tensor]:
    """The embeddings of the distances that can occur, and which of them each query and key have between them.

    transformers projects all 512 in every layer, which for short texts costs as much as their own queries and keys.
    """
    embeddings = encoder.get_rel_embedding()
    middle = len(embeddings) // 2
    are_bucketed = 0 < encoder.position_buckets < 2 * row.shape[1]
    reach = middle if are_bucketed else min(row.shape[1], middle)
    places = (encoder.get_rel_pos(row)[0] + middle).clamp(0, len(embeddings) - 1)
    return embeddings[middle - reach : middle + reach], places - (middle - reach)


def _deberta_pattern(pattern: Pattern, attention: Any, distances: tuple[Tensor, Tensor]) -> Pattern:
    embeddings, size = attention.pos_dropout(distances[0]), attention.attention_head_size
    layers = (attention.key_proj, attention.query_proj)
    layers = layers if attention.share_att_key else (attention.pos_key_proj, attention.pos_query_proj)
    scale = (3 * size) ** -0.5
    as_keys, as_queries = (layer(embeddings).unflatten(1, (-1, size)).permute(1, 2, 0) * scale for layer in layers)
    return pattern._replace(scale=scale, bias=partial(_deberta_bias, as_keys, as_queries, distances[1]))


def _deberta_bias(as_keys: Tensor, as_queries: Tensor, places: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    width = keys.shape[2]
    places = places[:width, :width].expand(*keys.shape[:2], -1, -1)
    of_queries = (queries @ as_keys.to(keys.dtype)).gather(3, places)
    return of_queries + (keys @ as_queries.to(keys.dtype)).transpose(2, 3).gather(2, places)


FAMILIES = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert", "electra"), Family(_bert)),
    "distilbert": Family(_distilbert, stack="transformer"),
    "mpnet": Family(_mpnet, distances=_mpnet_distances, with_distances=_mpnet_pattern),
    "deberta-v2": Family(_deberta, distances=_deberta_distances, with_distances=_deberta_pattern),
}
