"""The output folder: an export is written aside, and replaces only the files of an earlier one."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from finetune import run_files
from finetune.errors import FinetuneError
from finetune.run_files import EXPORT_LISTING
from finetune.training import sealed
from heads.storage import write_json


def check_destination(output: Path, overwrite: bool) -> None:
    if not _nearest(output).is_dir():
        raise FinetuneError(f"{_nearest(output)} is not a folder. Give another place to export to.")
    if not output.exists() or all(map(sealed.is_partial, output.iterdir())):
        return
    if not (output / EXPORT_LISTING).is_file():
        raise FinetuneError(f"{output} is not empty, and holds no export to replace. Give a new or empty folder.")
    if not overwrite:
        raise FinetuneError(f"{output} holds an export already. Pass --overwrite to replace it, or give a new folder.")


@contextmanager
def writing(output: Path) -> Iterator[Path]:
    """Yields a folder to fill. Unless an error leaves it, its files then become those of `output`."""
    aside = run_files.aside(_nearest(output) / "export")  # on the same file system, and needing no new parents yet
    try:
        aside.mkdir()
        yield aside
        names = sorted(path.relative_to(aside).as_posix() for path in aside.rglob("*") if path.is_file())
        write_json(aside / EXPORT_LISTING, {"files": names})
        for name in names:
            # safetensors writes files that only their owner reads.
            shutil.copymode(aside / EXPORT_LISTING, aside / name)
            sealed.sync(aside / name)
        if output.exists():
            _replace(output, aside, names)
        else:
            output.parent.mkdir(parents=True, exist_ok=True)
            aside.rename(output)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FinetuneError(f"Cannot write {output}: {reason}. Make room there, or give another folder.") from error
    finally:
        shutil.rmtree(aside, ignore_errors=True)


def _replace(output: Path, aside: Path, names: list[str]) -> None:
    earlier = _listed(output)
    for name in names:
        if name not in earlier and os.path.lexists(output / name):
            raise FinetuneError(f"{output / name} was not written by an export, and would be replaced. Move it away.")
    # A kill part-way must leave neither a mix of two models nor files without an owner.
    sealed.replace_json(output / EXPORT_LISTING, {"files": sorted({*earlier, *names})})
    for name in earlier:
        (output / name).unlink(missing_ok=True)
        if (folder := (output / name).parent) != output:
            with suppress(OSError):  # while it holds other files
                folder.rmdir()
    for name in (*names, EXPORT_LISTING):
        (output / name).parent.mkdir(exist_ok=True)
        (aside / name).replace(output / name)


def _listed(output: Path) -> list[str]:
    """The listing may have come from elsewhere, so a name that leads out of the folder does not count."""
    try:
        names = json.loads((output / EXPORT_LISTING).read_bytes())["files"]
        return [name for name in names if (output / name).parent.resolve().is_relative_to(output.resolve())]
    except FileNotFoundError:
        return []
    except (ValueError, LookupError, TypeError):
        raise FinetuneError(
            f"{output / EXPORT_LISTING} is damaged, so its files are unknown. Give a new folder."
        ) from None


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.absolute().parents) if os.path.lexists(each))
