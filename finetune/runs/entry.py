"""Training from files: what `finetune train` and `finetune resume` do."""

import json
import os
import time
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune import plugins
from finetune.errors import FinetuneError
from finetune.reading.inputs import STANDARD_INPUT, could_exist, file_of, is_pipe, names_in
from finetune.run_files import RUN_DESCRIPTION
from finetune.runs.launcher import launch
from finetune.schema import Json, Result
from finetune.settings.heads import settings_by_head
from finetune.settings.options import RunSettings, flag
from finetune.settings.search_space import checked_budget, search_settings
from finetune.tracking.logs import run_log


def train(**options: Any) -> Result:
    """Fine-tune a model on a file. The options are the flags of `finetune train`, with underscores.

    `train`, `dev`, `test` and `unlabelled` also take a DataFrame, a `datasets` data set or stream, or a list of
    dictionaries. `evaluator`, `head` and `task` also take the objects themselves.
    """
    with run_log():
        return start(RunSettings.of(_by_name(options)))


def search(**options: Any) -> Result:
    """Train with several settings, and keep the best model. The options are the flags of `finetune search`.

    A list gives the values to try, and a text such as "1e-5..1e-3" a range. `trials` or `time_limit` is the budget.
    """
    with run_log():
        return start(search_settings(_by_name(options)))


def resume(folder: str | os.PathLike[str], **options: Any) -> Result:
    """Continue a run that `train` started, from its folder or its mirror's URL. `options` replace the saved ones."""
    return start(resumed_settings(os.fspath(folder), _by_name(options)))


def start(settings: RunSettings, launched_at: float | None = None) -> Result:
    launched_at = launched_at or time.time()
    for name in ("model", "train" if settings.heads is None else "heads", "output"):
        if getattr(settings, name) is None:
            raise FinetuneError(f"{flag(name)} ({name}=) is required.")
    for head, each in settings_by_head(settings).items():
        _check_files(each, head)
    if settings.processes > 1 and "WORLD_SIZE" not in os.environ:
        return launch(settings, launched_at)
    with run_log():
        from finetune.runs.file_training import train_from_files

        return train_from_files(settings, launched_at)


def resumed_settings(place: str, options: Json) -> RunSettings:
    located: Json = {"output": place}
    if "://" in place:
        from finetune.storage.mirror import Mirror

        content = Mirror(place).read(RUN_DESCRIPTION)
        located = {"output": place.rstrip("/").rpartition("/")[2], "mirror": place}
    elif "output" in options:
        raise FinetuneError("--output is for a run that is fetched from a URL. To move a run, move its folder.")
    else:
        content = Path(place, RUN_DESCRIPTION).read_bytes() if Path(place, RUN_DESCRIPTION).is_file() else None
    if content is None:
        raise FinetuneError(f"There is no run to resume in {place}. Check the path, or start one with finetune train.")
    try:
        command = json.loads(content)["command"]
    except (ValueError, LookupError, TypeError):
        raise FinetuneError(f"The run.json in {place} is damaged. Repeat the train command with --resume.") from None
    if command is None:
        raise FinetuneError(f"The run in {place} was started by a script. Run that again with resume=True.")
    options = dict(options)
    if command.get("search"):
        budget = {name: options.pop(name, command["search"][name]) for name in ("trials", "time_limit")}
        command["search"] |= checked_budget(**budget)
    elif "trials" in options:
        raise FinetuneError(f"--trials is for a search, and the run in {place} is none. Leave it out.")
    if options.keys() & {"epochs", "max_steps"}:
        command |= {"epochs": None, "max_steps": None}
    return RunSettings.of(command | located | {"resume": True} | options)


def _by_name(options: Json, prefix: str = "") -> Json:
    """With a file or a name for each object, as a command would have."""
    named = dict(options)
    for name, role in (
        ("train", "train"),
        ("dev", "dev"),
        ("test", "test"),
        ("unlabelled", "train"),
        ("corpus", "train"),
    ):
        if named.get(name) is not None and names_in(named[name]) is None and not _lists_files(named[name]):
            named[name] = file_of(named[name], role)
    for kind in typing.get_args(plugins.Kind):
        if kind in named:
            named[kind] = plugins.name_for(kind, named[kind], prefix)
    if isinstance(heads := named.get("heads"), Mapping):
        named["heads"] = {
            name: _by_name(dict(each), f"{name}.") if isinstance(each, Mapping) else each
            for name, each in heads.items()
        }
    return named


def _lists_files(given: object) -> bool:
    """As the choices of a search do."""
    return isinstance(given, list) and bool(given) and all(isinstance(each, list) and names_in(each) for each in given)


def _check_files(settings: RunSettings, head: str) -> None:
    files = [(name, path) for name in ("train", "dev", "unlabelled") for path in getattr(settings, name) or ()]
    for name, path in (*files, *((name, getattr(settings, name)) for name in ("test", "label_names", "corpus"))):
        if path not in (None, STANDARD_INPUT) and not could_exist(str(path)):
            given = f"{name} in [heads.{head}], which is relative to the working folder" if head else flag(name)
            raise FinetuneError(f"There is no file {path}. Check the path given to {given}.")
        if path is not None and is_pipe(path):
            raise FinetuneError(f"{flag(name)} cannot be a pipe, since resuming reads it again. Save it to a file.")
    if settings.folds and (head or settings.dev_fraction is not None):
        other = "several heads" if head else "--dev-fraction"
        raise FinetuneError(f"--folds holds out every row of one training file in turn, and takes no {other}.")
    if settings.dev is not None and settings.dev_fraction is not None:
        raise FinetuneError("--dev-fraction holds out a part of --train, which --dev replaces. Give one of them.")
