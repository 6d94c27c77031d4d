"""A run's own links to a base model that we wrote, since continuing or replacing that one would lose the adapter."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from finetune.model.folders import EXPORTED_HEAD, module_folders
from finetune.run_files import EXPORT_LISTING, KEPT_BASES, read_object
from heads import storage

Base = Mapping[str, Any]  # an `Origin` as it is saved


def place_in(run: Path, base: Base) -> Path:
    digest = zlib.crc32(json.dumps(base["checksums"], sort_keys=True).encode())
    return run / KEPT_BASES / f"kept-{digest:08x}"


def stand_in(base: Base, folder: Path) -> str | None:
    """What the run around the adapter in `folder` has kept, unless the base model's own files are still those."""
    places = (place_in(run, base) for run in folder.resolve().parents[:3])
    kept = next((place for place in places if base["name"] and place.is_dir()), None)
    if kept is None:
        return None
    pairs = ((kept / name, Path(base["name"], name)) for name in files_of(kept) if name.suffix == ".safetensors")
    return None if all(theirs.exists() and ours.samefile(theirs) for ours, theirs in pairs) else str(kept)


def base_of(model: Path) -> str | None:
    """The stand-in for the base of a saved model's adapter."""
    upstream = module_folders(model)[0]
    base = saved_base(upstream)
    return None if base is None else stand_in(base, upstream)


def chain(base: Base) -> list[tuple[Base, Path]]:
    """`base` and the bases under it, each with its folder, for as long as they are ours."""
    found: list[tuple[Base, Path]] = []
    name = base["name"]
    while name and Path(name).is_absolute() and _is_ours(folder := Path(name)):
        found.append((base, folder))
        if (below := saved_base(folder)) is None:
            break
        base, name = below, stand_in(below, folder) or below["name"]
    return found


def saved_base(folder: Path) -> Base | None:
    return read_object(folder / storage.DESCRIPTION).get("config", {}).get("lora", {}).get("base")


def _is_ours(folder: Path) -> bool:
    return (folder / storage.DESCRIPTION).exists() or (folder / EXPORT_LISTING).exists()


def files_of(folder: Path) -> list[Path]:
    paths = (*folder.glob("*"), *folder.glob(f"{EXPORTED_HEAD}/*"))
    return [path.relative_to(folder) for path in paths if path.is_file()]
