"""A run that is made of other runs, each in a folder under its own: the folds, or the trials of a search."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from finetune.digest import digest
from finetune.errors import FinetuneError, Paused
from finetune.notices import logger
from finetune.run_files import LOG
from finetune.runs.continuing import command_to_save, with_reachable_model
from finetune.runs.splits import Splits
from finetune.runtime.processes import Runtime
from finetune.schema import Json, Result, Row
from finetune.settings.options import COURSE_SETTINGS, RunSettings, TrainingSettings, flag
from finetune.storage import sealed
from finetune.storage.mirror import Mirror, child_url
from finetune.storage.run_folder import RunFolder
from finetune.storage.store import Store
from finetune.tasks.codec import without
from finetune.tracking.logs import PROGRESS, run_log
from finetune.trainer.trainer import Caller
from finetune.training.loop import Loop

_STEP_SIZE = ("batch_size", "accumulation_steps", "accumulation_by_epoch")
_FREE_TO_CHANGE = {*TrainingSettings().part(TrainingSettings), "processes", "output", "heads"} - {
    *COURSE_SETTINGS,
    *_STEP_SIZE,
}
_FILES = (
    "train",
    "dev",
    "test",
    "unlabelled",
    "label_names",
    "corpus",
)  # which may move, since their rows are compared


@dataclasses.dataclass
class Parent:
    """Every process calls each method, but for those that say otherwise."""

    settings: RunSettings
    caller: Caller
    store: Store
    runtime: Runtime
    loop: Loop | None = None  # of the latest child
    _first_step: int = 0  # of that child, in this launch
    _warnings: set[str] = dataclasses.field(default_factory=set)

    @property
    def path(self) -> Path:
        return self.store.folder.path

    def settings_of(self, child: str, **changes: object) -> RunSettings:
        mirror = self.settings.mirror and child_url(self.settings.mirror, child)
        own = {"output": str(self.path / child), "mirror": mirror, "test": None, "search": None}
        launch = {"resume": True, "overwrite": False, "checkpoint": None}
        return RunSettings.of(self.settings.part(RunSettings) | own | launch | changes)

    def train(self, child: str, settings: RunSettings, train: Callable[[RunSettings, Caller], Result]) -> Result:
        """Starts or continues it. Of its log, the terminal gets the progress and each new warning."""
        self.runtime.on_main(lambda: self._adopt(child))
        command = command_to_save(settings, {"": settings})
        caller = dataclasses.replace(self.caller, command=command, on_start=self._follow)
        self.loop = None
        with self.quiet():
            return train(with_reachable_model(settings), caller)

    def pause_if_asked(self) -> None:
        """A child that is asked to pause at its last step finishes instead."""
        if (loop := self.loop) is None:
            return
        has_trained = loop.progress.step > self._first_step  # each launch must get somewhere, however short its time
        if any(self.runtime.gather(loop.interruption.is_due() if has_trained else loop.interruption.was_signalled())):
            raise Paused(f"Paused {loop.interruption.reason} between two of its runs. {self.caller.how_to_continue}")

    @contextmanager
    def quiet(self) -> Iterator[None]:
        def mark(record: logging.LogRecord) -> bool:
            is_new_warning = record.levelno >= logging.WARNING and record.getMessage() not in self._warnings
            self._warnings.add(record.getMessage() if is_new_warning else "")
            if not (is_new_warning or PROGRESS.keys() & vars(record)):
                record.file_only = True
            return True

        logger.addFilter(mark)
        try:
            yield
        finally:
            logger.removeFilter(mark)

    def write(self, name: str, content: Json) -> None:
        """On the main process."""
        self.store.folder.claim(self.path / name)
        sealed.replace_json(self.path / name, content)

    def remove(self, child: str) -> None:
        """On the main process."""
        self.forget_mirror(child)
        self.store.folder.remove_child(child)

    def forget_mirror(self, child: str) -> None:
        if url := self.settings_of(child).mirror:
            Mirror(url).clear()

    def _follow(self, loop: Loop) -> None:
        self.loop, self._first_step = loop, loop.progress.step
        if self.caller.on_start is not None:  # folds within a search
            self.caller.on_start(loop)

    def _adopt(self, child: str) -> None:
        folder = self.store.folder
        if child not in (children := folder.description().get("children", [])):
            RunFolder(self.path / child).check_usable(continues=False, overwrite=False, remedies="Move it away.")
            folder.describe(children=[*children, child])
            self.store.push()


@contextmanager
def parent_run(settings: RunSettings, splits: Splits, caller: Caller, files: Sequence[str]) -> Iterator[Parent]:
    """Holds the folder, in which it may write `files`. It goes on only with the options and rows that it began with."""
    runtime = Runtime(settings.device)
    store = Store(Path(str(settings.output)), settings, runtime, caller.used_folder_remedies)
    course = runtime.on_main(lambda: _course(caller.command or {}, splits))
    with run_log() as log, store.opened():
        before = runtime.on_main(store.folder.description)
        for path in (store.folder.path / name for name in files if name not in before.get("files", ())):
            if runtime.on_main(lambda: os.path.lexists(path)):  # noqa: B023
                raise FinetuneError(f"{path} was not written by a run, and would be replaced. Move it away.")
        if settings.overwrite or not before:
            store.begin(None, None, caller.command, children=[], course=course)
        elif changed := _first_change(before.get("course", {}), course):
            raise FinetuneError(
                f"This is not the run in {settings.output}: {changed} has changed, so what is finished would not "
                "match the rest. Put that back, or start anew with another --output or with --overwrite."
            )
        else:
            runtime.on_main(lambda: store.folder.describe(command=caller.command, course=course))
        log.write_to(store.folder.path / LOG)
        parent = Parent(settings, caller, store, runtime)
        try:
            yield parent
        except FinetuneError:
            if runtime.is_main and parent.loop is None and "command" in before and not settings.overwrite:
                store.folder.describe(command=before["command"])  # a child has refused these options
            raise
        finally:
            log.write_to(None)


def _course(command: Json, splits: Splits) -> Json:
    (data,) = splits.heads.values()
    dev = data.dev.values() if isinstance(data.dev, dict) else [data.dev or ()]
    sets = (data.training.rows, *dev, data.unlabelled)
    rows = digest(_content(row) for each in sets for row in each)
    fixed = {flag(name): each for name, each in command.items() if name not in {*_FREE_TO_CHANGE, *_FILES, "search"}}
    space = (command.get("search") or {}).get("space")
    return _without_folders(fixed | {"the data": rows, "what is searched": space})


def _content(row: Row) -> Row:
    return without(row, "origin") | ({"corpus": row["corpus"]["digest"]} if "corpus" in row else {})


def _without_folders(value: Any) -> Any:
    """A model or a plugin may lie elsewhere on another machine."""
    if isinstance(value, dict):
        return {name: _without_folders(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_folders, value))
    return Path(value).name if isinstance(value, str) and Path(value).is_absolute() else value


def _first_change(before: Json, now: Json) -> str | None:
    return next((name for name in now if before.get(name, now[name]) != now[name]), None)
