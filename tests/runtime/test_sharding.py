"""Two and three real processes that shard the model, against one that holds it whole."""

import os
import socket
import sys

import exchange_scenarios as exchanges
import forked
import pytest
import sharded_scenarios as scenarios
import tiny
import torch
import transformers
from safetensors.torch import load_file

import finetune

CASES = [(count, name) for count, names in scenarios.RUN.items() for name in names]
USUAL = ("2-classification", "2-similarity", "2-preference", "2-lora", "2-padded", "3-averaged")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    scenarios.write_samples(folder := tmp_path_factory.mktemp("sharded"))
    return folder


@pytest.fixture(scope="module")
def names(request):
    return [each.partition("-")[2] for each in USUAL] if request.config.option.usual else list(scenarios.COMMANDS)


@pytest.fixture(scope="module")
def whole(folder, names):
    return {name: scenarios.command(name, folder, folder / "1" / name) for name in names}


@pytest.fixture(scope="module")
def results(folder, names):
    """Each process's, by their number."""
    for count, name in scenarios.RESUMED.items():
        scenarios.command(name, folder, folder / f"{count}/begun whole", pause_at=1)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "OMP_NUM_THREADS": "1"}
        group |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "sharded_scenarios", str(folder / str(count)), *names]
        with (log := folder / f"{count}.log").open("ab") as file:
            ranks = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count))
            workers = [forked.Popen(command, stdout=file, stderr=file, env=os.environ | group | each) for each in ranks]
        assert [worker.wait() for worker in workers] == [0] * count, log.read_text()[-6000:]
    return {n: [torch.load(folder / f"{n}/{rank}.pt", weights_only=False) for rank in range(n)] for n in (2, 3)}


def last(run):
    return max(run.glob("checkpoints/step-*"))


def assert_alike(run, expected, atol=1e-5):
    for folders in ((run, expected), (last(run), last(expected))):
        torch.testing.assert_close(*(tiny.weights(finetune.Model.load(each)) for each in folders), rtol=0, atol=atol)
    for found, record in zip(tiny.metrics(run), tiny.metrics(expected), strict=True):
        assert found == (pytest.approx(record, rel=1e-3, abs=1e-5) if atol else record)


@pytest.mark.parametrize(("count", "name"), CASES)
@pytest.mark.usual(*USUAL)
def test_a_sharded_run_equals_one_process(count, name, results, whole, folder):
    assert_alike(folder / str(count) / name, folder / "1" / name)
    main = results[count][0][name]
    assert main["result"].test_scores == pytest.approx(whole[name]["result"].test_scores, rel=1e-3, abs=1e-5)
    assert main["layout"] == whole[name]["layout"]


@pytest.mark.parametrize(("count", "name"), CASES)
@pytest.mark.usual(*USUAL)
def test_each_process_holds_only_its_share_of_the_layers_and_their_moments(count, name, results, whole):
    held, split, moments = zip(*(each[name]["held"][-1] for each in results[count]), strict=True)
    assert sum(held) == split[0] > 0
    assert max(held) < 1.25 * split[0] / count
    assert max(moments) < whole[name]["held"][-1][2] or name == "frozen"


@pytest.mark.parametrize(("count", "name"), scenarios.RESUMED.items())
def test_resuming_on_as_many_processes_is_bit_identical(count, name, results, folder):
    resumed, unbroken = (folder / str(count) / each for each in ("resumed", name))
    assert_alike(resumed, unbroken, atol=0)
    states = (load_file(last(each) / "state.safetensors") for each in (resumed, unbroken))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("count", "name"), scenarios.RESUMED.items())
def test_a_checkpoint_continues_sharded_or_not(count, name, results, whole, folder):
    assert_alike(folder / f"{count}/begun whole", folder / "1" / name)
    scenarios.command(name, folder, paused := folder / f"{count}/paused", resume=True, shard=True)
    assert_alike(paused, folder / "1" / name)


@pytest.mark.parametrize(
    ("count", "scenario"),
    [(count, each) for count in (2, 3) for each in scenarios.SCRIPTS[count]] + [(3, each) for each in exchanges.ALIKE],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_script_gets_its_model_back_as_one_process_trains_it(count, scenario, results, folder, tmp_path):
    alone = scenario(tmp_path)
    for each in results[count]:
        assert each["sharded scripts"] == len(scenarios.SCRIPTS[count])
        assert each[scenario.__name__]["ending"] == alone["ending"]
        rounding = 2e-3 if "copies" in alone else 1e-5  # that one runs in bf16
        torch.testing.assert_close(each[scenario.__name__]["weights"], alone["weights"], rtol=0, atol=rounding)
    logged = tiny.metrics(folder / str(count) / scenario.__name__)
    assert [each.get("skipped") for each in logged] == [each.get("skipped") for each in alone["records"]]


def test_transformers_opens_the_best_model_also_with_stacked_experts(results, folder):
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "2/experts/0_Upstream")
    torch.testing.assert_close(tiny.weights(opened), results[2][0]["experts"]["weights"], rtol=0, atol=0)


def test_the_export_of_sharded_experts_has_the_published_names(results, folder, tmp_path):
    opened = transformers.AutoModelForCausalLM.from_pretrained(folder / "2/experts/0_Upstream")
    finetune.Upstream(opened).save(tmp_path)
    assert any(".experts.0." in name for name in load_file(tmp_path / "model.safetensors"))


def test_no_pass_leaves_whole_copies_or_gradients_of_the_layers_behind(results):
    assert 0 < max(results[2][0]["most_copies_of_layers"]["copies"]) < 2


def test_unsharded_gradients_leave_during_the_backward_pass_and_the_hosts_agree_once(results):
    for events in (each["exchanges"]["events"] for each in results[3]):
        assert events.index("device") < events.index("lowest gradient")
        assert events.count("host") == 1


def test_resuming_pickles_no_optimizer_and_outwaits_a_slow_main_process(results):
    largest, of_optimizer = results[3][1]["message"]
    assert largest < of_optimizer / 10
    assert [each["slow"] for each in results[3]] == ["done"] * 3


def test_what_cannot_be_sharded_is_refused_before_training(results, folder):
    for name, ending in results[2][1]["refusals"].items():
        assert "cannot be combined" in ending and name in ending
    assert not (folder / "2/refused/metrics.jsonl").exists()
    with pytest.raises(finetune.FinetuneError, match="cannot be combined with --quantize"):
        finetune.train(model="m", train="t", output="o", shard=True, lora=True, quantize="4bit")
