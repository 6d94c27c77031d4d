"""How each head of a model that a run saves gets its calibration."""

from collections.abc import Callable
from dataclasses import dataclass

from finetune.notices import logger
from finetune.objective import Objective
from finetune.schema import Calibration, Example, Scored
from finetune.scoring.calibration import FEWEST_ROWS, MOST_HELD_OUT, most_novelty
from finetune.scoring.scorers import DevScorer
from finetune.tasks.codec import CalibratedCodec
from finetune.tasks.model import TaskModel
from finetune.texts import spread


@dataclass
class HeadCalibrator:
    task: TaskModel
    has_own_collator: bool
    scorer: DevScorer | None = None
    given: Calibration | None = None  # by folds, which have more rows to go by

    def fitted(
        self, objective: Objective, earlier: Calibration | None, step: int | None, seen: Callable[[], list[Example]]
    ) -> Calibration | None:
        """`step` is None for a model that has no dev scores of its own, which keeps the `earlier` findings."""
        scored = self.scorer.scored if self.scorer and step is not None and not self.given else None
        found = self.given or (earlier if step is None else scored and self._measured(scored, objective, earlier, step))
        if not found or self.has_own_collator or not (centres := self.task.centres(seen)):
            return found or None
        if scored and scored.examples:
            novelties = self.task.novelties(spread(scored.examples, MOST_HELD_OUT), centres)
            found = found | {"most_novelty": most_novelty(novelties)}
        return found | {"centres": centres} if "most_novelty" in found else found

    def hold(self, calibration: Calibration | None) -> None:
        self.task.model.metadata.pop("calibration", None)
        if calibration is not None:
            self.task.model.metadata["calibration"] = calibration

    def tell(self, name: str, is_from_script: bool) -> None:
        if not isinstance(self.task.codec, CalibratedCodec) or (is_from_script and self.scorer is None):
            return
        whose = f"The scores of the head {name}" if name else "The predictions' scores"
        if found := self.task.model.metadata.get("calibration"):
            kind = "out-of-fold" if self.given or "start" in found else "held-out"
            logger.info("%s are calibrated on %d %s rows.", whose, found["rows"], kind)
            return
        remedy = "" if is_from_script or name else " --folds 5 holds out every row in turn."
        logger.info(
            "%s are not calibrated, and may look too sure: that takes at least %d held-out rows and answers, and an "
            "evaluator of decoded predictions.%s",
            *(whose, FEWEST_ROWS, remedy),
        )

    def _measured(
        self, scored: Scored, objective: Objective, earlier: Calibration | None, step: int
    ) -> Calibration | None:
        if not isinstance(codec := self.task.codec, CalibratedCodec):
            return None
        return objective.calibration(scored.decoded, earlier, not step) or codec.calibration_from(scored)
