"""`--folds`: each row is predicted by a model that has not seen it, and then one model learns them all."""

import dataclasses
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.notices import logger, recording
from finetune.prediction.base import evaluation_of
from finetune.prediction.evaluation import Evaluation, Request
from finetune.prediction.files import write_predictions
from finetune.prediction.predictor import Predictor
from finetune.reading.storage import Rows
from finetune.run_files import FOLDS, LABEL_ISSUES, OF_FOLDS, OUT_OF_FOLD, Folds, has_finished, read_record
from finetune.runs.building import build_model
from finetune.runs.children import Parent, parent_run
from finetune.runs.one_run import run
from finetune.runs.splits import HeadData, Splits
from finetune.runtime.processes import choose_device
from finetune.runtime.randomness import permutation
from finetune.schema import Calibration, Example, Result, Row, Scored
from finetune.scores import format_scores, numbers_of, plain_scores
from finetune.scoring.calibration import MOST_HELD_OUT, most_novelty
from finetune.scoring.judging import Inferred
from finetune.settings.options import RunSettings, flag
from finetune.settings.times import format_duration
from finetune.storage.run_folder import RunFolder
from finetune.tasks.choosing import task_of
from finetune.tasks.codec import CalibratedCodec
from finetune.texts import spread
from finetune.trainer.trainer import Caller
from finetune.training.selection import Selection

_NEED_DEV_DATA = ("patience", "min_improvement", "min_epochs", "eval_steps", "eval_epochs", "keep")
_TRIED_ROWS, _MOST_SEEN = 16, 20_000


def cross_validate(settings: RunSettings, splits: Splits, caller: Caller) -> Result:
    (data,) = splits.heads.values()
    count, output = settings.folds or 0, Path(str(settings.output))
    folds = data.spec.reader.folds(data.training.rows, count, settings.seed)
    if (found := len(np.unique(folds))) < count:
        raise FinetuneError(
            f"--folds {count}: the {len(folds)} rows of {data.training.name} fill only {found}, since rows with the "
            "same text or group stay together. Give fewer folds."
        )
    _warn_of_idle_options(settings, data)
    if not (settings.continues and RunFolder(output).description()):
        _try_out(settings, splits)
    with parent_run(settings, splits, caller, OF_FOLDS) as parent:
        children = [f"folds/{number}" for number in range(1, count + 1)]
        if not (told := parent.runtime.on_main(partial(read_record, output / FOLDS, Folds))):
            if data.spec.task.scores_the_start and not data.dev:
                parent.runtime.on_main(partial(_score_the_start, parent, splits, folds, children[0]))
            _train_folds(parent, splits, folds, children)
            told = parent.runtime.on_main(partial(_conclude, parent, splits, folds, children))
        parent.runtime.on_main(lambda: list(map(parent.remove, children)))
        parent.store.push()
        parent.pause_if_asked()
    logger.info("Out of fold, over all %d rows: %s.", len(folds), format_scores(numbers_of(told["scores"])))
    logger.info("Training on all rows.")
    final = dataclasses.replace(caller, folds=told, stage=f"{caller.stage}all rows, run {count + 1}/{count + 1}  ")
    result = run(dataclasses.replace(settings, resume=True, overwrite=False), splits, final)
    prefix = "out_of_fold/" * bool(data.dev)
    scores = {prefix + name: value for name, value in numbers_of(told["scores"]).items()}
    return dataclasses.replace(result, scores=result.scores | scores)


def _score_the_start(parent: Parent, splits: Splits, folds: np.ndarray, first_child: str) -> None:
    if (parent.path / first_child).exists():  # an earlier launch has told it
        return
    settings = parent.settings
    with parent.quiet():
        model = build_model(settings, splits).to(choose_device(settings.device))
        scorers = [_evaluated(model, settings, _without(splits, folds == each)[1]).scorer for each in np.unique(folds)]
    scores = scorers[-1].pooled([each.inferred for each in scorers if each.inferred is not None])
    logger.info("Before training, over all %d rows: %s.", len(folds), format_scores(numbers_of(scores)))


def _train_folds(parent: Parent, splits: Splits, folds: np.ndarray, children: Sequence[str]) -> None:
    untracked = dict.fromkeys(("wandb_project", "wandb_run_name", "wandb_histograms")) | {"tensorboard": False}
    seconds: list[float] = []
    for fold, child in enumerate(children):
        if parent.runtime.on_main(partial(has_finished, parent.path / child)):
            continue
        parent.pause_if_asked()
        left = f" About {format_duration(max(seconds) * (len(children) + 1 - fold))} left in all." if seconds else ""
        logger.info("Fold %d of %d: training without %d rows.%s", fold + 1, len(children), sum(folds == fold), left)
        stage, began = f"{parent.caller.stage}fold {fold + 1}, run {fold + 1}/{len(children) + 1}  ", time.monotonic()
        settings = parent.settings_of(child, folds=None, keep_checkpoints=1, **untracked)
        parent.train(child, settings, partial(_train_fold, _without(splits, folds == fold)[0], stage))
        parent.runtime.on_main(RunFolder(parent.path / child).remove_checkpoints)
        seconds.append(time.monotonic() - began)


def _train_fold(splits: Splits, stage: str, settings: RunSettings, caller: Caller) -> Result:
    return run(settings, splits, dataclasses.replace(caller, stage=stage, folds=Folds()))


def _without(splits: Splits, is_held: np.ndarray) -> tuple[Splits, Rows]:
    """With the user's own dev rows, since a fold's must not choose its model."""
    ((name, data),) = splits.select(np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()).heads.items()
    assert isinstance(data.dev, list)
    return Splits({name: dataclasses.replace(data, dev=splits.heads[name].dev)}), data.dev


def _conclude(parent: Parent, splits: Splits, folds: np.ndarray, children: Sequence[str]) -> Folds:
    """On the main process. The folds' predictions are made anew, so that a resumed run has the same."""
    settings, inferred, novelties, of_each = parent.settings, list[Inferred](), list[float](), []
    for fold, child in enumerate(children):
        own, held = _without(splits, folds == fold)
        evaluation = model = None  # one in memory at a time
        model = Model.load(parent.path / child).to(choose_device(settings.device))
        model.metadata.pop("calibration", None)
        with parent.quiet():
            evaluation = _evaluated(model, settings, held)
        assert evaluation.scorer.inferred is not None
        inferred.append(evaluation.scorer.inferred)
        of_each.append(numbers_of(evaluation.scores))
        logger.info(
            "Fold %d of %d, on its %d rows: %s.", fold + 1, len(children), len(held), format_scores(of_each[-1])
        )
        if (scored := evaluation.scorer.scored) is not None:
            novelties += _novelties(model, next(iter(own.heads.values())).train, scored)
    assert evaluation is not None and model is not None
    scorer, codec = evaluation.scorer, evaluation.codec
    scores = scorer.pooled(inferred)
    told = Folds(count=len(children), scores=scores, of_each=of_each, tuned={})
    selection = Selection(_metric(settings, splits) or scorer.metric, settings.greater_is_better, 0)
    selection.deciding_score(scores)
    told["metric"] = metric = str(selection.metric)
    told["prefers_greater"] = (
        scorer.prefers_greater(metric) if selection.greater_is_better is None else selection.greater_is_better
    )
    if scorer.resampled is not None:
        told["resampled"] = scorer.resampled._asdict()
    if (scored := scorer.scored) is not None:
        told["tuned"] = codec.calibrate(scored.decoded)
        if isinstance(codec, CalibratedCodec) and (found := codec.calibration_from(scored)):
            limit: Calibration = found | {"most_novelty": most_novelty(novelties)} if novelties else found
            told["calibration"] = model.metadata["calibration"] = limit
        scorer.pick_examples = codec.mistakes
        scorer.pick()
        told["examples"] = list(scorer.examples)
        _write_tables(parent, evaluation, scored, folds)
    parent.write(FOLDS, dict(told))
    return read_record(parent.path / FOLDS, Folds)


def _evaluated(model: Model, settings: RunSettings, rows: Rows) -> Evaluation:
    predictor = Predictor(model, batch_size=settings.eval_batch_size or settings.batch_size)
    return evaluation_of(predictor, rows, Request(settings.evaluator, gives_details=True), {})


def _novelties(model: Model, train: Rows, scored: Scored) -> list[float]:
    task = task_of(model)

    def seen() -> list[Example]:
        with recording():  # training has told of their faults
            return list(task.codec.encode([train[i] for i in permutation(len(train), 0, "sample")[:_MOST_SEEN]]))

    centres = task.centres(seen)
    return task.novelties(spread(scored.examples, MOST_HELD_OUT), centres).tolist() if centres else []


def _write_tables(parent: Parent, evaluation: Evaluation, scored: Scored, folds: np.ndarray) -> None:
    """The predictions in the file's order, and the rows from the most doubtful label to the least."""
    lines: list[Row] = list(map(plain_scores, evaluation.lines()))
    if (doubts := evaluation.codec.doubts(scored)) is not None:
        rows = [_as_issue(line, doubt) for line, doubt in zip(lines, doubts, strict=True)]
        _write(parent, LABEL_ISSUES, sorted(rows, key=lambda row: -row["doubt"]))
        logger.info("%s lists the rows by how likely their label is wrong.", parent.path / LABEL_ISSUES)
    if len(lines) == len(folds):
        places = np.argsort(folds, kind="stable").argsort()
        lines = [lines[place] | {"fold": int(fold) + 1} for place, fold in zip(places, folds, strict=True)]
    _write(parent, OUT_OF_FOLD, lines)


def _as_issue(line: Row, doubt: float) -> Row:
    about = {key: value for key, value in line.items() if key not in ("prediction", "reference", "confidence")}
    return about | {"label": line["reference"], "prediction": line["prediction"], "doubt": doubt}


def _write(parent: Parent, name: str, rows: Sequence[Row]) -> None:
    parent.store.folder.claim(parent.path / name)
    write_predictions((({"cells": row}, {}) for row in rows), parent.path / name, overwrite=True)


def _try_out(settings: RunSettings, splits: Splits) -> None:
    """An evaluator or a --metric that fails must not wait for the last fold."""
    if settings.trial_batches and (settings.evaluator or settings.metric):
        with recording():
            rows = spread(next(iter(splits.heads.values())).train, _TRIED_ROWS)
            scores = _evaluated(build_model(settings, splits), settings, rows).scores
        Selection(_metric(settings, splits), None, 0).deciding_score(scores)


def _metric(settings: RunSettings, splits: Splits) -> str | None:
    """Without the name of one of several dev sets."""
    has_prefix = settings.metric and isinstance(next(iter(splits.heads.values())).dev, dict)
    return str(settings.metric).partition("/")[2] if has_prefix else settings.metric


def _warn_of_idle_options(settings: RunSettings, data: HeadData) -> None:
    for name in () if data.dev else _NEED_DEV_DATA:
        if getattr(settings, name) != getattr(RunSettings, name):
            logger.warning("%s has no effect with --folds, unless --dev gives rows to choose a model by.", flag(name))


def trained(settings: RunSettings, splits: Splits, caller: Caller) -> Result:
    """With folds or without."""
    return (cross_validate if settings.folds else run)(settings, splits, caller)
