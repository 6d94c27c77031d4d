"""`metrics.jsonl`, with a line for each step and each evaluation, and `speed.jsonl`."""

import os
from pathlib import Path

from finetune.notices import logger
from finetune.run_files import METRICS, SPEED
from finetune.schema import Scores, State
from finetune.scores import strict_json
from finetune.storage import sealed
from finetune.training.callbacks import Callback, Run, hooks_of


class MetricsFile(Callback):
    """A checkpoint keeps the file's length. Resuming cuts it back to that, so that no step is there twice."""

    _name = METRICS

    def __init__(self) -> None:
        self._path: Path | None = None
        self._bytes = 0

    def on_train_start(self, run: Run) -> None:
        if not run.is_main:
            return
        self._path = run.output / self._name
        with sealed.write_errors(run.output):
            size = self._path.stat().st_size if self._path.exists() else 0
            if size < self._bytes:
                logger.warning("%s is shorter than at the checkpoint, so it will have a gap.", self._path)
                self._bytes = self._path.read_bytes().rfind(b"\n") + 1 if size else 0
            if size > self._bytes:
                os.truncate(self._path, self._bytes)

    def on_log(self, run: Run, record: Scores) -> None:
        if self._path is not None:
            with sealed.write_errors(run.output), self._path.open("ab") as file:
                self._bytes += file.write(strict_json(record).encode() + b"\n")

    def state_dict(self) -> State:
        if self._path is not None and self._path.exists():
            with sealed.write_errors(self._path.parent):
                sealed.sync(self._path)
        return {"bytes": self._bytes}

    def load_state_dict(self, state: State) -> None:
        self._bytes = state["bytes"]


class SpeedFile(MetricsFile):
    """What the clock decides is kept apart, so that two runs' `metrics.jsonl` can be compared byte for byte."""

    _name = SPEED

    def on_log(self, run: Run, record: Scores) -> None:
        if "loss_train" in record:
            speeds = {name: round(each, 3) for name, each in hooks_of(run).speeds.items()}
            super().on_log(run, {"step": record["step"]} | speeds)
