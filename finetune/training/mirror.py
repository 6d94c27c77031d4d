"""Keeps a copy of a run folder at an fsspec URL, from which another machine can continue the run.

Stores cannot rename a folder atomically, so order does that work: a sealed folder's manifest is written last and
removed first, and a folder without one does not count.
"""

import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import fsspec

from finetune.errors import FinetuneError

logger = logging.getLogger("finetune")

_RUN = "run.json"
_RECORDS = ("metrics.jsonl", "log.out", "hyperparams.json")
_POINTER = "best/pointer.json"
_MANIFEST = "manifest.json"
_SEALED_NAME = re.compile(r"step-(\d+)[\w-]*")


class Mirror:
    """The remote copy of one run. Every failure of the store is a `FinetuneError` that names the URL."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._shown_url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1:***@", url)
        self._damaged: set[str] = set()
        try:
            self._store = _Store(url)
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
        return self.read(_RUN) is not None

    def read(self, name: str) -> bytes | None:
        """Return a file from the top of the remote run, or None if it is not there."""
        with self._trying_to("read"):
            content = self._store.read(name)
            if content is None:
                self._store.require_bucket()
            return content

    def push(self, folder: Path) -> None:
        """Upload what is new, then remove the sealed folders that are gone. A kill leaves the remote resumable."""
        with self._trying_to("write to"):
            if self._store.is_at(folder):
                raise FinetuneError(f"The mirror {self._shown_url} is the run folder itself. Choose another place.")
            # Read first, so that it cannot name a folder that appears during the upload.
            pointer = _read(folder / _POINTER)
            # Required: an empty or mistaken folder must not pass for a run whose checkpoints are all gone.
            self._store.write(_RUN, (folder / _RUN).read_bytes())
            self._upload_sealed(folder, "best")
            for name in _RECORDS:
                if (content := _read(folder / name)) is not None:
                    self._store.write(name, content)
            self._upload_sealed(folder, "checkpoints")
            if pointer is not None:
                self._store.write(_POINTER, pointer)
            for name in self._remote_sealed("checkpoints") + self._remote_sealed("best"):
                if not (folder / name).is_dir():
                    self._remove_sealed(name)

    def pull(self, folder: Path) -> bool:
        """Bring `folder` up to date if the remote is ahead of it or it holds no run, and say whether that was so."""
        if not self.has_run():
            return False
        with self._trying_to("download"):
            has_local_run = (folder / _RUN).is_file()
            local_step = _newest_step(_local_manifests(folder, "checkpoints"))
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
            self._store.remove(_POINTER)
            for name in self._remote_sealed("best"):
                self._remove_sealed(name)
            # run.json goes last, so that what a kill leaves behind is never taken for an unused place.
            for name in (*_RECORDS, _RUN):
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

    def _remote_sealed(self, parent: str) -> list[str]:
        return _sealed(parent, self._store.folders_in(parent))

    def _remote_manifests(self, parent: str) -> dict[str, bytes]:
        manifests = {name: self._store.read(f"{name}/{_MANIFEST}") for name in self._remote_sealed(parent)}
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
            self._store.write(f"{name}/{_MANIFEST}", manifest)
            self._damaged.discard(name)

    def _remove_sealed(self, name: str) -> None:
        self._store.remove(f"{name}/{_MANIFEST}")
        self._store.remove_folder(name)

    def _stage(self, folder: Path, name: str, manifest: bytes) -> bool:
        """Download a sealed folder beside its place, unless it is here already. Return False if it is damaged."""
        partial = _aside(folder / name)
        shutil.rmtree(partial, ignore_errors=True)
        if _read(folder / name / _MANIFEST) == manifest:
            return True
        try:
            partial.mkdir(parents=True)
            for file, expected in _listed_files(manifest).items():
                if not self._store.download(f"{name}/{file}", partial / file):
                    raise _Damaged(f"{file} is missing")
                if _size_and_checksum(partial / file) != expected:
                    raise _Damaged(f"{file} does not match its checksum")
            (partial / _MANIFEST).write_bytes(manifest)
        except _Damaged as damage:
            shutil.rmtree(partial)
            logger.warning("%s in the mirror %s is damaged and is left out: %s.", name, self._shown_url, damage)
            # A resumed run writes the same manifest again, which would otherwise pass for already uploaded.
            self._damaged.add(name)
            return False
        return True

    def _download_mutable_files(self, folder: Path) -> None:
        for name in (*_RECORDS, _POINTER, _RUN):
            content = self._store.read(name)
            if content is None or (name == _POINTER and not _points_at_whole_folder(content, folder)):
                continue
            partial = _aside(folder / name)
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(content)
            partial.replace(folder / name)


class _Store:
    """The few file operations that a mirror needs, by name under its root. None of them expands wildcards."""

    def __init__(self, url: str) -> None:
        # An instance of our own, since a shared one keeps the credentials and listings of its first user.
        self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True)
        self._root = root.rstrip("/")
        # S3, GCS and Azure. They write a file atomically, have no real folders, and `makedirs` would make a bucket.
        self._has_buckets = hasattr(self._fs, "split_path")

    def forget_listings(self) -> None:
        self._fs.invalidate_cache()

    def is_at(self, folder: Path) -> bool:
        return "file" in self._fs.protocol and Path(self._root).resolve() == folder.resolve()

    def require_bucket(self) -> None:
        if not self._has_buckets:
            return
        bucket = self._fs.split_path(self._root)[0]
        try:
            with suppress(PermissionError):  # Access may be granted for one prefix only.
                self._fs.info(bucket)
        except FileNotFoundError:
            raise FileNotFoundError(f"the bucket {bucket!r} does not exist. Create it, or correct the URL.") from None

    def folders_in(self, name: str) -> list[str]:
        try:
            entries = self._fs.ls(self._path(name), detail=True)
        except FileNotFoundError:
            return []
        return [entry["name"].rstrip("/").rpartition("/")[2] for entry in entries if entry["type"] == "directory"]

    def read(self, name: str) -> bytes | None:
        try:
            return self._fs.cat_file(self._path(name))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace a small file atomically."""
        path = self._writable_path(name)
        if self._has_buckets:
            self._fs.pipe_file(path, content)
        else:
            parent, _, base = path.rpartition("/")
            self._fs.pipe_file(f"{parent}/.partial-{base}", content)
            self._fs.mv(f"{parent}/.partial-{base}", path)

    def upload(self, source: Path, name: str) -> None:
        self._fs.put_file(str(source), self._writable_path(name))

    def download(self, name: str, target: Path) -> bool:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._fs.get_file(self._path(name), str(target))
        except FileNotFoundError:
            return False
        return True

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        entries: dict[str, Any] = self._fs.find(self._path(name), withdirs=not self._has_buckets, detail=True)
        for path in sorted(entries, reverse=True):  # What a folder holds comes before the folder.
            with suppress(FileNotFoundError):
                (self._fs.rmdir if entries[path]["type"] == "directory" else self._fs.rm_file)(path)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _writable_path(self, name: str) -> str:
        path = self._path(name)
        if not self._has_buckets:
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return path


class _Damaged(Exception):
    """A sealed folder does not hold what its manifest says."""


def _listed_files(manifest: bytes) -> dict[str, tuple[int, int]]:
    """Return the size and checksum of each file in a manifest."""
    try:
        files = {name: (entry["bytes"], entry["crc32"]) for name, entry in json.loads(manifest)["files"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _Damaged("its manifest is unreadable") from None
    for name in files:
        path = PureWindowsPath(name)  # Knows both separators, and drives.
        if path.anchor or not path.parts or ".." in path.parts:
            raise _Damaged(f"its manifest names {name!r}, which is not inside it")
    return files


def _size_and_checksum(path: Path) -> tuple[int, int]:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
        return file.tell(), checksum


def _sealed(parent: str, names: Iterable[str]) -> list[str]:
    """Pick the sealed folders from a listing, oldest first."""
    return sorted((f"{parent}/{name}" for name in names if _SEALED_NAME.fullmatch(name)), key=_step)


def _step(name: str) -> int:
    return int(_SEALED_NAME.findall(name)[0])


def _newest_step(names: Iterable[str]) -> int:
    return max(map(_step, names), default=-1)


def _local_manifests(folder: Path, parent: str) -> dict[str, bytes]:
    names = _sealed(parent, (path.parent.name for path in (folder / parent).glob(f"*/{_MANIFEST}")))
    return {name: (folder / name / _MANIFEST).read_bytes() for name in names}


def _points_at_whole_folder(pointer: bytes, folder: Path) -> bool:
    try:
        return f"best/{json.loads(pointer)['folder']}" in _local_manifests(folder, "best")
    except (ValueError, LookupError, TypeError):
        return False


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _aside(path: Path) -> Path:
    return path.with_name(f".partial-{path.name}")


def _move_into_place(target: Path) -> None:
    """Rename a staged folder, if one was needed, over whatever has its name."""
    if not _aside(target).exists():
        return
    if target.exists():
        (target / _MANIFEST).unlink(missing_ok=True)
        shutil.rmtree(target)
    _aside(target).rename(target)
