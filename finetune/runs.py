"""Training from files: what `finetune train` and `finetune resume` do."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import shlex
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.errors import FinetuneError
from finetune.launcher import launch
from finetune.result import Result
from finetune.settings import RunSettings, TrainingSettings, flag
from finetune.tracking.logs import run_log

logger = logging.getLogger("finetune")

_REMEDIES = "Pass --resume to continue a run there, --overwrite to replace it, or choose another --output."
_FOR_ONE_LAUNCH = ("output", "overwrite", "resume", "checkpoint", "allow_changes", "until")
_MOST_HELD_OUT = 500


def train(**options: Any) -> Result:
    """Fine-tune a model on a file. The options are the flags of `finetune train`, with underscores."""
    return run(RunSettings.of(options))


def resume(folder: str | os.PathLike[str], **options: Any) -> Result:
    """Continue a run that `train` started, from its folder or its mirror's URL. `options` replace the saved ones."""
    return run(resumed_settings(os.fspath(folder), options))


def run(settings: RunSettings, launched_at: float | None = None) -> Result:
    launched_at = launched_at or time.time()
    for name in ("model", "train", "output"):
        if getattr(settings, name) is None:
            raise FinetuneError(f"{flag(name)} ({name}=) is required.")
    for path in filter(None, (settings.train, settings.dev)):
        if not Path(path).exists():
            raise FinetuneError(
                f"There is no file {path}. Check the path given to --{'train' if path == settings.train else 'dev'}."
            )
    if settings.dev is not None and settings.dev_fraction is not None:
        raise FinetuneError("--dev-fraction holds out a part of --train, which --dev replaces. Give one of them.")
    if settings.processes > 1 and "WORLD_SIZE" not in os.environ:
        return launch(settings, launched_at)
    with run_log():
        return _train_here(settings, launched_at)


def resumed_settings(place: str, options: Mapping[str, Any]) -> RunSettings:
    located: dict[str, Any] = {"output": place}
    if "://" in place:
        from finetune.training.mirror import Mirror

        content = Mirror(place).read("run.json")
        located = {"output": place.rstrip("/").rpartition("/")[2], "mirror": place}
    elif "output" in options:
        raise FinetuneError("--output is for a run that is fetched from a URL. To move a run, move its folder.")
    else:
        content = Path(place, "run.json").read_bytes() if Path(place, "run.json").is_file() else None
    if content is None:
        raise FinetuneError(f"There is no run to resume in {place}. Check the path, or start one with finetune train.")
    try:
        command = json.loads(content)["command"]
    except (ValueError, LookupError, TypeError):
        raise FinetuneError(f"The run.json in {place} is damaged. Repeat the train command with --resume.") from None
    if command is None:
        raise FinetuneError(f"The run in {place} was started by a script. Run that again with resume=True.")
    if options.keys() & {"epochs", "max_steps"}:
        command |= {"epochs": None, "max_steps": None}
    return RunSettings.of(command | located | {"resume": True} | dict(options))


def _train_here(settings: RunSettings, launched_at: float) -> Result:
    from finetune.data.randomness import keeping_random_state, set_seed
    from finetune.tasks import TASKS
    from finetune.trainer import Caller, Trainer
    from finetune.training.defaults import FRESH_HEAD_LR
    from finetune.training.run_folder import RunFolder
    from finetune.training.runtime import choose_device

    assert settings.train is not None and settings.output is not None
    if "WORLD_SIZE" not in os.environ:  # before the slow loading; with several processes the main one checks later
        folder = RunFolder(Path(settings.output))
        folder.check_usable(continues=settings.continues, overwrite=settings.overwrite, remedies=_REMEDIES)
    task = TASKS[settings.task]
    rows, columns = task.read(settings.train, settings, {}, labelled=True)
    if settings.dev is not None:
        dev_rows = task.read(settings.dev, settings, columns, labelled=True)[0]
    else:
        rows, dev_rows = _hold_out(rows, settings)
    with keeping_random_state(choose_device(settings.device)):
        set_seed(settings.seed)
        model = task.build(_with_reachable_model(settings), rows)
    model.metadata = {"task": task.name, "columns": columns}

    options = settings.part(TrainingSettings)
    if settings.head_lr is None and settings.lr is not None:  # this head is fresh, whatever suits the body
        options["head_lr"] = FRESH_HEAD_LR
    trainer = Trainer(model, rows, dev_rows or None, output=settings.output, **options)
    how_to_continue = f"To continue: finetune resume {shlex.quote(settings.output)}"
    trainer._caller = Caller(_REMEDIES, how_to_continue, _command_to_save(settings), launched_at)
    return trainer.fit()


def _with_reachable_model(settings: RunSettings) -> RunSettings:
    """A checkpoint holds the whole model, so a run goes on where the folder of its base model is gone."""
    from finetune.training.checkpoints import Checkpoints

    base = Path(str(settings.model))
    if settings.continues and base.is_absolute() and not base.exists():
        checkpoint = Checkpoints(Path(str(settings.output))).choose(None)
        return dataclasses.replace(settings, model=str(checkpoint or base))
    return settings


def _hold_out(rows: list[dict[str, Any]], settings: RunSettings) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    from finetune.data.holdout import hold_out

    fraction = settings.dev_fraction
    if fraction is None:
        fraction = min(0.1, max(_MOST_HELD_OUT / len(rows), 0.02))
    kept, held = hold_out(rows, fraction=fraction, seed=settings.seed) if fraction else (rows, [])
    if held:
        logger.info(
            "No --dev file: holding out %d of %d rows, stratified, with seed %d.", len(held), len(rows), settings.seed
        )
    else:
        logger.warning("No rows are held out, so nothing is scored and the last model is kept.")
    return kept, held


def _command_to_save(settings: RunSettings) -> dict[str, Any]:
    """With absolute paths, so that the run resumes from any working directory."""
    command = {name: value for name, value in settings.part(RunSettings).items() if name not in _FOR_ONE_LAUNCH}
    for name in ("model", "train", "dev", "mirror"):
        value = command[name]
        if value is not None and (Path(value).exists() or (name == "mirror" and "://" not in value)):
            command[name] = str(Path(value).absolute())
    return command
