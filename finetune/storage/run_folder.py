"""A run's folder: who may write in it, and which of its files are the run's."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Unpack

import filelock

from finetune import run_files
from finetune.errors import FinetuneError
from finetune.files import destinations, ownership, partials
from finetune.model.folders import storage_errors
from finetune.notices import logger
from finetune.run_files import BEST_POINTER, LOCK, MODEL_DESCRIPTION, MODULES, RUN_DESCRIPTION, Description
from finetune.storage import sealed
from heads.storage import FORMAT_VERSION, read_json

_MODEL = (MODULES, MODEL_DESCRIPTION, run_files.SCORES, "[01]_*")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def description(self) -> Description:
        """What `run.json` holds; empty where there is no run."""
        with storage_errors():
            content = read_json(self.path / RUN_DESCRIPTION) if (self.path / RUN_DESCRIPTION).is_file() else {}
        return Description(**content) if isinstance(content, dict) and "run_id" in content else {}

    def describe(self, **facts: Unpack[Description]) -> None:
        before = self.description()
        after = Description(format_version=FORMAT_VERSION, run_id=uuid.uuid4().hex) | before | facts
        if after != before:
            sealed.replace_json(self.path / RUN_DESCRIPTION, after)

    def claim(self, *paths: Path) -> None:
        """Note files that only some runs write, so that they go with the run and a user's of the same name stay."""
        names = {path.relative_to(self.path).as_posix() for path in paths}
        self.describe(files=sorted({*self.description().get("files", ()), *names}))

    def has_model(self) -> bool:
        return (self.path / MODULES).exists() or (self.path / BEST_POINTER).exists()

    def check_usable(self, *, continues: bool, overwrite: bool, remedies: str) -> None:
        """Refuse a used folder, and any whose files we would replace without having written them."""
        if self.path.exists() and not self.path.is_dir():
            raise FinetuneError(f"The output {self.path} is a file. Give a folder.")
        destinations.guard(self.path, "--output (output=)")
        entries = [path for path in self.path.glob("*") if path.name != LOCK and not partials.is_partial(path)]
        if entries and not (continues or overwrite):
            if self.description():
                raise FinetuneError(f"The output folder {self.path} already holds a run. {remedies}")
            raise FinetuneError(
                f"The output folder {self.path} is not empty. {remedies} Only a run's own files are ever replaced."
            )
        if self.description() or (continues and self.has_model()):
            return
        has_model = (self.path / MODEL_DESCRIPTION).exists()
        if has_model and ownership.sealed_folders(self.path, "best"):  # a run that has lost its run.json
            return
        patterns = run_files.RUN_NAMES + (() if has_model else _MODEL)
        folders = [each for parent in ownership.SEALED_NAMES for each in ownership.sealed_folders(self.path, parent)]
        for path in [path for pattern in patterns for path in self.path.glob(pattern)] + folders:
            raise FinetuneError(
                f"{path} was not written by a run, and would be replaced. Choose another output folder."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when its process dies, so a dead run is no obstacle."""
        made = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            with ExitStack() as stack:
                with sealed.write_errors(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                    try:
                        is_locked = stack.enter_context(partials.holding(self.path / LOCK))
                    except filelock.Timeout:
                        made = []
                        raise destinations.in_use(self.path) from None
                    sealed.remove_partials(self.path)
                if not is_locked:
                    logger.warning("The disk of %s has no locks, so nothing keeps a second run out of it.", self.path)
                yield
        finally:
            with suppress(OSError):  # after the release, since Windows deletes no open file
                if made and all(path.name == LOCK for path in self.path.iterdir()):  # nothing was started
                    (self.path / LOCK).unlink(missing_ok=True)
                    for path in made:
                        path.rmdir()

    def remove_checkpoints(self) -> None:
        # A kill part-way must leave neither an old checkpoint to resume from nor files without an owner.
        if self.description():
            self.describe(has_checkpoint=False)
        for folder in (*ownership.sealed_folders(self.path, "checkpoints"), *ownership.set_aside_folders(self.path)):
            sealed.remove(folder)

    def remove_child(self, name: str) -> None:
        """One of its folds or trials, but for what a user has put there."""
        for path in ownership.within(self.path, [name] if name in self.description().get("children", ()) else []):
            if path.is_dir() and not path.is_symlink():
                sealed.remove_partials(path)
                RunFolder(path).clear()
                (path / LOCK).unlink(missing_ok=True)
                for folder in (*(path / each for each in ownership.SEALED_NAMES), path, path.parent):
                    with suppress(OSError):  # it is gone, or holds a user's files
                        folder.rmdir()

    def remove_weights(self) -> None:
        run = self.path
        self.remove_checkpoints()
        for child in self.description().get("children", ()):
            self.remove_child(child)
        (run / BEST_POINTER).unlink(missing_ok=True)
        sealed.remove_files(ownership.root_model_files(run), run)
        for folder in (*ownership.sealed_folders(run, "best"), *ownership.sealed_folders(run, run_files.KEPT_BASES)):
            sealed.remove(folder)

    def clear(self) -> None:
        """Remove the files that a run wrote here, and no others."""
        run = self.path
        self.remove_weights()
        report = filter(run_files.is_own_report, [run / run_files.REPORT])
        sealed.remove_files([*ownership.record_files(run), *report, run / RUN_DESCRIPTION], run)
