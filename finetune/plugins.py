"""Evaluators, heads and tasks by name: from a script, an installed package's entry points, or a file."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from finetune.errors import FinetuneError, brief

Kind = Literal["evaluator", "head", "task"]

BUILT_IN_TASKS = {
    "classification": "finetune.tasks.classification:Classification",
    "multilabel": "finetune.tasks.multilabel:Multilabel",
    "regression": "finetune.tasks.regression:Regression",
    "tagging": "finetune.tasks.tagging:Tagging",
    "qa": "finetune.tasks.qa:QA",
    "similarity": "finetune.tasks.similarity:Similarity",
    "multiple-choice": "finetune.tasks.multiple_choice:MultipleChoice",
    "ranking": "finetune.tasks.ranking:Ranking",
    "causal-lm": "finetune.tasks.causal_lm:CausalLM",
    "preference": "finetune.tasks.preference:Preference",
    "masked-lm": "finetune.tasks.masked_lm:MaskedLM",
    "seq2seq": "finetune.tasks.seq2seq:Seq2Seq",
}
"""Each one's package, and the start of its classes' names. `finetune.tasks.spec` says what a package holds."""

_GIVEN = "<object>"
_ONCE_FREE = ("preference",)

_registered: dict[Kind, dict[str, object]] = {"evaluator": {}, "head": {}, "task": {}}
_modules_in_files: dict[str, type] = {}


def register_evaluator(name: str, evaluator: object = None) -> Any:
    """Name an evaluator: its class, an instance or a function. Without one, this is a decorator."""
    return _register("evaluator", name, evaluator)


def register_head(name: str, head: type | None = None) -> Any:
    """Name a head's class, and let saved models be loaded with it. Without one, this is a decorator."""
    return _register("head", name, head)


def register_task(name: str, task: type | None = None) -> Any:
    """Name a subclass of `finetune.Task`. Without one, this is a decorator."""
    return _register("task", name, task)


def name_for(kind: Kind, given: object, prefix: str = "") -> str | list | None:
    """Options are text, so an object that a script passes in a name's place is registered.

    `prefix` keeps those of several heads apart, which may be two lambdas or two of one class.
    """
    if given is None or isinstance(given, str):
        return given
    if isinstance(given, list | tuple):
        return [name_for(kind, each, prefix) for each in given]
    own_name = getattr(given, "__name__", type(given).__name__)
    name = (getattr(given, "name", None) or own_name.lower()) if kind == "task" else f"{_GIVEN}:{prefix}{own_name}"
    _registered[kind][name] = given
    return name


def available(kind: Kind) -> dict[str, str]:
    """Each name with where it comes from. Nothing is imported."""
    installed = {
        point.name: f"{point.value}, of {point.dist.name if point.dist else 'a package'}" for point in _points(kind)
    }
    registered = {name: f"registered by {_home(each)}" for name, each in _registered[kind].items() if ":" not in name}
    return installed | registered


def find(kind: Kind, name: str, built_in: Collection[str] = ()) -> object:
    """`name` may also be `FILE.py:Name` or `module:Name`. `built_in` holds the other names, for the error."""
    if name in _registered[kind]:
        return _registered[kind][name]
    place, colon, attribute = name.rpartition(":")
    if place == _GIVEN:
        raise FinetuneError(
            f"The {kind} {attribute} was passed as an object, which no other process has. "
            f"Pass {kind}= again, or give --{kind} FILE.py:Name."
        )
    if colon:
        with _importing(place):
            module = import_file(place) if place.endswith(".py") else import_module(place)
        if not hasattr(module, attribute):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise FinetuneError(f"{place} has no {attribute!r}. It defines: {', '.join(own) or 'nothing'}.")
        return getattr(module, attribute)
    points = {point.value: point for point in _points(kind) if point.name == name}
    if len(points) > 1:
        raise FinetuneError(f"Several packages have a {kind} named {name!r}. Give one of: {', '.join(points)}.")
    if name.endswith(".py"):
        raise FinetuneError(f"--{kind}: add the name of a function or class in that file, as in {name}:Name.")
    if not points:
        raise _unknown(kind, name, built_in)
    with _importing(*points):
        return points.popitem()[1].load()


def checked_task(name: str) -> str:
    if name.lower() in BUILT_IN_TASKS:
        return name.lower()
    if ":" not in name and name not in available("task"):
        raise _unknown("task", name, BUILT_IN_TASKS)
    return name


def means_built_in(task: str) -> bool:
    """A plugin that had a name before it was built in keeps it."""
    return task in BUILT_IN_TASKS and not (task in _ONCE_FREE and task in available("task"))


def module_class(name: str) -> type | None:
    """The head, or other module, whose class has this name."""
    known = _modules_in_files | {each.__name__: each for each in _registered["head"].values() if isinstance(each, type)}
    installed = (find("head", point.name) for point in _points("head") if point.attr == name)
    return known.get(name) or next((each for each in installed if isinstance(each, type)), None)


def import_file(path: str) -> ModuleType:
    """Runs it once, and makes its heads and tasks known. It hides no installed module of the same name."""
    file = Path(path).resolve()
    if not file.is_file():
        raise FinetuneError(f"There is no file {path}. Check the path.")
    name = f"{file.stem}_{hashlib.blake2b(bytes(file), digest_size=4).hexdigest()}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise FinetuneError(f"{path} is not a Python file. Give one that ends in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # for the files beside it
    try:
        with _importing(path):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    for each in vars(module).values():
        if isinstance(each, type) and each.__module__.partition(".")[0] not in ("torch", "heads", "finetune"):
            if hasattr(each, "make_head"):
                name_for("task", each)
            elif hasattr(each, "forward"):
                _modules_in_files[each.__name__] = each
    return module


def absolute(name: str) -> str:
    """So that a run resumes from any working directory."""
    place, _, attribute = name.rpartition(":")
    return f"{Path(place).absolute()}:{attribute}" if place.endswith(".py") else name


def _register(kind: Kind, name: str, value: object) -> Any:
    if not isinstance(name, str) or not name or ":" in name:
        raise FinetuneError(f"register_{kind} takes a name without a colon first; got {name!r}.")
    if value is None:
        return lambda decorated: _register(kind, name, decorated)
    if kind != "evaluator" and not isinstance(value, type):
        raise FinetuneError(f"register_{kind} takes a class; got {value!r:.60}.")
    _registered[kind][name] = value
    return value


def _points(kind: Kind) -> metadata.EntryPoints:
    return metadata.entry_points(group=f"finetune.{kind}s")


def _home(value: object) -> str:
    module = sys.modules.get(getattr(value, "__module__", ""))
    return getattr(module, "__file__", None) or "a script"


def _unknown(kind: Kind, name: str, built_in: Collection[str]) -> FinetuneError:
    names = ", ".join([*built_in, *available(kind)])
    choices = f"one of {names}, or FILE.py:Name" if names else "FILE.py:Name or a plugin's name"
    return FinetuneError(
        f"--{kind} ({kind}=) must be {choices}, not {name!r}. What a script registers is known in its process alone."
    )


@contextmanager
def _importing(place: str) -> Iterator[None]:
    try:
        yield
    except FinetuneError:
        raise
    except Exception as error:  # a user's code may raise anything
        frames = [
            each for each in traceback.extract_tb(error.__traceback__) if each.filename.endswith(Path(place).name)
        ]
        where = f"{place}, line {frames[-1].lineno}" if frames else place
        raise FinetuneError(f"Importing {where} failed with {brief(error)}. Mend it, or check the name.") from error
