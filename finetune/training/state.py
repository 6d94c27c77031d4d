"""The parts of a run that change, gathered into a checkpoint's state and restored from it."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from finetune.errors import FinetuneError
from finetune.training.callbacks import Callback
from finetune.training.optimization import OPTIMIZER_OPTIONS
from finetune.training.runtime import Runtime

logger = logging.getLogger("finetune")

_FROM_SETTINGS = ("lr", "initial_lr", *OPTIMIZER_OPTIONS, "fused", "foreach", "capturable")


@dataclass
class RunState:
    """`shared` parts are alike on all processes; `own` ones and callbacks are kept for each process."""

    facts: Mapping[str, Any]
    shared: Mapping[str, Any]
    own: Mapping[str, Any]
    optimizer: Optimizer
    callbacks: Sequence[Callback]
    runtime: Runtime

    def gather(self, weights_only: bool) -> dict[str, Any]:
        own = {name: part.state_dict() for name, part in self.own.items()}
        own["callbacks"] = {name: state for name, each in self._named_callbacks() if (state := each.state_dict())}
        return {
            **self.facts,
            **{name: part.state_dict() for name, part in self.shared.items()},
            "optimizer": None if weights_only else self.optimizer.state_dict(),
            "processes": self.runtime.gather(own),
        }

    def restore(self, state: Mapping[str, Any], changed: set[str]) -> None:
        for name, part in self.shared.items():
            part.load_state_dict(state[name])
        if state["optimizer"] is None:
            logger.warning("This checkpoint holds weights only. The optimizer starts afresh, so the run is not exact.")
        elif changed & {"optimizer", "trained weights"}:
            logger.warning("The optimizer starts afresh, since it or the weights that it trains have changed.")
        else:
            self._restore_optimizer(state["optimizer"])
        same_count = len(state["processes"]) == self.runtime.processes
        own = state["processes"][self.runtime.rank if same_count else 0]
        for name, part in self.own.items():
            if name in own:  # a later release may have more parts
                part.load_state_dict(own[name])
        callbacks = dict(self._named_callbacks())
        for name, saved in own["callbacks"].items():
            if name in callbacks:
                callbacks[name].load_state_dict(saved)
            else:
                logger.warning("The checkpoint holds the state of a callback %s, which this run does not have.", name)

    def _restore_optimizer(self, state: dict[str, Any]) -> None:
        # torch takes the saved options over the present ones, which would undo a change that was allowed.
        for saved, present in zip(state["param_groups"], self.optimizer.param_groups, strict=False):
            saved.update({name: present[name] for name in _FROM_SETTINGS if name in present})
        try:
            self.optimizer.load_state_dict(state)
        except ValueError as error:
            raise FinetuneError(f"The optimizer does not fit the checkpoint: {error}. Build it as before.") from error

    def _named_callbacks(self) -> list[tuple[str, Callback]]:
        seen: Counter[str] = Counter()
        named = []
        for callback in self.callbacks:
            name = type(callback).__name__
            named.append((f"{name} {seen[name] + 1}" if seen[name] else name, callback))
            seen[name] += 1
        return named
