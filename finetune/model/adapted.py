"""Opening a saved upstream that holds an adapter in place of its transformer's weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from finetune.errors import FinetuneError
from finetune.model import origins, pretrained
from finetune.model.lora import Adapter


def load_adapted(folder: Path, cls: Any, saved: Mapping[str, Any]) -> tuple[Any, Adapter]:
    name, config = saved["base"]["name"], cls.config_class.from_pretrained(folder)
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
    return model, Adapter.restored(model.eval(), folder, saved)


def merged(folder: Path, cls: Any, saved: Mapping[str, Any]) -> Any:
    model, adapter = load_adapted(folder, cls, saved)
    adapter.merge()
    return model
