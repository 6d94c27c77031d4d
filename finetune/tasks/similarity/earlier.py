"""Folds or a search that an earlier release began go on by its rules, so that all their runs compare."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from finetune.schema import Json

_SINCE = "mine_negatives"  # came with whole embedders, gradient caching and nDCG
_is_earlier = ContextVar("is_earlier_search", default=False)


def has_earlier_parent() -> bool:
    return _is_earlier.get()


@contextmanager
def as_parent_began(before: Json, command: Json) -> Iterator[None]:
    """`before` is the saved command, if any. The one that is saved next keeps the sign of its release."""
    is_earlier = bool(before.get("folds") or before.get("search")) and _SINCE not in before and not command[_SINCE]
    if is_earlier:
        del command[_SINCE]
    token = _is_earlier.set(is_earlier)
    try:
        yield
    finally:
        _is_earlier.reset(token)
