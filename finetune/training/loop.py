"""The training loop."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.data.sources import report_truncation
from finetune.data.windows import Window, Windows
from finetune.errors import Paused
from finetune.settings import TrainingSettings
from finetune.times import parse_duration
from finetune.training.callbacks import Callback, Run
from finetune.training.guard import Guard
from finetune.training.interruption import Interruption
from finetune.training.progress import Progress
from finetune.training.run_folder import SCORES
from finetune.training.runtime import Runtime
from finetune.training.scoring import Scorer, Scores, numbers_of
from finetune.training.selection import Selection
from finetune.training.state import RunState
from finetune.training.step import Step
from finetune.training.store import Store
from heads.storage import write_json

logger = logging.getLogger("finetune")

_SECONDS_BETWEEN_CHECKPOINTS = 300
_SHARE_FOR_CHECKPOINTS = 0.02


@dataclass
class Loop:
    run: Run
    settings: TrainingSettings
    windows: Windows
    step: Step
    guard: Guard
    scorer: Scorer | None
    selection: Selection
    progress: Progress
    state: RunState
    store: Store
    runtime: Runtime
    interruption: Interruption
    callbacks: Sequence[Callback]
    how_to_continue: str

    def __post_init__(self) -> None:
        self._checkpointed_at, self._seconds_to_save = time.monotonic(), 0.0
        self._truncated = self._seen = 0

    def train(self) -> None:
        """Train to the end and load the best model, or raise `Paused`."""
        self._show_progress()
        try:
            self._call("on_train_start")
            if self._is_evaluation_due():  # the last launch paused before it
                self._between_steps(owes_evaluation=True)
            if not self.is_finished():
                with closing(self.windows.starting_at(self.progress.step, self.settings.workers)) as windows:
                    for window in windows:
                        self._take_step(window)
                        self._between_steps()
                        if self.is_finished():
                            break
            if self._lacks_final_model():
                self._between_steps()
            assert self.selection.saved_folder is not None
            self.store.load_best(self.run.model, self.selection.saved_folder)
        finally:
            self.run.model.eval()
            self._call("on_train_end")

    def is_finished(self) -> bool:
        return self._is_at_end() or self.selection.is_exhausted

    def checkpoint(self) -> Path:
        began = time.monotonic()
        self._read_outcomes()
        state = self.state.gather(self.settings.weights_only) | {"finished": self.is_finished()}
        path = self.store.save_checkpoint(self.progress.step, self.run.model, state, self.selection.saved_folder)
        self._checkpointed_at = time.monotonic()
        self._seconds_to_save = self._checkpointed_at - began
        self.interruption.note_save(self._seconds_to_save)
        return path

    def _take_step(self, window: Window) -> None:
        began = time.monotonic()
        should_read = self.guard.add(self.step.run(window))
        self.progress.advance(window)
        self._show_progress()
        if should_read:
            self._read_outcomes()
        self._count_truncated(window)
        self._call("on_step_end")
        self.interruption.note_step(time.monotonic() - began)

    def _between_steps(self, owes_evaluation: bool = False) -> None:
        """Evaluate, save and pause as due. This is the only moment at which a checkpoint is taken."""
        pause, save = self._agree_on_pause_and_save()
        # A signal cannot wait for an evaluation. One that is owed comes before the clock, or a short limit would stall.
        is_urgent = self.interruption.was_signalled if owes_evaluation else self.interruption.is_due
        if self._is_evaluation_due():
            self._evaluate(is_urgent)
            pause, save = self._agree_on_pause_and_save()
        is_done = self.is_finished() and not self._is_evaluation_due()
        if is_done:
            self._save_last_if_needed()
        if is_done or pause or (save and not owes_evaluation):
            path = self.checkpoint()
            if pause and not is_done:
                raise Paused(
                    f"Paused {self.interruption.reason} after step {self.progress.step} of {self.run.total_steps}, "
                    f"with the checkpoint {path}. {self.how_to_continue}"
                )

    def _evaluate(self, is_urgent: Callable[[], bool]) -> None:
        assert self.scorer is not None
        self._read_outcomes()
        scores = self.scorer.score(self.run, is_urgent)
        if scores is None:
            return
        selection, step = self.selection, self.progress.step
        self.progress.evaluated_step = step
        if selection.consider(scores, step) or self.settings.keep == "last":
            self._save_model(scores)
        names = {name: "loss_dev" if name == "loss" else f"eval_{name}_dev" for name in numbers_of(scores)}
        record = {"step": step, "epoch": self.progress.epoch + 1} | {names[name]: scores[name] for name in names}
        record |= {f"best_score_for_{selection.metric}": selection.best_score, "patience_used": selection.misses}
        self._call("on_log", record)
        self._call("on_evaluation_end", scores)
        if selection.is_exhausted:
            logger.info("Stopping early: %d evaluations brought no better %s.", selection.misses, selection.metric)

    def _lacks_final_model(self) -> bool:
        if self.scorer is None:
            return self.selection.saved_step != self.progress.step
        return self.selection.saved_folder is None

    def _save_last_if_needed(self) -> None:
        if self._lacks_final_model():
            if self.scorer is not None:
                logger.warning("No evaluation gave a finite %s, so the last model is kept.", self.selection.metric)
            self._save_model({})

    def _save_model(self, scores: Scores) -> None:
        def fill(folder: Path) -> None:
            self.run.model.save(folder)
            write_json(folder / SCORES, {"step": self.progress.step, "scores": scores})
            self._call("on_model_save", folder, scores)

        selection = self.selection
        selection.saved_folder = self.store.save_best(self.progress.step, fill)
        selection.saved_step, selection.saved_scores = self.progress.step, scores

    def _is_at_end(self) -> bool:
        epochs, max_steps = self.settings.epochs, self.settings.max_steps
        by_epochs = epochs is not None and self.progress.position.epoch >= epochs
        return by_epochs or (max_steps is not None and self.progress.step >= max_steps)

    def _is_evaluation_due(self) -> bool:
        progress, every = self.progress, self.settings.eval_steps
        if self.scorer is None or progress.evaluated_step == progress.step:
            return False
        return self._is_at_end() or (
            progress.ended_epoch if every is None else every > 0 and progress.step % every == 0
        )

    def _agree_on_pause_and_save(self) -> tuple[bool, bool]:
        """A signal or a clock on any process decides for all."""
        settings, progress = self.settings, self.progress
        if settings.checkpoint_steps or settings.checkpoint_epochs:
            save = bool(settings.checkpoint_steps and progress.step % settings.checkpoint_steps == 0)
            if settings.checkpoint_epochs and progress.ended_epoch:
                save |= progress.position.epoch % settings.checkpoint_epochs == 0
        else:
            usual = max(_SECONDS_BETWEEN_CHECKPOINTS, self._seconds_to_save / _SHARE_FOR_CHECKPOINTS)
            interval = usual if settings.checkpoint_every is None else parse_duration(settings.checkpoint_every)
            save = time.monotonic() - self._checkpointed_at >= interval
        pauses, saves = self.runtime.sum([self.run._wants_pause or self.interruption.is_due(), save])
        return pauses > 0, saves > 0

    def _read_outcomes(self) -> None:
        for record in self.guard.read():
            self._call("on_log", record)

    def _count_truncated(self, window: Window) -> None:
        """Data that is encoded as it is drawn can only be reported after its first pass."""
        if window.epoch == 0 and not self.windows.source.is_encoded:
            self._truncated += window.truncated
            self._seen += sum(batch.size for batch in window.micro_batches)
            if self.progress.ended_epoch or self._is_at_end():
                truncated, seen = self.runtime.sum([self._truncated, self._seen])
                report_truncation(int(truncated), int(seen), "training")

    def _show_progress(self) -> None:
        run, progress = self.run, self.progress
        run.step, run.epoch, run.step_in_epoch = progress.step, progress.epoch, progress.step_in_epoch

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self.run, *arguments)
