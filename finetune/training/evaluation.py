"""When to evaluate, and saving the model that is kept."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from finetune.data.order import Source
from finetune.model.collation import map_tensors
from finetune.model.comparing import Fingerprints, fingerprints
from finetune.model.sequential import HEAD_NAME
from finetune.notices import logger
from finetune.objective import Objective
from finetune.run_files import BEST_POINTER, SCORES, SavedScores, calibrations_in
from finetune.runtime.precision import Precision
from finetune.schema import Calibration, Example, Scores
from finetune.scores import as_number, numbers_of
from finetune.scoring.judging import Scorer
from finetune.settings.options import TrainingSettings
from finetune.storage.store import Store
from finetune.training.callbacks import Run, call_hook, hooks_of
from finetune.training.optim.averaging import WeightAverage
from finetune.training.optim.optimization import Schedule
from finetune.training.profile import Profile
from finetune.training.progress import Progress
from finetune.training.save_check import SaveCheck
from finetune.training.selection import Latest, Selection
from finetune.training.step_weights import StepWeights
from heads.storage import write_json


class Calibrator(Protocol):
    """Of one head. Only saved models hold a calibration, since the one in training keeps changing."""

    def fitted(
        self, objective: Objective, earlier: Calibration | None, step: int | None, seen: Callable[[], list[Example]]
    ) -> Calibration | None: ...

    def hold(self, calibration: Calibration | None) -> None: ...


@dataclass
class Judge:
    run: Run
    settings: TrainingSettings
    scorer: Scorer | None
    selection: Selection
    progress: Progress
    schedules: Sequence[Schedule]
    average: WeightAverage
    step_weights: StepWeights
    objective: Objective
    precision: Precision
    store: Store
    check: SaveCheck
    profile: Profile
    calibrators: Mapping[str, Calibrator]  # by the heads' names
    source: Source

    @property
    def stops_early(self) -> bool:
        is_exhausted = self.selection.is_exhausted and self.progress.position.epoch >= self.settings.min_epochs
        return is_exhausted or self._is_spoilt

    @property
    def _is_spoilt(self) -> bool:
        """It is clearly worse than the start, as the held-out rows join or at the end."""
        progress = self.progress
        is_decisive = progress.is_about_to_join or progress.has_joined
        return is_decisive and progress.evaluated_step == progress.step and self.selection.misses > 0

    @property
    def _fits_a_head(self) -> bool:
        has_weights = any(True for _ in self.run.model.head.parameters())
        return self.objective.settles and has_weights and not self.objective.can_join

    @property
    def _can_score(self) -> bool:
        return self.scorer is not None and not self.progress.has_joined

    def is_due(self, is_at_end: bool) -> bool:
        progress, steps, epochs = self.progress, self.settings.eval_steps, self.settings.eval_epochs
        if progress.evaluated_step == progress.step:
            return False
        if not self._can_score:
            return self.objective.settles and (is_at_end or not progress.step)
        if is_at_end or self.stops_early or progress.wants_evaluation or progress.is_about_to_join or not progress.step:
            return True
        if epochs is None:
            return progress.ended_epoch if steps is None else steps > 0 and progress.step % steps == 0
        if progress.ended_epoch:
            return progress.position.epoch % math.ceil(epochs) == 0
        part = epochs * (self.run.steps_per_epoch or 0)  # in steps
        return epochs < 1 and (progress.step_in_epoch + 1e-6) // part > (progress.step_in_epoch - 1 + 1e-6) // part

    def evaluate(self, is_urgent: Callable[[], bool]) -> None:
        """An evaluation that `is_urgent` cuts short stays due."""
        run, selection, progress = self.run, self.selection, self.progress
        with self.profile("evaluation"), self.average.in_model():
            with self.precision.autocast():
                if not self.objective.settle(not progress.step, progress.has_joined, is_urgent):
                    return
            if self.scorer is not None and progress.has_joined and isinstance(selection, Latest):
                if (unreported := self.scorer.trial(self.scorer.sizes[0], is_urgent)) is None:
                    return
                selection.compare_with_start(unreported, are_learnt=True)
            if self.scorer is None or progress.has_joined:
                progress.evaluated_step = progress.step
                return
            call_hook(run, "on_evaluation_start")
            if (scores := self.scorer.score(is_urgent)) is None:
                return
            progress.evaluated_step, progress.wants_evaluation = progress.step, False
            score = selection.deciding_score(scores)
            is_best = selection.consider(scores, progress.step)
            if is_best if self.settings.keep == "best" else progress.step:
                self._save_model(scores, progress.step, is_scored=True)
            for schedule in self.schedules if progress.step else ():
                schedule.after_evaluation(score)
            names = {name: "loss_dev" if name == "loss" else f"eval_{name}_dev" for name in numbers_of(scores)}
            record = {"step": progress.step, "epoch": progress.epoch + 1} | {
                names[name]: scores[name] for name in names
            }
            record |= {f"best_score_for_{selection.metric}": selection.best_score, "patience_used": selection.misses}
            if self.scorer.samples:
                run.log_table("predictions", self.scorer.samples)
            call_hook(run, "on_evaluation_end", scores)
            logged = {
                name: as_number(value) for name, value in hooks_of(run).take_logged().items() if name not in record
            }
            call_hook(run, "on_log", record | logged)
            if progress.is_about_to_join and not self._is_spoilt:
                logger.info(
                    "These scores are from the %d held-out examples, which the model had not seen. They now join the "
                    "training, and give no further score.",
                    self.scorer.sizes[0],
                )

    def lacks_final_model(self) -> bool:
        if not self._can_score:
            return self.selection.saved_step != self.progress.step and not self._is_spoilt
        return self.selection.saved_folder is None

    def conclude(self) -> None:
        selection = self.selection
        if self._is_spoilt:
            self._go_back()
            return
        if self.stops_early:
            logger.info("Stopping early: %d evaluations brought no better %s.", selection.misses, selection.metric)
        if selection.best_step == 0 and self._fits_a_head and self.settings.keep == "best":
            logger.warning(
                "Training did not improve on the start, the pretrained model with a fitted head, so that is kept."
            )
        elif selection.best_step == 0:
            kept = "That model is kept" if self.settings.keep == "best" else "The last model is kept all the same"
            logger.warning(
                "Training made the model worse: no evaluation reached the %s of %.4g that it had at the start. %s. "
                "Check the data, or lower --lr (lr=).",
                *(selection.metric, selection.best_score, kept),
            )
        if self.lacks_final_model():
            if self._can_score:
                logger.warning("No evaluation gave a finite %s, so the last model is kept.", selection.metric)
            if self.progress.has_joined and selection.scored_step is None:
                selection.scored_step = selection.saved_step
            with self.average.in_model():
                self._save_model(selection.saved_scores if self.progress.has_joined else {}, self.progress.step)

    def _go_back(self) -> None:
        """To the last model that was sound, with a head that is fitted on every row."""
        selection = self.selection
        assert selection.saved_folder is not None and selection.saved_step is not None
        logger.warning(
            "Training made the model worse: its %s or its loss is far worse than at the start. It ends here, with the "
            "model of step %d%s. Check the data, or train anew with a lower --lr (lr=).",
            *(selection.metric, selection.saved_step, " and a head that is fitted on every row" * self._fits_a_head),
        )
        self.store.load_best(self.run.model, selection.saved_folder)
        with self.precision.autocast():
            self.objective.settle(is_start=True, is_whole=True, should_stop=bool)
        selection.scored_step = selection.scored_step or selection.saved_step
        self._save_model(selection.saved_scores, selection.saved_step)

    def load_best(self) -> None:
        selection = self.selection
        assert selection.saved_folder is not None
        folder = (self.run.output / BEST_POINTER).with_name(selection.saved_folder)
        with self.profile("saving"), self.check.confirming(selection.saved_fingerprints, folder):
            self.store.load_best(self.run.model, selection.saved_folder)
        self.step_weights.load_state_dict(selection.saved_step_weights)
        self.hold(self.store.on_main(self._saved_calibrations))

    def hold(self, calibrations: Mapping[str, Calibration | None]) -> None:
        for name, calibrator in self.calibrators.items():
            calibrator.hold(calibrations.get(name))

    def _saved_calibrations(self) -> dict[str, Calibration]:
        name = self.selection.saved_folder
        return calibrations_in((self.run.output / BEST_POINTER).with_name(name)) if name else {}

    @contextmanager
    def _calibrated(self, is_scored: bool) -> Iterator[None]:
        step, has_joined = self.progress.step if is_scored else None, self.progress.has_joined
        earlier = self._saved_calibrations() if is_scored or has_joined or self._is_spoilt else {}

        def seen(name: str) -> list[Example]:
            return [each for each in self.source.sample(has_joined or not is_scored) if each.get(HEAD_NAME, "") == name]

        with self.precision.autocast():
            found = {
                name: each.fitted(self.objective, earlier.get(name), step, partial(seen, name))
                for name, each in self.calibrators.items()
            }
        self.hold(found)
        try:
            if is_scored and self.scorer is not None and any(found.values()):
                self.scorer.pick()  # with the confidence that the saved model gives
            yield
        finally:
            self.hold({})

    def _save_model(self, scores: Scores, step: int, is_scored: bool = False) -> None:
        scored: Fingerprints = {}
        told = SavedScores(step=step, scores=scores)
        if self.selection.scored_step is not None:
            told["scored_step"] = self.selection.scored_step

        def fill(folder: Path) -> None:
            with self._calibrated(is_scored):
                scored.update(fingerprints(self.run.model))
                self.run.model.save(folder)
                write_json(folder / SCORES, told)
                call_hook(self.run, "on_model_save", folder, scores)

        with self.profile("saving"):
            self.selection.saved_folder = self.store.save_best(step, fill)
        self.selection.saved_step, self.selection.saved_scores = step, scores
        self.selection.saved_fingerprints = scored
        self.selection.saved_step_weights = map_tensors(self.step_weights.state_dict(), torch.clone)
