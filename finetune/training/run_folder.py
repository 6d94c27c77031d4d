"""A run's folder: who may write in it, and which of its files are the run's."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from finetune.errors import FinetuneError
from finetune.model.folders import MODEL_DESCRIPTION, MODULES, listed_folders, storage_errors
from finetune.run_files import (
    BEST_POINTER,
    HYPERPARAMETERS,
    KEPT_BASES,
    LOG,
    METRICS,
    REPORT,
    REPORT_DATA,
    RUN_DESCRIPTION,
    SCORES,
    SPEED,
    TEST_SCORES,
    is_own_report,
)
from finetune.training import sealed
from heads.storage import FORMAT_VERSION, read_json

TENSORBOARD = "tensorboard"

_LOCK = ".lock"
_OWN_FILES = (MODULES, MODEL_DESCRIPTION, SCORES, TEST_SCORES, METRICS, SPEED, LOG, HYPERPARAMETERS, REPORT_DATA)
_OWN_PATTERNS = (
    "checkpoints/step-*",
    "checkpoints/set-aside-*",
    BEST_POINTER,
    "best/step-*",
    f"{KEPT_BASES}/kept-*",
    f"{TENSORBOARD}/events.out.*",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def description(self) -> dict[str, Any]:
        """What `run.json` holds; empty where there is no run."""
        if not (self.path / RUN_DESCRIPTION).is_file():
            return {}
        with storage_errors():
            content = read_json(self.path / RUN_DESCRIPTION)
        return content if isinstance(content, dict) and "run_id" in content else {}

    def describe(self, **facts: Any) -> None:
        before = self.description()
        after = {"format_version": FORMAT_VERSION, "run_id": uuid.uuid4().hex} | before | facts
        if after != before:
            sealed.replace_json(self.path / RUN_DESCRIPTION, after)

    def has_model(self) -> bool:
        return (self.path / MODULES).exists() or (self.path / BEST_POINTER).exists()

    def check_usable(self, *, continues: bool, overwrite: bool, remedies: str) -> None:
        """Refuse a used folder, and any whose files we would replace without having written them."""
        if self.path.exists() and not self.path.is_dir():
            raise FinetuneError(f"The output {self.path} is a file. Give a folder.")
        entries = [path for path in self.path.glob("*") if path.name != _LOCK and not sealed.is_partial(path)]
        if entries and not (continues or overwrite):
            if self.description():
                raise FinetuneError(f"The output folder {self.path} already holds a run. {remedies}")
            raise FinetuneError(
                f"The output folder {self.path} is not empty. {remedies} Only a run's own files are ever replaced."
            )
        is_ours = self.description() or (self.path / MODEL_DESCRIPTION).exists()
        if is_ours or (continues and self.has_model()):
            return
        reserved = (RUN_DESCRIPTION, *_OWN_FILES, *_OWN_PATTERNS, "[01]_*")
        for path in (path for pattern in reserved for path in self.path.glob(pattern)):
            raise FinetuneError(
                f"{path} was not written by a run, and would be replaced. Choose another output folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a dead run is no obstacle."""
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        lock = filelock.FileLock(self.path / _LOCK)
        with sealed.write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                raise FinetuneError(f"Another run is using {self.path}. Stop it, or choose another folder.") from None
        try:
            with sealed.write_errors(self.path):
                self.remove_partials()
            yield
        finally:
            if made and [path.name for path in self.path.iterdir()] == [_LOCK]:  # nothing was started
                with suppress(OSError):
                    (self.path / _LOCK).unlink()
                    for path in made:
                        path.rmdir()
            lock.release()

    def remove_partials(self) -> None:
        for folder in (self.path, self.path / "checkpoints", self.path / "best", self.path / KEPT_BASES):
            sealed.remove_partials(folder)

    def clear(self) -> None:
        """Remove the files that a run wrote here, and no others."""
        copies = self.model_entries()
        # A kill part-way must leave neither an old checkpoint to resume from nor files without an owner.
        if self.description():
            self.describe(has_checkpoint=False)
        for pattern in _OWN_PATTERNS[:3]:
            for path in sorted(self.path.glob(pattern)):
                sealed.remove(path)
        for path in (*copies, *(path for each in (*_OWN_PATTERNS, *_OWN_FILES) for path in self.path.glob(each))):
            sealed.remove(path)
        if is_own_report(self.path / REPORT):
            sealed.remove(self.path / REPORT)
        sealed.remove(self.path / RUN_DESCRIPTION)

    def model_entries(self) -> list[Path]:
        """The files and folders of the model in the root, `modules.json` first."""
        names = [MODULES]
        with suppress(ValueError, LookupError, TypeError):
            names += [path.name for path in listed_folders(self.path)]
        for folder in self.path.glob("best/step-*"):
            names += [Path(name).parts[0] for name in sealed.read_manifest(folder).get("files", ())]
        return [self.path / name for name in dict.fromkeys(names) if name not in ("", "..", "/")]
