"""The rows of a search's trials, and the checks before the first."""

from finetune.errors import FinetuneError
from finetune.model.pretrained import read_config
from finetune.model.upstream import pretrained_location
from finetune.notices import logger, recording
from finetune.runs.continuing import check_base_model
from finetune.runs.splits import Splits, read
from finetune.runs.suggesting import import_optuna
from finetune.schema import Json
from finetune.settings.options import RunSettings, flag
from finetune.settings.search_space import OF_THE_DATA


def check_search(settings: RunSettings, splits: Splits, space: Json) -> None:
    """What would fail in a late trial fails now."""
    import_optuna()
    (data,) = splits.heads.values()
    if not (data.dev or settings.folds):
        raise FinetuneError("A search needs rows to score its trials on. Give --dev or --folds, or hold some out.")
    if settings.folds and "seed" in space:
        raise FinetuneError("Each --seed would deal other folds, so the trials would not compare. Give it one value.")
    for name in ("model", "train", "unlabelled"):
        for value in space.get(name, ()):
            check_base_model(RunSettings.of(settings.part(RunSettings) | {name: value}))
    for model in space.get("model", ()):
        read_config(pretrained_location(model, verify=False))
    for name in space.keys() & OF_THE_DATA:
        others = (read_with(settings, splits, {name: value}) for value in space[name])
        if len({_scored_places(settings, each) for each in others}) > 1:
            raise FinetuneError(
                f"Each value of {flag(name)} would be scored on other rows. Give --dev, and no --folds."
            )


def _scored_places(settings: RunSettings, splits: Splits) -> tuple[str, ...]:
    """In the training file."""
    (data,) = splits.heads.values()
    held = data.dev if data.is_held_out and isinstance(data.dev, list) else []
    return tuple(row["origin"] for row in (data.training.rows if settings.folds else held))


def read_with(settings: RunSettings, splits: Splits, options: Json) -> Splits:
    """The seed of the hold-out stays, whichever a trial has."""
    if not (changes := {name: options[name] for name in OF_THE_DATA if name in options}):
        return splits
    with recording() as notices:
        found = read(RunSettings.of(settings.part(RunSettings) | changes))
    for notice in notices:
        if notice.levelname == "WARNING":
            logger.handle(notice)
    return found
