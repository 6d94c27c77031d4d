"""How far a run has come, and what is due there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from finetune.data.order import Position
from finetune.data.windows import Window


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0  # of the latest step
    step_in_epoch: int = 0
    position: Position = field(default_factory=Position)
    evaluated_step: int = 0

    @property
    def ended_epoch(self) -> bool:
        return self.position.epoch > self.epoch

    def advance(self, window: Window) -> None:
        self.step_in_epoch = self.step_in_epoch + 1 if window.epoch == self.epoch else 1
        self.step, self.epoch, self.position = window.step + 1, window.epoch, window.after

    def total_steps(self, epochs: int | None, max_steps: int | None, length: int | None, step_size: int) -> int:
        """Counted from here, so that it stays right when a run goes on with other data or another batch size."""
        if epochs is None or length is None:
            assert max_steps is not None
            return max_steps
        in_this_epoch = -(-max(length - self.position.taken, 0) // step_size)
        in_later_epochs = (epochs - self.position.epoch - 1) * -(-length // step_size)
        total = self.step + max(in_this_epoch + in_later_epochs, 0)
        return total if max_steps is None else min(total, max_steps)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"position": vars(self.position)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, position=Position(**state["position"]))
