"""Hooks into a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.model.sequential import Model


@dataclass
class Run:
    """What a callback sees. Read its fields; do not set them."""

    model: Model
    output: Path
    is_main: bool
    total_steps: int
    steps_per_epoch: int | None  # None for a stream of unknown length
    step: int = 0  # optimizer steps so far, skipped ones too
    epoch: int = 0  # of the latest step, from 0
    step_in_epoch: int = 0
    _wants_pause: bool = False

    def request_pause(self) -> None:
        """Take a checkpoint after this step and raise `Paused`, on every process."""
        self._wants_pause = True


class Callback:
    """Override what you need. Hooks run on every process, in list order; `run.is_main` tells which one this is."""

    def on_train_start(self, run: Run) -> None:
        """At the start of each launch, after the state of a checkpoint has been restored."""

    def on_step_end(self, run: Run) -> None:
        """After each optimizer step."""

    def on_log(self, run: Run, record: Mapping[str, Any]) -> None:
        """With each line of `metrics.jsonl`. On a GPU, steps are reported some steps late."""

    def on_evaluation_end(self, run: Run, scores: Mapping[str, Any]) -> None:
        """After each evaluation, with all that the evaluator returned."""

    def on_model_save(self, run: Run, folder: Path, scores: Mapping[str, Any]) -> None:
        """On the main process, while the best model is written. Files put in `folder` are kept with it."""

    def on_train_end(self, run: Run) -> None:
        """At the end of each launch, also after a pause or an error."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: numbers, strings, tensors and arrays, in lists and dictionaries."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
