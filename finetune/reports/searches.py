"""A search's trials, in words."""

from finetune.reports.wording import number
from finetune.run_files import Search
from finetune.schema import Json
from finetune.settings.options import flag


def options_text(options: Json) -> str:
    """As they would be typed."""

    def typed(name: str, value: object) -> str:
        if isinstance(value, bool):
            return flag(name) if value else f"no {flag(name)}"
        return " ".join([flag(name), *map(str, value if isinstance(value, list) else [value])])

    return " ".join(typed(name, value) for name, value in options.items()) or "the defaults"


def space_text(space: Json) -> str:
    def told(values: list | Json) -> str:
        if isinstance(values, dict):
            return f"from {values['low']:g} to {values['high']:g}"
        return " or ".join(" ".join(map(str, each)) if isinstance(each, list) else str(each) for each in values)

    return "; ".join(f"{flag(name)} {told(values)}" for name, values in space.items()) or "nothing, since all is given"


def trial_rows(search: Search) -> list[tuple[str, str, str, str]]:
    """Each trial's number, score, ending and options, the best first."""
    order = sorted(
        search["trials"],
        key=lambda each: (
            each["ending"] == "failed",
            each["number"] != search["best"],
            -search["sign"] * each["score"],
        ),
    )
    return [
        (f"{each['number']:3}", number(each["score"]), f"{each['ending']:9}", options_text(each["options"]))
        for each in order
    ]
