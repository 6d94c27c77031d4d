"""A step as CUDA graphs: one for each shape of micro-batch, and one for the update."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from finetune.model.collation import to_device
from finetune.model.fast.execution import evaluating
from finetune.model.fast.fixed_shapes import with_fixed_shapes
from finetune.model.recomputing import recomputes
from finetune.model.sequential import Model, accepts_packed, heads_of
from finetune.model.upstream import Upstream, paths_of
from finetune.runtime.randomness import keeping_random_state
from finetune.training.fast.compiling import not_compiled
from finetune.training.fast.replay import CudaRecorder, Given, Made, Replays

LossOf = Callable[[object], Tensor]

_KNOWN_PACKAGES = ("torch.", "transformers.", "peft.", "heads.", "finetune.")
_TOLERANCE = 0.02  # of a loss in half precision


def obstacle(model: Model) -> str | None:
    """What rules graphs out before any batch is seen."""
    if type(model.upstream) is not Upstream:
        return "the upstream is one of your own"
    if len(heads_of(model)) > 1:
        return "each batch is shared out among several heads"
    for module in list(model)[1:]:
        if accepts_packed(module) and not _is_known(module):
            return f"{type(module).__name__} reads the packed row, and would see its filler"
        if any(isinstance(part, nn.RNNBase) for part in module.modules()):
            return "a recurrent layer needs the lengths on the host"
    if recomputes(model):
        return "gradient checkpointing reads the random state on the host"
    return None


class Graphs:
    """Raises where a replay could differ from running the code; the caller then goes on without it."""

    def __init__(self, model: Model, recorder: CudaRecorder, device: torch.device) -> None:
        self._model, self._device = model, device
        self._replays, self._updates = Replays(recorder, device), Replays(recorder, device)
        self._modules, self._weights = list(model.modules()), list(model.parameters())
        heads = {part for module in list(model)[1:] for part in module.modules()}
        self._adjustable = [module for module in self._modules if module in heads or not _is_known(module)]
        self._hooks = [
            hooks
            for each in self._modules
            for hooks in (each._forward_hooks, each._forward_pre_hooks, each._backward_hooks)
        ]
        self._buffers = [module._buffers for module in self._modules if module._buffers]
        self._addresses = self._present_addresses()
        self._dropouts = [module for module in self._modules if isinstance(module, nn.Dropout)]
        self._ragged = getattr(model.head, "ragged_features", ()) if _is_known(model.head) else None
        self._gradients: dict[int, Tensor] = {}  # by the weight's place; a graph needs their addresses to stay
        self._written = frozenset[int]()  # in this step. The others hold an earlier step's values
        self._is_checked = False

    def backward(self, loss_of: LossOf, features: Any, share: float, scale: Tensor) -> Tensor:
        """Add the gradient of `share` times a micro-batch's loss, and return that part of the loss."""
        upstream = self._model.upstream
        filled = with_fixed_shapes(features, paths_of(upstream).kernel, upstream.max_length, self._ragged)
        if filled is None:
            raise RuntimeError("the batches come padded, and are not known to bear more padding")
        if not self._is_checked:
            self._check_filler(loss_of, features, filled)

        def work(inputs: tuple[object, Tensor]) -> tuple[Tensor, frozenset[int]]:
            part = loss_of(inputs[0]).float() * inputs[1]
            if not part.requires_grad:  # all that it depends on is frozen
                return part, frozenset()
            places = [place for place, weight in enumerate(self._weights) if weight.requires_grad]
            found = torch.autograd.grad(part * scale, [self._weights[place] for place in places], allow_unused=True)
            used = {place: each.to_dense() for place, each in zip(places, found, strict=True) if each is not None}
            for place in used.keys() - self._gradients.keys():
                self._gradients[place] = torch.empty_like(self._weights[place])
            # Copying the first moves half as much memory as clearing them and adding it would.
            for write, chosen in ((torch._foreach_copy_, used.keys() - written), (torch._foreach_add_, written)):
                if places := [place for place in used if place in chosen]:
                    write([self._gradients[place] for place in places], [used[place] for place in places])
            return part.detach(), frozenset(used)

        attributes, written = self._attributes(), self._written
        part, used = self._replays.call(work, (filled, torch.tensor(share)), (self._modes(), attributes, written))
        if self._attributes() != attributes:
            raise RuntimeError("a module changes its own attributes in each forward pass")
        self._written |= used
        for place in used:
            self._weights[place].grad = self._gradients[place]
        return part

    def update(self, work: Callable[[Given], Made], inputs: Given, key: Hashable) -> Made:
        return self._updates.call(work, inputs, key)

    def clear(self) -> None:
        self._written = frozenset()

    def _check_filler(self, loss_of: LossOf, features: object, filled: object) -> None:
        # Neither this pass nor a failed one may move the generators, or a resumed step would differ.
        with evaluating(self._model), keeping_random_state(self._device), not_compiled(self._modules):
            plain, found = (float(loss_of(to_device(each, self._device))) for each in (features, filled))
        if abs(found - plain) > _TOLERANCE * max(abs(plain), 0.1):
            raise RuntimeError(f"filler changes the loss from {plain:.4g} to {found:.4g}")
        self._is_checked = True

    def _modes(self) -> Hashable:
        if any(self._hooks):
            raise RuntimeError("a replay would not call the model's hooks")
        if any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in self._weights):
            raise RuntimeError("a replay would not call the weights' hooks")
        if self._present_addresses() != self._addresses:
            raise RuntimeError("a tensor of the model was replaced, and not changed in place")
        return (
            bytes(module.training for module in self._modules),
            bytes(weight.requires_grad for weight in self._weights),
            tuple(module.p for module in self._dropouts),
        )

    def _attributes(self) -> Hashable:
        """A module may read its own numbers, such as a temperature that a callback lowers."""
        values = (value for module in self._adjustable for value in vars(module).values())
        return tuple(value for value in values if isinstance(value, int | float | str))

    def _present_addresses(self) -> list[int]:
        buffers = [buffer for each in self._buffers for buffer in each.values()]
        others = [value for module in self._adjustable for value in vars(module).values()]
        return [each.data_ptr() for each in (*self._weights, *buffers, *others) if isinstance(each, Tensor)]


def _is_known(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_KNOWN_PACKAGES)
