"""The training loop."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from finetune.data.windows import Window, Windows
from finetune.errors import Paused
from finetune.runtime.processes import Runtime
from finetune.runtime.randomness import seed_all
from finetune.settings.options import TrainingSettings
from finetune.training.callbacks import Run, call_hook, hooks_of
from finetune.training.checkpointer import Checkpointer
from finetune.training.evaluation import Judge
from finetune.training.interruption import Interruption
from finetune.training.optim.step_runner import Stepper
from finetune.training.profile import Profile
from finetune.training.progress import Progress
from finetune.training.reporting import Reporter

_REQUESTS = ("pause", "checkpoint", "evaluation", "end_epoch", "end_run")


@dataclass
class Loop:
    run: Run
    settings: TrainingSettings
    windows: Windows
    stepper: Stepper
    reporter: Reporter
    judge: Judge
    checkpointer: Checkpointer
    progress: Progress
    runtime: Runtime
    interruption: Interruption
    profile: Profile
    how_to_continue: str

    def train(self) -> None:
        """Train to the end and load the best model, or raise `Paused`."""
        self.judge.hold({})
        self.profile.start()
        self.reporter.start()
        try:
            call_hook(self.run, "on_train_start")
            if self._owes_evaluation():  # before the first step, or the last launch paused before it
                self._between_steps(self._heed_requests(), is_owed=True)
            with closing(self.windows.starting_at(self.progress.step, self.settings.workers)) as windows:
                while not self.is_finished():
                    with self.profile("data"):
                        window = next(windows)
                    self._between_steps(self._take_step(window))
            if self.judge.lacks_final_model():
                self._between_steps(self._heed_requests())
            self.judge.load_best()
        finally:
            self.run.model.eval()
            call_hook(self.run, "on_train_end")
            self.profile.report()

    def is_finished(self) -> bool:
        return self.progress.is_at_end(self.settings) or self.judge.stops_early

    @property
    def has_stopped_early(self) -> bool:
        return (self.judge.stops_early or self.progress.was_ended) and self.progress.step < self.run.total_steps

    def checkpoint(self) -> Path:
        self.reporter.flush()
        with self.profile("saving"):
            path = self.checkpointer.take(self.is_finished())
        self.reporter.restart_speed()
        return path

    def _take_step(self, window: Window) -> set[str]:
        """Returns the requests that hold after it."""
        run, progress, began = self.run, self.progress, time.monotonic()
        seed_all(self.runtime.device, self.settings.seed, "hooks", window.step, self.runtime.rank)
        if progress.step == 0 or progress.ended_epoch:
            run.epoch, run.step_in_epoch, run.steps_per_epoch = window.epoch, 0, self.windows.steps_in(window.epoch)
            call_hook(run, "on_epoch_start")
        outcome = self.stepper.take(window)
        progress.advance(window)
        run.step, run.step_in_epoch = progress.step, progress.step_in_epoch
        call_hook(run, "on_step_end")
        if progress.ended_epoch:
            self._end_epoch()
        if self.runtime.processes == 1:  # several vote once, since each vote is an exchange
            self._heed_requests()
        self.reporter.add(outcome)
        self.interruption.note_step(time.monotonic() - began)
        requests = self._heed_requests()
        self.windows.count_truncated(window, progress.ended_epoch or self.is_finished(), self.runtime.sum)
        return requests

    def _end_epoch(self) -> None:
        for schedule in self.stepper.schedules:
            schedule.after("epoch")
        call_hook(self.run, "on_epoch_end")

    def _between_steps(self, requests: set[str], is_owed: bool = False) -> None:
        """Evaluate, save and pause as due. This is the only moment at which a checkpoint is taken."""
        if self._owes_evaluation():
            self.reporter.flush(with_latest=True)
            # A signal cannot wait for an evaluation. An owed one comes before the clock, or a short limit would stall.
            self.judge.evaluate(self.interruption.was_signalled if is_owed else self.interruption.is_due)
            self.reporter.restart_speed()
            requests = self._heed_requests()
        hooks_of(self.run).requests.clear()
        is_done = self.is_finished() and not self._owes_evaluation()
        if is_done:
            self.reporter.flush(with_latest=True)
            self.judge.conclude()
        if is_done or "pause" in requests or ("checkpoint" in requests and not is_owed):
            path = self.checkpoint()
            if "pause" in requests and not is_done:
                raise Paused(
                    f"Paused {self.interruption.reason} after step {self.progress.step} of {self.run.total_steps}, "
                    f"with the checkpoint {path}. {self.how_to_continue}"
                )

    def _owes_evaluation(self) -> bool:
        return self.judge.is_due(self.progress.is_at_end(self.settings))

    def _heed_requests(self) -> set[str]:
        """A callback, a signal or a clock on any process decides for all."""
        own = hooks_of(self.run).requests | {"pause"} if self.interruption.is_due() else hooks_of(self.run).requests
        own = own | {"checkpoint"} if self.checkpointer.is_due() else own
        votes = self.runtime.sum([name in own for name in _REQUESTS])
        agreed = {name for name, count in zip(_REQUESTS, votes, strict=True) if count}
        self.progress.note(agreed)
        if "end_epoch" in agreed and self.progress.step and not self.progress.ended_epoch:
            self.progress.position = self.windows.skip_rest_of(self.progress.epoch)
            self._end_epoch()
            return self._heed_requests()  # those hooks may have more
        return agreed
