"""Scoring a model in one process, and what that leaves to look at."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evaluators import Evaluator, SavePredictions
from finetune.errors import FinetuneError
from finetune.files import destinations
from finetune.prediction.files import add_details
from finetune.schema import Row, Scored, Scores
from finetune.scores import by_prefix
from finetune.scoring.calibration import calibration_error, least_score
from finetune.scoring.judging import PairScorer
from finetune.tasks.codec import CalibratedCodec, Codec


class Request(NamedTuple):
    evaluator: object = None
    save_predictions: Path | None = None
    count_unknown_labels: bool = False
    min_precision: float | None = None
    gives_details: bool = False
    resamples: int = 0  # even where the evaluator asks for none


class Evaluation(NamedTuple):
    scores: Scores
    scorer: PairScorer
    codec: Codec

    def lines(self) -> Iterator[Row]:
        """Each prediction with its reference, and what is known of its row. None for a loss alone."""
        if (scored := self.scorer.scored) is not None:
            details = iter(self.codec.details(scored))
            for prediction, reference in scored.finished:
                yield {"prediction": prediction, "reference": reference} | next(details, {})


class Scoring(NamedTuple):
    """What a kind of predictor brings to one evaluation."""

    codec: Codec  # a copy, since other threads may be using the model
    evaluators: dict[str, Evaluator]
    scorer: Callable[[Mapping[str, object]], PairScorer]  # for sets of rows by their prefixes


def evaluated(scoring: Scoring, data: object, request: Request) -> Evaluation:
    path, precision = request.save_predictions, request.min_precision
    codec, evaluators, sets = scoring.codec, scoring.evaluators, by_prefix(data)
    codec.counts_unknown_labels = request.count_unknown_labels
    codec.gives_details = request.gives_details or path is not None or precision is not None
    prefix, first = next(iter(evaluators.items()))
    if precision is not None and (len(sets) > 1 or all(each.needs != "decoded" for each in evaluators.values())):
        raise FinetuneError("--min-precision needs one set of rows, and an evaluator of labels. Leave it out.")
    with ExitStack() as stack:
        if path is not None:
            if first.needs == "loss":
                raise FinetuneError("This model is scored by its loss alone, so there are no predictions to save.")
            file = stack.enter_context(destinations.writing_file(path, "--save-predictions"))
            evaluators[prefix] = SavePredictions(first, file)
        scorer = scoring.scorer(sets)
        scorer.resample_at_least(request.resamples)
        scorer.keeps_records = request.gives_details
        scores = scorer.score()
        assert scores is not None
        if path is not None and first.needs == "decoded" and scorer.scored and len(scorer.sizes) == 1:
            add_details(file, codec.details(scorer.scored))
    if precision is not None and scorer.scored and isinstance(codec, CalibratedCodec):
        found = _of_sure_answers(codec, scorer.scored, precision)
        scores |= {f"answered_{name}" if name in scores else name: value for name, value in found.items()}
    return Evaluation(scores, scorer, codec)


def _of_sure_answers(codec: CalibratedCodec, scored: Scored, precision: float) -> Scores:
    scores, right = codec.answers(scored.decoded)(codec.temperature)
    is_given = scores >= least_score(codec.saved.get("calibration"), precision)
    if any(unfamiliar := list(map(codec.is_unfamiliar, scored.examples))):
        is_given &= ~np.repeat(unfamiliar, codec.answer_counts(scored.decoded))
    return {
        "precision": float(right[is_given].mean()) if is_given.any() else math.nan,
        "coverage": float(is_given.mean()) if len(scores) else math.nan,
        "calibration_error": calibration_error(scores, right),
    }
