"""The options of `finetune search`: which have one value, and which a list or a range to search."""

import re
import typing
from pathlib import Path

from finetune.errors import FinetuneError
from finetune.schema import Json
from finetune.settings.options import (
    COURSE_SETTINGS,
    AdaptingSettings,
    RunSettings,
    TaskSettings,
    flag,
    type_hints,
    value_type,
)

OF_THE_DATA = ("train", "unlabelled", "text_column")
"""Those that may vary although the files must then be read again."""

MAY_VARY = {
    *COURSE_SETTINGS,
    *AdaptingSettings().part(AdaptingSettings),
    *TaskSettings().part(TaskSettings),
    *OF_THE_DATA,
    *("model", "head", "recipe", "fresh_head", "max_length", "precision"),
    *("batch_size", "accumulation_steps", "accumulation_by_epoch"),
} - {"metric", "greater_is_better"}
_WITHOUT_A_DEFAULT = ("model", "train", "text_column")
_RANGE = re.compile(r"(.+?)(?:\.{2,3}|:)(.+)")
_TRUTHS = {"true": True, "false": False}


def search_settings(options: Json) -> RunSettings:
    """Those of the first trial, which has the defaults. `search` holds the space and the budget."""
    options = dict(options)
    budget = checked_budget(options.pop("trials", None), options.pop("time_limit", None))
    hints, space = type_hints(RunSettings), dict[str, typing.Any]()
    for name in [name for name in options if name in hints and options[name] is not None]:
        values = _values(name, options.pop(name), value_type(hints[name]))
        if isinstance(values, list) and len(values) == 1:
            options[name] = values[0]
        elif name not in MAY_VARY:
            raise FinetuneError(
                f"{flag(name)} cannot be searched: it has no part in what is learnt, or changes how all trials are "
                "scored. Give it one value."
            )
        else:
            space[name] = values
            options |= {name: values[0]} if name in _WITHOUT_A_DEFAULT else {}
    if options.get("heads") is not None:
        raise FinetuneError("A search is for a model with one head. Give its --train in the place of [heads].")
    base = RunSettings.of(with_lora_options(options) if "lora" in space else options).part(RunSettings)
    fixed = {name: each for name, each in options.items() if name.startswith("lora_")} if "lora" in space else {}
    for name, values in space.items():
        for value in values.values() if isinstance(values, dict) else values:
            needs = {"lora": True} if name.startswith("lora_") and "lora" in space else {}
            RunSettings.of(base | needs | {name: value})
    space |= {name: [value] for name, value in fixed.items()}
    return RunSettings.of(base | {"search": {"space": space, "given": sorted(options), **budget}})


def checked_budget(trials: object, time_limit: object) -> Json:
    if trials is not None and (isinstance(trials, bool) or not isinstance(trials, int) or trials < 1):
        raise FinetuneError(f"--trials (trials=) must be a whole number from 1, not {trials!r}.")
    if isinstance(time_limit, list) and len(time_limit) == 1:
        (time_limit,) = time_limit
    return {"trials": trials, "time_limit": RunSettings.of({"time_limit": time_limit}).time_limit}


def with_lora_options(options: Json) -> Json:
    """Only if `lora` is on."""
    return {name: each for name, each in options.items() if options.get("lora") or not name.startswith("lora_")}


def _values(name: str, given: object, kind: type) -> typing.Any:
    """The choices, or a range as its `low` and `high`. An option that takes several values varies as lists of them."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if typing.get_origin(kind) is tuple:
        lists = items if items and all(isinstance(each, list | tuple) for each in items) else [given]
        return [list(each) if isinstance(each, tuple) else each for each in lists]
    if kind is bool and not items:  # a bare flag
        return [True]
    values: list = []
    for item in items:
        may_list = isinstance(item, str) and (kind is not str or (name == "model" and not Path(item).exists()))
        values += [part.strip() for part in str(item).split(",") if part.strip()] if may_list else [item]
    if kind in (int, float) and len(values) == 1 and (ends := _RANGE.fullmatch(str(values[0]))):
        low, high = (_parsed(name, end, kind) for end in ends.groups())
        if not low < high:
            raise FinetuneError(f"{flag(name)}: the range {values[0]} must go from the lower end to the higher.")
        return {"low": low, "high": high}
    if not values:
        raise FinetuneError(f"{flag(name)} ({name}=) has an empty list. Give it a value, or leave it out.")
    parsed = [_parsed(name, str(each), kind) if isinstance(each, str | Path) else each for each in values]
    return [each for place, each in enumerate(parsed) if each not in parsed[:place]]


def _parsed(name: str, text: str, kind: type) -> typing.Any:
    try:
        return _TRUTHS[text.lower()] if kind is bool else kind(text) if kind in (int, float) else text
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "whole numbers, or one range such as 2..8"}.get(kind)
        wanted = wanted or "numbers, or one range such as 1e-5..1e-3"
        raise FinetuneError(f"{flag(name)} ({name}=) takes {wanted}, not {text!r}.") from None
