"""When a checkpoint is due, and taking it."""

import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from finetune.settings.options import TrainingSettings
from finetune.settings.times import parse_duration
from finetune.storage.store import Store
from finetune.training.interruption import Interruption
from finetune.training.progress import Progress
from finetune.training.selection import Selection
from finetune.training.sharded import sharding
from finetune.training.state import RunState

_USUAL_SECONDS_BETWEEN = 300
_MOST_SHARE_OF_THE_RUN = 0.02


@dataclass
class Checkpointer:
    settings: TrainingSettings
    state: RunState
    progress: Progress
    selection: Selection
    store: Store
    interruption: Interruption
    _taken_at: float = field(default_factory=lambda: time.monotonic())
    _seconds_to_take: float = 0.0

    def is_due(self) -> bool:
        settings, progress = self.settings, self.progress
        if settings.checkpoint_steps or settings.checkpoint_epochs:
            by_steps = settings.checkpoint_steps and progress.step % settings.checkpoint_steps == 0
            ended = settings.checkpoint_epochs and progress.ended_epoch
            return bool(by_steps or (ended and progress.position.epoch % (settings.checkpoint_epochs or 1) == 0))
        usual = max(_USUAL_SECONDS_BETWEEN, self._seconds_to_take / _MOST_SHARE_OF_THE_RUN)
        interval = usual if settings.checkpoint_every is None else parse_duration(settings.checkpoint_every)
        return time.monotonic() - self._taken_at >= interval

    def take(self, is_finished: bool) -> Path:
        began = time.monotonic()
        with present.offering() if (present := sharding()) else nullcontext():
            state, best = self.state.gather(self.settings.weights_only), self.selection.saved_folder
            path = self.store.save_checkpoint(
                self.progress.step, self.state.run.model, state | {"finished": is_finished}, best
            )
        self._taken_at = time.monotonic()
        self._seconds_to_take = self._taken_at - began
        self.interruption.note_save(self._seconds_to_take)
        return path
