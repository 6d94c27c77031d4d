"""Real commands under real launchers and signals. The slow start of a new interpreter is paid once for each kind."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import forked
import places
import psutil
import pytest
import tiny
import torch

import finetune

ROOT = places.ROOT
FINETUNE = [sys.executable, "-m", "finetune"]
LONG = 100_000  # steps, of which a test lets only a few be taken


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_csv(tmp_path_factory.mktemp("data") / "train.csv", tiny.rows(61))


@pytest.fixture
def start():
    started = []

    def start(*command, afresh=False, **options):
        popen = partial(subprocess.Popen, text=True) if afresh else forked.Popen
        process = popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
            process.kill()
        process.communicate()


def train(model, data, output, steps):
    return ["train", "--model", model, "--train", data, "--output", output, "--batch-size", 4, "--max-steps", steps]


def steps_logged(output):
    path = output / "metrics.jsonl"
    return path.read_text().count("loss_train") if path.exists() else 0


def wait_for_steps(process, output, count):
    deadline = time.monotonic() + 200
    while steps_logged(output) < count:
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def processes_in_checkpoint(output):
    newest = max((output / "checkpoints").glob("step-*"))
    return json.loads((newest / "state.json").read_text())["plan"]["processes"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_sigterm_pauses_a_command_and_resume_ends_where_it_would_have(start, bert_folder, data, tmp_path):
    output = tmp_path / "paused"
    process = start(*FINETUNE, *train(bert_folder, data, output, 150), "--patience", 0)
    wait_for_steps(process, output, 3)
    process.send_signal(signal.SIGTERM)
    printed, notices = process.communicate(timeout=200)
    assert (process.returncode, printed) == (75, "")
    assert f"finetune resume {output}" in notices
    assert "Traceback" not in notices

    finetune.resume(output)
    finetune.train(model=bert_folder, train=data, output=tmp_path / "whole", batch_size=4, max_steps=150, patience=0)
    assert tiny.metrics(output) == tiny.metrics(tmp_path / "whole")
    found, expected = (tiny.weights(finetune.Model.load(tmp_path / name)) for name in ("paused", "whole"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_killed_command_resumes_bit_identically(tmp_path):
    """A few real SIGKILLs, by the benchmark that sends a hundred."""
    measure = runpy.run_path(str(ROOT / "benchmarks/kill_and_resume.py"))["measure"]
    runs = measure(kills=3, kills_per_run=3, seed=0, folder=tmp_path, names=["classification"], last_popen=forked.Popen)
    assert sum(landed.total() for _, landed in runs) == 3
    broken, unbroken = (tmp_path / "classification" / name for name in ("run1", "unbroken"))
    for name in ("0_Upstream/model.safetensors", "1_ClassificationHead/model.safetensors", "metrics.jsonl"):
        assert (broken / name).read_bytes() == (unbroken / name).read_bytes()


def test_our_launcher_passes_a_signal_on_and_its_workers_never_outlive_it(start, bert_folder, data, tmp_path):
    output = tmp_path / "run"
    launcher = start(*FINETUNE, *train(bert_folder, data, output, LONG), "--patience", 0, "--processes", 2, afresh=True)
    wait_for_steps(launcher, output, 3)
    launcher.send_signal(signal.SIGUSR1)
    notices = launcher.communicate(timeout=200)[1]
    assert launcher.returncode == 75
    assert notices.count(f"finetune resume {output}") == 1
    assert processes_in_checkpoint(output) == 2

    launcher = start(*FINETUNE, "resume", output)
    wait_for_steps(launcher, output, steps_logged(output) + 3)
    workers = psutil.Process(launcher.pid).children()
    assert len(workers) == 2
    launcher.kill()
    launcher.communicate(timeout=60)  # the pipes close only when the workers are gone too


def test_when_one_worker_dies_all_end(start, bert_folder, data, tmp_path):
    output = tmp_path / "run"
    launcher = start(*FINETUNE, *train(bert_folder, data, output, LONG), "--patience", 0, "--processes", 2)
    wait_for_steps(launcher, output, 3)
    workers = psutil.Process(launcher.pid).children()
    workers[1].kill()
    notices = launcher.communicate(timeout=200)[1]
    assert launcher.returncode == 1
    assert "ended with status -9" in notices
    assert not any(worker.is_running() for worker in workers)


def test_two_launchers_with_their_own_disks_train_together(start, data, tmp_path):
    model, port = tiny.save_pretrained(tmp_path / "model"), free_port()
    machines = []
    for rank in range(2):
        (tmp_path / f"machine{rank}").mkdir()
        launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
        launcher += ["--num_machines", 2, "--machine_rank", rank, "--same_network"]
        launcher += ["--main_process_ip", "127.0.0.1", "--main_process_port", port, "-m", "finetune"]
        environment = os.environ | {"HF_HOME": str(tmp_path / "no-saved-launch-settings")}
        machines.append(
            start(*launcher, *train(model, data, "run", 6), cwd=tmp_path / f"machine{rank}", env=environment)
        )
    endings = [machine.communicate(timeout=300) for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], endings
    assert "accuracy" in endings[0][0]
    assert endings[1][0] == ""
    assert not (tmp_path / "machine1" / "run").exists()
    assert processes_in_checkpoint(tmp_path / "machine0" / "run") == 2
    assert steps_logged(tmp_path / "machine0" / "run") == 6


def test_the_slurm_example_requeues_a_paused_job(start, bert_folder, data, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    scontrol.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    script, output = ROOT / "examples/slurm_requeue.sh", tmp_path / "run"
    options = [*train(bert_folder, data, output, LONG)[1:], "--patience", 0]
    job = start("bash", script, *options, afresh=True, env=os.environ | {"PATH": path, "SLURM_JOB_ID": "17"})
    wait_for_steps(job, output, 3)
    job.send_signal(signal.SIGUSR1)
    job.communicate(timeout=200)
    assert job.returncode == 75
    assert (tmp_path / "asked").read_text() == "requeue 17\n"
