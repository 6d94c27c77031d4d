"""An encoder of BERT's build on packed tokens, run from its own parts with less work than transformers' code does."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from finetune.model.fast.encoder_families import FAMILIES, Family, Parts
from finetune.model.fast.grouped_attention import Pattern
from finetune.model.fast.swaps import Swap, has_hooks
from heads.layout import Layout

_first_only = ContextVar("first_only", default=False)


class _Packing(NamedTuple):
    kernel: Callable[..., Tensor]
    distances: Any
    layout: Layout
    rows: Tensor | None  # the only tokens whose states are wanted


class LeanEncoder:
    """It calls the embeddings, the layers, and their linear layers, norms and dropout, but nothing in between."""

    def __init__(self, body: Any, family: Family) -> None:
        self._body, self._family, self._stack = body, family, getattr(body, family.stack)
        self._layers = list(self._stack.layer)
        self._survey()

    @classmethod
    def of(cls, body: Any) -> "LeanEncoder | None":
        family = FAMILIES.get(body.config.model_type)
        is_decoder = getattr(body.config, "is_decoder", False)
        is_fit = family and not is_decoder and hasattr(getattr(body, family.stack, None), "layer")
        return lean if family and is_fit and (lean := cls(body, family)).can_run else None

    @property
    def can_run(self) -> bool:
        """Whether nothing of a script's would be skipped. It may add a hook or change a layer at any time."""
        if self._present_children() != self._children:
            self._survey()
        return self._is_whole and all(map(is_stock, self._skipped))

    def swaps(self) -> list[Swap]:
        """The layers are still called, so that checkpointing, compiling and sharding act on them."""
        return [(layer, "forward", partial(_forward, self._family, layer)) for layer in self._layers]

    def run(self, kernel: Callable[..., Tensor], row: Mapping[str, Tensor], layout: Layout) -> Tensor:
        states = self._body.embeddings(**row)
        if hasattr(self._body, "embeddings_project"):  # ELECTRA
            states = self._body.embeddings_project(states)
        states, distances = states.squeeze(0), None
        if self._family.distances is not None:
            width = max(group.mask.shape[1] for group in layout.groups)
            distances = self._family.distances(self._stack, states.new_empty(1, width, 0))
        rows = layout.offsets[:-1] if _first_only.get() else None
        for layer in self._layers:
            wanted = rows if layer is self._layers[-1] else None
            states = layer(states, packing=_Packing(kernel, distances, layout, wanted))
        if rows is None:
            return states
        return states.new_zeros(len(layout.positions), states.shape[1]).index_copy(0, rows, states)

    def _survey(self) -> None:
        try:
            parts = [part for layer in self._layers for part in _called(self._family.parts_of(layer))]
        except AttributeError:
            parts = []
        called = {each for part in parts for each in part.modules()}
        self._skipped = [self._body, *(each for each in self._stack.modules() if each not in called)]
        self._containers = [each for each in self._skipped[1:] if each._modules]
        self._children = self._present_children()
        self._is_whole = bool(parts) and list(self._stack.layer) == self._layers

    def _present_children(self) -> list[nn.Module | None]:
        return [child for each in self._containers for child in each._modules.values()]


def is_stock(module: nn.Module) -> bool:
    """Whether calling it runs a library's `forward`, and nothing else."""
    if has_hooks(module) or module._backward_hooks:
        return False
    forward = getattr(module.forward, "func", module.forward)
    return getattr(forward, "__module__", "").startswith(("transformers.", "torch.nn.", "peft.", "finetune."))


@contextmanager
def first_tokens_only(is_wanted: bool) -> Iterator[None]:
    """For a head that reads each sequence's first token alone. The last layer gives the others zeros, for far less."""
    earlier = _first_only.set(is_wanted)
    try:
        yield
    finally:
        _first_only.reset(earlier)


def _called(parts: Parts) -> list[nn.Module]:
    every = (*parts.projections, *parts.attention_end, *parts.widening, *parts.feed_forward_end)
    return [each for each in every if isinstance(each, nn.Module)]


def _forward(family: Family, layer: nn.Module, *args: Any, packing: _Packing | None = None, **options: Any) -> Any:
    if packing is None:  # the model's own code calls it
        return type(layer).forward(layer, *args, **options)
    [states], parts = args, family.parts_of(layer)
    pattern = Pattern(False, None, parts.attention.dropout.p * parts.attention.training, None)
    if family.with_distances is not None:
        pattern = family.with_distances(pattern, parts.attention, packing.distances)
    attended, tokens = _attended(parts, states, pattern, packing), len(states)
    if packing.rows is not None:
        states = states.index_select(0, packing.rows)
    states = _closed(*parts.attention_end, attended, states, packing.rows, tokens)
    widen, activate = parts.widening
    return _closed(*parts.feed_forward_end, activate(widen(states)), states, packing.rows, tokens)


def _attended(parts: Parts, states: Tensor, pattern: Pattern, packing: _Packing) -> Tensor:
    size, device = parts.attention.attention_head_size, states.device.type
    if torch.is_autocast_enabled(device):  # which would cast them for each of the three, and each gradient back
        states = states.to(torch.get_autocast_dtype(device))
    elif packing.rows is not None and states.is_cpu and _is_plain_inference(parts, pattern):
        return _attended_by_first_tokens(parts.projections, size, states, packing.layout)
    inputs = (each(states).unflatten(1, (-1, size)) for each in parts.projections)
    attended = packing.kernel(*inputs, pattern).flatten(1)
    return attended if packing.rows is None else attended.index_select(0, packing.rows)


def _is_plain_inference(parts: Parts, pattern: Pattern) -> bool:
    are_plain = all(type(each) is nn.Linear and each.bias is not None and is_stock(each) for each in parts.projections)
    return are_plain and not (torch.is_grad_enabled() or pattern.dropout or pattern.bias)


def _attended_by_first_tokens(projections: tuple[Any, ...], size: int, states: Tensor, layout: Layout) -> Tensor:
    """Without any keys or values: their matrices multiply each text's one query, and its one mean of states.

    The keys' bias adds the same to every score, and so has no effect.
    """
    query, key, value = projections
    queries = query(states[layout.offsets[:-1]]).unflatten(1, (-1, size))
    wanted = torch.einsum("thd,hdw->thw", queries * size**-0.5, key.weight.unflatten(0, (-1, size)))
    means = torch.empty_like(wanted)
    for group in layout.groups:
        texts, block = layout.sequence_ids[group.index[:, 0]], group.take(states)
        means[texts] = (wanted[texts] @ block.mT).where(group.mask[:, None], -torch.inf).softmax(-1) @ block
    return torch.einsum("thw,hdw->thd", means, value.weight.unflatten(0, (-1, size))).flatten(1) + value.bias


def _closed(
    linear: nn.Module,
    dropout: nn.Module | None,
    norm: nn.Module,
    values: Tensor,
    residual: Tensor,
    rows: Tensor | None,
    tokens: int,
) -> Tensor:
    values = linear(values)
    if dropout is not None and rows is not None and dropout.training:  # the masks that all tokens would have drawn
        values = values * dropout(residual.new_ones(tokens, values.shape[1])).index_select(0, rows)
    elif dropout is not None:
        values = dropout(values)
    return norm(values + residual)
