"""The workers of a loader outlive a signal to the whole job, end with the run, and are sent no weights."""

import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import classic_parts
import places
import psutil
import pytest
import resumable
import tiny
import torch
from every_task import TASKS, sample
from resumable import At, outcome, rows, trainer
from torch.utils.data import DataLoader

import finetune
from finetune.data.weightless import Weightless
from finetune.data.windows import Windows
from finetune.runtime.signals import PAUSE_SIGNALS


class Noisy:
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"x": torch.randn(4) + index, "labels": index % 3}


class AroundLoader:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


class WithAuxiliary(finetune.Step):
    def training_step(self, run, batch):
        return run.model(batch)[0] + run.model(run.auxiliary_batch)[0]


def loader(persistent, **options):
    return DataLoader(Noisy(), 2, shuffle=True, num_workers=1, persistent_workers=persistent, **options)


def new_children(earlier):
    return set(multiprocessing.active_children()) - earlier


def signalling_job(number):
    """The workers go first and get time to die. The last test of signals here uses a real process group."""
    earlier = set(multiprocessing.active_children())

    def send(run=None):
        for worker in new_children(earlier):
            os.kill(worker.pid, number)
        time.sleep(0.1)
        signal.raise_signal(number)

    return send


def pause_and_compare(folder, make_options, number=signal.SIGTERM):
    earlier = set(multiprocessing.active_children())
    trainer(folder / "whole", epochs=2, **make_options()).fit()
    each = trainer(folder / "run", At(5, signalling_job(number)), epochs=2, **make_options())
    with pytest.raises(finetune.Paused, match=f"on {number.name} after step 5 "):
        each.fit()
    assert not new_children(earlier)
    each.fit()
    assert outcome(folder / "run") == outcome(folder / "whole")


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("number", PAUSE_SIGNALS, ids=lambda number: number.name)
@pytest.mark.usual("SIGTERM-False", "SIGUSR1-True", "SIGINT-True")
def test_a_signal_to_the_job_pauses_a_run_with_loaders_for_all_its_data(tmp_path, number, persistent):
    def options():
        data = {name: loader(persistent) for name in ("data", "dev", "auxiliary_data")}
        return data | {"step": WithAuxiliary()}

    pause_and_compare(tmp_path, options, number)


def test_a_stream_may_hold_the_loader(tmp_path):
    pause_and_compare(tmp_path, lambda: {"data": AroundLoader(loader(False, collate_fn=list))})


def test_persistent_workers_from_before_the_run_are_replaced(tmp_path):
    def options():
        next(iter(used := loader(True)))
        return {"data": used}

    pause_and_compare(tmp_path, options)


def test_the_end_of_another_loaders_idle_workers_does_not_spoil_the_pause(tmp_path):
    earlier = set(multiprocessing.active_children())
    list(unrelated := loader(True))
    [worker] = new_children(earlier)

    def send(run):
        signal.raise_signal(signal.SIGUSR1)
        os.kill(worker.pid, signal.SIGUSR1)
        time.sleep(0.3)  # `join` would hide the death from torch

    with pytest.raises(finetune.Paused):
        trainer(tmp_path, At(2, send)).fit()
    assert not worker.is_alive()
    del unrelated


def test_a_signal_while_a_worker_starts_is_survived(tmp_path):
    class SignalledAtOnce(multiprocessing.context.ForkProcess):
        def start(self):
            super().start()
            os.kill(self.pid, signal.SIGUSR1)

    context = multiprocessing.context.ForkContext()
    context.Process = SignalledAtOnce
    assert trainer(tmp_path, data=loader(False, multiprocessing_context=context), epochs=1).fit().steps == 4


def test_the_loader_keeps_its_own_set_up_and_is_left_as_it_was(tmp_path):
    def set_up(worker):
        (tmp_path / f"worker{worker}").touch()

    data = loader(True, worker_init_fn=set_up)
    before = dict(vars(data))
    trainer(tmp_path / "run", data=data, epochs=1).fit()
    assert (tmp_path / "worker0").exists()
    assert vars(data) == before
    assert len(list(data)) == 8


def test_a_signal_to_the_job_during_a_classic_evaluation_pauses_after_it(tmp_path):
    send = signalling_job(signal.SIGTERM)

    class Signalled(classic_parts.Classic):
        def __call__(self, *arguments, **options):
            for number, _ in enumerate(self.dataloader):
                if number == 0:
                    send()
            return super().__call__(*arguments, **options)

    collate = classic_parts.OwnUpstream().padding_features
    dev = DataLoader(classic_parts.DEV, 1, num_workers=1, collate_fn=collate)
    with pytest.raises(finetune.Paused):
        classic_parts.trained(tmp_path, dev_evaluator=Signalled(), dev_dataset=dev, evaluation_steps=2)
    assert len(classic_parts.logged(tmp_path, "eval_accuracy_dev")) == 1


SCRIPT = """
import sys
import finetune, psutil, resumable, test_loader_workers as test

def wait_for_signal(run):
    print(*(child.pid for child in psutil.Process().children()), flush=True)
    sys.stdin.readline()

data = {"data": test.loader(True), "dev": test.loader(True), "auxiliary_data": test.loader(False)}
try:
    resumable.trainer(sys.argv[1], resumable.At(2, wait_for_signal), step=test.WithAuxiliary(), **data).fit()
except finetune.Paused as kept:  # its traceback holds the loaders' iterators until Python ends
    pause = kept
    sys.exit(75)
"""


def test_a_script_whose_process_group_is_terminated_pauses_and_leaves_no_process(tmp_path):
    paths = os.pathsep.join(map(str, (Path(__file__).parent, places.SUPPORT, places.ROOT)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": paths}}
    with subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path], start_new_session=True, **pipes) as script:
        try:
            workers = list(map(int, script.stdout.readline().split()))
            os.killpg(script.pid, signal.SIGTERM)
            script.communicate(b"\n", timeout=60)
            assert (script.returncode, len(workers)) == (75, 2)
            assert not any(map(psutil.pid_exists, workers))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)
    assert resumable.checkpoint_steps(tmp_path) == [2]


def test_the_workers_of_a_killed_run_end_and_free_its_folder(tmp_path):
    """Their results fill the pipe, which would keep them waiting for a reader."""
    options = {"data": [row | {"ballast": "x" * 100_000} for row in rows()], "workers": 2}
    reader, writer = multiprocessing.Pipe(duplex=False)

    def die(run):
        writer.send([child.pid for child in multiprocessing.active_children()])
        signal.raise_signal(signal.SIGKILL)

    run = multiprocessing.get_context("fork").Process(target=trainer(tmp_path, At(2, die), **options).fit)
    run.start()
    writer.close()
    workers = reader.recv()
    if not reader.poll(30):  # the pipe closes with the last process that has inherited it
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        pytest.fail("The workers are still there.")
    run.join()


@pytest.fixture
def pickled(monkeypatch):
    """Makes every window from the copy that a spawned worker would get, and keeps those copies."""
    copies = []

    def from_copy(self, draws, workers):
        copies.append(pickle.loads(ForkingPickler.dumps(Weightless(self))))
        yield from map(copies[-1].__getitem__, draws)

    monkeypatch.setattr(Windows, "_from_workers", from_copy)
    return copies


@pytest.mark.parametrize("task", [*TASKS, "causal-lm+lora"])
@pytest.mark.usual("tagging", "preference", "causal-lm+lora")
def test_a_copy_without_weights_makes_the_same_batches(task, pickled, tmp_path):
    task, _, lora = task.partition("+")
    options = sample(task, tmp_path) | {"dev": None, "dev_fraction": 0, "max_steps": 2}
    options |= {"lora": True, "gradient_checkpointing": True} if lora else {}
    for workers in (0, 1):
        finetune.train(output=tmp_path / str(workers), workers=workers, **options)
    assert tiny.metrics(tmp_path / "1") == tiny.metrics(tmp_path / "0")
    assert {weight.device.type for weight in pickled[0].batcher.model.parameters()} == {"meta"}


def test_a_stream_and_a_hooked_model_can_be_sent_to_workers(pickled, tmp_path):
    for workers in (0, 1):
        resumable.watch_order(network := resumable.model())
        trainer(tmp_path / str(workers), network=network, data=resumable.Stream(rows()), workers=workers).fit()
    assert pickled
    assert outcome(tmp_path / "1") == outcome(tmp_path / "0")


def test_a_collator_that_cannot_be_sent_is_named(pickled, tmp_path):
    with pytest.raises(finetune.FinetuneError, match=r"lambda.*leave out --workers"):
        trainer(tmp_path, collate_fn=lambda batch: torch.utils.data.default_collate(batch), workers=1).fit()
