"""The best model: immutable folders, a pointer to one of them, and its copy in the run's root."""

from __future__ import annotations

import filecmp
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune.model.folders import MODULES
from finetune.run_files import BEST_POINTER, aside
from finetune.training import sealed
from finetune.training.run_folder import RunFolder
from heads.storage import FORMAT_VERSION


class BestModels:
    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder = run_folder
        self._root = run_folder.path
        self.path = (self._root / BEST_POINTER).parent

    def new_name(self, step: int) -> str:
        """Never used before: a step that is repeated after a crash must not touch the folder of its first time."""
        return f"step-{step:08d}-{uuid.uuid4().hex[:6]}"

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with sealed.sealing(self.path / name, {}) as folder:
            yield folder
        self.point_at(name)

    def point_at(self, name: str) -> None:
        sealed.replace_json(self._root / BEST_POINTER, {"format_version": FORMAT_VERSION, "folder": name})
        source = self.path / name
        files = sealed.read_manifest(source)["files"]
        if all(_is_same(source / file, self._root / file) for file in files):
            return
        with sealed.write_errors(self._root):
            # All old entries go before any new one comes, and modules.json marks a whole copy: never a mix of two.
            for path in self._run_folder.model_entries():
                sealed.remove(path)
            for entry in sorted(source.iterdir(), key=lambda path: path.name == MODULES):
                if entry.name != sealed.MANIFEST:
                    partial = aside(self._root / entry.name)
                    if entry.is_dir():
                        shutil.copytree(entry, partial, copy_function=sealed.link_or_copy)
                    else:
                        sealed.link_or_copy(entry, partial)
                    partial.rename(self._root / entry.name)
            sealed.sync(self._root)

    def keep_only(self, names: Collection[str | None]) -> None:
        for folder in self.path.glob("step-*"):
            if folder.name not in names:
                sealed.remove(folder)


def _is_same(original: Path, copy: Path) -> bool:
    return copy.is_file() and (copy.samefile(original) or filecmp.cmp(original, copy, shallow=False))
