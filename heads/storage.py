"""A module's folder: `module.json`, which lists the other files, and weights in safetensors."""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from safetensors.torch import load_file, save_file
from torch import nn

FORMAT_VERSION = 5
DESCRIPTION = "module.json"
WEIGHTS = "model.safetensors"
_LARGE_BYTES = 1 << 28
_known_crcs: dict[tuple[int, ...], int] = {}

PathLike = str | os.PathLike[str]
Config = dict[str, Any]
"""A constructor's arguments, as JSON values."""

Module = TypeVar("Module", bound=nn.Module)
Stamp = tuple[str, int, int, int]  # of a file, which writing to it changes


class StorageError(ValueError):
    """A saved module is missing, damaged or does not fit."""


def checksum(path: Path) -> dict[str, int]:
    """Resuming asks for it several times, so a large file is read again only if it has changed."""
    found = path.stat()
    if found.st_size < _LARGE_BYTES:
        return {"bytes": found.st_size, "crc32": _crc_of(path)}
    if (key := (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)) not in _known_crcs:
        _known_crcs[key] = _crc_of(path)
    return {"bytes": found.st_size, "crc32": _known_crcs[key]}


def _crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
    return crc


def read_json(path: Path, *required: str) -> Any:
    """Read a JSON file of ours, and refuse one that is in a newer format or lacks a `required` key."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        raise StorageError(f"{path} is missing. Give the folder of a saved model, with all of its files.") from None
    except ValueError as error:
        raise StorageError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if isinstance(content, dict) and content.get("format_version", 0) > FORMAT_VERSION:
        raise StorageError(f"{path} has format version {content['format_version']}. Upgrade finetune to open it.")
    for key in required:
        if not isinstance(content, dict) or key not in content:
            raise StorageError(f"{path} is damaged: it has no {key!r}. Restore it from a copy.")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def others_files(folder: Path) -> set[Stamp]:
    """Before a save: what lies in `folder` without an earlier save having listed it."""
    listed = {}
    with suppress(StorageError):
        listed = read_json(folder / DESCRIPTION, "files")["files"]
    return {_stamp(path) for path in folder.glob("*") if path.is_file() and path.name not in listed}


def _stamp(path: Path) -> Stamp:
    found = path.stat()
    return path.name, found.st_ino, found.st_size, found.st_mtime_ns


def describe(folder: Path, module: nn.Module, config: Mapping[str, object], others: set[Stamp]) -> None:
    """Write `module.json`, once the other files are there. What it lists may be deleted, so `others` stay out."""
    found = (path for path in folder.iterdir() if path.is_file() and path.name != DESCRIPTION)
    files = sorted(path for path in found if _stamp(path) not in others)
    # Only weights are checksummed: people do edit a config or a chat template by hand.
    listing = {path.name: checksum(path) if path.suffix == ".safetensors" else None for path in files}
    content = {"format_version": FORMAT_VERSION, "class": type(module).__name__, "config": config, "files": listing}
    write_json(folder / DESCRIPTION, content)
    follow_umask(files, folder / DESCRIPTION)


def follow_umask(paths: Iterable[Path], plain_file: Path) -> None:
    """safetensors writes files that only their owner reads. Give them the mode of one that was written as usual."""
    for path in paths:
        # What is linked is also another's file, whose mode is not ours to change.
        if path.suffix == ".safetensors" and not path.is_symlink() and path.stat().st_nlink == 1:
            with suppress(OSError):  # a file system without modes
                shutil.copymode(plain_file, path)


def verified_config(folder: Path) -> Config:
    """The module's settings, after checking that its files are all there and its weights unchanged."""
    description = read_json(folder / DESCRIPTION, "files", "config")
    for name, expected in description["files"].items():
        path = folder / name
        if not path.is_file():
            raise StorageError(f"{path} is missing. Restore it from a copy.")
        if expected is not None and checksum(path) != expected:
            raise StorageError(f"{path} is damaged: its checksum is not the saved one. Restore it from a copy.")
    return description["config"]


def save_module(module: nn.Module, folder: PathLike, config: Mapping[str, object] | None = None) -> None:
    """Save any module's weights, with `config` or else its `get_config()` if it has one."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    others = others_files(folder)
    # Copies, since safetensors refuses tensors that share memory.
    weights = {name: value.detach().to("cpu", copy=True).contiguous() for name, value in module.state_dict().items()}
    save_file(weights, folder / WEIGHTS)
    describe(folder, module, getattr(module, "get_config", dict)() if config is None else config, others)


def load_weights(module: nn.Module, folder: Path) -> None:
    """Fill `module` in place from what `save_module` wrote."""
    verified_config(folder)
    try:
        module.load_state_dict(load_file(folder / WEIGHTS))
    except RuntimeError as error:
        raise StorageError(f"The weights in {folder} do not fit this {type(module).__name__}: {error}") from None


def load_module(cls: type[Module], folder: Path) -> Module:
    config = verified_config(folder)
    try:
        module = cls(**config)
    except TypeError as error:
        raise StorageError(
            f"{cls.__name__} cannot be built from the settings in {folder} ({error}). Pass an instance in place of "
            "the class, or give the class a get_config() method that returns its constructor's arguments."
        ) from None
    load_weights(module, folder)
    return module.eval()


def folder_of(module: nn.Module, output_path: PathLike) -> Path:
    """The module's own folder, given either that or the folder of the whole model."""
    path = Path(output_path)
    if (path / DESCRIPTION).exists():
        return path
    return min(path.glob(f"[0-9]*_{type(module).__name__}"), default=path)
