"""The files in which a run tells of itself, known without importing torch."""

import json
import os
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict, TypeVar

from finetune.notices import logger
from finetune.schema import Calibration, Json, Scores, Shown

RUN_DESCRIPTION = "run.json"
METRICS = "metrics.jsonl"
SPEED = "speed.jsonl"
LOG = "log.out"
SCORES = "scores.json"
TEST_SCORES = "test_scores.json"
HYPERPARAMETERS = "hyperparams.json"
BEST_POINTER = "best/pointer.json"
REPORT = "report.html"
REPORT_DATA = "finetune_report.json"
KEPT_BASES = "base"
EXPORT_LISTING = "finetune_export.json"
ONNX_SETTINGS = "finetune_onnx.json"
ONNX_MODEL = "model.onnx"
MODULES = "modules.json"
MODEL_DESCRIPTION = "finetune.json"
MODULE_DESCRIPTION = "module.json"
MANIFEST = "manifest.json"
CHECKPOINT_STATE = "state.json"
FOLDS = "folds.json"
OUT_OF_FOLD = "out_of_fold.jsonl"
LABEL_ISSUES = "label_issues.csv"
OF_FOLDS = (FOLDS, OUT_OF_FOLD, LABEL_ISSUES)
SEARCH = "search.json"
COMPARISON = "comparison.html"
TENSORBOARD = "tensorboard"
LOCK = ".lock"

RECORDS = (METRICS, SPEED, LOG, REPORT_DATA)
"""Every run writes these. It lists any others in its `run.json`."""

RUN_NAMES = (RUN_DESCRIPTION, *RECORDS, TEST_SCORES, HYPERPARAMETERS, BEST_POINTER)
FINISHED = ("finished", "stopped early")  # of the endings in the report's data
REPORT_OPENING = "<!doctype html><!-- written by finetune report -->"


Content = TypeVar("Content")


class Description(TypedDict, total=False):
    """`run.json`."""

    format_version: int
    run_id: str
    has_checkpoint: bool
    command: Json | None  # the options of a run on files
    files: list[str]  # its own, beyond `RECORDS`
    children: list[str]  # the folders of its folds or trials
    course: Json  # what must stay the same for those to be continued
    scores: Json  # a finished trial's `scores.json`, which would go with its model


class Manifest(TypedDict, total=False):
    format_version: int
    files: dict[str, dict[str, int]]  # the size and checksum of each
    step: int  # this and the rest are a checkpoint's
    best_folder: str | None
    ancestors: list[str]


class SavedScores(TypedDict, total=False):
    """`scores.json` and `test_scores.json`."""

    step: int
    file: str  # that was tested
    scores: Scores
    scored_step: int  # where the scores are those of an earlier model, since this one has learnt the dev rows


class Folds(TypedDict, total=False):
    """`folds.json`. But for `of_each`, it is about all their predictions together."""

    count: int
    metric: str
    prefers_greater: bool
    scores: Scores
    of_each: list[dict[str, float]]
    resampled: Json  # the deciding score without each part of the rows
    tuned: dict[str, float]  # such as a threshold, by the name of the head's buffer
    calibration: Calibration
    examples: list[Shown]


class Trial(TypedDict):
    number: int
    options: Json  # where they differ from the search's own
    ending: str
    score: float
    curve: list[list[float]]  # the share of its steps and the score, at each evaluation
    resampled: Json | None


class Search(TypedDict, total=False):
    """`search.json`."""

    space: Json  # each option's values, or its `low` and `high`
    first: Json  # the values that the first trial chose for those
    metric: str
    sign: int  # 1 where a greater score is better, and else -1
    trials: list[Trial]
    best: int
    result: Json  # the best one's
    verdict: str
    tested: str  # a digest of the test rows, once the best one has been scored on them
    seconds: float  # that have been spent


class Sizes(TypedDict):
    """In a checkpoint's state and the report's data."""

    train: int | None  # examples
    dev: list[int]  # those of each set
    weights: int | None  # the trained ones


def is_own_report(path: Path) -> bool:
    """`report.html` is a name that users give to files of their own too."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(REPORT_OPENING)) == REPORT_OPENING.encode()


def read_bytes(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def parsed(content: bytes | None, kind: Callable[..., Content]) -> Content:
    """Empty where there is no JSON object, as in a file that a kill has torn."""
    try:
        return kind(**json.loads(content or b""))
    except (ValueError, TypeError):
        return kind()


def read_record(path: Path, kind: Callable[..., Content]) -> Content:
    return parsed(read_bytes(path), kind)


def read_object(path: Path) -> Json:
    return read_record(path, dict)


def newest_state(run: Path) -> Json:
    """Of the checkpoints that can be read, without its tensors."""
    folders = sorted(run.glob("checkpoints/step-*"), reverse=True)
    return next(filter(None, (read_object(folder / CHECKPOINT_STATE) for folder in folders)), {})


def calibrations_in(model: Path) -> dict[str, Calibration]:
    """Those of a saved model, by its heads' names. An only head has an empty one."""
    description = read_object(model / MODEL_DESCRIPTION)
    found = {name: each.get("metadata", {}) for name, each in (description.get("heads") or {"": description}).items()}
    return {name: metadata["calibration"] for name, metadata in found.items() if "calibration" in metadata}


def resume_command(run: str | os.PathLike[str]) -> str:
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["finetune", "resume", os.fspath(run)])


def has_finished(run: Path) -> bool:
    return read_object(run / REPORT_DATA).get("ending") in FINISHED and (run / MODULES).exists()


def warn_if_unfinished(run: Path) -> None:
    told = read_object(run / REPORT_DATA)
    if not (told.get("ending") in FINISHED if told else newest_state(run).get("finished", True)):
        by_command = read_record(run / RUN_DESCRIPTION, Description).get("command")
        logger.warning(
            "The run is not finished, so this is its best model so far, of step %s. To continue it: %s",
            read_record(run / SCORES, SavedScores).get("step"),
            resume_command(run) if by_command else "run its script again with resume=True.",
        )
