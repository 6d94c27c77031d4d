"""Commands that are paused or killed until they finish."""

import signal
import subprocess
import sys
import time

import forked
import pytest
import tiny
import torch

import finetune


def launch(*arguments):
    command = [sys.executable, "-m", "finetune", *map(str, arguments)]
    return forked.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def end_at(path, *arguments, number=signal.SIGKILL):
    """Sends the signal as soon as the command has written `path`, and returns its status."""
    process, deadline = launch(*arguments), time.monotonic() + 200
    try:
        while not path.exists():
            assert process.poll() is None, process.communicate()[1]
            assert time.monotonic() < deadline
            time.sleep(0.002)
        process.send_signal(number)
        process.communicate(200)
    finally:
        process.kill()
    return process.returncode


def step_by_step(start, most=60):
    """The result, and the number of pauses before it."""
    for pauses in range(most):
        try:
            return start(resume=True, until="2001-01-01"), pauses
        except finetune.Paused:
            pass
    pytest.fail("It never finished.")


def assert_same_model(first, second):
    models = [finetune.Model.load(each) for each in (first, second)]
    torch.testing.assert_close(*map(tiny.weights, models), rtol=0, atol=0)
    assert models[0].metadata == models[1].metadata
