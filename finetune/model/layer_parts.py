"""Which layers are sharded, and reading a model so that a process keeps only its own rows of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from finetune.errors import FinetuneError
from finetune.runtime import shards
from finetune.runtime.memory import return_freed_memory


class InParts(NamedTuple):
    rank: int
    processes: int
    checksum: Callable[[Tensor], int] | None  # an adapter needs that of each whole weight


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members of its outermost lists, but for those that share a weight with another place."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList):
                yield child
            else:
                yield from below(child)

    return [each for each in below(model) if {uses[weight] for weight in each.parameters()} == {1}]


def names_to_split(model: Any) -> set[str]:
    """Of a model whose weights are still to be read, and so to be tied."""
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    names = {weight: name for name, weight in model.named_parameters()}
    layers = [layer for layer in layers_of(model) if tied.isdisjoint(map(names.get, layer.parameters()))]
    return {names[weight] for layer in layers for weight in layer.parameters() if shards.can_split(weight)}


class KeepOwnRows(ConversionOps):
    """transformers applies it to each weight as that is read."""

    def __init__(self, parts: InParts) -> None:
        self._parts = InParts(*parts)

    def convert(self, input_dict: dict[str, Any], model: Any = None, **options: Any) -> dict[str, Tensor]:
        rank, processes, checksum = self._parts
        kept = {}
        for name, given in input_dict.items():
            values, wanted = given[0] if isinstance(given, list) else given, model.get_parameter(name)
            if values.shape != wanted.shape:
                raise FinetuneError(f"{name} has the shape {list(values.shape)}, not {list(wanted.shape)}.")
            rows = shards.own_rows(values, rank, processes).to(wanted.dtype, copy=True)
            part = shards.Part(rows, checksum(values) if checksum else None)
            kept[name] = shards.stand_in(rows.new_empty(()).expand_as(values), part)
        return_freed_memory()
        return kept
