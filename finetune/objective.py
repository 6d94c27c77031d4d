"""What a training step computes. The loop owns the iteration, and the gradients once they are there."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from finetune.data.batching import MicroBatch
from finetune.data.inference import loss_of_model
from finetune.model.sequential import Model
from finetune.runtime.processes import Runtime
from finetune.schema import Calibration, Example, Json, Pairs, Rules, State


class Loss(NamedTuple):
    """Means over a batch's targets."""

    value: Tensor
    extras: Mapping[str, float] = {}  # other numbers to log


class Totals(NamedTuple):
    loss: Tensor  # the mean over the targets
    targets: float
    extras: list[tuple[str, float, float]]  # each batch's other numbers, with its targets
    counts: tuple[int, int] = (0, 0)  # the window's examples and tokens

    def means(self) -> dict[str, float]:
        sums: dict[str, tuple[float, float]] = {}
        for name, value, weight in self.extras:
            total, count = sums.get(name, (0.0, 0.0))
            sums[name] = total + value * weight, count + weight
        return {name: total / count for name, (total, count) in sums.items()}


Backpropagate = Callable[[MicroBatch, float], Loss | None]
"""Adds the gradient of a share of a batch's loss, and returns the loss with its value cut to that share."""


class Objective:
    """The head's loss, as a mean over all the targets of a window."""

    splittable = True
    """Whether batches may be cut by length, or halved when memory runs out."""

    capturable = True
    """Whether the loss is tensor work on the model's inputs alone, so that it may be compiled and replayed."""

    settles = False
    """Whether `settle` does anything."""

    can_join = False
    """Whether it can `join` a batch whose examples are coupled."""

    def join(self, examples: Callable[[], Iterable[Example]], max_tokens: int | None) -> None:
        """Before `prepare`. `accumulate` then gets a share of each batch, which may be empty, and cuts that up itself.

        `examples` gives those of the whole training data, unless they are encoded as they are drawn.
        """

    def prepare(self, model: Model, runtime: Runtime) -> None:
        """Once, before the first step. A frozen model that is loaded here stays out of the checkpoints."""
        self.device = runtime.device

    def loss(self, model: Model, batch: MicroBatch) -> Loss | None:
        """None skips the batch."""
        return Loss(loss_of_model(model, batch.on(self.device)))

    def accumulate(self, batches: Sequence[MicroBatch], backward: Backpropagate) -> Totals:
        """Over one process's batches. The totals count the targets of those that were not skipped."""
        targets = sum(batch.targets for batch in batches)
        total, kept, extras = torch.zeros((), device=self.device), 0.0, []
        for batch in batches:
            if batch.targets and (loss := backward(batch, batch.targets / targets)):  # a mean over nothing is NaN
                total, kept = total + loss.value, kept + batch.targets
                extras += [(name, value, batch.targets) for name, value in loss.extras.items()]
        return Totals(total, kept, extras)

    def finish_step(self, is_bad: Tensor) -> None:
        """On every process, after the update or the decision to skip it."""

    def settle(self, is_start: bool, is_whole: bool, should_stop: Callable[[], bool]) -> bool:
        """Set the weights that no step trains, before the first step and before the model is scored or saved.

        Held-out rows may be used only if `is_whole`. False means that `should_stop` cut it short, with nothing changed.
        """
        return True

    def calibration(self, pairs: Pairs, earlier: Calibration | None, is_start: bool) -> Calibration | None:
        """For the model that gave these dev pairs, where the objective knows a better one than they give."""
        return None

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        """Take back what `state_dict` returned."""


class Recipe(NamedTuple):
    """What a run from files puts in the place of the task's own objective and rules."""

    objective: Objective
    rules: Rules
    description: Json  # what must stay the same for the run to be continued
