"""A moving average of the weights, which is what gets scored and saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from finetune.runtime import shards
from finetune.schema import State
from finetune.training.sharded import sharding


class WeightAverage:
    """Without a `decay` it does nothing. It starts from the weights after the first step, as torch's own does."""

    def __init__(self, model: nn.Module, decay: float | None) -> None:
        trained = {name: shards.local(weight) for name, weight in model.named_parameters() if weight.requires_grad}
        self.weights, self._decay = {} if decay is None else trained, decay or 0.0
        self._averages: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self) -> None:
        if self._averages:
            torch._foreach_lerp_(list(self._averages.values()), [*self.weights.values()], 1 - self._decay)
        else:
            self._averages = {name: weight.detach().clone() for name, weight in self.weights.items()}

    @contextmanager
    def in_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> State:
        present = sharding()
        return {
            name: present.spread(each, self.weights[name]) if present else each for name, each in self._averages.items()
        }

    def load_state_dict(self, state: State) -> None:
        if state.keys() == self.weights.keys():  # otherwise a change was allowed, and it starts afresh
            self._averages = {name: state[name].to(weight.device) for name, weight in self.weights.items()}

    @torch.no_grad()
    def _swap(self) -> None:
        """The values, not the tensors: optimizers and graphs hold on to those."""
        for name, average in self._averages.items():
            present = self.weights[name].clone()
            self.weights[name].copy_(average)
            average.copy_(present)
