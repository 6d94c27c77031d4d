"""The record of each step, and the totals and speeds that go with it."""

import time

import torch

from finetune.runtime.processes import Runtime
from finetune.schema import Scores, State
from finetune.training.callbacks import EveryStepCallback, Run, hooks_of
from finetune.training.guard import Guard
from finetune.training.optim.step_runner import Outcome


class Reporter:
    """A record holds only what is the same in every repeat of the run. Clock and memory go in the hooks' `speeds`."""

    def __init__(self, run: Run, guard: Guard, runtime: Runtime, log_steps: int) -> None:
        self._run, self.guard, self._runtime, self._log_steps = run, guard, runtime, log_steps
        self._totals = {"examples": 0, "tokens": 0}
        self._earlier_seconds = 0.0
        self._held_back: Scores | None = None
        self.start()

    def start(self) -> None:
        self._started = time.monotonic()
        self.restart_speed()

    def restart_speed(self) -> None:
        """After an evaluation or a checkpoint, which are no part of a step's time."""
        self._read_at, self._totals_at_read = time.monotonic(), dict(self._totals)

    def add(self, outcome: Outcome) -> None:
        self._totals = {
            name: total + count for (name, total), count in zip(self._totals.items(), outcome.counts, strict=True)
        }
        outcome.extras |= hooks_of(self._run).take_logged() | {
            f"{name}_total": total for name, total in self._totals.items() if total
        }
        if self.guard.add(outcome):
            self.flush(is_routine=True)

    def flush(self, with_latest: bool = False, is_routine: bool = False) -> None:
        """`with_latest` records the latest step whatever the interval, as before an evaluation and at the end."""
        callbacks = hooks_of(self._run).callbacks
        for number, record in enumerate(self.guard.read(is_routine)):
            if not number:
                self._measure()
            is_due = record["step"] % self._log_steps == 0 or "skipped" in record
            self._held_back = None if is_due else record
            for callback in callbacks:
                if is_due or isinstance(callback, EveryStepCallback):
                    callback.on_log(self._run, record)
        if with_latest and self._held_back is not None:
            record, self._held_back = self._held_back, None
            for callback in callbacks:
                if not isinstance(callback, EveryStepCallback):
                    callback.on_log(self._run, record)

    def state_dict(self) -> State:
        return self._totals | {"seconds": self._seconds()}

    def load_state_dict(self, state: State) -> None:
        self._totals, self._earlier_seconds = {name: state[name] for name in self._totals}, state["seconds"]

    def _seconds(self) -> float:
        return self._earlier_seconds + time.monotonic() - self._started

    def _measure(self) -> None:
        seconds, device = max(time.monotonic() - self._read_at, 1e-9), self._runtime.device
        done = {name: total - self._totals_at_read[name] for name, total in self._totals.items() if total}
        speeds = {f"{name}_per_second": count / seconds for name, count in done.items()}
        memory = {"device_memory_gib": torch.cuda.max_memory_allocated(device) / 2**30} if device.type == "cuda" else {}
        hooks_of(self._run).speeds = speeds | {"seconds_total": self._seconds()} | memory
        self.restart_speed()
