"""Keeps a copy of a run folder at an fsspec URL, from which another machine can continue the run.

Stores cannot rename a folder atomically, so order does that work: a sealed folder's manifest is written last and
removed first, and a folder without one does not count.
"""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from finetune.errors import FinetuneError
from finetune.run_files import BEST_POINTER, HYPERPARAMETERS, LOG, METRICS, PARTIAL, REPORT_DATA, RUN_DESCRIPTION, SPEED
from finetune.training.remote_files import RemoteFiles
from finetune.training.sealed import MANIFEST, find_damage
from heads.storage import checksum

logger = logging.getLogger("finetune")

_RECORDS = (METRICS, SPEED, LOG, REPORT_DATA, HYPERPARAMETERS)
_PROBE = ".finetune-probe"
_SEALED_NAME = re.compile(r"step-(\d+)[\w-]*")


class Mirror:
    """The remote copy of one run. Every failure of the store is a `FinetuneError` that names the URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._shown_url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", url)
        self._damaged: set[str] = set()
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

    def has_run(self) -> bool:
        """Whether a run has been pushed here."""
        return self.read(RUN_DESCRIPTION) is not None

    def read(self, name: str) -> bytes | None:
        """Return a file from the top of the remote run, or None if it is not there."""
        with self._trying_to("read"):
            content = self._store.read(name)
            if content is None:
                self._store.require_bucket()
            return content

    def check_usable(self, folder: Path) -> None:
        """Refuse, before anything is changed, a place that cannot be written or whose files are not a run's."""
        description = self.read(RUN_DESCRIPTION)
        with self._trying_to("write to"):
            self._refuse_own_folder(folder)
            if description is None or b'"run_id"' not in description:
                taken = [
                    name for name in (RUN_DESCRIPTION, *_RECORDS, BEST_POINTER) if self._store.read(name) is not None
                ]
                for name in taken + self._remote_sealed("checkpoints") + self._remote_sealed("best"):
                    raise FinetuneError(
                        f"{name} in the mirror {self._shown_url} was not written by a run, and would be replaced. "
                        "Choose another place."
                    )
            self._store.write(_PROBE, b"")
            self._store.remove(_PROBE)

    def push(self, folder: Path) -> None:
        """Upload what is new, then remove the sealed folders that are gone. A kill leaves the remote resumable."""
        with self._trying_to("write to"):
            self._refuse_own_folder(folder)
            # Read first, so that it cannot name a folder that appears during the upload.
            pointer = _read(folder / BEST_POINTER)
            # Required: an empty or mistaken folder must not pass for a run whose checkpoints are all gone.
            self._store.write(RUN_DESCRIPTION, (folder / RUN_DESCRIPTION).read_bytes())
            self._upload_sealed(folder, "best")
            for name in _RECORDS:
                if (content := _read(folder / name)) is not None:
                    self._store.write(name, content)
            self._upload_sealed(folder, "checkpoints")
            if pointer is not None:
                self._store.write(BEST_POINTER, pointer)
            for name in self._remote_sealed("checkpoints") + self._remote_sealed("best"):
                if not (folder / name).is_dir():
                    self._remove_sealed(name)

    def pull(self, folder: Path) -> bool:
        """Bring `folder` up to date if the remote is ahead of it or it holds no run, and say whether that was so."""
        if not self.has_run():
            return False
        with self._trying_to("download"):
            has_local_run = (folder / RUN_DESCRIPTION).is_file()
            local_step = _newest_step(
                name for name in _local_manifests(folder, "checkpoints") if not find_damage(folder / name)
            )
            checkpoints = self._remote_manifests("checkpoints")
            if has_local_run and _newest_step(checkpoints) <= local_step:
                return False

            sound = [name for name, manifest in checkpoints.items() if self._stage(folder, name, manifest)]
            if has_local_run and _newest_step(sound) <= local_step:
                for name in sound:
                    shutil.rmtree(_aside(folder / name), ignore_errors=True)
                return False
            if checkpoints and not sound:
                raise FinetuneError(
                    f"Every checkpoint in the mirror {self._shown_url} is damaged. Restore one, or start the run anew."
                )
            for name, manifest in self._remote_manifests("best").items():
                if self._stage(folder, name, manifest):
                    _move_into_place(folder / name)
            self._download_mutable_files(folder)
            # The newest checkpoint appears last, so a pull that is cut short is done again.
            for name in sound:
                _move_into_place(folder / name)
            return True

    def clear(self) -> None:
        """Remove the run's own remote files, and no others."""
        with self._trying_to("clear"):
            for name in self._remote_sealed("checkpoints"):
                self._remove_sealed(name)
            self._store.remove(BEST_POINTER)
            for name in self._remote_sealed("best"):
                self._remove_sealed(name)
            # run.json goes last, so that what a kill leaves behind is never taken for an unused place.
            for name in (*_RECORDS, RUN_DESCRIPTION):
                self._store.remove(name)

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
        if self._store.is_at(folder):
            raise FinetuneError(f"The mirror {self._shown_url} is the run folder itself. Choose another place.")

    def _remote_sealed(self, parent: str) -> list[str]:
        return _sealed(parent, self._store.folders_in(parent))

    def _remote_manifests(self, parent: str) -> dict[str, bytes]:
        manifests = {name: self._store.read(f"{name}/{MANIFEST}") for name in self._remote_sealed(parent)}
        return {name: manifest for name, manifest in manifests.items() if manifest is not None}

    def _upload_sealed(self, folder: Path, parent: str) -> None:
        remote = self._remote_manifests(parent)
        for name, manifest in _local_manifests(folder, parent).items():
            if remote.get(name) == manifest and name not in self._damaged:
                continue
            try:
                files = _listed_files(manifest)
            except _Damaged as damage:
                logger.warning("%s is damaged and is not mirrored: %s.", folder / name, damage)
                continue
            self._remove_sealed(name)
            for file in files:
                self._store.upload(folder / name / file, f"{name}/{file}")
            self._store.write(f"{name}/{MANIFEST}", manifest)
            self._damaged.discard(name)

    def _remove_sealed(self, name: str) -> None:
        self._store.remove(f"{name}/{MANIFEST}")
        self._store.remove_folder(name)

    def _stage(self, folder: Path, name: str, manifest: bytes) -> bool:
        """Download a sealed folder beside its place, unless it is here already. Return False if it is damaged."""
        partial = _aside(folder / name)
        shutil.rmtree(partial, ignore_errors=True)
        if _read(folder / name / MANIFEST) == manifest and not find_damage(folder / name):
            return True
        try:
            partial.mkdir(parents=True)
            for file, expected in _listed_files(manifest).items():
                if not self._store.download(f"{name}/{file}", partial / file):
                    raise _Damaged(f"{file} is missing")
                if checksum(partial / file) != expected:
                    raise _Damaged(f"{file} does not match its checksum")
            (partial / MANIFEST).write_bytes(manifest)
        except _Damaged as damage:
            shutil.rmtree(partial)
            logger.warning("%s in the mirror %s is damaged and is left out: %s.", name, self._shown_url, damage)
            # A resumed run writes the same manifest again, which would otherwise pass for already uploaded.
            self._damaged.add(name)
            return False
        return True

    def _download_mutable_files(self, folder: Path) -> None:
        for name in (*_RECORDS, BEST_POINTER, RUN_DESCRIPTION):
            content = self._store.read(name)
            if content is None or (name == BEST_POINTER and not _points_at_whole_folder(content, folder)):
                continue
            partial = _aside(folder / name)
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(folder / name)


class _Damaged(Exception):
    """A sealed folder does not hold what its manifest says."""


def _listed_files(manifest: bytes) -> dict[str, dict[str, int]]:
    """Return the size and checksum of each file in a manifest."""
    try:
        files = {
            name: {"bytes": entry["bytes"], "crc32": entry["crc32"]}
            for name, entry in json.loads(manifest)["files"].items()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _Damaged("its manifest is unreadable") from None
    for name in files:
        path = PureWindowsPath(name)  # Knows both separators, and drives.
        if path.anchor or not path.parts or ".." in path.parts:
            raise _Damaged(f"its manifest names {name!r}, which is not inside it")
    return files


def _sealed(parent: str, names: Iterable[str]) -> list[str]:
    """Pick the sealed folders from a listing, oldest first."""
    return sorted((f"{parent}/{name}" for name in names if _SEALED_NAME.fullmatch(name)), key=_step)


def _step(name: str) -> int:
    return int(_SEALED_NAME.findall(name)[0])


def _newest_step(names: Iterable[str]) -> int:
    return max(map(_step, names), default=-1)


def _local_manifests(folder: Path, parent: str) -> dict[str, bytes]:
    names = _sealed(parent, (path.parent.name for path in (folder / parent).glob(f"*/{MANIFEST}")))
    return {name: (folder / name / MANIFEST).read_bytes() for name in names}


def _points_at_whole_folder(pointer: bytes, folder: Path) -> bool:
    try:
        return f"best/{json.loads(pointer)['folder']}" in _local_manifests(folder, "best")
    except (ValueError, LookupError, TypeError):
        return False


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _aside(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{path.name}")


def _move_into_place(target: Path) -> None:
    """Rename a staged folder, if one was needed, over whatever has its name."""
    if not _aside(target).exists():
        return
    if target.exists():
        (target / MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(target)
    _aside(target).rename(target)
