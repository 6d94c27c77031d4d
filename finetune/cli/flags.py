"""Command-line flags and config files, derived from the settings classes."""

import argparse
import dataclasses
import tomllib
import typing
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, NoReturn

from finetune.errors import FinetuneError
from finetune.schema import Json
from finetune.settings.options import Settings, closest_option, flag, type_hints, value_type

# Each title holds from the option that it names to the next one here. Other groups are titled by their class.
_TITLES = {
    "epochs": "Steps and learning rates",
    "metric": "Evaluation and early stopping",
    "overwrite": "Checkpoints and resuming",
    "max_bad_steps": "Numerics, speed and memory",
    "log_steps": "Logging",
}


class Parser(argparse.ArgumentParser):
    """Flags must be spelt in full, so that a new flag never breaks an old command."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """argparse would leave a command's unknown flags to the top parser, whose help lists none."""
        found, unknown = super().parse_known_args(args, namespace)
        if unknown:
            name = unknown[0].partition("=")[0]
            flags = {each.lstrip("-").replace("-", "_"): each for each in self._option_string_actions}
            close = closest_option(name.lstrip("-").replace("-", "_"), flags) if name.startswith("-") else None
            self.error(
                f"unrecognized arguments: {' '.join(unknown)}" + (f" (did you mean {flags[close]}?)" if close else "")
            )
        return found, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"Error: {message}. See {self.prog} --help.\n")


def add_flags(
    parser: Parser,
    *classes: type[Settings],
    only: Collection[str] = (),
    first: Sequence[str] = (),
    lists: Collection[str] = (),
) -> None:
    """A flag for each option, in titled groups. Those in `first` open the help, and those in `lists` take several."""
    groups = cache(parser.add_argument_group)  # a group appears where it is first used
    options = {option.name: (title, cls, option) for cls in classes for title, option in titled_options(cls)}
    for name in dict.fromkeys([*first, *options]):
        title, cls, option = options[name]
        if only and name not in only:
            continue
        kind = value_type(type_hints(cls)[name])
        details: Json = {"help": option.metadata["help"], "default": argparse.SUPPRESS}
        if option.default not in (None, False) and kind is not bool:
            details["help"] += f" (default: {option.default})"
        if kind is bool:
            details["action"] = "store_true" if option.default is False else argparse.BooleanOptionalAction
        elif typing.get_origin(kind) is Literal:
            details["metavar"] = "|".join(typing.get_args(kind))
        elif typing.get_origin(kind) is tuple:
            details |= {"nargs": "+", "type": typing.get_args(kind)[0], "metavar": option.metadata["metavar"]}
        else:
            details |= {"type": kind, "metavar": option.metadata["metavar"] or ("N" if kind is int else "X")}
        if lists and name == "time_limit":
            details["help"] = "end the search when it has run so long, such as 3h50m"
        group = groups("The options that most people need" if name in first else title)
        if name in lists and kind is bool:
            if details.pop("action") != "store_true":
                group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=f"{flag(name)} false")
            details |= {"nargs": "*", "metavar": "true|false"}
        elif name in lists:
            details |= {"action": "append"} if "nargs" in details else {"nargs": "+", "action": "extend", "type": str}
        elif name == "stop":  # other tools take one in each flag
            details["action"] = "extend"
        group.add_argument(flag(name), **details)


def titled_options(cls: type[Settings]) -> Iterator[tuple[str | None, dataclasses.Field]]:
    title = cls.__doc__
    for option in dataclasses.fields(cls):
        title = _TITLES.get(option.name, title)
        yield title, option


def read_config(path: str) -> Json:
    """A TOML file whose keys are the flags' names, with hyphens or underscores."""
    try:
        content = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise FinetuneError(f"Cannot read the config file {path}: {error.strerror}. Check --config.") from None
    except ValueError as error:
        raise FinetuneError(f"{path} is not valid TOML: {error}.") from None
    if isinstance(content.get("head"), dict):
        raise FinetuneError(f"{path} has a table [head]. For several heads, write [heads.NAME].")
    return {key.replace("-", "_"): value for key, value in content.items()}
