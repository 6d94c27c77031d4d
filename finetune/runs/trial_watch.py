"""Follows one trial of a search."""

import math
from collections.abc import Callable

from finetune.schema import Scores, State
from finetune.scoring.intervals import RESAMPLES_TO_COMPARE
from finetune.training.callbacks import Callback, Run
from finetune.training.loop import Loop


class TrialWatch(Callback):
    """Ends a trial that cannot win, and keeps what the search needs to know of it."""

    def __init__(self, is_hopeless: Callable[[list[list[float]]], bool], to_beat: float | None) -> None:
        self._is_hopeless, self._to_beat = is_hopeless, to_beat
        self.found: State = {"curve": [], "ending": "finished", "resampled": None}

    def follow(self, loop: Loop) -> None:
        self._loop = loop
        assert loop.judge.scorer is not None
        loop.judge.scorer.resample_at_least(RESAMPLES_TO_COMPARE)

    def on_evaluation_end(self, run: Run, scores: Scores) -> None:
        selection, scorer = self._loop.judge.selection, self._loop.judge.scorer
        if selection.saved_step == run.step and scorer is not None:
            self.found["resampled"] = scorer.resampled and scorer.resampled._asdict()
        if not math.isfinite(score := selection.deciding_score(scores)):
            return
        self.found["curve"].append([run.progress, score])
        if self._loop.progress.is_about_to_join:  # this is its final score, and only a winner needs the rest
            if self._to_beat is not None and (score if selection.prefers_greater else -score) <= self._to_beat:
                self._end(run, "outscored")
        elif run.step and not self._loop.is_finished() and self._is_hopeless(self.found["curve"]):
            self._end(run, "pruned")

    def state_dict(self) -> State:
        return self.found

    def load_state_dict(self, state: State) -> None:
        self.found = state

    def _end(self, run: Run, ending: str) -> None:
        self.found["ending"] = ending
        run.end_run()
