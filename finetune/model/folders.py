"""Finding a saved model's modules, and the classes that may be built from them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from finetune.errors import FinetuneError
from finetune.run_files import BEST_POINTER, MODEL_DESCRIPTION, MODULES
from heads import storage
from heads.storage import StorageError, read_json

EXPORTED_HEAD = "finetune_head"  # in an export, for predicting with it and training on from it
ADAPTER_WEIGHTS = "adapter.safetensors"

Class = TypeVar("Class", bound=type)

_registered: dict[str, type] = {}


def register(cls: Class) -> Class:
    """Let saved models be loaded with this class. Loading never imports a class that a file names."""
    _registered[cls.__name__] = cls
    return cls


def known_parts(parts: Iterable[object]) -> dict[str, object]:
    """Registered classes, and the given classes and instances, by class name."""
    return _registered | {(part if isinstance(part, type) else type(part)).__name__: part for part in parts}


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        raise FinetuneError(str(error)) from None


@storage_errors()
def verified_config(folder: Path) -> storage.Config:
    return storage.verified_config(folder)


def model_root(folder: Path) -> Path:
    """`folder`, unless it is a run that was killed while it copied its best model there."""
    if not (folder / MODULES).exists() and (folder / BEST_POINTER).exists():
        return (folder / BEST_POINTER).parent / Path(read_json(folder / BEST_POINTER)["folder"]).name
    return folder


@storage_errors()
def module_folders(folder: Path) -> list[Path]:
    """The module folders of a model that we saved; none for any other folder."""
    root = model_root(folder)
    # sentence-transformers writes a modules.json too.
    return listed_folders(root) if (root / MODEL_DESCRIPTION).exists() else []


def listed_folders(root: Path) -> list[Path]:
    entries = read_json(root / MODULES)
    if not (entries and isinstance(entries, list) and all(isinstance(e, dict) and "path" in e for e in entries)):
        raise StorageError(f"{root / MODULES} is damaged: it is not a list of modules. Restore it from a copy.")
    return [root / Path(entry["path"]).name for entry in entries]
