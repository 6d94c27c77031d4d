"""How a prediction's text is generated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from finetune.errors import FinetuneError
from finetune.settings.options import Settings, flag, option


@dataclass(frozen=True, kw_only=True)
class SamplingSettings(Settings):
    """Generating text"""

    temperature: float | None = option(
        None, "draw each token at random, the more freely the higher; by default 0, the likeliest", least=0, most=100
    )
    top_p: float | None = option(
        None, "draw only among the likeliest tokens that together have this probability", above=0, most=1
    )
    seed: int | None = option(None, "draw the same text for the same prompt every time")
    stop: tuple[str, ...] | None = option(None, "end a text before the first of these", metavar="TEXT")

    @classmethod
    def among(cls, options: Mapping[str, Any]) -> Self:
        return cls(**{name: options.get(name) for name in SAMPLING_OPTIONS})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in () if self.temperature else ("top_p", "seed"):
            if getattr(self, name) is not None:
                raise FinetuneError(
                    f"{flag(name)} ({name}=) has no effect where the likeliest token is taken. "
                    "Give a --temperature (temperature=) above 0 too, or leave it out."
                )
        if "" in (self.stop or ()):
            raise FinetuneError("--stop (stop=) is empty, and would end every text at once. Give it some text.")

    def cut(self, text: str) -> str:
        return text[: min((text.index(each) for each in self.stop or () if each in text), default=None)]


SAMPLING_OPTIONS = ("temperature", "top_p", "seed", "stop")
