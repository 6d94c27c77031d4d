"""Tensors of which each process holds some rows. Every function here takes an ordinary tensor too.

Any one process may ask for such a tensor or change it, since the others take part whenever they wait for it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from finetune.errors import FinetuneError

if TYPE_CHECKING:
    from typing import Protocol

    class Holder(Protocol):
        locals: dict[Tensor, Tensor]

        def holds(self, tensor: Tensor) -> bool: ...
        def wait(self) -> None: ...
        def whole(self, tensor: Tensor) -> Tensor: ...
        def assign(self, tensor: Tensor, values: Tensor) -> None: ...


class Part(NamedTuple):
    """What a process has kept of a weight that it has read, until the layers are sharded."""

    rows: Tensor
    checksum: int | None


NO_RETRY = (
    "A process ran out of device memory. With --shard it cannot try again in smaller parts, since the others have "
    "gone on. Resume with a lower --max-tokens, with --gradient-checkpointing or with more processes."
)

holder: Holder | None = None
"""The sharded model of this process, if it has one."""

_parts: WeakKeyDictionary[torch.UntypedStorage, Part] = WeakKeyDictionary()


def is_sharded(tensor: object) -> bool:
    return holder is not None and isinstance(tensor, Tensor) and holder.holds(tensor)


def wait() -> None:
    """Before any exchange among the processes: take part in the others' passes until all are here."""
    if holder is not None:
        holder.wait()


def whole(tensor: Tensor) -> Tensor:
    return holder.whole(tensor) if holder is not None and holder.holds(tensor) else tensor


@torch.no_grad()
def assign(tensor: Tensor, values: Tensor) -> None:
    if holder is not None and holder.holds(tensor):
        holder.assign(tensor, values)
    else:
        tensor.copy_(values)


def local(weight: Tensor) -> Tensor:
    """This process's rows of a weight, as an ordinary tensor on the same memory. It is what an optimizer gets."""
    return weight if holder is None else holder.locals.get(weight, weight)


def refuse_call(*args: object, **options: object) -> None:
    """In the place of a layer whose shards are of no more use."""
    raise FinetuneError("This model's layers were left sharded when its run ended. Build or load it again.")


def can_split(weight: Tensor) -> bool:
    return weight.dim() > 0 and weight.is_floating_point()


def own_rows(values: Tensor, rank: int, processes: int) -> Tensor:
    """As FSDP deals them. The last processes may get none."""
    size = -(-len(values) // processes)
    return values[rank * size : (rank + 1) * size]


def stand_in(weight: Tensor, part: Part) -> Tensor:
    """Of the weight's shape and type, in no memory. It is all NaN, so that no use of it passes for a result."""
    values = weight.new_full((), torch.nan).expand(weight.shape)
    _parts[values.untyped_storage()] = part
    return values


def convert(weight: Tensor, dtype: torch.dtype) -> None:
    if (part := part_behind(weight)) is not None:
        weight.data = stand_in(weight.new_empty((), dtype=dtype).expand_as(weight), part)
    elif not is_sharded(weight):
        weight.data = weight.data.to(dtype)
    elif weight.dtype != dtype:
        raise FinetuneError(f"Sharded weights cannot change to {dtype}. Keep the run's --precision (precision=).")


def part_behind(weight: Tensor) -> Part | None:
    """None unless it is a `stand_in`."""
    is_plain = bool(_parts) and not is_sharded(weight) and weight.layout == torch.strided
    return _parts.get(weight.untyped_storage()) if is_plain else None
