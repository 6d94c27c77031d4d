"""A progress bar in a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import TYPE_CHECKING

from finetune.notices import logger
from finetune.schema import Scores
from finetune.scores import format_scores
from finetune.settings.times import format_duration
from finetune.texts import printable
from finetune.tracking.logs import FILE_ONLY, PROGRESS
from finetune.training.callbacks import EveryStepCallback, Run, hooks_of

if TYPE_CHECKING:
    from rich.progress import Progress


_SECONDS_BETWEEN_LINES = 15
_RECENT_STEPS = 50


class Console(EveryStepCallback):
    def __init__(self, patience: int, shows_progress: bool, shows_best: bool = True, stage: str = "") -> None:
        self._stage = stage
        self._patience, self._shows_progress, self._shows_best = patience, shows_progress, shows_best
        self._bar: Progress | None = None

    def on_train_start(self, run: Run) -> None:
        self._losses: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._first_step = run.step
        self._started = self._evaluated = self._printed = time.monotonic()
        if self._shows_progress and run.is_main and sys.stderr.isatty() and run.step < run.total_steps:
            from rich import console, progress

            columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
            terminal = console.Console(stderr=True)
            self._bar = progress.Progress(*columns, console=terminal, refresh_per_second=4, redirect_stdout=False)
            self._task = self._bar.add_task("", total=run.total_steps, completed=run.step)
            self._bar.start()

    def on_epoch_start(self, run: Run) -> None:
        if run.step == self._first_step:  # fitting and scoring the start say nothing of the steps' speed
            self._started = time.monotonic()

    def on_log(self, run: Run, record: Scores) -> None:
        if "patience_used" in record:
            self._report_evaluation(record)
            return
        if record["loss_train"] is not None and not record.get("skipped"):
            self._losses.append(record["loss_train"])
        now, step = time.monotonic(), record["step"]
        speed = (run.step - self._first_step) / max(now - self._started, 1e-9)
        loss = f"{sum(self._losses) / len(self._losses):.4f}" if self._losses else "-"
        left = format_duration(max(run.total_steps - step, 0) / speed)
        line = f"step {step}/{run.total_steps}  epoch {record['epoch']}  loss {loss}  {speed:.2f} steps/s  {left} left"
        line = self._stage + line
        shown = (name for name in sorted(hooks_of(run).bar_names) if f"{name}_train" in record)
        line += "".join(f"  {name} {record[f'{name}_train']:.4g}" for name in shown)
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=printable(line))
        if now - self._printed >= _SECONDS_BETWEEN_LINES or step in (self._first_step + 1, run.total_steps):
            self._printed = now
            logger.info("%s", line, extra=PROGRESS if self._bar is None and self._shows_progress else FILE_ONLY)

    def on_train_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _report_evaluation(self, record: Scores) -> None:
        now = time.monotonic()
        names = (name for name in record if name.endswith("_dev"))
        scores = {name.removeprefix("eval_").removesuffix("_dev"): record[name] for name in names}
        name, best = next((name, value) for name, value in record.items() if name.startswith("best_score_for_"))
        standing = f" | best {name.removeprefix('best_score_for_')} {'none yet' if best is None else f'{best:.4f}'}"
        standing += f" | patience used {record['patience_used']}" + f"/{self._patience}" * bool(self._patience)
        logger.info(
            "Dev after step %d, epoch %d: %s%s | took %s",
            *(record["step"], record["epoch"], format_scores(scores), standing * self._shows_best),
            format_duration(now - self._evaluated),
        )
        self._evaluated = now
