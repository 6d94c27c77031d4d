"""Reasons to pause: signals and the clock."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from finetune.runtime.ranks import is_main_process
from finetune.runtime.signals import excusing_ended_children, handling_pause_signals
from finetune.settings.options import TrainingSettings
from finetune.settings.times import parse_deadline, parse_duration

_ECHO_SECONDS = 0.2  # a launcher passes on a Ctrl-C that the terminal has already sent to its children


class Interruption:
    def __init__(self, settings: TrainingSettings, launched_at: float) -> None:
        deadlines = [float("inf")]
        if settings.time_limit is not None:
            deadlines.append(launched_at + parse_duration(settings.time_limit))
        if settings.until is not None:
            deadlines.append(parse_deadline(settings.until))
        self.deadline = min(deadlines)
        self._signal: str | None = None
        self._first_interrupt: float | None = None
        self._longest_step = 0.0
        self._save_seconds = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        with handling_pause_signals(self._handle), excusing_ended_children(self.was_signalled):
            yield

    def note_step(self, seconds: float) -> None:
        self._longest_step = max(seconds, 0.9 * self._longest_step)  # a slow warm-up step fades

    def note_save(self, seconds: float) -> None:
        """How long a checkpoint took, or before the first one is expected to take."""
        self._save_seconds = seconds

    def was_signalled(self) -> bool:
        return self._signal is not None

    def is_due(self) -> bool:
        """Whether to pause now, which for a deadline is while there is time for twice a step and a checkpoint."""
        return self.was_signalled() or time.time() + 2 * (self._longest_step + self._save_seconds) >= self.deadline

    @property
    def reason(self) -> str:
        if self._signal:
            return f"on {self._signal}"
        return "for the time limit" if self.is_due() else "on request"

    def _handle(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._first_interrupt is None:
                self._first_interrupt = time.monotonic()
                if is_main_process():  # not through logging, whose lock the interrupted code may hold
                    os.write(2, b"\nFinishing the step and saving. Press Ctrl-C again to stop at once.\n")
            elif time.monotonic() - self._first_interrupt > _ECHO_SECONDS:
                raise KeyboardInterrupt
        self._signal = signal.Signals(number).name
