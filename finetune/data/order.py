"""Places in the example order, which is a function of the seed and the epoch alone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from finetune.schema import Example


@dataclass(frozen=True)
class Position:
    """Where the next step starts."""

    epoch: int = 0
    taken: int = 0
    stream_state: object = None  # a seekable stream's state at the start of the block that holds the next item
    block_digest: str | None = None


@dataclass(frozen=True)
class Draw:
    """The items of one optimizer step, over all processes."""

    epoch: int
    ids: list[int]
    items: list[object] | None  # None where they are fetched by id
    after: Position


class Source(ABC):
    """Training data of any kind, in order."""

    length: int | None = None
    """Items in one epoch, where known."""

    late = 0
    """How many of them, at the end, are drawn only from `joining_epoch` on."""

    joining_epoch: int | None = None
    holds_batches: bool
    is_encoded = False

    def sample(self, with_late: bool) -> list[Example]:
        """Encoded examples in a fixed random order. There are none where reading them would run a user's code."""
        return []

    def length_in(self, epoch: int) -> int | None:
        has_joined = self.joining_epoch is not None and epoch >= self.joining_epoch
        return self.length if has_joined or self.length is None else self.length - self.late

    def measure(self, known: int | None) -> None:  # noqa: B027
        """Find `length`, where that takes a pass over the data. `known` is what an earlier launch found."""

    @abstractmethod
    def first(self) -> Any:
        """The data's first item as it would be drawn. The position stays."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    @abstractmethod
    def seek(self, position: Position, allow_changes: bool = False) -> None: ...

    @abstractmethod
    def draws(self, size_in: Callable[[int], int]) -> Iterator[Draw]:
        """From the position sought, epoch after epoch without end, each with its size. A last draw may be short."""

    def fetch(self, draw: Draw, slots: Sequence[int]) -> list[Any]:
        assert draw.items is not None
        return [draw.items[slot] for slot in slots]
