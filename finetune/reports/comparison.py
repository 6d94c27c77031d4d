"""Several runs side by side."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from finetune.reports import facts
from finetune.reports.records import RunRecord
from finetune.reports.scores import is_per_class
from finetune.reports.wording import ABSENT, is_finite, is_number, number
from finetune.scores import interval_text, without_intervals

_MOST_CLASSES = 15


class Row(NamedTuple):
    name: str
    cells: list[tuple[str, bool]]  # each run's value, and whether it is the best


def run_names(runs: Sequence[RunRecord]) -> list[str]:
    """Their folders' names, with as much of the path as tells them apart."""
    if len({run.name for run in runs}) == len(runs):
        return [run.name for run in runs]
    folders = [run.folder.resolve() for run in runs]
    shared = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(shared).as_posix() for folder in folders]


def have_same_dev_data(runs: Sequence[RunRecord]) -> bool:
    return len({run.course.get("dev data") for run in runs} - {None}) <= 1


def score_rows(runs: Sequence[RunRecord]) -> list[Row]:
    from evaluators.base import is_greater_better  # brings numpy, which one run's report does without

    declared = {run.metric: run.greater_is_better for run in runs if run.greater_is_better is not None}
    rows = []
    sides = {"Dev": [run.scores for run in runs], "Out-of-fold": [run.folds.get("scores", {}) for run in runs]}
    for side, scores in (sides | {"Test": [run.test_scores for run in runs]}).items():
        for name in dict.fromkeys(name for each in scores for name in without_intervals(each) if is_number(each[name])):
            values = [each[name] if is_number(each.get(name)) else None for each in scores]
            rows.append(_ranked(f"{side} {name}", values, declared.get(name, is_greater_better(name))))
            rows += _text_rows([{f"{side} {name}, interval": interval_text(each, name, number)} for each in scores])
    return rows


def progress_rows(runs: Sequence[RunRecord]) -> list[Row]:
    return _text_rows(list(map(_progress, runs)))


def _progress(run: RunRecord) -> dict[str, str | None]:
    return {
        "status": run.status,
        "steps": number(run.last_step),
        "saved step": number(run.saved_step),
        "resumed after steps": ", ".join(map(str, run.resumes)),
        "training time": facts.training_time(run),
        "examples a second": facts.usual_speed(run, "examples"),
    }


def class_rows(runs: Sequence[RunRecord]) -> list[Row]:
    """The classes in whose F1 the runs differ most."""
    found = [
        {
            key.removesuffix("per_class") + label: each["f1"]
            for key, value in run.scores.items()
            if key.rpartition("/")[2] == "per_class" and is_per_class(value)
            for label, each in value.items()
            if is_finite(each["f1"])
        }
        for run in runs
    ]
    labels = dict.fromkeys(label for each in found for label in each)
    known = {label: [each[label] for each in found if label in each] for label in labels}
    gaps = {label: gap for label, values in known.items() if (gap := max(values) - min(values))}
    widest = sorted(gaps, key=lambda label: -gaps[label])[:_MOST_CLASSES]
    return [_ranked(label, [each.get(label) for each in found], True, digits=3) for label in widest]


def setting_rows(runs: Sequence[RunRecord]) -> tuple[list[Row], dict[str, str]]:
    """What differs, and what all share."""
    machines = ({name: str(run.plan[name]) for name in ("device", "precision") if name in run.plan} for run in runs)
    versions = ({f"{name} version": str(each) for name, each in run.versions.items() if each} for run in runs)
    rows = _text_rows([a | b | c for a, b, c in zip(map(facts.settings, runs), machines, versions, strict=True)])
    shared = {row.name: row.cells[0][0] for row in rows if len(set(row.cells)) == 1}
    return [row for row in rows if row.name not in shared], shared


def _text_rows(values: Sequence[Mapping[str, str | None]]) -> list[Row]:
    names = dict.fromkeys(name for each in values for name in each if each[name])
    return [Row(name, [(each.get(name) or ABSENT, False) for each in values]) for name in names]


def _ranked(name: str, values: Sequence[float | None], greater_is_better: bool, digits: int = 4) -> Row:
    rivals = {value for value in values if is_finite(value)}
    best = (max if greater_is_better else min)(rivals) if len(rivals) > 1 else None
    return Row(name, [(number(value, digits), best is not None and value == best) for value in values])
