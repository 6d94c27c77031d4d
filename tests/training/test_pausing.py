"""Signals and deadlines pause a run, which then continues exactly."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from types import SimpleNamespace

import pytest
import resumable
from resumable import At, checkpoint_steps, evaluated_steps, outcome, resumed, trainer

import finetune
from finetune.runtime.signals import PAUSE_SIGNALS
from finetune.trainer import trainer as trainer_module
from finetune.training import interruption, loop


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    trainer(folder).fit()
    return outcome(folder)


@pytest.fixture(autouse=True)
def own_handlers():
    """A signal that the trainer misses fails the test, and does not end pytest."""

    def missed(number, frame):
        pytest.fail(f"The trainer did not handle signal {number}.")

    earlier = {number: signal.signal(number, missed) for number in PAUSE_SIGNALS}
    yield
    left = [signal.signal(number, handler) for number, handler in earlier.items()]
    assert left == [missed] * len(earlier)


@pytest.fixture
def clock(monkeypatch):
    """Stands still unless the test moves it."""
    clock = SimpleNamespace(now=datetime(2099, 1, 1, 5).timestamp())
    clock.time = clock.monotonic = lambda: clock.now
    clock.advance = lambda seconds: setattr(clock, "now", clock.now + seconds)
    for module in (interruption, loop, trainer_module):
        monkeypatch.setattr(module, "time", clock)
    return clock


def sending(number):
    return lambda run: signal.raise_signal(number)


@pytest.mark.parametrize("number", PAUSE_SIGNALS, ids=lambda number: number.name)
def test_a_signal_saves_and_leaves_the_model_usable_and_fit_continues(tmp_path, expected, number):
    each = trainer(tmp_path, At(4, sending(number)))
    with pytest.raises(finetune.Paused, match=rf"on {number.name} after step 4 of 9.*call fit\(\) again"):
        each.fit()
    assert checkpoint_steps(tmp_path) == [4]
    assert not each.model.training
    assert each.evaluate()["loss"] > 0
    assert len(each.predict(resumable.rows(3))) == 3
    each.fit()
    assert outcome(tmp_path) == expected


def during_call(network, number, action, training):
    """Counted from the first step: saving is rehearsed before it."""
    calls, modes = [], set()

    def count(module, inputs):
        modes.add(module.training)
        if module.training == training and True in modes:
            calls.append(None)
            if len(calls) == number:
                action()

    network.register_forward_pre_hook(count)
    return calls


def test_a_signal_inside_a_step_lets_it_finish(tmp_path, expected):
    each = trainer(tmp_path)
    during_call(each.model, 3, lambda: signal.raise_signal(signal.SIGTERM), training=True)
    with pytest.raises(finetune.Paused, match="after step 2 "):
        each.fit()
    resumed(tmp_path).fit()
    assert outcome(tmp_path) == expected


def test_a_signal_cuts_an_evaluation_short_and_it_is_made_up_for(tmp_path, expected):
    each = trainer(tmp_path, trial_batches=0)
    calls = during_call(each.model, 4, lambda: signal.raise_signal(signal.SIGTERM), training=False)
    with pytest.raises(finetune.Paused, match="after step 6 "):
        each.fit()
    assert (len(calls), evaluated_steps(tmp_path)) == (4, [3])
    resumed(tmp_path).fit()
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize("step", [3, 9])
def test_a_pause_before_an_evaluation_owes_it(tmp_path, expected, step):
    with pytest.raises(finetune.Paused):
        trainer(tmp_path, At(step, sending(signal.SIGUSR1))).fit()
    assert step not in evaluated_steps(tmp_path)
    resumed(tmp_path).fit()
    assert outcome(tmp_path) == expected


def test_an_owed_evaluation_can_stop_the_run_early(tmp_path):
    options = {"scores": {3: 1.0}, "patience": 1}
    with pytest.raises(finetune.Paused):
        trainer(tmp_path, At(6, sending(signal.SIGUSR1)), **options).fit()
    result = resumed(tmp_path, **options).fit()
    assert (result.steps, result.best_step, result.stopped_early) == (6, 3, True)


def test_a_signal_with_nothing_left_to_do_is_no_pause(tmp_path):
    assert trainer(tmp_path, At(9, sending(signal.SIGTERM)), dev=False).fit().steps == 9


@pytest.mark.parametrize(("gap", "ending"), [(0, finetune.Paused), (1, KeyboardInterrupt)])
def test_a_second_ctrl_c_stops_at_once_unless_it_echoes_the_first(tmp_path, expected, clock, gap, ending):
    def press_twice():
        signal.raise_signal(signal.SIGINT)
        clock.advance(gap)
        signal.raise_signal(signal.SIGINT)

    each = trainer(tmp_path, checkpoint_steps=3)
    during_call(each.model, 9, press_twice, training=True)
    with pytest.raises(ending):
        each.fit()
    assert checkpoint_steps(tmp_path) == ([3] if gap else [3, 5])
    each.fit()
    assert outcome(tmp_path) == expected


def test_fit_warns_when_it_starts_again_from_weights_that_it_has_changed(tmp_path, caplog):
    crash = At(2, resumable.crash)
    each = trainer(tmp_path, crash)
    with pytest.raises(resumable.Crash):
        each.fit()
    assert "before its first checkpoint" not in caplog.text
    crash.steps = []
    each.fit()
    assert "before its first checkpoint" in caplog.text


@pytest.mark.parametrize("number", PAUSE_SIGNALS, ids=lambda number: number.name)
def test_loader_workers_outlive_a_signal_to_the_whole_job(tmp_path, expected, capfd, number):
    others = set(multiprocessing.active_children())

    def signal_workers(run):
        workers = set(multiprocessing.active_children()) - others
        assert len(workers) == 2
        for worker in workers:
            os.kill(worker.pid, number)

    with pytest.raises(finetune.Paused):
        trainer(tmp_path, At(2, signal_workers), At(8, sending(number)), workers=2).fit()
    assert set(multiprocessing.active_children()) <= others
    assert capfd.readouterr().err.count("Finishing the step") == (number == signal.SIGINT)
    resumed(tmp_path).fit()
    assert outcome(tmp_path) == expected


def test_training_works_outside_the_main_thread(tmp_path, expected):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trainer(tmp_path).fit).result()
    assert outcome(tmp_path) == expected


def test_a_time_limit_pauses_in_good_time_and_holds_for_each_launch(tmp_path, expected, clock):
    each = trainer(tmp_path, At(range(10), lambda run: clock.advance(600)), time_limit="55m")
    for step in (4, 8):
        began = clock.now
        with pytest.raises(finetune.Paused, match=f"for the time limit after step {step} "):
            each.fit()
        assert clock.now - began < 55 * 60
    each.fit()
    assert outcome(tmp_path) == expected


@pytest.mark.parametrize("time_limit", [None, "9h"])
def test_until_pauses_before_the_moment_and_does_not_bind_the_next_fit(tmp_path, expected, clock, time_limit):
    slow = At(range(10), lambda run: clock.advance(600))
    each = trainer(tmp_path, slow, until="2099-01-01 05:55", time_limit=time_limit)
    with pytest.raises(finetune.Paused, match="after step 4 "):
        each.fit()
    each.fit()
    assert outcome(tmp_path) == expected
