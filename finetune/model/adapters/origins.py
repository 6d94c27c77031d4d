"""The base model that an adapter is saved without: where it lies, and whether it is still the same."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from finetune.errors import FinetuneError
from finetune.files import destinations
from finetune.model.adapters import frozen, kept_bases
from finetune.model.folders import ADAPTER_WEIGHTS
from finetune.notices import logger
from finetune.runtime import shards
from heads import storage

Load = Callable[..., tuple[PreTrainedModel, set[str]]]
"""`loading.load_published`, which is handed down since a base may be an adapter itself."""

_just_read: WeakKeyDictionary[nn.Module, dict[str, torch.Size]] = WeakKeyDictionary()


class Origin(NamedTuple):
    name: str | None  # on the hub, or an absolute path; None for a model that was never saved
    revision: str | None
    checksums: dict[str, int]


def note_as_read(model: PreTrainedModel, absent: Collection[str]) -> None:
    """For a model in which only tables may grow before it is traced, so that its files need not be read twice."""
    _just_read[model] = {name: weight.shape for name, weight in weights_of(model).items() if name not in absent}


def trace(model: PreTrainedModel, weights: Mapping[str, Tensor], load: Load) -> tuple[Origin, set[str]]:
    """Where `model` came from, and the names of its `weights` that cannot be had from there."""
    name = model.name_or_path or None
    revision = None if name is None or Path(name).exists() else _cached_revision(name)
    kept: dict[str, Tensor] = {}
    try:
        name = str(Path(name).absolute()) if name is not None and Path(name).exists() else name
        if (shapes := _just_read.pop(model, None)) is not None:
            kept = {key: each for key, each in weights.items() if shapes.get(key) == each.shape}
        elif name is not None:
            reference, absent = load(type(model), name, revision, model.config, "auto")
            published = {key: each for key, each in weights_of(reference).items() if key not in absent}
            kept = {
                key: each
                for key, each in weights.items()
                if key in published and torch.equal(each.float().cpu(), published[key].float())
            }
    except FinetuneError:
        name = None
    if not kept:
        logger.warning("The frozen weights are not those of a published or saved model, so every save holds them too.")
    checksums = _of_adapter(name) or {key: checksum(each) for key, each in kept.items()}
    return Origin(name if kept else None, revision, checksums), weights.keys() - kept.keys()


def mismatch(
    name: str | None, weights: Mapping[str, Tensor], checksums: Mapping[str, int], replaced: Collection[str]
) -> bool:
    if ADAPTER_WEIGHTS in checksums:
        return checksums != _of_adapter(name)
    return any(
        key not in weights or checksum(weights[key]) != expected
        for key, expected in checksums.items()
        if key not in replaced
    )


def local_bases(name: str | None) -> Iterator[Path]:
    """The base may be an adapter too, with a base of its own."""
    while name is not None and Path(name).is_dir():
        yield Path(name).resolve()
        below = kept_bases.saved_base(Path(name))
        name = None if below is None else kept_bases.stand_in(below, Path(name)) or below["name"]


def refuse_replacing(name: str | None, target: Path, spared: Path | None) -> None:
    """Before writing to all of `target` but `spared`."""
    for base in local_bases(name):
        if spared is not None and base.is_relative_to(spared.resolve()):
            return
        if destinations.replaces(target, base):
            raise FinetuneError(
                f"{target} holds the base model, without which the adapter is lost. Give another folder."
            )


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and saved buffers. A tied weight comes once."""
    names = {each: name for name, each in reversed(model.state_dict(keep_vars=True).items())}
    return {name: each for each, name in reversed(names.items())}


def _cached_revision(name: str) -> str | None:
    """The hub's cache keeps each commit's files in a folder named after it."""
    try:
        return Path(str(transformers.utils.cached_file(name, "config.json", local_files_only=True))).parent.name or None
    except (OSError, ValueError):
        return None


def _of_adapter(name: str | None) -> dict[str, int]:
    """A base that is itself an adapter is known by its file, since merging rounds differently on each machine."""
    path = Path(name or "", ADAPTER_WEIGHTS)
    return {ADAPTER_WEIGHTS: storage.checksum(path)["crc32"]} if name and path.is_file() else {}


def checksum(weight: Tensor) -> int:
    """Of the values in bf16, so that it holds however they are kept."""
    if (noted := frozen.checksum_before_quantizing(weight)) is not None:
        return noted
    if (part := shards.part_behind(weight)) is not None and part.checksum is not None:
        return part.checksum
    return zlib.crc32(
        shards.whole(weight).detach().to("cpu", torch.bfloat16).reshape(-1).view(torch.int16).numpy().data
    )
