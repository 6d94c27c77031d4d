"""Reading the transformer in an exported folder, without running any code that lies there."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file
from torch import Tensor

from finetune.errors import FinetuneError
from finetune.model.folders import EXPORTED_HEAD

CODED_MODEL_TYPE = "finetuned"  # of an export that brings its own modelling file


def refuse_adapter(folder: Path) -> None:
    if (folder / "adapter_config.json").is_file() and not (folder / "config.json").exists():
        raise FinetuneError(
            f"{folder} holds a peft adapter alone, not a whole model. "
            "Give the run that it came from, or an export of that run without --adapter."
        )


def body_config(folder: Path) -> Any:
    """None unless the folder has our modelling file's config, which holds that of its transformer."""
    config = _config(folder)
    return transformers.AutoConfig.for_model(**config["body"]) if config.get("model_type") == CODED_MODEL_TYPE else None


def hidden_body(folder: Path) -> tuple[Any, dict[str, Tensor]] | None:
    """The config and weights of an export's transformer, where its own class would not find them by their names."""
    config, prefix = body_config(folder), "body."
    if config is None:
        if not (folder / EXPORTED_HEAD).is_dir():
            return None
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        saved, bare = getattr(transformers, config.architectures[0]), transformers.MODEL_MAPPING[type(config)]
        if saved.base_model_prefix == getattr(bare, "base_model_prefix", saved.base_model_prefix):
            return None
        prefix = f"{saved.base_model_prefix}."  # as in LlamaForQuestionAnswering
    weights = (each for path in sorted(folder.glob("model*.safetensors")) for each in load_file(path).items())
    return config, {name.removeprefix(prefix): value for name, value in weights if name.startswith(prefix)}


def _config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}
