"""What an evaluation leaves for people to look at, beside its scores."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

_SAMPLES = 20

Pairs = list[tuple[Any, Any]]  # a prediction and a reference for each example


class Scored(NamedTuple):
    """The dev set that decides, in input order. A row may give no example or several, and several may give one pair."""

    rows: Sequence[Any]  # as they were given; none where the data came in batches
    examples: Sequence[Any]  # the same, encoded
    decoded: Pairs
    finished: Pairs  # as evaluators get them


PickExamples = Callable[[Scored], Mapping[str, Any] | None]
"""A few of them, as JSON of bounded size."""


def samples_of(scored: Scored) -> Iterator[dict[str, Any]]:
    """Spread evenly, with their texts where each pair has one example."""
    finished = scored.finished
    has_texts = len(scored.examples) == len(scored.decoded) == len(finished)
    for place in range(0, len(finished), -(-len(finished) // _SAMPLES)):
        fields = scored.examples[place] if has_texts and isinstance(scored.examples[place], Mapping) else {}
        texts = {name: fields[name] for name in ("text", "text_pair") if isinstance(fields.get(name), str)}
        yield texts | dict(zip(("prediction", "reference"), finished[place], strict=True))
