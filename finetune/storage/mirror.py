"""Keeps a copy of a run folder at an fsspec URL, from which another machine can continue the run.

Stores cannot rename a folder atomically, so order does that work: a sealed folder's manifest is written last and
removed first, and a folder without one does not count. Meanwhile a copy of it says which files there are ours.
"""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from finetune import run_files
from finetune.errors import FinetuneError
from finetune.files import destinations, ownership, partials
from finetune.notices import logger
from finetune.run_files import BEST_POINTER, MANIFEST, MODULES, RUN_DESCRIPTION, Description, parsed, read_bytes
from finetune.schema import Json
from finetune.storage import lineage, sealed
from finetune.storage.remote_files import RemoteFiles

_PROBE = ".finetune-probe"
_UNFINISHED = ".unfinished-manifest.json"
_LIKE_A_CHECKPOINT = re.compile(r"step-\d+")
_OPTION = "--mirror (mirror=)"


class Mirror:
    """The remote copy of one run. Every failure of the store is a `FinetuneError` that names the URL."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._shown_url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", url)
        self._damaged: set[str] = set()
        self._known: tuple[str | None, set[bytes]] | None = None  # the run and checkpoints last seen there
        try:
            self._store = RemoteFiles(url)
        except ImportError as error:
            remedy = str(error)
            if url.startswith(("s3://", "s3a://")):
                remedy = 'Run `pip install ".[s3]"` in the checkout, or `pip install s3fs`.'
            raise FinetuneError(f"The mirror {self._shown_url} needs a package that is missing. {remedy}") from error
        except Exception as error:
            raise FinetuneError(
                f"Cannot open the mirror {self._shown_url}: {error}. Give a folder or a URL such as s3://bucket/run."
            ) from error
        self.local_folder = self._store.local_folder

    def run_id(self) -> str | None:
        return parsed(self.read(RUN_DESCRIPTION), Description).get("run_id")

    def has_run(self) -> bool:
        """Whether a run has been pushed here."""
        return self.read(RUN_DESCRIPTION) is not None

    def read(self, name: str) -> bytes | None:
        """Return a file from the top of the remote run, or None if it is not there."""
        with self._trying_to("read"):
            if (content := self._store.read(name)) is None:
                self._store.require_bucket()
            return content

    def check_usable(self, folder: Path, overwrite: bool = False) -> None:
        """Refuse, before anything is changed, a place that cannot be written or whose files are not a mirror's."""
        self._refuse_own_folder(folder)
        if (place := self.local_folder) is not None:
            destinations.guard(place, _OPTION)
            destinations.refuse_run_in_use(place)
        with self._trying_to("write to"):
            if self.run_id() is None:
                taken = [name for name in (*run_files.RUN_NAMES, MODULES) if self._store.read(name) is not None]
                folders = filter(_LIKE_A_CHECKPOINT.fullmatch, self._store.folders_in("checkpoints"))
                for name in (*taken, *(f"checkpoints/{each}" for each in folders), *self._remote_manifests("best")):
                    raise FinetuneError(
                        f"{name} in the mirror {self._shown_url} was not written by a run, and would be replaced. "
                        "Choose another place."
                    )
            if overwrite and self._store.read(MODULES) is not None:
                raise FinetuneError(
                    f"{self._shown_url} is the folder of a run and not a mirror, and --overwrite would delete its "
                    f"checkpoints. Give {_OPTION} another place."
                )
            self._store.write(_PROBE, b"")
            self._store.remove(_PROBE)

    def refuse_diverged(self, folder: Path) -> None:
        """One of the two must be an earlier state of the other, and a fetch must not change the run's course."""
        with self._trying_to("read"):
            remote = self._remote_manifests("checkpoints")
            if (difference := self._difference(folder, remote)) is not None:
                raise FinetuneError(
                    f"The mirror {self._shown_url} and {folder} have gone different ways: {difference}. A copy of "
                    f"the run has written to the mirror. Nothing was changed. To go on here, give {_OPTION} a new "
                    "place; to go on with the mirror's run, resume it into a new --output."
                )
            self._known = self.run_id(), set(remote.values())

    def push(self, folder: Path) -> None:
        """Upload what is new, then remove the sealed folders that are gone. A kill leaves the remote resumable."""
        self._refuse_own_folder(folder)
        with self._trying_to("write to"):
            self._refuse_other_writer()
            # Read first, so that it cannot name a folder that appears during the upload.
            pointer = read_bytes(folder / BEST_POINTER)
            # Required: an empty or mistaken folder must not pass for a run whose checkpoints are all gone.
            description = (folder / RUN_DESCRIPTION).read_bytes()
            if self._known is not None:
                own = _local_manifests(folder, "checkpoints").values()
                self._known = parsed(description, Description).get("run_id"), {*self._known[1], *own}
            self._store.write(RUN_DESCRIPTION, description)
            self._upload_sealed(folder, run_files.KEPT_BASES)
            self._upload_sealed(folder, "best")
            for name in _records(description):
                if (content := read_bytes(folder / name)) is not None:
                    self._store.write(name, content)
            self._upload_sealed(folder, "checkpoints")
            if pointer is not None:
                self._store.write(BEST_POINTER, pointer)
            for name in self._remote_sealed("checkpoints") + self._remote_sealed("best"):
                if not (folder / name / MANIFEST).exists():
                    self._remove_sealed(name)

    def pull(self, folder: Path) -> bool:
        """Bring `folder` up to date if the remote is ahead of it or it holds no run, and say whether that was so."""
        if not self.has_run():
            return False
        with self._trying_to("download"):
            has_local_run = (folder / RUN_DESCRIPTION).is_file()
            newest_first = reversed(_local_manifests(folder, "checkpoints"))
            local_step = next((_step(name) for name in newest_first if not sealed.find_damage(folder / name)), -1)
            checkpoints = self._remote_manifests("checkpoints")
            if has_local_run and max(map(_step, checkpoints), default=-1) <= local_step:
                return False
            sealed.remove_partials(folder)
            staged = self._stage_all(folder, checkpoints)
            if has_local_run and max(map(_step, staged), default=-1) <= local_step:
                sealed.remove_partials(folder)
                return False
            if checkpoints and not staged:
                raise FinetuneError(
                    f"Every checkpoint in the mirror {self._shown_url} is damaged. Restore one, or start the run anew."
                )
            for parent in (run_files.KEPT_BASES, "best"):
                _move_into_place(folder, self._stage_all(folder, self._remote_manifests(parent)))
            self._download_mutable_files(folder)
            # The newest checkpoint appears last, so a pull that is cut short is done again.
            _move_into_place(folder, staged)
            return True

    def clear(self) -> None:
        """Remove the run's own remote files, and no others."""
        with self._trying_to("clear"):
            if (description := self._store.read(RUN_DESCRIPTION)) is not None:
                for child in filter(ownership.is_inside, parsed(description, Description).get("children", ())):
                    Mirror(child_url(self._url, child)).clear()
                for name in self._remote_sealed("checkpoints"):
                    self._remove_sealed(name)
                self._store.remove(BEST_POINTER)
                for name in self._remote_sealed("best") + self._remote_sealed(run_files.KEPT_BASES):
                    self._remove_sealed(name)
                # run.json goes last, so that what a kill leaves behind is never taken for an unused place.
                for name in (*_records(description), RUN_DESCRIPTION):
                    self._store.remove(name)
            self._known = None, set()

    @contextmanager
    def _trying_to(self, action: str) -> Iterator[None]:
        try:
            self._store.forget_listings()
            yield
        except FinetuneError:
            raise
        except Exception as error:  # Each store's client has exception classes of its own.
            raise FinetuneError(f"Cannot {action} the mirror {self._shown_url}: {str(error) or repr(error)}") from error

    def _refuse_own_folder(self, folder: Path) -> None:
        if self.local_folder is not None and destinations.are_nested(self.local_folder, folder):
            raise FinetuneError(
                f"The mirror {self._shown_url} is the run folder itself, or one of the two lies in the other. "
                f"Give {_OPTION} a place apart from {folder}."
            )

    def _refuse_other_writer(self) -> None:
        if self._known is None:
            return
        run_id, manifests = self._known
        if self.run_id() not in (None, run_id) or set(self._remote_manifests("checkpoints").values()) - manifests:
            raise FinetuneError(
                f"Another run has written to the mirror {self._shown_url}, so it is left alone. "
                f"Give {_OPTION} a new place when you resume."
            )

    def _difference(self, folder: Path, remote: dict[str, bytes]) -> str | None:
        readable = [name for name, manifest in remote.items() if sealed.manifest_in(manifest)]
        if not readable:  # folds and searches go on without checkpoints of their own
            both = (self._store.read(RUN_DESCRIPTION), read_bytes(folder / RUN_DESCRIPTION))
            remote_size, own_size = (_extent(parsed(each, Description)) for each in both)
            return "the mirror has later folds or trials" if 0 < own_size < remote_size else None
        theirs, local = readable[-1], _local_manifests(folder, "checkpoints")
        if not local:
            best = _pointed_at(read_bytes(folder / BEST_POINTER))
            is_lost = (folder / MODULES).exists() and best not in self._remote_manifests("best")
            return "the folder has no checkpoint, and a model that the mirror lacks" if is_lost else None
        ours = list(local)[-1]
        here = PurePosixPath(ours).name, sealed.manifest_in(local[ours])
        there = PurePosixPath(theirs).name, sealed.manifest_in(remote[theirs])
        if lineage.leads_to(*there, *here):
            return None
        if not lineage.leads_to(*here, *there):
            return f"neither its {there[0]} nor the folder's {here[0]} was trained on from the other"
        before = run_files.read_object(folder / ours / run_files.CHECKPOINT_STATE).get("course", {})
        after = parsed(self._store.read(f"{theirs}/{run_files.CHECKPOINT_STATE}"), Json).get("course", {})
        changed = [name for name in before if after.get(name, before[name]) != before[name]]
        return f"the mirror's run went on with a change of {', '.join(changed)}" if changed else None

    def _remote_sealed(self, parent: str) -> list[str]:
        return _sealed(parent, self._store.folders_in(parent))

    def _remote_manifests(self, parent: str) -> dict[str, bytes]:
        manifests = {name: self._store.read(f"{name}/{MANIFEST}") for name in self._remote_sealed(parent)}
        return {name: manifest for name, manifest in manifests.items() if manifest is not None}

    def _upload_sealed(self, folder: Path, parent: str) -> None:
        remote = self._remote_manifests(parent)
        for name, manifest in _local_manifests(folder, parent).items():
            if remote.get(name) == manifest and name not in self._damaged:
                self._store.remove(f"{name}/{_UNFINISHED}")  # a kill may have left it
                continue
            if damage := _fault_in(manifest):
                logger.warning("%s is damaged and is not mirrored: %s.", folder / name, damage)
                continue
            self._remove_sealed(name)
            self._store.write(f"{name}/{_UNFINISHED}", manifest)
            for file in sealed.manifest_in(manifest)["files"]:
                self._store.upload(folder / name / file, f"{name}/{file}")
            self._store.write(f"{name}/{MANIFEST}", manifest)
            self._store.remove(f"{name}/{_UNFINISHED}")
            self._damaged.discard(name)

    def _remove_sealed(self, name: str) -> None:
        """The files that its manifest lists, and then the folders that are left empty."""
        if (manifest := self._store.read(f"{name}/{MANIFEST}")) is not None:
            self._store.write(f"{name}/{_UNFINISHED}", manifest)
            self._store.remove(f"{name}/{MANIFEST}")
        elif (manifest := self._store.read(f"{name}/{_UNFINISHED}")) is None:
            return
        files = [*filter(ownership.is_inside, sealed.manifest_in(manifest).get("files", ())), _UNFINISHED]
        for file in files:
            self._store.remove(f"{name}/{file}")
        for inner in sorted({parent for file in files for parent in PurePosixPath(file).parents}, reverse=True):
            self._store.remove_if_empty(str(name / inner))

    def _stage_all(self, folder: Path, manifests: dict[str, bytes]) -> dict[str, Path]:
        """Where each that is not damaged now lies: in its place if it was here already, or else beside that."""
        staged = {name: self._stage(folder, name, manifest) for name, manifest in manifests.items()}
        return {name: path for name, path in staged.items() if path is not None}

    def _stage(self, folder: Path, name: str, manifest: bytes) -> Path | None:
        if read_bytes(folder / name / MANIFEST) == manifest and not sealed.find_damage(folder / name):
            return folder / name
        if not (damage := _fault_in(manifest)):
            partial = partials.aside(folder / name)
            partial.mkdir(parents=True)
            for file in sealed.manifest_in(manifest)["files"]:
                self._store.download(f"{name}/{file}", partial / file)
            (partial / MANIFEST).write_bytes(manifest)
            if not (damage := sealed.find_damage(partial)):
                return partial
            shutil.rmtree(partial)
        logger.warning("%s in the mirror %s is damaged and is left out: %s.", name, self._shown_url, damage)
        # A resumed run writes the same manifest again, which would otherwise pass for already uploaded.
        self._damaged.add(name)
        return None

    def _download_mutable_files(self, folder: Path) -> None:
        for name in (*_records(self._store.read(RUN_DESCRIPTION)), BEST_POINTER, RUN_DESCRIPTION):
            content = self._store.read(name)
            leads_nowhere = name == BEST_POINTER and _pointed_at(content) not in _local_manifests(folder, "best")
            if content is not None and not leads_nowhere:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with partials.replacing(folder / name) as file:
                    file.write_bytes(content)


def child_url(url: str, child: str) -> str:
    """The mirror of a fold or a trial."""
    return f"{url.rstrip('/')}/{child}"


def _extent(description: Description) -> int:
    """It only grows, for a run that is made of several."""
    return 1 + len(description["children"]) + len(description.get("files", ())) if "children" in description else 0


def _fault_in(content: bytes) -> str | None:
    if not (manifest := sealed.manifest_in(content)):
        return "its manifest is unreadable"
    outside = [name for name in manifest["files"] if not ownership.is_inside(name)]
    return f"its manifest names {outside[0]!r}, which is not inside it" if outside else None


def _records(description: bytes | None) -> list[str]:
    names = ownership.record_names(parsed(description, Description))
    return [name for name in names if not name.startswith(f"{run_files.TENSORBOARD}/")]


def _sealed(parent: str, names: Iterable[str]) -> list[str]:
    """Pick the sealed folders from a listing, oldest first."""
    found = filter(ownership.SEALED_NAMES[parent].fullmatch, names)
    return [f"{parent}/{name}" for name in sorted(found, key=lineage.order if parent == "checkpoints" else str)]


def _step(checkpoint: str) -> int:
    return lineage.order(checkpoint)[0]


def _local_manifests(folder: Path, parent: str) -> dict[str, bytes]:
    names = _sealed(parent, (path.name for path in ownership.sealed_folders(folder, parent)))
    return {name: (folder / name / MANIFEST).read_bytes() for name in names}


def _pointed_at(pointer: bytes | None) -> str:
    return f"best/{parsed(pointer, Json).get('folder')}"


def _move_into_place(folder: Path, staged: dict[str, Path]) -> None:
    for name, path in staged.items():
        if path != folder / name:
            sealed.move_into_place(path, folder / name)
