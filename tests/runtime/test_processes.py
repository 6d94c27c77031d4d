"""Two real processes under torchrun against one."""

import json
import subprocess
import sys

import process_scenarios as scenarios
import pytest
import tiny
import torch
from every_task import TASKS

import finetune


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def tasks(request):
    usual = ["tagging", "similarity", "seq2seq"]
    return [*(usual if request.config.option.usual else TASKS), "lora-heads", "few-labels"]


@pytest.fixture(scope="module")
def two(folder, tasks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
    launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    command = [*launcher, scenarios.__file__, folder, *tasks]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-4000:]
    results = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    assert [result["processes"] for result in results] == [2, 2]
    return results


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("scenario", scenarios.ALIKE, ids=lambda scenario: scenario.__name__)
def test_two_processes_equal_one(scenario, two, folder, tmp_path):
    alone = scenario(tmp_path)
    main, other = (result[scenario.__name__] for result in two)
    assert isinstance(alone["ending"], int)
    assert main["ending"] == other["ending"] == alone["ending"]
    for kind in ("weights", "last_weights"):
        assert_identical(main[kind], other[kind])
        torch.testing.assert_close(main[kind], alone[kind], rtol=1e-4, atol=2e-5)
    logged = tiny.metrics(folder / scenario.__name__)
    assert [record.get("lr") for record in logged] == [record.get("lr") for record in alone["records"]]
    for found, expected in zip(logged, tiny.metrics(tmp_path), strict=True):
        assert found == (expected if expected.get("skipped") else pytest.approx(expected, rel=1e-3, abs=1e-5))


def test_the_evaluator_gets_each_example_once_and_in_order(two):
    assert two[0]["short_last_batch"]["references"] == [row["label"] for row in tiny.rows(9, seed=1)]


def test_no_training_example_is_repeated_or_dropped(two):
    main, other = (result["unused_parameters"]["seen"] for result in two)
    assert other
    assert sorted(main + other) == sorted([*range(9)] * 2)


def test_a_stream_is_shared_out_without_overlap(two):
    main, other = (result["stream"]["seen"] for result in two)
    assert two[0]["stream"]["ending"] == 25
    assert sorted(main[:5] + other[:5]) == list(range(10))
    assert main[:5] != main[5:10]


def test_a_bad_number_on_one_process_skips_the_step_on_both(two):
    skipped = [[each["step"] for each in result["bad_example"]["records"] if each.get("skipped")] for result in two]
    assert skipped[0] == skipped[1]
    assert len(skipped[0]) == 2


def test_a_failing_evaluator_ends_both_at_the_same_step(two):
    for result in two:
        assert "ZeroDivisionError" in result["failing_evaluator"]["ending"]
        assert result["failing_evaluator"]["records"][-1]["step"] == 2


def test_processes_with_different_data_are_refused(two):
    for result in two:
        assert "different training data" in result["different_data"]["ending"]


def test_a_manual_step_refuses_several_processes(two):
    assert all("runs on one process" in result["manual_step"]["ending"] for result in two)


def test_only_the_main_process_writes_the_log(two, folder):
    assert (folder / "accumulation" / "log.out").read_text().count("Training for 10 steps") == 1


def test_two_processes_resume_bit_identically_from_every_step(two, folder):
    for result in two:
        *paused, finished = result["resumed_with_dropout"]
        assert all(launch["ending"].startswith("Paused") for launch in paused)
        assert finished["ending"] == 9
        for kind in ("weights", "last_weights"):
            assert_identical(finished[kind], result["with_dropout"][kind])
    assert tiny.metrics(folder / "resumed_with_dropout") == tiny.metrics(folder / "with_dropout")


def test_one_process_continues_what_two_began(two, folder, tmp_path):
    whole = scenarios.left_paused(tmp_path, pause_at=None)
    rest = scenarios.left_paused(folder / "left_paused", pause_at=None, resume=True)
    assert sorted(two[0]["left_paused"]["seen"] + two[1]["left_paused"]["seen"]) == sorted(whole["seen"][:8])
    assert rest["seen"] == whole["seen"][8:]
    torch.testing.assert_close(rest["weights"], whole["weights"], rtol=1e-4, atol=2e-5)


def test_every_task_trains_and_scores_on_two_processes_as_on_one(two, tasks, folder, tmp_path):
    scenarios.every_task(tmp_path, tasks)
    for task in tasks:
        expected = [pytest.approx(record, rel=2e-3, abs=1e-5) for record in tiny.metrics(tmp_path / task)]
        assert tiny.metrics(folder / "every_task" / task) == expected, task


def test_model_trainer_on_two_processes_equals_one_and_only_the_main_one_evaluates(two, folder, tmp_path):
    bias = pytest.approx(scenarios.classic(tmp_path)["bias"], abs=1e-6)
    assert [result["classic"] for result in two] == [{"evaluations": 3, "bias": bias}, {"evaluations": 0, "bias": bias}]
    assert json.loads((folder / "classic/ck_report.json").read_text())["train_batch_size"] == 4


def test_all_processes_get_an_adapters_base_as_it_was_rounded(two):
    main, other = (result["rounded_adapter_resumed_in_fp32"]["last_weights"] for result in two)
    assert torch.bfloat16 in {weight.dtype for weight in main.values()}
    assert_identical(main, other)


def test_a_script_may_save_on_every_process(two, folder):
    assert_identical(tiny.weights(finetune.Model.load(folder / "saved_by_all")), tiny.weights(tiny.classifier(seed=0)))
