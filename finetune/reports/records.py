"""What a run's folder says about it, whether it is finished, under way, or from an earlier release."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from math import nan
from pathlib import Path
from typing import Literal, TypedDict

from finetune import run_files
from finetune.errors import FinetuneError
from finetune.reports.wording import is_finite, is_number
from finetune.run_files import Description, Folds, SavedScores, Sizes, read_object, read_record
from finetune.schema import Calibration, Json, Scores, Shown
from finetune.settings.options import FOR_ONE_LAUNCH

_DRAWN = re.compile(r"lr(/.*)?|grad_norm|loss_train(/.*)?|.*_(train|dev)|best_score_for_.*|epoch|skipped_steps", re.S)
_URL_SECRETS = re.compile(r"(\w+://)(?:\S*@)?([^\s?]*)(?:\?\S*)?")

Tables = dict[str, list[dict[str, str]]]


@dataclass
class Series:
    """In arrays, since a run may have millions of steps. What is not finite is NaN."""

    steps: array[int] = field(default_factory=lambda: array("q"))
    values: array[float] = field(default_factory=lambda: array("d"))


class Showing(TypedDict):
    """What a saved model made of the dev data."""

    examples: list[Shown]
    tables: Tables


@dataclass(kw_only=True)
class Told:
    """`finetune_report.json`: what only a running process knows."""

    settings: Json = field(default_factory=dict)
    course: Json = field(default_factory=dict)
    plan: Json = field(default_factory=dict)
    versions: dict[str, str | None] = field(default_factory=dict)
    sizes: Sizes
    greater_is_better: bool | None = None  # None leaves it to the metric's name
    ending: Literal["finished", "stopped early", "paused", "failed"] | None = None
    resumes: list[int]  # the steps after which it went on
    models: dict[str, Showing] = field(default_factory=dict)  # by step


@dataclass(kw_only=True)
class RunRecord(Told):
    folder: Path
    series: dict[str, Series]
    speeds: dict[str, Series]
    saved_step: int | None
    scored_step: int | None  # where the dev scores are those of an earlier model
    scores: Scores
    test_scores: Scores
    folds: Folds
    calibrations: dict[str, Calibration]

    @property
    def dev_step(self) -> int | None:
        return self.saved_step if self.scored_step is None else self.scored_step

    @property
    def shown(self) -> Showing:
        return self.models.get(str(self.dev_step), Showing(examples=[], tables={}))

    @property
    def status(self) -> str:
        return self.ending or "running or killed"

    @property
    def name(self) -> str:
        return self.folder.absolute().name if self.folder.name != ".." else self.folder.resolve().name

    @property
    def last_step(self) -> int:
        return max((each.steps[-1] for each in self.series.values()), default=self.saved_step or 0)

    @property
    def metric(self) -> str | None:
        """The score that picks the best model. A resume may have changed it."""
        latest = {name: each.steps[-1] for name, each in self.series.items() if name.startswith("best_score_for_")}
        if not latest:
            return next((name for name, value in self.scores.items() if is_number(value)), self.folds.get("metric"))
        return max(latest, key=latest.__getitem__).removeprefix("best_score_for_")

    @property
    def saved_as(self) -> str:
        return "best" if self.scores and self.settings.get("keep") != "last" and self.scored_step is None else "saved"

    @property
    def scored_as(self) -> str:
        """The model that the dev scores are of."""
        if self.scored_step is None:
            return f"the {self.saved_as} model"
        return f"the model of step {self.scored_step:,}, before it learnt these rows"

    def latest(self, name: str) -> float | None:
        found = self.series.get(name) or self.speeds.get(name)
        return found.values[-1] if found and is_finite(found.values[-1]) else None


def read_run(folder: Path) -> RunRecord:
    description, saved = read_record(folder / run_files.RUN_DESCRIPTION, Description), _saved_scores(folder)
    if "run_id" not in description and "step" not in saved:
        raise FinetuneError(f"There is no run in {folder}. Give the folder that was a run's --output.")
    data = read_object(folder / run_files.REPORT_DATA)
    told = as_told(data) if data else _from_checkpoint(folder, description)
    told.settings = _without_secrets({k: v for k, v in told.settings.items() if k not in FOR_ONE_LAUNCH})
    step, test = saved.get("step"), read_record(folder / run_files.TEST_SCORES, SavedScores)
    return RunRecord(
        **vars(told),
        folder=folder,
        series=_read_series(folder / run_files.METRICS, _DRAWN.fullmatch),
        speeds=_read_series(folder / run_files.SPEED, lambda name: name != "step"),
        saved_step=step,
        scored_step=saved.get("scored_step"),
        scores=saved.get("scores", {}),
        test_scores=test.get("scores", {}) if test.get("step") == step else {},  # not those of an earlier model
        folds=read_record(folder / run_files.FOLDS, Folds) if run_files.FOLDS in description.get("files", ()) else {},
        calibrations=run_files.calibrations_in(_best_of(folder)) or run_files.calibrations_in(folder),
    )


def as_told(record: Json, log: bytes = b"") -> Told:
    """From a report's data or a checkpoint's state. This alone reads prose, for old runs that have no such fields."""

    def counts(name: str, unit: str) -> list[int]:
        return list(map(int, re.findall(rf"(\d+) {unit}\b", record.get("course", {}).get(name) or "")))

    given = {each.name: record[each.name] for each in fields(Told) if each.name in record}
    if "sizes" not in given:
        train, weights = sum(counts("training data", "rows")), sum(counts("trained weights", "in"))
        given["sizes"] = Sizes(train=train or None, dev=counts("dev data", "rows"), weights=weights or None)
    resumes = re.findall(rb"^[\d :-]+ INFO Continuing from .*step-(\d+)", log, re.M)
    return Told(**{"resumes": sorted(set(map(int, resumes))), **given})


def _saved_scores(folder: Path) -> SavedScores:
    """Through the pointer first: the root's copy is absent while it is replaced."""
    best = _best_of(folder)
    return read_record(best / run_files.SCORES, SavedScores) or read_record(folder / run_files.SCORES, SavedScores)


def _best_of(folder: Path) -> Path:
    return folder / "best" / Path(str(read_object(folder / run_files.BEST_POINTER).get("folder"))).name


def _from_checkpoint(folder: Path, description: Description) -> Told:
    """For a run that kept nothing for its report."""
    state = run_files.newest_state(folder)
    told = as_told(state, run_files.read_bytes(folder / run_files.LOG) or b"")
    told.versions, told.greater_is_better = {"torch": told.plan.get("torch")}, told.settings.get("greater_is_better")
    told.settings = (description.get("command") or {}) | told.settings
    told.ending = "finished" if state.get("finished") or not description else None
    return told


def _without_secrets(settings: Json) -> Json:
    """Reports are passed around, and a URL may hold a key."""

    def cleaned(value: object) -> object:
        if isinstance(value, dict | list):
            return _without_secrets(value) if isinstance(value, dict) else list(map(cleaned, value))
        return _URL_SECRETS.sub(r"\1\2", value) if isinstance(value, str) else value

    return {name: cleaned(each) for name, each in settings.items() if name != "mirror" and each is not None}


def _read_series(path: Path, is_wanted: Callable[[str], object]) -> dict[str, Series]:
    found: dict[str, Series | None] = {}
    if not path.is_file():
        return {}
    with path.open("rb") as file:
        records = (run_files.parsed(line, Json) for line in file)
        for record in (each for each in records if isinstance(each.get("step"), int)):
            for name, value in record.items():
                if name not in found:
                    found[name] = Series() if is_wanted(name) else None
                if (series := found[name]) is not None:
                    series.steps.append(record["step"])
                    series.values.append(value if is_finite(value) else nan)
    return {name: series for name, series in found.items() if series is not None}
