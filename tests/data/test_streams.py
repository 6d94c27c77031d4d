"""Iterable training data: its order, and resuming by seeking or skipping."""

import random

import pytest
import resumable
import torch
from resumable import Stream, outcome, paused, resumed, rows, trainer
from torch.utils.data import DataLoader

import finetune
from finetune.data import streams


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_BLOCK", 4)


class Seekable(Stream):
    """Goes on from where it was last read, as a file does."""

    def __init__(self, items):
        super().__init__(items)
        self.place, self.read = 0, []

    def __iter__(self):
        while self.place < len(self.items):
            self.place += 1
            self.read.append(self.place - 1)
            yield self.items[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class ShuffledInPlace(Stream):
    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class WithOwnGenerator(Stream):
    def __init__(self, items):
        super().__init__(items)
        self.generator = random.Random(3)

    def __iter__(self):
        return iter(self.generator.sample(self.items, len(self.items)))


class ToldTheEpoch(Stream):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.items[self.epoch :] + self.items[: self.epoch])


class RandomlyThinned(Stream):
    def __iter__(self):
        return (item for item in self.items if random.random() < 0.6)


class OverstatedLength(Stream):
    def __len__(self):
        return 2 * len(self.items)


def loader(items):
    return DataLoader(items, batch_size=2, shuffle=True)


def datasets_stream(items):
    import datasets

    table = datasets.Dataset.from_list([row | {"x": row["x"].tolist()} for row in items])
    return table.to_iterable_dataset(num_shards=2).with_format("torch")


def shuffled_datasets_stream(items):
    return datasets_stream(items).shuffle(seed=1, buffer_size=3)


REPEATABLE = [Stream, Seekable, ToldTheEpoch, loader, datasets_stream, shuffled_datasets_stream]


def test_a_short_stream_runs_to_the_step_limit_in_a_new_order_each_pass(tmp_path):
    options = {"make_data": lambda: Stream(rows()), "epochs": None, "max_steps": 25, "accumulation_steps": 1}
    result, order = resumable.fit_in_one_go(tmp_path / "whole", **options)
    passes = [tuple(order[start : start + 10]) for start in range(0, len(order), 10)]
    assert result.steps == 25
    assert [sorted(each) for each in passes] == [list(range(10))] * 5
    assert len(set(passes)) == 5
    assert resumable.fit_pausing_at_every_step(tmp_path / "run", **options)[1] == order
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("kind", [*REPEATABLE, ShuffledInPlace, WithOwnGenerator, RandomlyThinned, OverstatedLength])
@pytest.mark.usual("Seekable", "loader", "shuffled_datasets", "ShuffledInPlace", "RandomlyThinned")
def test_a_stream_resumes_exactly_from_every_step(tmp_path, kind):
    options = {"make_data": lambda: kind(rows(12)), "batch_size": 3, "accumulation_steps": 1, "dev": False}
    options |= {"accumulation_steps": 2} if kind is loader else {}
    order = resumable.fit_in_one_go(tmp_path / "whole", **options)[1]
    if kind is not RandomlyThinned:
        assert [sorted(order[start : start + 12]) for start in (0, 12, 24)] == [list(range(12))] * 3
    assert resumable.fit_pausing_at_every_step(tmp_path / "run", **options)[1] == order
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("kind", REPEATABLE)
def test_fit_continues_with_the_stream_that_it_has_read_from(tmp_path, kind):
    trainer(tmp_path / "whole", data=kind(rows())).fit()
    each = trainer(tmp_path / "run", resumable.pause_at([1, 5]), data=kind(rows()))
    for _ in range(2):
        with pytest.raises(finetune.Paused):
            each.fit()
    each.fit()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("kind", [ShuffledInPlace, WithOwnGenerator])
def test_a_stream_that_reading_has_reordered_for_good_is_refused_by_the_next_fit(tmp_path, kind):
    each = trainer(tmp_path, resumable.pause_at(4), data=kind(rows()))
    with pytest.raises(finetune.Paused):
        each.fit()
    with pytest.raises(finetune.FinetuneError, match="training data"):
        each.fit()


def test_a_look_at_a_datasets_stream_before_training_costs_no_example(tmp_path):
    stream = datasets_stream(rows())
    next(iter(stream))
    assert resumable.fit_in_one_go(tmp_path, lambda: stream, shuffle=False)[1] == list(range(10)) * 3


def test_a_stream_is_told_the_epoch(tmp_path):
    order = resumable.fit_in_one_go(tmp_path, lambda: ToldTheEpoch(rows()), shuffle=False)[1]
    assert order[::10] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:To copy construct from a tensor")
@pytest.mark.parametrize("by_datasets", [False, True])
def test_a_seekable_stream_is_read_from_the_block_of_its_next_item(tmp_path, by_datasets):
    def fresh():
        if not by_datasets:
            stream = Seekable(rows(20))
            return stream, stream.read
        read = []
        return datasets_stream(rows(20)).map(lambda row: read.append(int(row["id"])) or {}), read

    options = {"epochs": None, "max_steps": 12, "batch_size": 3, "accumulation_steps": 1}
    paused(tmp_path, 10, data=fresh()[0], **options)  # 9 items into the second pass
    stream, read = fresh()
    resumed(tmp_path, data=stream, **options).fit()
    assert read == [0, *range(8, 16)]  # the first item is the fingerprint


def test_workers_that_read_ahead_do_not_move_the_saved_place(tmp_path):
    trainer(tmp_path / "whole", data=Seekable(rows())).fit()
    resumed(paused(tmp_path / "run", 4, data=Seekable(rows()), workers=2), data=Seekable(rows())).fit()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def with_item_changed(index):
    return [row | {"x": torch.zeros(4)} if row["id"] == index else row for row in rows()]


CHANGED = [with_item_changed(0), with_item_changed(5), rows()[:4]]
GROWN = [*rows(), *rows(5)]


def test_a_seekable_stream_is_not_counted_again_and_its_growth_is_reported(tmp_path, caplog):
    paused(tmp_path, 4, data=Seekable(rows()))
    stream = Seekable(GROWN)
    with pytest.raises(finetune.Paused):
        resumed(tmp_path, data=stream).fit(until="2001-01-01")
    assert max(stream.read) < len(GROWN) - 1
    resumed(tmp_path, data=stream).fit()
    assert f"The stream gave {len(GROWN)} items" in caplog.text


@pytest.mark.parametrize(
    ("kind", "items"), [(Stream, GROWN), *((kind, items) for kind in (Stream, Seekable) for items in CHANGED)]
)
def test_a_changed_stream_is_refused_unless_that_is_allowed(tmp_path, kind, items):
    before = resumable.files(paused(tmp_path, 4, data=kind(rows())))
    each = resumed(tmp_path, data=kind(items))
    with pytest.raises(finetune.FinetuneError, match=r"training data.*allow_changes"):
        each.fit()
    assert resumable.files(tmp_path) == before
    assert each.fit(allow_changes=True).steps > 4


def test_a_stream_that_can_be_read_only_once_is_refused(tmp_path):
    with pytest.raises(finetune.FinetuneError, match="only once"):
        trainer(tmp_path, data=iter(rows())).fit()
