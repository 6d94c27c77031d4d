"""What lets a run from files be continued: its saved command, and a model to start from."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from finetune import plugins
from finetune.errors import FinetuneError
from finetune.files import destinations
from finetune.model.adapters import kept_bases
from finetune.model.folders import module_folders
from finetune.model.loading import check_base
from finetune.model.upstream import pretrained_location
from finetune.reading.inputs import absolute
from finetune.run_files import resume_command
from finetune.runtime.processes import Runtime, launched_processes
from finetune.schema import Json
from finetune.settings.heads import settings_by_head, spelt, weights_of
from finetune.settings.options import FOR_ONE_LAUNCH, RunSettings
from finetune.storage import sealed
from finetune.storage.checkpoints import Checkpoints
from finetune.storage.mirror import Mirror
from finetune.storage.run_folder import RunFolder
from finetune.storage.store import Store


def latest_checkpoint(settings: RunSettings) -> Path | None:
    """Any will do for the heads' shapes; the trainer chooses the one to continue from."""
    found = Checkpoints(Path(str(settings.output))).oldest_first() if settings.continues else []
    return next((path for path in reversed(found) if sealed.find_damage(path) is None), None)


def check_base_model(settings: RunSettings) -> None:
    """Neither the output nor the mirror may take the place of the model or the data."""
    base, output = Path(str(settings.model)).resolve(), Path(str(settings.output))
    if settings.overwrite and base.exists() and base.is_relative_to(output.resolve()):
        raise FinetuneError(
            f"--overwrite would delete --model, which lies in {settings.output}. Choose another --output."
        )
    if settings.teacher and Path(settings.teacher).resolve().is_relative_to(output.resolve()):
        raise FinetuneError(f"--teacher lies in {settings.output}, and would be replaced. Choose another --output.")
    if launched_processes() == 1:  # before its checkpoints are read; with several processes the main one checks later
        destinations.refuse_run_in_use(output)
    data = [
        name
        for each in settings_by_head(settings).values()
        for name in (
            *(each.train or ()),
            *(each.dev or ()),
            *(each.unlabelled or ()),
            each.test,
            each.label_names,
            each.corpus,
        )
        if name is not None
    ]
    # A run that goes on from a checkpoint has what it needs, and its --model may be a part of itself.
    models = [] if settings.continues and Checkpoints(output).oldest_first() else [str(settings.model)]
    destinations.guard(output, "--output (output=)", models=models, data=data)
    if settings.mirror and (place := Mirror(settings.mirror).local_folder) is not None:
        destinations.guard(place, "--mirror (mirror=)", models=[str(settings.model)], data=data)


def with_reachable_model(settings: RunSettings) -> RunSettings:
    """What to build the model from. A run that goes on needs only its checkpoint, and for an adapter the base."""
    if not settings.continues:
        return settings
    output = Path(str(settings.output))
    if settings.mirror:
        Store(output, settings, Runtime(settings.device), "Choose another --mirror or --output.").fetch()
    before = RunFolder(output).description().get("command") or {}
    is_same = before.get("model") is None or _is_same_place(before["model"], str(settings.model))
    checkpoint = latest_checkpoint(settings)
    if settings.task is None and (checkpoint or before.get("folds") or before.get("search")):
        # It was guessed from the base model too, and a later release may guess otherwise.
        settings = dataclasses.replace(settings, task=before.get("task"))
    upstream = checkpoint and module_folders(checkpoint)[0]
    if upstream is not None and (base := kept_bases.saved_base(upstream)) is not None:
        if not is_same:
            check_base(upstream, pretrained_location(str(settings.model)))
            return settings
        kept = kept_bases.place_in(output, base)
        is_needed = kept_bases.stand_in(base, upstream) or _is_same_place(str(base["name"]), str(kept))
        return dataclasses.replace(settings, model=str(kept)) if is_needed and kept.is_dir() else settings
    if not (is_same or Path(str(settings.model)).resolve().is_relative_to(output.resolve())):
        has_moved = Path(before["model"]).is_absolute() and not Path(before["model"]).exists()
        if not (has_moved or settings.allow_changes):
            raise FinetuneError(
                f"This is not the run in {settings.output}: --model was {before['model']} and is now "
                f"{settings.model}. Put that back, which the run does not read again once it has a checkpoint, "
                "or choose another --output."
            )
        return settings
    if checkpoint is None or not before:
        return settings
    return dataclasses.replace(settings, model=str(checkpoint))


def refuse_other_kind_of_run(settings: RunSettings) -> None:
    before = RunFolder(Path(str(settings.output))).description() if settings.continues else {}
    command = before.get("command") or {}
    if before and (command.get("folds"), bool(command.get("search"))) != (settings.folds, bool(settings.search)):
        kind = "a search" if command.get("search") else "a single run"
        folds = f"with --folds {command['folds']}" if command.get("folds") else "without --folds"
        raise FinetuneError(
            f"{settings.output} holds {kind} {folds}. Continue that with {resume_command(str(settings.output))}, "
            "or choose another --output."
        )


def _is_same_place(first: str, second: str) -> bool:
    return first == second or Path(first).resolve() == Path(second).resolve()


def command_to_save(settings: RunSettings, by_head: Mapping[str, RunSettings]) -> Json:
    """With each task as it was chosen."""
    command = _with_absolute_paths(settings)
    if settings.heads is None:
        return command | {"task": _with_absolute_paths(by_head[""])["task"]}
    command["heads"] = {}
    for name, given in settings.heads.items():
        whole = _with_absolute_paths(by_head[name]) | {"weight": weights_of(settings)[name]}
        command["heads"][name] = {key: whole[key] for key in (*spelt(given), "task")}
    return command


def _with_absolute_paths(settings: RunSettings) -> Json:
    """So that the run resumes from any working directory."""
    command = {name: value for name, value in settings.part(RunSettings).items() if name not in FOR_ONE_LAUNCH}
    for name in ("model", "teacher", "label_names", "mirror"):
        value = command[name]
        if value is not None and (Path(value).exists() or (name == "mirror" and "://" not in value)):
            command[name] = str(Path(value).absolute())
    for name in ("train", "dev", "unlabelled"):
        command[name] = command[name] and list(map(absolute, command[name]))
    for name in ("test", "corpus"):
        command[name] = command[name] and absolute(command[name])
    for name in ("task", "head"):
        command[name] = command[name] and plugins.absolute(command[name])
    if settings.search is not None:
        space = {name: _absolute_choices(name, each, settings) for name, each in settings.search["space"].items()}
        command["search"] = settings.search | {"space": space}
    command["evaluator"] = settings.evaluator and list(map(plugins.absolute, settings.evaluator))
    return command


def _absolute_choices(name: str, values: object, settings: RunSettings) -> object:
    if name not in ("model", "train", "unlabelled", "head") or not isinstance(values, list):
        return values
    trials = (RunSettings.of(settings.part(RunSettings) | {name: each, "search": None}) for each in values)
    return [_with_absolute_paths(each)[name] for each in trials]
