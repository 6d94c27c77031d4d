"""A run's headline figures, settings, versions and speed, in words."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import PurePath
from statistics import median
from typing import NamedTuple

from finetune.reports.records import RunRecord
from finetune.reports.wording import is_finite, number
from finetune.schema import Scores
from finetune.scores import interval_text
from finetune.settings.options import RunSettings
from finetune.settings.times import format_duration
from finetune.texts import clipped, file_name

_DEFAULTS = {each.name: each.default for each in dataclasses.fields(RunSettings)}
_ALWAYS_SHOWN = ("scheduler", "seed")
_LONGEST_SETTING = 400


class Tile(NamedTuple):
    title: str
    value: str
    note: str = ""
    interval: str = ""


def subtitle(run: RunRecord) -> list[str]:
    task, model, train = (run.settings.get(name) for name in ("task", "model", "train"))
    if model and PurePath(model).is_absolute():
        model = file_name(model)
    files = ", ".join(map(file_name, [train] if isinstance(train, str) else train or ()))
    heads = ", ".join(run.settings.get("heads", ()))
    return [each for each in (heads or task, model or " + ".join(run.course.get("modules") or ()), files) if each]


def tiles(run: RunRecord) -> list[Tile]:
    found, metric, total = [], run.metric, run.course.get("total steps")
    if metric in run.scores:
        found.append(_score_tile("Dev", str(metric), run.scores, f"of {run.scored_as}"))
    if folds := run.folds:
        found.append(_score_tile("Out-of-fold", folds["metric"], folds["scores"], f"over {folds['count']} folds"))
    if not found and "loss_train" in run.series:
        found.append(Tile("Training loss", number(run.latest("loss_train")), "of the latest step"))
    # The test file has no dev set's prefix.
    tested = next((name for name in (metric, (metric or "").partition("/")[2]) if name in run.test_scores), None)
    if tested:
        found.append(_score_tile("Test", tested, run.test_scores, file_name(run.settings.get("test", ""))))
    steps = f"{run.last_step:,}" + (f" of {total:,}" if total and total != run.last_step else "")
    if run.saved_step is None:
        found.append(Tile("Step", steps, "no model is saved yet"))
    else:
        found.append(Tile(f"{run.saved_as.capitalize()} step", f"{run.saved_step:,}", f"ran {steps}"))
    if duration := training_time(run):
        resumed = {0: "in one go", 1: "resumed once"}.get(len(run.resumes), f"resumed {len(run.resumes)} times")
        found.append(Tile("Training time", duration, resumed))
    if speed := usual_speed(run, "examples"):
        found.append(Tile("Speed", speed, "examples a second"))
    return found


def _score_tile(side: str, name: str, scores: Scores, note: str) -> Tile:
    return Tile(f"{side} {name}", number(scores[name]), note, interval_text(scores, name, number))


def training_time(run: RunRecord) -> str | None:
    seconds = run.latest("seconds_total")
    return None if seconds is None else f"{seconds:.1f}s" if seconds < 10 else format_duration(seconds)


def usual_speed(run: RunRecord, unit: str) -> str | None:
    series = run.speeds.get(f"{unit}_per_second")
    if not (values := list(filter(is_finite, series.values)) if series else []):
        return None
    speed = median(values)
    return f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"


def settings(run: RunRecord) -> dict[str, str]:
    return {name: _setting(value) for name, value in run.settings.items()}


def chosen_settings(run: RunRecord) -> tuple[dict[str, str], dict[str, str]]:
    """Those that the user or the run chose, and those left at their defaults."""
    usual = {name for name, value in run.settings.items() if value == _DEFAULTS.get(name) and name not in _ALWAYS_SHOWN}
    shown = settings(run).items()
    return {k: v for k, v in shown if k not in usual}, {k: v for k, v in shown if k in usual}


def fact_groups(run: RunRecord) -> dict[str, dict[str, str]]:
    course, plan, sizes, memory = run.course, run.plan, run.sizes, run.latest("device_memory_gib")
    groups: dict[str, Mapping[str, object]] = {
        "Data and model": {
            "training examples": sizes["train"] and f"{sizes['train']:,}",
            "dev examples": " + ".join(map(number, sizes["dev"])) or None,
            "trained weights": sizes["weights"] and f"{sizes['weights']:,}",
            **{name: course.get(name) for name in ("modules", "optimizer", "evaluator")},
        },
        "Speed": {
            "training time": training_time(run),
            **{f"{unit} a second": usual_speed(run, unit) for unit in ("examples", "tokens")},
            "skipped steps": int(run.latest("skipped_steps") or 0) or None,
            "resumed after steps": run.resumes or None,
            "peak GPU memory": memory and f"{memory:.1f} GiB",
            **{name: plan.get(name) for name in ("device", "precision", "layout", "execution", "processes", "threads")},
        },
        "Versions": run.versions,
    }
    known = {title: {k: _setting(v) for k, v in each.items() if v is not None} for title, each in groups.items()}
    return {title: each for title, each in known.items() if each}


def _setting(value: object) -> str:
    if isinstance(value, list):
        return clipped(", ".join(map(_setting, value)), _LONGEST_SETTING)
    if isinstance(value, float):
        return f"{value:.6g}"
    return clipped(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), _LONGEST_SETTING)
