"""Lists, torch data sets and `datasets` ones behind one interface."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from finetune.data.batching import Batcher
from finetune.data.classic_batches import is_whole_batch
from finetune.data.order import Draw, Position, Source
from finetune.data.streams import StreamSource
from finetune.data.workers import owning_workers
from finetune.digest import digest
from finetune.errors import FinetuneError
from finetune.notices import report_truncation
from finetune.runtime.randomness import permutation, seed_host
from finetune.schema import Example, count_truncated

_FINGERPRINTED_ROWS = 2048
_SAMPLED_EXAMPLES = 20_000


@dataclass(frozen=True)
class EncodedExamples:
    """Training examples with what one pass found, since they may be too many to hold or to pass over again."""

    examples: Sequence[Example]
    digest: str
    truncated: int
    late: int = 0  # those at the end are the held-out rows, which join when they have given their score


class IndexedSource(Source):
    """Data with a length and random access. A list is encoded once; other data as it is drawn."""

    length: int

    def __init__(self, data: Any, batcher: Batcher, seed: int, shuffle: bool) -> None:
        self._seed, self._shuffle, self._start = seed, shuffle, Position()
        self._digest: str | None = None
        if isinstance(data, EncodedExamples):
            self._data, self._digest, truncated = data.examples, data.digest, data.truncated
            self.is_encoded, self.holds_batches, self.late = True, False, data.late
        else:
            self._data, truncated = data, 0
            self.holds_batches = is_whole_batch(self._item(0, 0))
            if isinstance(data, list | tuple) and not self.holds_batches:
                self._data, self.is_encoded = batcher.encode(data), True
                truncated = count_truncated(self._data)
        self.length = len(self._data)
        if self.length == self.late:
            raise FinetuneError("No training row has anything to learn from. Check the rows and --max-length.")
        report_truncation(truncated, self.length, "training")

    def first(self) -> object:
        return self._item(0, 0)

    def sample(self, with_late: bool) -> list[Example]:
        if not self.is_encoded:
            return []
        places = permutation(self.length - (0 if with_late else self.late), self._seed, "sample")[:_SAMPLED_EXAMPLES]
        return [each for place in places.tolist() if isinstance(each := self._data[place], Mapping)]

    def fingerprint(self) -> str:
        stride = 1 if self.is_encoded else -(-self.length // _FINGERPRINTED_ROWS)
        found = self._digest or digest(self._item(0, i) for i in range(0, self.length, stride))
        return f"{self.length} rows, digest {found}"

    def seek(self, position: Position, allow_changes: bool = False) -> None:
        self._start = position

    def draws(self, size_in: Callable[[int], int]) -> Iterator[Draw]:
        epoch, taken = self._start.epoch, self._start.taken
        while True:
            length, size = self.length_in(epoch) or 0, size_in(epoch)
            order = permutation(length, self._seed, "order", epoch) if self._shuffle else range(length)
            for start in range(taken, length, size):
                end = start + size
                after = Position(epoch, end) if end < length else Position(epoch + 1)
                yield Draw(epoch, [int(i) for i in order[start:end]], None, after)
            epoch, taken = epoch + 1, 0

    def fetch(self, draw: Draw, slots: Sequence[int]) -> list[object]:
        return [self._item(draw.epoch, draw.ids[slot]) for slot in slots]

    def _item(self, epoch: int, index: int) -> object:
        if not (self.is_encoded or isinstance(self._data, list | tuple)):  # it may transform its rows at random
            seed_host(self._seed, "item", epoch, index)
        return self._data[index]


def open_source(data: object, batcher: Batcher, seed: int, shuffle: bool) -> Source:
    if not isinstance(data, EncodedExamples):
        _check_kind(data, "training")
    if isinstance(data, EncodedExamples) or _is_indexed(data):
        return IndexedSource(data, batcher, seed, shuffle)
    if isinstance(data, Iterator):
        raise FinetuneError(
            "The training data is an iterator, which can be read only once. "
            "Pass a list, or an object whose __iter__ starts afresh."
        )
    return StreamSource(data, seed, shuffle, holds_batches=isinstance(data, DataLoader) or None)


def read_all(data: Any, name: str) -> tuple[list[Any], bool]:
    """The items of data that is small enough to hold, and whether they are whole batches."""
    _check_kind(data, name)
    with owning_workers(data):
        items = [data[i] for i in range(len(data))] if _is_indexed(data) else list(data)
    if not items:
        raise FinetuneError(f"The {name} data is empty.")
    return items, isinstance(data, DataLoader) or is_whole_batch(items[0])


def _is_indexed(data: object) -> bool:
    return not isinstance(data, IterableDataset) and hasattr(data, "__getitem__") and hasattr(data, "__len__")


def _check_kind(data: Any, name: str) -> None:
    is_readable = _is_indexed(data) or hasattr(data, "__iter__")
    if isinstance(data, str | Mapping) or not is_readable or hasattr(data, "iloc"):
        raise FinetuneError(
            f"The {name} data is a {type(data).__name__}. Pass a list of dictionaries, a torch data set or one split "
            "of a `datasets` one. For a file, use finetune.train."
        )
    if (isinstance(data, Sequence) or _is_indexed(data)) and not len(data):
        raise FinetuneError(f"The {name} data is empty.")
