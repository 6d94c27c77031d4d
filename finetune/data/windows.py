"""The accumulation windows of a run: for each optimizer step, this process's micro-batches."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import torch
from torch.utils.data import DataLoader, Dataset

from finetune.data.batching import Batcher, MicroBatch, token_counts
from finetune.data.order import Draw, Position, Source
from finetune.data.weightless import Weightless
from finetune.data.workers import owning_workers
from finetune.errors import FinetuneError
from finetune.notices import Notices, logger, report_truncation
from finetune.runtime.randomness import seed_host
from finetune.schema import Example, count_truncated

_SAMPLED_EXAMPLES = 256


@dataclass
class Window:
    step: int  # steps before this one
    epoch: int
    ids: list[int]  # of all processes
    after: Position
    micro_batches: list[MicroBatch]
    truncated: int  # among the examples that were encoded for this window
    notices: Notices = field(default_factory=Notices)  # of the same examples
    counts: tuple[int, int] = (0, 0)  # this process's examples and tokens, however a step then cuts them


@dataclass
class Windows(Dataset):
    source: Source
    batcher: Batcher
    batch_size: int
    accumulation: Sequence[int]  # for each epoch; the last holds for the rest
    seed: int
    rank: int = 0
    processes: int = 1
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        self._least_epoch = self._truncated = self._seen = 0
        self._notices = Notices()

    def items_in_a_step(self, epoch: int = 0) -> int:
        """A whole batch goes to one process, so a step takes one for each."""
        micro_batches = self.accumulation[min(epoch, len(self.accumulation) - 1)]
        return micro_batches * (self.processes if self.source.holds_batches else self.batch_size)

    def steps_in(self, epoch: int) -> int | None:
        length = self.source.length_in(epoch)
        return None if length is None else -(-length // self.items_in_a_step(epoch))

    def skip_rest_of(self, epoch: int) -> Position:
        """A stream is read to the end of its pass, so that the next is what a resumed run would find."""
        if self.source.length is None:
            raise FinetuneError("end_epoch() needs data with a length, since a stream may never end. Use end_run().")
        self._least_epoch = epoch + 1
        return Position(epoch + 1)

    def count_truncated(self, window: Window, is_last: bool, add_up: Callable[[list[float]], list[float]]) -> None:
        """Data that is encoded as it is drawn can only be reported after its first pass."""
        self._notices.follow(window.notices, sum(batch.size for batch in window.micro_batches), is_last)
        if window.epoch == 0 and not self.source.is_encoded:
            self._truncated += window.truncated
            self._seen += sum(batch.size for batch in window.micro_batches)
            if is_last:
                truncated, seen = add_up([self._truncated, self._seen])
                report_truncation(int(truncated), int(seen), "training")

    def tokens_a_step(self) -> float:
        """From a sample, and 0 where that would take encoding or reading a stream."""
        if not self.source.is_encoded or not self.source.length:
            return 0
        ids = list(range(0, self.source.length, -(-self.source.length // _SAMPLED_EXAMPLES)))
        lengths = token_counts(self.source.fetch(Draw(0, ids, None, Position()), range(len(ids)))) or [0]
        return sum(lengths) / len(lengths) * self.items_in_a_step()

    def encoded_examples(self) -> Iterator[Example]:
        """All of them, or none where they are encoded as they are drawn."""
        for place in range(self.source.length or 0) if self.source.is_encoded else ():
            yield from self.source.fetch(Draw(0, [place], None, Position()), [0])

    def starting_at(self, step: int, workers: int) -> Generator[Window, None, None]:
        """Windows without end, from the position that the source has sought. Closing ends the workers."""
        while True:
            wanted = (draw for draw in self.source.draws(self.items_in_a_step) if draw.epoch >= self._least_epoch)
            draws = zip(itertools.count(step), wanted)
            if not workers:
                yield from map(self.__getitem__, draws)
            with closing(self._from_workers(draws, workers)) as windows:
                for window in windows:
                    yield window
                    if window.after.epoch < self._least_epoch:  # what the workers have made ready is of no use
                        break
            step = window.step + 1
            self.source.seek(Position(self._least_epoch))

    def _from_workers(self, draws: Iterator[tuple[int, Draw]], workers: int) -> Generator[Window, None, None]:
        loader = DataLoader(
            Weightless(self), None, sampler=draws, num_workers=workers, collate_fn=_as_is, generator=torch.Generator()
        )
        with owning_workers(loader):
            yield from loader

    def __getitem__(self, place: tuple[int, Draw]) -> Window:
        with (notices := Notices()).gathering():
            return replace(self._window(*place), notices=notices)

    def _window(self, step: int, draw: Draw) -> Window:
        batches: list[MicroBatch] = []
        truncated = 0
        for slots in self._own_slots(draw):
            if not slots:
                batches += [self.batcher.ready(None)] * self.batcher.is_joined
                continue
            items = self.source.fetch(draw, slots)
            seed_host(self.seed, "collate", step, slots[0])
            if self.source.holds_batches:
                if items[0] is None:
                    number = draw.ids[slots[0]] + 1
                    logger.warning("Batch %d of epoch %d is None and is skipped.", number, draw.epoch + 1)
                batches.append(self.batcher.ready(items[0], self.seed, draw.epoch))
                truncated += count_truncated(batches[-1].examples or [])
                continue
            if not self.source.is_encoded:
                items = self.batcher.encode(items)
                truncated += count_truncated(items)
            if items:
                items = self.batcher.varied(items, self.seed, draw.epoch)
                batches += self.batcher.micro_batches(items, self.max_tokens)
        counts = sum(batch.size for batch in batches), sum(batch.tokens for batch in batches)
        return Window(step, draw.epoch, draw.ids, draw.after, batches, truncated, counts=counts)

    def _own_slots(self, draw: Draw) -> Sequence[Sequence[int]]:
        count = len(draw.ids)
        size = 1 if self.source.holds_batches else self.batch_size
        whole = [range(start, min(start + size, count)) for start in range(0, count, size)]
        if not self.batcher.is_joined and (size < self.processes or self.batcher.couples_examples):
            return whole[self.rank :: self.processes]
        # Rows that are encoded as they are drawn have no length until the process that takes them has done that.
        knows_lengths = self.processes > 1 and self.source.is_encoded
        if knows_lengths and (lengths := token_counts(self.source.fetch(draw, range(count)))):
            return [shares[self.rank] for shares in deal_by_tokens(whole, lengths, self.processes)]
        return [slots[self.rank :: self.processes] for slots in whole]


def deal_by_tokens(batches: Sequence[range], lengths: Sequence[int], processes: int) -> list[list[list[int]]]:
    """Each process's share of each micro-batch: the longest example goes to whoever has least to do in this step."""
    loads, dealt = [0] * processes, []
    for slots in batches:
        shares: list[list[int]] = [[] for _ in loads]
        most = -(-len(slots) // processes)  # the batch size bounds each one's memory
        for slot in sorted(slots, key=lambda slot: -lengths[slot]):
            rank = min((rank for rank in range(processes) if len(shares[rank]) < most), key=loads.__getitem__)
            shares[rank].append(slot)
            loads[rank] += lengths[slot]
        dealt.append([sorted(share) for share in shares])
    return dealt


def _as_is(window: object) -> object:
    return window
