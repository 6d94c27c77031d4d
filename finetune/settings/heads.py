"""The options of each of several heads, as the settings of a run of its own."""

import dataclasses
from collections.abc import Mapping

from finetune.errors import FinetuneError
from finetune.schema import Json
from finetune.settings.options import ReadingSettings, RunSettings, TaskSettings, closest_option, flag

_FILES = ("train", "dev", "test")
_OF_A_HEAD = (
    *(*_FILES, "task", "head", "evaluator", "fresh_head", "group_column", "dev_fraction"),
    *(each.name for part in (ReadingSettings, TaskSettings) for each in dataclasses.fields(part)),
)


def settings_by_head(settings: RunSettings) -> dict[str, RunSettings]:
    """What a head leaves out is as given for the whole run. A run of one head has the name ""."""
    if settings.heads is None:
        return {"": settings}
    if not settings.heads:
        raise FinetuneError("heads is empty. Give a table [heads.NAME] for each head, or leave it out.")
    for name in _FILES:
        if getattr(settings, name) is not None:
            raise FinetuneError(f"With several heads each has its own data. Move {flag(name)} under [heads.NAME].")
    if settings.unlabelled is not None:
        raise FinetuneError("--unlabelled is for a model with one head. Leave it out.")
    found = {}
    for name, options in settings.heads.items():
        if not isinstance(options, Mapping):
            raise FinetuneError(f"heads.{name} must be a table of options, such as train and task, not {options!r}.")
        own = {key: value for key, value in spelt(dict(options)).items() if key != "weight"}
        if unknown := [key for key in own if key not in settings.part(RunSettings)]:
            close = closest_option(unknown[0], ("weight", *_OF_A_HEAD))
            remedy = f"Did you mean {close!r}?" if close else f"A head takes: weight, {', '.join(_OF_A_HEAD)}."
            raise FinetuneError(f"The head {name}: There is no option {unknown[0]!r}. {remedy}")
        if own.get("mine_negatives", settings.mine_negatives):
            raise FinetuneError("--mine-negatives is for a model with one head. Leave it out.")
        instead = {"dev_fraction": None} if own.get("dev") else {}
        try:
            found[name] = RunSettings.of(settings.part(RunSettings) | instead | own | {"heads": None})
        except FinetuneError as error:
            raise FinetuneError(f"The head {name}: {error}") from None
        if shared := [key for key in own if key not in _OF_A_HEAD]:
            raise FinetuneError(f"The head {name}: {shared[0]} is for the whole run. Move it above the heads.")
        if found[name].train is None:
            raise FinetuneError(f"The head {name} has no data. Give it train.")
    return found


def weights_of(settings: RunSettings) -> Json:
    return {name: options.get("weight", 1.0) for name, options in (settings.heads or {}).items()}


def spelt(options: Json) -> Json:
    return {key.replace("-", "_"): value for key, value in options.items()}
