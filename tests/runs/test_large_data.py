"""Data that goes to Arrow trains exactly as it does in memory."""

import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import reading
import tiny
import torch

import finetune
from finetune.data.batching import Batcher
from finetune.data.sources import open_source
from finetune.errors import FinetuneError
from finetune.notices import logger, recording
from finetune.reading import storage
from finetune.runs.encoding_cache import encoded
from finetune.tasks.choosing import task_of
from finetune.tasks.spec import BUILT_IN
from finetune.tracking.metrics_file import MetricsFile
from heads.span import SpanHead


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FINETUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "_CHUNK_ROWS", 5)
    return tmp_path / "cache"


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr(storage, "MOST_ROWS_IN_MEMORY", 3)
    return storage.collect


def entries(cache):
    return [path for path in (cache / "tokens").iterdir() if path.is_dir()]


@pytest.mark.parametrize("task", list(BUILT_IN))
@pytest.mark.usual("classification", "qa", "similarity", "causal-lm")
def test_a_run_from_arrow_equals_the_run_in_memory_and_resumes(task, tmp_path, cache, monkeypatch, caplog):
    options = import_module(f"task_samples.{task.replace('-', '_')}").write(tmp_path)
    options |= {"max_steps": 3, "batch_size": 6, "lr": 1e-3, "dev_fraction": 0.2, "eval_steps": 0, "trial_batches": 0}
    options["head_lr"] = 1e-3  # a large file gets no contrastive training
    in_memory = finetune.train(output=tmp_path / "memory", **options)
    assert not cache.exists()
    caplog.clear()

    monkeypatch.setattr(storage, "MOST_ROWS_IN_MEMORY", 3)
    with monkeypatch.context() as patch, pytest.raises(finetune.Paused):
        patch.setattr(MetricsFile, "on_step_end", lambda self, run, *_: signal.raise_signal(signal.SIGUSR1))
        finetune.train(output=tmp_path / "arrow", **options)
    resumed = finetune.resume(tmp_path / "arrow")
    assert caplog.text.count("Tokenizing") == caplog.text.count("Using the tokenized rows") == 1
    assert resumed.scores == in_memory.scores
    weights = [tiny.weights(finetune.Model.load(result.output)) for result in (in_memory, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_stored_rows_behave_as_their_list(stored, cache):
    rows = [{"text": f"half \ud83d é {n}", "labels": [n / 3, None], "origin": f"line {n}"} for n in range(23)]
    kept = stored(rows)
    assert isinstance(kept, storage.StoredRows) and not list((cache / "rows").iterdir())
    part = kept.where(np.arange(23) % 3 > 0).where(np.arange(15) > 3)
    for found, expected in ((kept, rows), (part, [row for n, row in enumerate(rows) if n % 3][4:])):
        assert (list(found), len(found), found[-1], found[::4]) == (
            expected,
            len(expected),
            expected[-1],
            expected[::4],
        )


def test_the_source_is_encoded_and_has_the_fingerprint_of_the_list(stored):
    task, rows = task_of(tiny.classifier()), tiny.rows(12)
    batcher = Batcher(task.model, task.codec.encode)
    large, small = (open_source(data, batcher, 0, True) for data in (encoded(task, stored(rows)), rows))
    draw = next(large.draws(lambda epoch: 12))
    assert large.is_encoded and large.fingerprint() == small.fingerprint()
    assert large.fetch(draw, range(12)) == small.fetch(draw, range(12))


def test_the_cache_goes_by_content_tokenizer_and_settings(stored, cache):
    def count_after(model, rows):
        encoded(task_of(model), stored(rows))
        return len(entries(cache))

    model, rows = (
        tiny.classifier(),
        [{"text": "cat", "label": "animal"}] * 12 + [{"text": "a new cat", "label": "animal"}],
    )
    assert count_after(model, rows) == count_after(tiny.classifier(), [row | {"origin": "moved"} for row in rows]) == 1
    assert count_after(model, [*rows[:-1], rows[-1] | {"label": "colour"}]) == 2
    model.upstream.max_length = 4
    assert count_after(model, rows) == count_after(model, rows) == 3
    model.upstream.tokenizer.add_tokens("new")
    assert count_after(model, rows) == 4


def test_one_writer_serves_all_and_a_damaged_or_failed_entry_is_not_used(stored, cache, caplog):
    caplog.set_level(logging.INFO, "finetune")
    task, rows = task_of(tiny.classifier()), stored(tiny.rows(12))
    with ThreadPoolExecutor(3) as pool:
        results = [list(each.examples) for each in pool.map(encoded, [task] * 3, [rows] * 3)]
    assert results == [task.codec.encode(rows)] * 3 and caplog.text.count("Tokenizing") == 1
    [entry] = entries(cache)
    os.truncate(entry / "examples.arrow", 100)
    assert list(encoded(task, rows).examples) == results[0]
    with pytest.raises(FinetuneError, match="plant"):
        encoded(task, stored([*tiny.rows(12), {"text": "so green", "label": "plant"}]))
    assert entries(cache) == [entry]


def test_holding_back_one_threads_warnings_hides_no_others(caplog):
    with recording() as held, ThreadPoolExecutor(1) as pool:
        logger.warning("own")
        pool.submit(logger.warning, "other").result()
    assert ([record.msg for record in held], caplog.messages) == (["own"], ["other"])


def test_a_fault_in_several_chunks_gets_one_warning_also_from_the_cache(stored, caplog):
    task = task_of(finetune.Model(tiny.upstream(), SpanHead(tiny.HIDDEN)))
    rows = stored([{"question": "is", "context": "a cat", "answers": name} for name in ["cat", "dog"] * 6])
    for _ in range(2):
        encoded(task, rows)
    assert [message.split(" have")[0] for message in caplog.messages if "context" in message] == [
        "6 of 12 questions"
    ] * 2


def test_a_cache_that_cannot_be_written_is_named(stored, cache, tmp_path):
    Path(cache).touch()
    with pytest.raises(FinetuneError, match="FINETUNE_CACHE"):
        reading.read("classification", tiny.write_csv(tmp_path / "a.csv", tiny.rows(9)))
