"""What a run's folder tells about a model, as far as it may be published: no paths, URLs or texts."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from finetune import run_files
from finetune.model.folders import model_root
from finetune.model.sequential import Model
from finetune.model.upstream import adapter_of
from finetune.reports.records import as_told
from finetune.run_files import Description, SavedScores
from finetune.schema import Json
from finetune.scores import numbers_of
from finetune.settings.heads import spelt
from finetune.settings.options import COURSE_SETTINGS, TaskSettings
from finetune.texts import file_name

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_OF_THE_COURSE = (*COURSE_SETTINGS, "total steps", "batch_size x accumulation_steps", "precision", "optimizer")
_OF_THE_HEAD = ("pooling", "body", "crf", "scheme", "loss", "compares_pair")
_ROLES = {"train": "training", "dev": "dev", "held_out": "dev, held out of the training files", "test": "test"}
_ROLES |= {"unlabelled": "training, with labels that the model guessed"}


class Facts(NamedTuple):
    hub_base: str | None
    local_base: str | None  # the last part of its path
    data: list[tuple[str, str, int | None]]  # the role, the files' names and the rows
    settings: Json
    step: int | None
    scored_step: int | None  # where the dev scores are those of an earlier model
    scores: dict[str, dict[str, float]]  # by the data's role
    of_4_bits: str = ""  # what the original weights change, for a model that was trained on a 4-bit base


def command_of(folder: Path, head_name: str | None) -> Json:
    """The options of the run that `folder` is or lies in. Empty for a script's."""
    run = _run_of(folder.resolve())
    command = _read(run / run_files.RUN_DESCRIPTION, Description).get("command") or {}
    if command.get("search"):  # the model is that of one trial
        return _read(run / run_files.REPORT_DATA, Json).get("settings", {})
    return command | spelt((command.get("heads") or {}).get(head_name, {}))


def _run_of(folder: Path) -> Path:
    return folder.parents[1] if folder.parent.name in ("best", "checkpoints") else folder


def gather_facts(folder: Path, model: Model, head_name: str | None) -> Facts:
    """`folder` is a run, one of its checkpoints or best models, or a model that was saved alone."""
    folder = folder.resolve()
    run, command = _run_of(folder), command_of(folder, head_name)
    state = _read(folder / run_files.CHECKPOINT_STATE, Json)
    others = sorted(run.glob(f"checkpoints/step-*/{run_files.CHECKPOINT_STATE}"), reverse=True)
    told = as_told(state or next(filter(None, (_read(path, Json) for path in others)), {}))
    dev_rows = told.sizes["dev"][0] if len(told.sizes["dev"]) == 1 and head_name is None else None
    counted = {"train": told.sizes["train"], "dev": dev_rows}

    dev = _read(model_root(folder) / run_files.SCORES, SavedScores)
    test = _read(run / run_files.TEST_SCORES, SavedScores)
    step = dev.get("step", state.get("progress", {}).get("step"))
    is_tested = test.get("step") == step or (folder == run and step is None)
    scores = {"dev": _numbers(dev, head_name), "test": _numbers(test, head_name) if is_tested else {}}
    if command.get("folds"):
        scores["out of fold"] = _numbers(_read(run / run_files.FOLDS, SavedScores), None)

    adapter = adapter_of(model.upstream)
    base = command.get("model") or (adapter.origin.name if adapter else None)
    is_on_hub = bool(base and _HUB_NAME.fullmatch(base))  # a run saves the path of a local one in full
    return Facts(
        base if is_on_hub else None,
        _last_part(base) if base and not is_on_hub else None,
        _data(command, model.metadata.get("rows") or counted),
        _settings(model, command, told.course),
        step,
        dev.get("scored_step"),
        {role: found for role, found in scores.items() if found},
    )


def _data(command: Json, rows: Mapping[str, int | None]) -> list[tuple[str, str, int | None]]:
    data = []
    for key, role in _ROLES.items():
        given = command.get(key) or ()
        names = ", ".join(map(_last_part, [given] if isinstance(given, str) else given))
        if names or rows.get(key):
            data.append((role, names, rows.get(key)))
    return data


def _settings(model: Model, command: Json, course: Json) -> Json:
    head, adapter = model.head.get_config(), adapter_of(model.upstream)
    settings = {name: head.get(name) for name in _OF_THE_HEAD} | {"max_length": model.upstream.max_length}
    usual = TaskSettings().part(TaskSettings) | {"freeze_upstream": False}
    settings |= {name: command[name] for name in usual if command.get(name, usual[name]) != usual[name]}
    if adapter is not None:
        settings |= adapter.settings()
    settings["teacher"] = command.get("teacher") and _last_part(command["teacher"])
    settings["recipe"] = model.metadata.get("recipe", {}).get("method")
    settings |= {name: course.get(name, command.get(name)) for name in _OF_THE_COURSE}
    return {name: value for name, value in settings.items() if value is not None and value is not False}


def _numbers(saved: SavedScores, head_name: str | None) -> dict[str, float]:
    prefix = f"{head_name}/" if head_name else ""
    numbers = numbers_of(saved.get("scores", {}))
    return {name.removeprefix(prefix): value for name, value in numbers.items() if name.startswith(prefix)}


def _last_part(name: str) -> str:
    if _HUB_NAME.fullmatch(name):
        return name
    return file_name(name.partition("?")[0] if "://" in name else name)


def _read(path: Path, kind: Callable[..., run_files.Content]) -> run_files.Content:
    """A card with fewer facts is better than no export."""
    try:
        return run_files.read_record(path, kind)
    except OSError:
        return kind()
