"""The model that a name stands for."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, has_file

from finetune.errors import FinetuneError
from finetune.model.folders import EXPORTED_HEAD
from finetune.model.pretrained import read_config
from finetune.model.sequential import Model
from finetune.prediction.exported import EXPORTED_SETTINGS, exported_model
from finetune.prediction.published import published_model
from finetune.run_files import (
    BEST_POINTER,
    EXPORT_LISTING,
    MODEL_DESCRIPTION,
    MODULES,
    RUN_DESCRIPTION,
    resume_command,
    warn_if_unfinished,
)

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)(/\w[\w.-]*)?")


def open_model(name: str, parts: Iterable[object]) -> Model:
    """A run or a saved model, an export, or a transformers model. Only the last two may be on the hub."""
    folder = Path(name)
    if (match := _HUB_NAME.fullmatch(name)) and not Path(match["owner"]).exists():  # or else it is a mistyped path
        if (downloaded := _export_on_hub(name)) is None:
            return published_model(name)
        folder = downloaded
    if _holds(folder, EXPORTED_HEAD, EXPORTED_SETTINGS):
        return exported_model(folder, list(parts))
    if _holds(folder, CONFIG_NAME, ADAPTER_CONFIG_NAME) and not _holds(folder, MODEL_DESCRIPTION):
        return published_model(str(folder))
    refuse_run_without_model(folder)
    model = Model.load(folder, parts)
    warn_if_unfinished(folder)
    return model


def refuse_run_without_model(folder: Path) -> None:
    if _holds(folder, RUN_DESCRIPTION) and not _holds(folder, MODULES, BEST_POINTER):
        raise FinetuneError(
            f"The run in {folder} has no saved model yet: it is still training, or was stopped before its first "
            f"evaluation. To continue it: {resume_command(folder)}"
        )


def _holds(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _export_on_hub(name: str) -> Path | None:
    """None for any other model there."""
    with suppress(OSError, ValueError):  # reading the config names the cause
        if has_file(name, EXPORT_LISTING):
            return Path(huggingface_hub.snapshot_download(name))
    try:
        read_config(name)
    except FinetuneError as error:
        raise FinetuneError(f"There is no folder {name}, so it was taken for a name on the hub. {error}") from error
    return None
