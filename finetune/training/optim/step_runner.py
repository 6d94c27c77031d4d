"""The ways in which a step's window becomes new weights. The loop knows only `Updating`."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from finetune.data.auxiliary import Auxiliary
from finetune.data.batching import MicroBatch
from finetune.data.windows import Window
from finetune.errors import FinetuneError
from finetune.notices import logger
from finetune.objective import Totals
from finetune.runtime import shards
from finetune.runtime.precision import Precision
from finetune.runtime.processes import Runtime
from finetune.schema import State
from finetune.scores import as_number
from finetune.settings.options import TrainingSettings
from finetune.training.callbacks import Run, call_hook
from finetune.training.optim.averaging import WeightAverage
from finetune.training.optim.gradients import Backward
from finetune.training.optim.optimization import Schedule
from finetune.training.optim.optimizer_step import Applied, Numbers, Update
from finetune.training.steps import ManualStep, Step, StepObjective, TruncatedObjective, TruncatedStep, connect


class Turn(NamedTuple):
    """One update of one optimizer."""

    number: int  # the optimizer's
    totals: Totals
    applied: Applied


@dataclasses.dataclass
class Updating:
    """Every optimizer takes its turn on each window, or, with frequencies, one of them does."""

    run: Run
    step: Step | None  # the user's
    weights: Mapping[str, Tensor]  # the model's and the step's
    schedules: Sequence[Schedule]
    updates: Sequence[Update]
    backward: Backward
    precision: Precision
    runtime: Runtime

    def check(self, settings: TrainingSettings) -> None:
        if any(update.needs_closure for update in self.updates):
            if self.precision.name == "fp16":
                raise FinetuneError("An optimizer that takes a closure cannot scale the loss. Use bf16 or fp32.")
            if type(self) is not Updating:
                raise FinetuneError("An optimizer that takes a closure needs a plain finetune.Step, or none.")
            if settings.max_grad_norm or settings.max_grad_value:
                logger.info("Gradients are not clipped for an optimizer that takes a closure: it relies on their size.")

    def take(self, window: Window) -> list[Turn]:
        return [self._turn(index, window) for index in self._due(window.step)]

    def _due(self, step: int) -> Sequence[int]:
        if self.schedules[0].frequency is None:
            return range(len(self.schedules))
        cycle = [index for index, each in enumerate(self.schedules) for _ in range(each.frequency or 0)]
        return [cycle[step % len(cycle)]]

    def _turn(self, index: int, window: Window, part: int = 0) -> Turn:
        update, self.run.optimizer_index = self.updates[index], index
        place = (index, part) if index or part else ()
        self.backward.begin()
        with self._others_frozen(update):
            if update.needs_closure:
                totals, applied = self._with_closure(update, window, place)
            else:
                totals = self.backward.run(window, update.weights, place)
                applied = update.apply(totals.loss)
        self.backward.finish(applied.is_bad)
        return Turn(index, totals, applied)

    @contextmanager
    def _others_frozen(self, update: Update) -> Iterator[None]:
        others = [weight for each in self.updates if each is not update for weight in each.weights]
        own = set(update.weights) if others else set()
        frozen = [weight.requires_grad_(False) for weight in others if weight.requires_grad and weight not in own]
        try:
            yield
        finally:
            for weight in frozen:
                weight.requires_grad_(True)

    def _with_closure(self, update: Update, window: Window, place: tuple[int, ...]) -> tuple[Totals, Applied]:
        """Such an optimizer moves the weights between its calls, so a bad number undoes the step."""
        optimizer = update.optimizer
        weights, state = [weight.detach().clone() for weight in update.weights], copy.deepcopy(optimizer.state_dict())
        calls: list[tuple[Totals, Applied]] = []

        def closure() -> Tensor:
            totals = self.backward.run(window, update.weights, place)
            calls.append((totals, update.inspect(totals.loss)))
            if calls[-1][1].is_bad:
                raise _BadNumbers
            return totals.loss

        with suppress(_BadNumbers):
            optimizer.step(closure)  # type: ignore[arg-type]
        call_hook(self.run, "on_before_zero_grad")
        if not calls[-1][1].is_bad:
            return calls[0]
        for weight, before in zip(update.weights, weights, strict=True):
            weight.detach().copy_(before)
        optimizer.load_state_dict(state)
        return calls[-1]


class _BadNumbers(Exception):
    pass


class Truncated(Updating):
    """The first parts of all micro-batches on all processes make the first update, and so on."""

    step: TruncatedStep

    def take(self, window: Window) -> list[Turn]:
        parts = [self._parts_of(batch) for batch in window.micro_batches]
        objective = self.backward.objective
        assert isinstance(objective, TruncatedObjective)
        objective.owners = {id(part): number for number, each in enumerate(parts) for part in each}
        objective.before = {}
        turns = []
        for place in range(max(self.runtime.gather(max([1, *map(len, parts)])))):
            objective.after = {}
            batches = [each[place] for each in parts if place < len(each)]
            for index in self._due(window.step):
                turns.append(self._turn(index, dataclasses.replace(window, micro_batches=batches), place))
            objective.before |= objective.after
        self.step.state = None
        return turns

    def _parts_of(self, batch: MicroBatch) -> list[MicroBatch]:
        parts = self.step.split(batch.features) if batch.targets else []
        return [counted(self.backward.batcher.part_of(batch, part), self.step) for part in parts]


class Manual(Updating):
    step: ManualStep

    def check(self, settings: TrainingSettings) -> None:
        super().check(settings)
        if self.runtime.processes > 1:
            raise FinetuneError(
                "A ManualStep runs on one process, since nothing makes several update alike. "
                "Start one, or give a finetune.Step several optimizers."
            )
        if {settings.accumulation_steps, *(settings.accumulation_by_epoch or ())} != {1} or settings.max_tokens:
            raise FinetuneError("A ManualStep accumulates by itself: leave out accumulation_steps= and max_tokens=.")
        if self.schedules[0].frequency is not None:
            raise FinetuneError("A ManualStep chooses among the optimizers by itself. Leave out their frequencies.")

    def take(self, window: Window) -> list[Turn]:
        """Gradients that no update has used stay for the next step, and the step clears them itself if it must."""
        [batch], device = window.micro_batches, self.runtime.device
        self._turns: list[Turn] = []
        self._pending = torch.zeros((), device=device)
        connect(self.step, self._backward, self._update)
        self.backward.seed(window.step)
        self.backward.begin()
        objective = self.backward.objective
        assert isinstance(objective, StepObjective)
        with self.precision.autocast(caches=False):  # the step may change the weights in between
            values = (objective.values(batch) if batch.targets else None) or {}
        loss = torch.as_tensor(values.pop("loss", self._pending)).detach().float().reshape(()).to(device)
        extras = [(name, float(as_number(value)), 1.0) for name, value in values.items()]
        totals = Totals(loss, batch.targets, extras, window.counts)
        turns = self._turns or [Turn(0, totals, self.updates[0].idle(loss))]
        self.backward.undo_if(torch.stack([~loss.isfinite(), *(turn.applied.is_bad for turn in turns)]).any())
        return [turn._replace(totals=totals) for turn in turns]

    def state_dict(self) -> State:
        return {name: weight.grad for name, weight in self.weights.items() if weight.grad is not None}

    def load_state_dict(self, state: State) -> None:
        for name, weight in self.weights.items():
            weight.grad = state[name].to(weight.device) if name in state else None

    def _backward(self, loss: Tensor, **options: bool) -> None:
        with torch.autocast(self.runtime.device.type, enabled=False):
            (loss.float() * self.precision.scale).backward(**options)
        self._pending = self._pending + loss.detach().float().reshape(())

    def _update(self, optimizer: Optimizer) -> None:
        index = next((index for index, each in enumerate(self.updates) if each.optimizer is optimizer), None)
        if index is None:
            raise FinetuneError("update() was given an optimizer that the Trainer was not. Add it to optimizer=.")
        loss, self._pending, self.run.optimizer_index = self._pending, torch.zeros_like(self._pending), index
        with torch.autocast(self.runtime.device.type, enabled=False):
            self._turns.append(Turn(index, Totals(loss, 1, []), self.updates[index].apply(loss)))
        optimizer.zero_grad()


def updating_for(step: Step | None) -> type[Updating]:
    return Manual if isinstance(step, ManualStep) else Truncated if isinstance(step, TruncatedStep) else Updating


def counted(batch: MicroBatch, step: Step) -> MicroBatch:
    count = step.count_targets(batch.features) if batch.size else None
    return dataclasses.replace(batch, targets=batch.targets if count is None else float(count))


@dataclasses.dataclass
class Outcome:
    """A step's numbers, still on the device."""

    step: int
    epoch: int
    ids: list[int]
    lr: float
    targets: float
    values: Tensor  # `Numbers`, stacked
    names: list[str]
    norms: Tensor  # of the gradient of each of `names`
    extras: dict[str, float | Tensor]
    counts: tuple[int, int]  # of examples and tokens


class Stepper:
    def __init__(self, run: Run, updating: Updating, auxiliary: Auxiliary | None, average: WeightAverage) -> None:
        self._run, self._updating, self._auxiliary, self._average = run, updating, auxiliary, average
        self.schedules = updating.schedules
        self._names: dict[Tensor, str] = {shards.local(weight): name for name, weight in updating.weights.items()}

    def take(self, window: Window) -> Outcome:
        """Calls `on_step_start`."""
        for schedule in self.schedules:
            schedule.set_rates(window.step)
        call_hook(self._run, "on_step_start")
        several = len(self.schedules) > 1
        extras: dict[str, float | Tensor] = {}
        for index, schedule in enumerate(self.schedules):
            extras |= schedule.describe_groups(f"{index}." if several else "")
        lr = float(self.schedules[0].optimizer.param_groups[0]["lr"])

        turns = self._updating.take(self._for_step(window))
        for index in dict.fromkeys(turn.number for turn in turns):
            self.schedules[index].after("step")
        self._average.update()

        names = [self._names[weight] for turn in turns for weight in turn.applied.used]
        norms = torch.cat([turn.applied.norms for turn in turns]) if len(turns) > 1 else turns[0].applied.norms
        targets = sum(turn.totals.targets for turn in turns)
        extras |= _extras(turns, several)
        return Outcome(
            window.step + 1,
            window.epoch,
            window.ids,
            lr,
            targets,
            _joined(turns),
            names,
            norms,
            extras,
            turns[0].totals.counts,
        )

    def _for_step(self, window: Window) -> Window:
        if (step := self._updating.step) is None:
            return window
        batches = [counted(batch, step) for batch in window.micro_batches]
        if self._auxiliary is not None:
            for batch, other in zip(batches, self._auxiliary.take(len(batches), window.step), strict=True):
                batch.auxiliary = other
        return dataclasses.replace(window, micro_batches=batches)


def _joined(turns: list[Turn]) -> Tensor:
    """Of several updates: the mean loss, and the largest of each other value."""
    if len(turns) == 1:
        return turns[0].applied.values
    largest = Numbers(*torch.stack([turn.applied.values for turn in turns]).amax(0))
    return torch.stack(largest._replace(loss=_mean_loss(turns)))


def _mean_loss(turns: list[Turn]) -> Tensor:
    return torch.stack([turn.totals.loss for turn in [turn for turn in turns if turn.totals.targets] or turns]).mean()


def _extras(turns: list[Turn], by_optimizer: bool) -> dict[str, float | Tensor]:
    found = defaultdict(list)
    for turn in turns:
        for name, value in turn.totals.means().items():
            found[f"{name}_train"].append(value)
    extras: dict[str, float | Tensor] = {name: sum(values) / len(values) for name, values in found.items()}
    for index in {turn.number for turn in turns if turn.totals.targets and by_optimizer}:
        extras[f"loss_train/{index}"] = _mean_loss([turn for turn in turns if turn.number == index])
    return extras
