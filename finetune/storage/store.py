"""All that a run keeps: its folder, checkpoints, best model and mirror. The main process alone touches them."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from finetune import run_files
from finetune.errors import FinetuneError
from finetune.files import ownership
from finetune.files.partials import aside
from finetune.model.adapters import kept_bases
from finetune.model.saving import restore_weights
from finetune.model.sequential import Model
from finetune.model.upstream import adapters_of, keep_bases_out_of
from finetune.notices import logger
from finetune.runtime.processes import Runtime
from finetune.schema import Json, State
from finetune.settings.options import TrainingSettings
from finetune.storage import sealed
from finetune.storage.best_model import BestModels
from finetune.storage.checkpoints import Checkpoints
from finetune.storage.mirror import Mirror
from finetune.storage.run_folder import RunFolder
from finetune.storage.state_files import read_state

Result = TypeVar("Result")
Given = ParamSpec("Given")


@dataclass(frozen=True)
class Saved:
    """What a run continues from: a checkpoint, or a folder of weights without any other state."""

    folder: Path
    state: State | None


def _writing(method: Callable[Concatenate[Store, Given], Result]) -> Callable[Concatenate[Store, Given], Result]:
    """The main process runs it for all. A failure leaves no unfinished files."""

    def write(store: Store, *given: Given.args, **named: Given.kwargs) -> Result:
        try:
            with sealed.write_errors(store.folder.path):
                return method(store, *given, **named)
        except FinetuneError:
            with suppress(OSError):
                sealed.remove_partials(store.folder.path)
            raise

    return lambda store, /, *given, **named: store._runtime.on_main(lambda: write(store, *given, **named))


class Store:
    """Every process calls each method, and all get the same result or an error."""

    def __init__(self, output: Path, settings: TrainingSettings, runtime: Runtime, remedies: str) -> None:
        self.folder = RunFolder(output)
        self._checkpoints, self._best = Checkpoints(output), BestModels(output)
        self._settings, self._runtime, self._remedies = settings, runtime, remedies
        self._mirror = Mirror(settings.mirror) if settings.mirror and runtime.is_main else None

    @contextmanager
    def opened(self, model: Model | None = None) -> Iterator[Saved | None]:
        """Hold the folder's lock, and yield what there is to continue from. The mirror must spare `model`'s bases."""
        with ExitStack() as stack:
            yield self._runtime.on_main(lambda: self._open(stack, model))

    def fetch(self) -> None:
        """Bring the folder up to date with its mirror, for one who builds the model from what the run saved."""
        with ExitStack() as stack:
            self._runtime.on_main(lambda: self._claim(stack))

    @_writing
    def begin(self, saved: Saved | None, best_folder: str | None, command: Json | None, **facts: Any) -> None:
        """The first change to the folder, once every check has passed: make it what it was at `saved`."""
        if saved is None:
            follows_folds = self._settings.continues and "children" in self.folder.description() and command
            if self._mirror is not None and not follows_folds:
                self._mirror.clear()
            if not follows_folds:
                self.folder.clear()
        elif saved.state is None:  # the run starts over, and will replace both
            files = (run_files.MODULES, run_files.MODEL_DESCRIPTION, run_files.SCORES, run_files.METRICS)
            names = (*files, *ownership.module_names(self.folder.path))
            self._checkpoints.set_aside_copies([self.folder.path / name for name in names])
        else:
            self._checkpoints.set_aside_after(saved.folder)
            if best_folder is not None:
                self._best.point_at(best_folder)
                self._prune_best(best_folder)
        self.folder.describe(has_checkpoint=saved is not None, command=command, **facts)
        if self._mirror is not None:
            self._mirror.push(self.folder.path)

    @_writing
    def keep_bases(self, model: Model) -> None:
        for origin in (adapter.origin._asdict() for adapter in adapters_of(model)):
            # A mirror must hold all that the run needs, so then a base that is not ours is kept too.
            for base, source in kept_bases.chain(origin, only_ours=self._mirror is None):
                if not sealed.read_manifest(target := kept_bases.place_in(self.folder.path, base)):
                    with sealed.sealing(target) as folder:
                        for name in kept_bases.files_of(source):
                            (folder / name).parent.mkdir(exist_ok=True)
                            sealed.link_or_copy(source / name, folder / name)
            self._repoint(origin)

    def on_main(self, read: Callable[[], Result]) -> Result:
        return self._runtime.on_main(read)

    def best_damage(self, name: str) -> str | None:
        return self._runtime.on_main(lambda: sealed.find_damage(self._best.path / name))

    @_writing
    def save_checkpoint(self, step: int, model: Model, state: State, best_folder: str | None) -> Path:
        path = self._checkpoints.write(step, model, state, best_folder, self._settings.keep_checkpoints)
        self.folder.describe(has_checkpoint=True)
        self._prune_best(best_folder)
        self.push()
        return path

    def push(self) -> None:
        """It waits for no other process."""
        if self._mirror is not None:
            try:
                self._mirror.push(self.folder.path)
            except FinetuneError as error:
                logger.warning("%s The mirror is behind; the next checkpoint or resume tries again.", error)

    @_writing
    def save_best(self, step: int, fill: Callable[[Path], None]) -> str:
        name = self._best.write(step, fill)
        self._prune_best(name)
        return name

    @_writing
    def on_trial(self, work: Callable[[Path], Result]) -> Result:
        """Run `work` in an empty folder on the run's disk, which is then removed. Only while the store is open."""
        folder = aside(self.folder.path / "trial")
        try:
            folder.mkdir()
            return work(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def load_best(self, model: Model, name: str) -> None:
        self.load_weights(model, self._best.path / name)

    def load_weights(self, model: Model, folder: Path) -> None:
        def restore() -> list[bool]:
            restore_weights(model, folder)
            return [adapter.is_rounded for adapter in adapters_of(model)]

        for adapter, is_rounded in zip(adapters_of(model), self._runtime.on_main(restore), strict=True):
            if is_rounded:  # what is shared must have one type on all processes
                adapter.keep_frozen_in_bf16()
        self._runtime.share_model(model)

    def _claim(self, stack: ExitStack) -> None:
        settings = self._settings
        if self.folder.path.is_file():
            raise FinetuneError(f"The output {self.folder.path} is a file. Give a folder.")
        stack.enter_context(self.folder.locked())
        self.folder.check_usable(continues=settings.continues, overwrite=settings.overwrite, remedies=self._remedies)
        if self._mirror is not None:
            self._mirror.check_usable(self.folder.path, settings.overwrite)
            self._pull(self._mirror)

    def _open(self, stack: ExitStack, model: Model | None) -> Saved | None:
        settings = self._settings
        if model is not None and self._mirror is not None and self._mirror.local_folder is not None:
            keep_bases_out_of(self._mirror.local_folder, model)
        self._claim(stack)
        if not settings.continues:
            return None
        if (checkpoint := self._checkpoints.choose(settings.checkpoint)) is not None:
            return Saved(checkpoint, read_state(checkpoint))
        # A run that was killed before its first checkpoint starts again, whatever best model it had saved.
        if self.folder.has_model() and self.folder.description().get("has_checkpoint", True):
            if self.folder.description().get("command") and not settings.allow_changes:
                raise FinetuneError(
                    f"The checkpoints of {self.folder.path} are gone, so its run cannot continue; its model is whole. "
                    "To train on from those weights, give it as --model with another --output."
                )
            return Saved(self.folder.path, None)
        return None

    def _repoint(self, origin: kept_bases.Base) -> None:
        """The model in the root says where its base now is. The sealed ones, which never change, follow it."""
        kept = kept_bases.place_in(self.folder.path, origin)
        if origin["name"] is None or Path(origin["name"]).resolve() == kept.resolve():
            return
        for name in ownership.module_names(self.folder.path):
            module = self.folder.path / name
            saved = kept_bases.saved_base(module)
            if saved is not None and saved != origin and saved["checksums"] == origin["checksums"]:
                description = run_files.read_object(module / run_files.MODULE_DESCRIPTION)
                description["config"]["lora"]["base"] = origin
                sealed.replace_json(module / run_files.MODULE_DESCRIPTION, description)

    def _prune_best(self, current: str | None) -> None:
        if current is not None:  # otherwise the pointer may name a model from beyond the checkpoint
            self._best.keep_only({current, *self._checkpoints.best_folders()})

    def _pull(self, mirror: Mirror) -> None:
        if self._settings.overwrite or not mirror.has_run():
            return
        own_id = self.folder.description().get("run_id")
        if not self._settings.continues or own_id not in (None, mirror.run_id()):
            raise FinetuneError(f"The mirror holds {'another' if own_id else 'a'} run already. {self._remedies}")
        mirror.refuse_diverged(self.folder.path)
        if mirror.pull(self.folder.path):
            logger.info("Fetched the run from its mirror.")
