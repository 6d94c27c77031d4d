"""A transformer's layers, split over the processes by FSDP2, on which the processes may still work unequally.

FSDP needs all of them to gather the same layers in the same order. So each says what it wants next: a layer, a backward
pass, a whole tensor, or nothing. The least of the wishes is served, and a process that has another takes part idly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, share_comm_ctx
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves

from finetune.errors import FinetuneError
from finetune.runtime import shards
from finetune.runtime.memory import return_freed_memory
from finetune.runtime.processes import Runtime


class _Wish(IntEnum):
    WHOLE, ASSIGN, INFER, FORWARD, BACKWARD, NOTHING = range(6)


_ROOM = 1 << 24  # for each number that follows a wish
_WEIGHTS_WORTH_TIDYING = 1 << 20


class _Unit(nn.Module):
    """What FSDP wraps in a layer's place, so that the layer keeps its class and gets no hooks.

    FSDP sees only a token go in and come out. Autograd runs later operations first, so the layer's own backward pass
    lies between FSDP's gathering at the second token and its reducing at the first.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, token: Tensor, work: Callable[[], None]) -> Tensor:
        work()
        return token.clone()


class Sharding:
    """Moves the rest of `model` to the device as it is. Every process makes one, at the same moment."""

    def __init__(
        self, model: nn.Module, layers: list[nn.Module], runtime: Runtime, recomputes: Callable[[nn.Module], bool]
    ) -> None:
        self._recomputes = recomputes
        assert dist.group.WORLD is not None
        self._runtime, self._mesh = runtime, DeviceMesh.from_group(dist.group.WORLD, runtime.device.type)
        split = {weight for layer in layers for weight in layer.parameters() if shards.can_split(weight)}
        self.came_whole = not any(map(shards.part_behind, split))
        model._apply(lambda tensor: tensor if tensor in split else tensor.to(runtime.device))
        self._token = torch.zeros((), device=runtime.device, requires_grad=True)
        self._originals: list[dict[str, nn.Parameter]] = []
        self._units: list[Any] = [self._sharded(layer) for layer in layers]
        share_comm_ctx(self._units)  # or each would keep its whole gradient until the backward pass ends
        for unit in self._units:
            unit.set_modules_to_backward_prefetch([unit])  # FSDP's guess may be a layer that is not to come
            with torch.no_grad():  # it settles where the shards lie at its first call
                unit(self._token, return_freed_memory)
        self._weights = [
            {name: layer.get_parameter(name) for name in names}
            for layer, names in zip(layers, self._originals, strict=True)
        ]
        self._tensors: list[Any] = [weight for each in self._weights for weight in each.values()]
        self._places = {tensor: place for place, tensor in enumerate(self._tensors)}
        self.locals = {weight: weight.detach().to_local() for weight in self._tensors}
        self._of_locals = {part: weight for weight, part in self.locals.items()}
        self.used: set[Tensor] = set()  # the weights that this process's own passes have reached
        self._tokens: list[Tensor] = []
        self._hooked: set[Tensor] = set()
        self._trains = self._is_in_backward = False
        for index, layer in enumerate(layers):
            layer._compiled_call_impl = partial(self._call, index)
        shards.holder = self

    def close(self, gives_back: bool) -> None:
        """With `gives_back`, on all processes, each gets its own parameters again: whole, and on the CPU."""
        for unit, originals, weights in zip(self._units, self._originals, self._weights, strict=True):
            for name, original in originals.items() if gives_back else ():
                original.data = self.whole(weights[name]).cpu()
                owner, _, attribute = name.rpartition(".")
                setattr(
                    unit.layer.get_submodule(owner), attribute, original.requires_grad_(weights[name].requires_grad)
                )
            unit.layer._compiled_call_impl = None if gives_back else shards.refuse_call
        shards.holder = None

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._places

    def wait(self) -> None:
        self._await(_Wish.NOTHING)

    def whole(self, tensor: Any) -> Tensor:
        self._await(_Wish.WHOLE, self._places[tensor])
        return tensor.detach().full_tensor()

    def assign(self, tensor: Tensor, values: Tensor) -> None:
        self._await(_Wish.ASSIGN, self._places[tensor], self._runtime.rank)
        self._take(tensor, values.to(tensor.device, tensor.dtype).contiguous(), self._runtime.rank)

    def is_local(self, weight: Tensor) -> bool:
        return weight in self._of_locals

    def part(self, values: Tensor, like: Tensor) -> Tensor:
        """This process's rows of what goes with a weight, of which `like` is the `local`."""
        is_split = values.dim() and self.is_local(like)
        return shards.own_rows(values, self._runtime.rank, self._runtime.processes).clone() if is_split else values

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """The reverse of `part`, for saving. All processes call it in the same order, inside `offering`."""
        if not (isinstance(values, Tensor) and values.dim() and self.is_local(like)):
            return values
        weight = self._of_locals[like]
        tensor = DTensor.from_local(values, self._mesh, [Shard(0)], shape=weight.shape, stride=weight.stride())
        self._places[tensor] = len(self._tensors)
        self._tensors.append(tensor)
        return tensor

    @contextmanager
    def offering(self) -> Iterator[None]:
        try:
            yield
        finally:
            while len(self._tensors) > len(self.locals):
                del self._places[self._tensors.pop()]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around a window's passes. Outside it, the layers run without gradients."""
        self._trains, self.used = True, set()
        try:
            yield
            self.wait()
        finally:
            self._trains, self._tokens = False, []

    def backward(self, loss: Tensor) -> None:
        self._await(_Wish.BACKWARD)
        self._backward(loss)

    def hand_over_gradients(self) -> None:
        for weight, part in self.locals.items():
            part.grad = None if weight.grad is None else weight.grad.to_local()

    def whole_norms(self, norms: Tensor, weights: list[Tensor]) -> Tensor:
        """From those of the gradients that this process has, of an optimizer's `weights`."""
        is_part, squares = torch.tensor(list(map(self.is_local, weights))).to(norms.device), norms.double().square()
        self.wait()
        dist.all_reduce(squares)
        return torch.where(is_part, squares.sqrt().float(), norms)

    def _sharded(self, layer: nn.Module) -> _Unit:
        runtime, unit = self._runtime, _Unit(layer)
        originals = {name: weight for name, weight in layer.named_parameters() if shards.can_split(weight)}
        for weight in originals.values():
            if (part := shards.part_behind(weight)) is None:
                weight.data = weight.data.to(runtime.device).contiguous()
                runtime.share([weight])
            else:  # FSDP takes this process's rows, and no others
                weight.data = torch.empty(weight.shape, dtype=weight.dtype, device=runtime.device)
                shards.own_rows(weight.data, runtime.rank, runtime.processes).copy_(part.rows)
        whole = set(layer.parameters()) - set(originals.values())
        fully_shard(unit, mesh=self._mesh, reshard_after_forward=True, ignored_params=whole)
        for weight in originals.values():
            weight.data = weight.new_empty(0, device="cpu")
        return_freed_memory()
        self._originals.append(originals)
        return unit

    def _call(self, index: int, *args: object, **options: object) -> object:
        layer, results = self._units[index].layer, []
        if self._is_in_backward:  # computed again, while its weights are gathered
            return layer._call_impl(*args, **options)
        given = (*self._weights[index].values(), *tree_leaves((args, options)))
        trains = self._trains and torch.is_grad_enabled() and any(getattr(each, "requires_grad", 0) for each in given)
        self._await(_Wish.FORWARD if trains else _Wish.INFER, index)
        self._run(index, trains, lambda: results.append(layer._call_impl(*args, **options)))
        return results[0]

    def _run(self, index: int, trains: bool, work: Callable[[], None] = lambda: None) -> None:
        unit, gathered = self._units[index], []

        def with_weights() -> None:
            for name, sharded in self._weights[index].items() if trains else ():
                if (weight := unit.layer.get_parameter(name).requires_grad_(sharded.requires_grad)).requires_grad:
                    gathered.append(weight)
                    if weight not in self._hooked:
                        self._hooked.add(weight)
                        weight.register_hook(lambda _, sharded=sharded: self.used.add(sharded))
            # Checkpointing saves nothing of the layer, by hooks that these would replace.
            with _recasting(gathered) if gathered and not self._recomputes(unit.layer) else nullcontext():
                work()
            torch.clear_autocast_cache()  # which would keep a copy of the layer in half precision

        def start_gradients(_: Tensor) -> None:
            """FSDP reduces those that exist, which must be the same ones on every process."""
            self._tidy(index)
            for weight in gathered:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad

        with torch.set_grad_enabled(trains), _refusing_retry():
            token = unit(self._token, with_weights)
        self._tidy(index)
        if trains:
            token.register_hook(start_gradients)
            self._tokens.append(token)

    def _tidy(self, index: int) -> None:
        if self._token.is_cpu and sum(map(Tensor.numel, self._weights[index].values())) > _WEIGHTS_WORTH_TIDYING:
            return_freed_memory()

    def _backward(self, loss: Tensor | None = None) -> None:
        ends, self._tokens = [*self._tokens, *([] if loss is None else [loss.to(self._token)])], []
        self._is_in_backward = True
        try:
            with torch.enable_grad(), torch.autocast(self._token.device.type, enabled=False), _refusing_retry():
                if ends:
                    torch.stack(ends).sum().backward()  # one root, or a GPU's thread could take them out of order
        finally:
            self._is_in_backward = False

    def _take(self, tensor: Tensor, values: Tensor, source: int) -> None:
        dist.broadcast(values, source)
        self.locals[tensor].copy_(shards.own_rows(values, self._runtime.rank, self._runtime.processes))

    def _await(self, wish: _Wish, index: int = 0, rank: int = 0) -> None:
        """Returns when this wish is the one to be served."""
        own = (wish * _ROOM + index) * _ROOM + rank
        while (least := self._runtime.least(own)) != own:
            kind, index, rank = least // _ROOM**2, least // _ROOM % _ROOM, least % _ROOM
            if kind == _Wish.WHOLE:
                self._tensors[index].detach().full_tensor()
            elif kind == _Wish.ASSIGN:
                tensor = self._tensors[index]
                self._take(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device), rank)
            elif kind == _Wish.BACKWARD:
                self._backward()
            else:
                self._run(index, trains=kind == _Wish.FORWARD)


def _recasting(weights: list[nn.Parameter]) -> AbstractContextManager[None]:
    """Autograd would keep autocast's copy of each weight. This makes it again in the backward pass."""
    known = set(weights)

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        cast = (saved if saved._base is None else saved._base).grad_fn
        source = getattr(cast.next_functions[0][0], "variable", None) if cast and "ToCopy" in cast.name() else None
        if source is None or source not in known:
            return saved.detach().detach
        dtype, view = saved.dtype, (saved.shape, saved.stride(), int(saved.storage_offset()))
        return lambda: source.detach().to(dtype).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


@contextmanager
def _refusing_retry() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise FinetuneError(shards.NO_RETRY) from error
