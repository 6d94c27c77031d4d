"""Nested state as JSON and safetensors, so that reading a checkpoint runs no pickle."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from finetune.errors import FinetuneError
from finetune.model.weight_files import read_tensor, write_tensors
from finetune.run_files import CHECKPOINT_STATE
from finetune.runtime import shards
from finetune.runtime.memory import untouched_zeros
from finetune.schema import State

_TENSORS = "state.safetensors"
_LEAST_ROWS_OF_A_TABLE = 4096
_LARGE_PARTS = ("optimizer", "other_optimizers", "average")


@dataclass(frozen=True)
class Unread:
    """A tensor that is still in its checkpoint."""

    saved: object
    path: Path

    def read(self) -> torch.Tensor:
        return _restored(self.saved, self.path)


def write_state(state: State, folder: Path) -> None:
    structure, tensors = flatten(state)
    write_tensors(tensors, folder / _TENSORS)
    (folder / CHECKPOINT_STATE).write_text(json.dumps(structure), encoding="utf-8")


def read_state(folder: Path) -> State:
    """The tensors that are as large as the model are left `Unread`."""
    parts = json.loads((folder / CHECKPOINT_STATE).read_text(encoding="utf-8"))
    return {name: _restored(part, folder / _TENSORS, name in _LARGE_PARTS) for name, part in parts.items()}


def flatten(state: object) -> tuple[object, dict[str, torch.Tensor]]:
    """JSON in which every other type is an object with one `$` key, and the tensors that it refers to."""
    tensors: dict[str, torch.Tensor] = {}

    def keep(tensor: torch.Tensor) -> str:
        name = str(len(tensors))
        tensors[name] = tensor
        return name

    def visit(value: object, path: str) -> object:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return {"$array" if isinstance(value, np.ndarray) else "$scalar": keep(torch.from_numpy(np.array(value)))}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, torch.Tensor):
            if (rows := _few_rows_in_use(value)) is not None:
                return {"$rows": [len(value), *(visit(each, path) for each in (rows, value.detach()[rows]))]}
            return {"$tensor": keep(value)}
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and not key.startswith("$") for key in value):
                return {key: visit(item, f"{path}.{key}") for key, item in value.items()}
            return {"$dict": [[visit(key, path), visit(item, f"{path}.{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple | set):
            items = [visit(item, path) for item in value]
            return items if isinstance(value, list) else {"$set" if isinstance(value, set) else "$tuple": items}
        raise FinetuneError(
            f"A checkpoint cannot hold the {type(value).__name__} at {path.lstrip('.')}. A state_dict may hold "
            "numbers, strings, tensors and arrays, in lists and dictionaries."
        )

    return visit(state, ""), tensors


def _few_rows_in_use(tensor: torch.Tensor) -> torch.Tensor | None:
    """Adam's moments are zero for each token that the data lacks, which can be most of a checkpoint."""
    if tensor.dim() != 2 or len(tensor) < _LEAST_ROWS_OF_A_TABLE or not tensor.is_floating_point():
        return None
    if shards.is_sharded(tensor):
        return None
    rows = tensor.any(1).nonzero().squeeze(1)
    return rows if len(rows) <= len(tensor) // 4 else None


def _restored(value: object, path: Path, leaves_unread: bool = False) -> Any:
    if isinstance(value, list):
        return [_restored(item, path, leaves_unread) for item in value]
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("$tensor" | "$rows", _)] if leaves_unread:
            return Unread(value, path)
        case [("$tensor", name)]:
            return read_tensor(path, name)
        case [("$rows", [count, *parts])]:
            rows, values = _restored(parts, path)
            return untouched_zeros((count, values.shape[1]), values.dtype).index_copy_(0, rows, values)
        case [("$array", name)]:
            return read_tensor(path, name).numpy()
        case [("$scalar", name)]:
            return read_tensor(path, name).numpy()[()]
        case [("$float", text)]:
            return float(text)
        case [("$bytes", text)]:
            return bytes.fromhex(text)
        case [("$dict" | "$tuple" | "$set" as tag, items)]:
            return {"$dict": dict, "$tuple": tuple, "$set": set}[tag](_restored(items, path, leaves_unread))
    return {key: _restored(item, path, leaves_unread) for key, item in value.items()}
