"""A model on disk: a folder for each module, `modules.json` and `finetune.json`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

import heads
from finetune import plugins
from finetune.errors import FinetuneError
from finetune.model.adapters.brought_adapter import unwrapped
from finetune.model.folders import known_parts, listed_folders, model_root, module_folders, storage_errors
from finetune.model.upstream import Upstream
from finetune.run_files import EXPORT_LISTING, MODEL_DESCRIPTION, MODULES
from finetune.schema import Json
from heads import storage

_BUILT_IN = {"Upstream": Upstream} | {name: getattr(heads, name) for name in heads.__all__}
_CLASSIC_READERS = ("reload", "load_saved")


def save_modules(model: Any, folder: Path, several: Json | None, trust_own_format: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    entries = []
    for index, module in enumerate(model):
        path = folder / folder_name(index, module)
        path.mkdir(exist_ok=True)
        if isinstance(module, Upstream) or (trust_own_format and _has_own_format(module)):
            module.save(str(path))
        else:
            storage.save_module(module, path, config_of(module))
            if trust_own_format and _saves_itself(module):  # it cannot read its own files, so it needs ours too
                others = storage.others_files(path)
                module.save(str(path))
                storage.describe(path, module, config_of(module), others)
        entries.append({"idx": index, "name": str(index), "path": path.name, "type": type(module).__module__})
    description = {"format_version": storage.FORMAT_VERSION, "tied": _tied_names(model), "metadata": model.metadata}
    if several:
        description["heads"] = several
    storage.write_json(folder / MODEL_DESCRIPTION, description)
    storage.write_json(folder / MODULES, entries)
    for index, module in enumerate(model):
        if _has_own_format(module) and not isinstance(module, Upstream):
            storage.follow_umask((folder / folder_name(index, module)).rglob("*"), folder / MODULES)


@storage_errors()
def load_modules(folder: Path, parts: list[object]) -> tuple[list[nn.Module], Json]:
    """And what finetune.json says of them."""
    if not folder.is_dir():
        raise FinetuneError(f"There is no folder {folder}. Give the output folder of a run, or a saved model.")
    root = model_root(folder)
    if (root / EXPORT_LISTING).exists():
        raise FinetuneError(
            f"{folder} is an export, which finetune.load opens for predicting. Here, give its run instead."
        )
    if not (root / MODULES).exists():
        raise FinetuneError(f"{folder} holds no saved model. Give the output folder of a run that has saved one.")
    description = storage.read_json(root / MODEL_DESCRIPTION, "metadata", "tied")
    modules, unused, altered = [], list(parts), description["metadata"].get("needs_instance", {})
    for path in listed_folders(root):
        part = _take_part(path, path.name.partition("_")[2], unused)
        if isinstance(part, type) and path.name in altered:
            raise FinetuneError(
                f"Built from its class, {path} would not be the module that was trained: {altered[path.name]}. "
                f"Build the {part.__name__} as the training script did, and pass it in parts=."
            )
        modules.append(_load(part, path, parts))
    return modules, description


def load_like(module: nn.Module, path: Path) -> nn.Module:
    """What loading makes of a module's folder, given the module's classes."""
    inner = [type(unwrapped(module.transformer))] if isinstance(module, Upstream) else []
    return _load(type(module), path, inner)


def is_loaded_by_class(module: nn.Module, index: int) -> bool:
    """A user's upstream may be costly to build, and a module with a format of its own restores itself in place."""
    return isinstance(module, Upstream) or (
        index > 0 and type(module) is not heads.EmptyHeads and not _has_own_format(module)
    )


def is_built_in(module: nn.Module) -> bool:
    return type(module) in _BUILT_IN.values()


def folder_name(index: int, module: nn.Module) -> str:
    return f"{index}_{type(module).__name__}"


def config_of(module: nn.Module) -> Json:
    """Its constructor's arguments. Other people's modules use the name `get_config` for other things too."""
    if isinstance(module, heads.Head):
        return module.get_config()
    if _saves_itself(module) and any(_overrides(module, method) for method in _CLASSIC_READERS):
        return {}
    try:
        config = module.get_config()  # type: ignore[operator]
        json.dumps(config)
    except (AttributeError, TypeError):
        return {}
    return config if isinstance(config, dict) else {}


@storage_errors()
def load_module(folder: Path, parts: list[object]) -> nn.Module:
    """One that was saved alone."""
    name = storage.read_json(folder / storage.DESCRIPTION, "class")["class"]
    return _load(_take_part(folder, name, list(parts)), folder, parts)


def encode_as_in(checkpoint: Path, model: nn.Sequential) -> None:
    """Call it before a run that continues encodes its rows, which an earlier release may have done otherwise."""
    for module, folder in zip(model, module_folders(checkpoint), strict=False):
        if isinstance(module, Upstream):
            module.continue_from(folder)


@storage_errors()
def restore_weights(model: nn.Sequential, folder: Path) -> None:
    """Fill the modules of `model` in place, so that optimizers and users' references stay valid."""
    paths = listed_folders(model_root(folder))
    saved, present = [path.name for path in paths], [folder_name(*each) for each in enumerate(model)]
    if saved != present:
        raise FinetuneError(f"{folder} holds the modules {saved}, but the model has {present}. Use the same parts.")
    for module, path in zip(model, paths, strict=True):
        _restore(module, path)


def tie(model: nn.Module, groups: list[list[str]]) -> None:
    for first, *others in groups:
        for name in others:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(first))


def _take_part(path: Path, name: str, parts: list[object]) -> object:
    """An instance takes the weights of one module only, and so leaves `parts`."""
    if (place := next((i for i, each in enumerate(parts) if type(each).__name__ == name), None)) is not None:
        return parts.pop(place)
    known = _BUILT_IN | known_parts(part for part in parts if isinstance(part, type))
    if (part := known.get(name) or plugins.module_class(name)) is None:
        raise FinetuneError(
            f"{path} was saved by your own class {name}, and loading imports nothing. Pass parts=[{name}] or an "
            f"instance of it, or call finetune.register({name}) first; on the command line, give --plugin FILE.py."
        )
    return part


def _load(part: Any, path: Path, parts: Sequence[object]) -> nn.Module:
    if not isinstance(part, type):
        _restore(part, path)
        return part
    if issubclass(part, Upstream):
        return part.load(path, parts)
    if hasattr(part, "load"):
        return part.load(str(path))
    if (path / storage.DESCRIPTION).exists() and issubclass(part, nn.Module):
        return storage.load_module(part, path)
    raise FinetuneError(f"{path} is in {part.__name__}'s own format. Pass an instance in place of the class.")


def _restore(module: Any, path: Path) -> None:
    if type(module) is heads.EmptyHeads:  # it has no weights, and other trainers leave its folder empty
        return
    if isinstance(module, Upstream):
        module.reload(path)
    elif (path / storage.DESCRIPTION).exists() or not _has_own_format(module):
        storage.load_weights(module, path)
    else:
        # A classic upstream has the first of these, and a head the second.
        readers = _CLASSIC_READERS if path.name.startswith("0_") else _CLASSIC_READERS[::-1]
        reader = next((name for name in readers if _overrides(module, name)), None)
        with _keeping_parts(module):
            restored = type(module).load(str(path)) if reader is None else getattr(module, reader)(str(path.parent))
            weights = (restored if isinstance(restored, nn.Module) else module).state_dict()
        try:
            module.load_state_dict(weights)
        except RuntimeError as error:
            raise FinetuneError(f"What {type(module).__name__} reads from {path} does not fit it: {error}") from None


@contextmanager
def _keeping_parts(module: nn.Module) -> Iterator[None]:
    """A `reload` often replaces its layers, while the optimizer goes on training the old ones."""
    tables = [table for each in module.modules() for table in (each._modules, each._parameters, each._buffers)]
    before: list[dict[str, Any]] = list(map(dict, tables))
    try:
        yield
    finally:
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)


def _overrides(module: nn.Module, method: str) -> bool:
    """Whether the module has the method, other than by inheriting `Head`'s."""
    owner = next((cls for cls in type(module).__mro__ if method in vars(cls)), None)
    return owner not in (None, heads.Head)


def _saves_itself(module: nn.Module) -> bool:
    return _overrides(module, "save")


def _has_own_format(module: nn.Module) -> bool:
    return _saves_itself(module) and any(_overrides(module, method) for method in (*_CLASSIC_READERS, "load"))


def _tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each weight that several modules share. Every module saves its own copy."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    return [group for group in names.values() if len({name.partition(".")[0] for name in group}) > 1]
