"""What lets a run from files be continued: its saved command, and a model to start from."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune import plugins
from finetune.errors import FinetuneError
from finetune.head_options import spelt, weights_of
from finetune.model import kept_bases
from finetune.reading.inputs import absolute
from finetune.settings import FOR_ONE_LAUNCH, RunSettings
from finetune.training import sealed
from finetune.training.checkpoints import Checkpoints
from finetune.training.run_folder import RunFolder


def latest_checkpoint(settings: RunSettings) -> Path | None:
    """Any will do for the heads' shapes; the trainer chooses the one to continue from."""
    found = Checkpoints(Path(str(settings.output))).oldest_first() if settings.continues else []
    return next((path for path in reversed(found) if sealed.find_damage(path) is None), None)


def check_base_model(settings: RunSettings) -> None:
    base, output = Path(str(settings.model)).resolve(), Path(str(settings.output)).resolve()
    if settings.overwrite and base.exists() and base.is_relative_to(output):
        raise FinetuneError(
            f"--overwrite would delete --model, which lies in {settings.output}. Choose another --output."
        )
    if settings.continues and not settings.allow_changes:
        before = (RunFolder(output).description().get("command") or {}).get("model", str(base))
        has_moved = Path(before).is_absolute() and not Path(before).exists()
        if not has_moved and before != settings.model and Path(before).resolve() != base:
            raise FinetuneError(
                f"This is not the run in {settings.output}: --model was {before} and is now {settings.model}. "
                "Put that back, or choose another --output."
            )


def with_reachable_model(settings: RunSettings) -> RunSettings:
    """A run goes on where the folder of its base model is gone: a checkpoint holds the whole model, or names a copy."""
    base = Path(str(settings.model))
    if settings.continues and base.is_absolute() and not base.exists():
        checkpoint = Checkpoints(Path(str(settings.output))).choose(None)
        kept = checkpoint and kept_bases.base_of(checkpoint)
        return dataclasses.replace(settings, model=str(kept or checkpoint or base))
    return settings


def command_to_save(settings: RunSettings, by_head: Mapping[str, RunSettings]) -> dict[str, Any]:
    """With each task as it was chosen."""
    command = _with_absolute_paths(settings)
    if settings.heads is None:
        return command | {"task": _with_absolute_paths(by_head[""])["task"]}
    command["heads"] = {}
    for name, given in settings.heads.items():
        whole = _with_absolute_paths(by_head[name]) | {"weight": weights_of(settings)[name]}
        command["heads"][name] = {key: whole[key] for key in (*spelt(given), "task")}
    return command


def _with_absolute_paths(settings: RunSettings) -> dict[str, Any]:
    """So that the run resumes from any working directory."""
    command = {name: value for name, value in settings.part(RunSettings).items() if name not in FOR_ONE_LAUNCH}
    for name in ("model", "label_names", "mirror"):
        value = command[name]
        if value is not None and (Path(value).exists() or (name == "mirror" and "://" not in value)):
            command[name] = str(Path(value).absolute())
    for name in ("train", "dev"):
        command[name] = command[name] and list(map(absolute, command[name]))
    command["test"] = settings.test and absolute(settings.test)
    for name in ("task", "head"):
        command[name] = command[name] and plugins.absolute(command[name])
    command["evaluator"] = settings.evaluator and list(map(plugins.absolute, settings.evaluator))
    return command
