"""Opening a saved upstream that holds an adapter in place of its transformer's weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from finetune.errors import FinetuneError
from finetune.model import kept_bases, origins, pretrained
from finetune.model.folders import module_folders, storage_errors
from finetune.model.lora import Adapter
from finetune.run_files import RUN_DESCRIPTION, read_object


def load_adapted(folder: Path, cls: Any, saved: Mapping[str, Any]) -> tuple[Any, Adapter]:
    name = kept_bases.stand_in(saved["base"], folder) or _present_place(saved["base"]["name"], folder)
    config = cls.config_class.from_pretrained(folder)
    if name is None:
        with torch.random.fork_rng(devices=[]):
            model = cls._from_config(config, dtype=torch.float32)
    else:
        try:
            model, _ = pretrained.load_published(cls, name, saved["base"]["revision"], config, torch.float32)
        except FinetuneError as error:
            raise FinetuneError(
                f"{folder} holds a LoRA adapter for {name}, which cannot be read. {origins.MOVING}"
            ) from error
    pretrained.detach_from_file(model)
    if (folder / transformers.utils.GENERATION_CONFIG_NAME).exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model, Adapter.restored(model.eval(), folder, {**saved, "base": saved["base"] | {"name": name}})


def merged(folder: Path, cls: Any, saved: Mapping[str, Any]) -> Any:
    model, adapter = load_adapted(folder, cls, saved)
    adapter.merge()
    return model


def _present_place(name: str | None, folder: Path) -> str | None:
    """Saved models never change, so a base that has moved is found by the --model of the run's latest launch."""
    if name is None or not Path(name).is_absolute() or Path(name).exists():
        return name
    runs = (read_object(parent / RUN_DESCRIPTION) for parent in folder.resolve().parents[:3])
    given = next((run["command"].get("model") for run in runs if run.get("command")), None)
    if given is None or not Path(given).exists():
        return name
    with storage_errors():
        found = next(iter(module_folders(Path(given))), Path(given))
    return name if found.resolve() == folder.resolve() else str(found)
