"""Scoring with a user's `evaluation_step` in place of an evaluator."""

from collections import Counter
from collections.abc import Mapping, Sequence

from evaluators import LossEvaluator
from finetune.data.batching import Batcher, MicroBatch
from finetune.schema import Scores
from finetune.scoring.judging import Inferred
from finetune.scoring.scorers import Conditions, Decoder, DevScorer
from finetune.training.callbacks import Run
from finetune.training.steps import Step, read_result


class StepScorer(DevScorer):
    """Each number is averaged over the examples of the batches that returned it. The first one decides."""

    def __init__(
        self, step: Step, run: Run, data: Mapping[str, object], batcher: Batcher, task: Decoder, conditions: Conditions
    ) -> None:
        super().__init__(run.model, data, {"": LossEvaluator()}, batcher, task, conditions)
        self._step, self._run, self._device = step, run, conditions.runtime.device
        self.name, self.metric = type(step).__name__, None

    def direction_of(self, metric: str | None) -> None:
        return None

    def is_by_loss(self, prefix: str) -> bool:
        return False

    def infer_batch(self, batch: MicroBatch) -> tuple[float | None, list[Scores]]:
        result = self._step.evaluation_step(self._run, batch.on(self._device))
        values = read_result(result, "evaluation_step", self._run) or {}
        return None, [{name: float(value) for name, value in values.items()}] * batch.size

    def scores_of(self, folds: Sequence[Inferred], calibrates: bool, is_trial: bool) -> Scores:
        records = Inferred.joined(folds).records
        counts = Counter(name for record in records for name in record)
        return {name: sum(record.get(name, 0.0) for record in records) / count for name, count in counts.items()}
