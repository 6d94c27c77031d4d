"""The model that a name stands for."""

from collections.abc import Iterable
from pathlib import Path

from finetune.errors import FinetuneError
from finetune.model.sequential import Model
from finetune.run_files import BEST_POINTER, MODULES, RUN_DESCRIPTION, resume_command, warn_if_unfinished


def open_model(name: str, parts: Iterable[object]) -> Model:
    refuse_run_without_model(Path(name))
    model = Model.load(name, parts)
    warn_if_unfinished(Path(name))
    return model


def refuse_run_without_model(folder: Path) -> None:
    if (folder / RUN_DESCRIPTION).exists() and not any((folder / name).exists() for name in (MODULES, BEST_POINTER)):
        raise FinetuneError(
            f"The run in {folder} has no saved model yet: it is still training, or was stopped before its first "
            f"evaluation. To continue it: {resume_command(folder)}"
        )
