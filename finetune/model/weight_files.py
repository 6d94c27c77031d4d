"""Safetensors files that are written and read a tensor at a time, so that they may be larger than memory."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save, save_file
from torch import Tensor

from finetune.runtime import shards


def write_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """safetensors needs them all at once, so sharded ones are laid out here in its format."""
    if not any(map(shards.is_sharded, tensors.values())):
        on_host = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
        uses = Counter(each.untyped_storage().data_ptr() for each in on_host.values())
        is_shared = {name: uses[each.untyped_storage().data_ptr()] > 1 for name, each in on_host.items()}  # is refused
        save_file({name: each.clone() if is_shared[name] else each for name, each in on_host.items()}, path, metadata)
        return
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # which keeps each one aligned
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        each = tensors[name]
        start, end = end, end + each.numel() * each.dtype.itemsize
        header[name] = {"dtype": _name_of(each.dtype), "shape": list(each.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(shards.whole(tensors[name]).detach().cpu().reshape(-1).view(torch.uint8).numpy().data)


def shapes_in(path: Path) -> dict[str, torch.Size]:
    with safe_open(path, "pt") as file:
        return {name: torch.Size(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118


def read_tensors(path: Path, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
    """Each in memory of its own. A mapped file would stay in the process's memory, and may be removed."""
    with safe_open(path, "pt", backend="pread") as file:
        yield from ((name, file.get_tensor(name)) for name in names)


def read_tensor(path: Path, name: str) -> Tensor:
    return dict(read_tensors(path, [name]))[name]


def _name_of(dtype: torch.dtype) -> str:
    return json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"]
