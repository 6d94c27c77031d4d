"""What int8 costs a model, on real rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from finetune.errors import FinetuneError
from finetune.notices import recording
from finetune.prediction.base import BasePredictor, evaluation_of
from finetune.prediction.evaluation import Evaluation, Request
from finetune.reading.holdout import hold_out_share
from finetune.reading.inputs import Input, absolute, names_in
from finetune.reading.reader import Reader
from finetune.reading.storage import Rows
from finetune.schema import Json, Metadata
from finetune.scores import numbers_of
from finetune.settings.options import ReadingSettings, RunSettings
from finetune.texts import file_name, spread

_USUAL_LOSS, _ROWS_BY_CHANCE = 0.02, 1.5
_MOST_TRAINING_ROWS = 1000
_LEARNT = "that the model has learnt (on new rows, given as --data, more may change)"


class _Outcome(NamedTuple):
    metric: str
    score: float
    prefers_greater: bool
    answers: list[object]


@dataclass
class Int8Check:
    rows: Rows
    what: str  # they are
    max_loss: float | None

    @classmethod
    def of(cls, reader: Reader, saved: Metadata, command: Json, data: object, max_loss: float | None) -> "Int8Check":
        """On `data`, or else on the dev rows of the run with this `command`."""
        known = saved.get("columns", {})
        if max_loss is not None and not max_loss >= 0:
            raise FinetuneError(f"--max-loss (max_loss=) must be at least 0, not {max_loss!r}.")
        if data is not None:
            is_file = names_in(data) or hasattr(data, "iloc")
            rows = reader.read(Input(data, ReadingSettings(), "test"), known).rows if is_file else data
            is_learnt = any(absolute(name) in (command.get("train") or ()) for name in names_in(data) or ())
            return cls(list(rows), f"rows {_LEARNT}" if is_learnt else "rows of --data", max_loss)  # type: ignore[call-overload]
        try:
            if not command.get("train"):
                raise FinetuneError("It was not trained by `finetune train`.")
            with recording():  # training has told of their faults
                rows, what = _dev_rows(reader, RunSettings.of(_own_options(command)), saved)
        except FinetuneError as error:
            raise FinetuneError(
                f"--int8 is checked on the run's dev rows, which cannot be found. {error} Give labelled rows as --data."
            ) from None
        return cls(rows, what, max_loss)

    def score(self, predictor: BasePredictor) -> _Outcome:
        evaluation = evaluation_of(predictor, self.rows, Request(), {})
        scorer, scores = evaluation.scorer, numbers_of(evaluation.scores)
        metric = scorer.resampled.name if scorer.resampled else str(scorer.metric)
        return _Outcome(metric, scores[metric], scorer.prefers_greater(metric), _answers(evaluation))

    def judge(self, before: _Outcome, after: _Outcome) -> str:
        """An error's loss counts as a share of it, since it has the targets' units."""
        loss = before.score - after.score if before.prefers_greater else after.score / (before.score or 1) - 1
        changed = sum(ours != theirs for ours, theirs in zip(before.answers, after.answers, strict=True))
        answers = f", and {changed} of {len(before.answers)} answers change" * bool(before.answers)
        told = (
            f"On {len(self.rows)} {self.what}, int8 takes the {before.metric} from {before.score:.4f} to "
            f"{after.score:.4f} ({after.score - before.score:+.4f}){answers}."
        )
        limit = max(_USUAL_LOSS, _ROWS_BY_CHANCE / len(self.rows)) if self.max_loss is None else self.max_loss
        if loss > limit or math.isnan(after.score) > math.isnan(before.score):
            raise FinetuneError(
                f"{told} That loses more than {limit:.3g}, so nothing was written. Leave --int8 out, or allow it with "
                "a larger --max-loss."
            )
        return told


def _own_options(command: Json) -> Json:
    return {name: command[name] for name in RunSettings().part(RunSettings) if name in command} | {"heads": None}


def _dev_rows(reader: Reader, settings: RunSettings, saved: Metadata) -> tuple[Rows, str]:
    if settings.dev:
        rows = reader.read(Input(settings.dev[0], settings, "dev"), saved.get("columns", {})).rows
        return list(rows), f"dev rows of {file_name(settings.dev[0])}"
    rows = reader.read(Input(settings.train, settings), {}).rows
    share, sizes = hold_out_share(settings.dev_fraction, len(rows)), saved.get("rows", {})
    kept, held = (rows, ()) if settings.folds else reader.hold_out(rows, share, settings.seed)
    if held and sizes and (len(kept), len(held)) != (sizes["train"], sizes["held_out"]):
        raise FinetuneError("The training file has changed since.")
    if held and not saved.get("recipe", {}).get("joins"):
        return list(held), "held-out rows"
    return (list(held), f"dev rows {_LEARNT}") if held else (spread(rows, _MOST_TRAINING_ROWS), f"rows {_LEARNT}")


def _answers(evaluation: Evaluation) -> list[object]:
    """None of numbers, which all change a little. A ranking's answer is its first candidate."""

    def answer(prediction: object) -> object:
        if isinstance(prediction, dict):
            return prediction.get("answer", prediction)
        is_ranking = isinstance(prediction, list) and prediction and isinstance(prediction[0], float)
        return prediction.index(max(prediction)) if isinstance(prediction, list) and is_ranking else prediction

    scored = evaluation.scorer.scored
    return [answer(each) for each, _ in scored.finished if not isinstance(each, float)] if scored else []
