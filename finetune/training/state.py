"""The parts of a run that change, gathered into a checkpoint's state and restored from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from finetune.notices import logger
from finetune.runtime.memory import return_freed_memory
from finetune.runtime.processes import Runtime
from finetune.schema import State
from finetune.storage.state_files import Unread
from finetune.training.callbacks import Callback, Run, call_hook, hooks_of
from finetune.training.optim.averaging import WeightAverage
from finetune.training.optim.optimization import Schedule
from finetune.training.sharded import sharding


class Stateful(Protocol):
    def state_dict(self) -> State: ...
    def load_state_dict(self, state: State, /) -> None: ...


@dataclass
class RunState:
    """`shared` parts are alike on all processes; `own` ones and callbacks are kept for each process."""

    facts: State
    shared: Mapping[str, Stateful]
    own: Mapping[str, Stateful]
    schedules: Sequence[Schedule]
    run: Run
    runtime: Runtime

    def gather(self, weights_only: bool) -> State:
        own = {name: part.state_dict() for name, part in self.own.items()}
        own["extras"] = {}
        call_hook(self.run, "on_checkpoint_save", own["extras"])
        own["callbacks"] = {name: state for name, each in self._named_callbacks() if (state := each.state_dict())}
        first, *others = (None if weights_only else _state_of(each.optimizer) for each in self.schedules)
        return {
            **self.facts,
            **{name: part.state_dict() for name, part in self.shared.items()},
            "optimizer": first,
            "other_optimizers": others,
            "schedulers": [each.scheduler and each.scheduler.state_dict() for each in self.schedules],
            "rates": [[group["lr"] for group in each.optimizer.param_groups] for each in self.schedules],
            "processes": self.runtime.gather(own),
        }

    def restore(self, state: State, changed: set[str]) -> None:
        """A part that the checkpoint lacks is newer than it, and starts afresh."""
        for name in self.shared.keys() & state.keys():
            part = self.shared[name]
            weights = part.weights if isinstance(part, WeightAverage) else None
            part.load_state_dict(state[name] if weights is None else self._each_read(state[name], weights))
        if changed & {"optimizer", "trained weights", "the step's weights"}:
            logger.warning("The optimizer starts afresh, since it or the weights that it trains have changed.")
        else:
            self._restore_schedules(state, changed)
        return_freed_memory()
        same_count = len(state["processes"]) == self.runtime.processes
        own = state["processes"][self.runtime.rank if same_count else 0]
        for name in self.own.keys() & own.keys():
            self.own[name].load_state_dict(own[name])
        callbacks = dict(self._named_callbacks())
        for name, saved in own["callbacks"].items():
            if name in callbacks:
                callbacks[name].load_state_dict(saved)
            else:
                logger.warning("The checkpoint holds the state of a callback %s, which this run does not have.", name)
        call_hook(self.run, "on_checkpoint_load", own.get("extras", {}))

    def _restore_schedules(self, state: State, changed: set[str]) -> None:
        keeps_schedulers = not changed & {
            "schedulers",
            "optimizer settings",
            "lr",
            "head_lr",
            "module_lr",
            "layer_decay",
        }
        if state["optimizer"] is None:
            logger.warning("This checkpoint holds weights only. The optimizer starts afresh, so the run is not exact.")
        optimizers = [state["optimizer"], *state.get("other_optimizers", ())]
        for index, (schedule, saved) in enumerate(zip(self.schedules, optimizers, strict=True)):
            scheduler = state["schedulers"][index] if keeps_schedulers and "schedulers" in state else None
            if saved is None and scheduler is not None:  # the schedule goes on all the same
                saved = schedule.optimizer.state_dict()
                for group, rate in zip(saved["param_groups"], state["rates"][index], strict=True):
                    group["lr"] = rate
            elif saved is not None:
                of_weights = self._each_read(saved["state"], dict(enumerate(_weights_of(schedule.optimizer))))
                saved = self._read(saved | {"state": of_weights})
            if saved is not None:
                schedule.restore(saved, scheduler, is_same=not changed & {"optimizer settings", "weight_decay"})

    def _each_read(self, saved: Mapping[Any, object], weights: Mapping[Any, Tensor]) -> State:
        return {key: self._read(value, weights.get(key)) for key, value in saved.items()}

    def _read(self, saved: Any, weight: Tensor | None = None) -> Any:
        """A tensor at a time, of which only what goes with this process's rows of `weight` is kept."""
        if isinstance(saved, Unread):
            tensor = self.runtime.tensor_from_main(saved.read)
            if weight is None or not tensor.dim():
                return tensor
            return (present.part(tensor, weight) if (present := sharding()) else tensor).to(weight.device)
        if isinstance(saved, dict):
            return {key: self._read(value, weight) for key, value in saved.items()}
        return type(saved)(self._read(each, weight) for each in saved) if isinstance(saved, list | tuple) else saved

    def _named_callbacks(self) -> list[tuple[str, Callback]]:
        seen: Counter[str] = Counter()
        named = []
        for callback in hooks_of(self.run).callbacks:
            name = type(callback).__name__
            named.append((f"{name} {seen[name] + 1}" if seen[name] else name, callback))
            seen[name] += 1
        return named


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _state_of(optimizer: Optimizer) -> State:
    """The same, sharded or not."""
    state, weights = optimizer.state_dict(), _weights_of(optimizer)
    if present := sharding():
        state["state"] = {
            place: {name: present.spread(each, weights[place]) for name, each in values.items()}
            for place, values in sorted(state["state"].items())
        }
    return state
