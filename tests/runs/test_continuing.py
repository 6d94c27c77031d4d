"""A run continues from what it saved, and from its mirror, whatever has become of its base model."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from every_task import TASKS, sample
from resumable import files

import finetune
from finetune.cli import main

QUICK = {"max_steps": 2, "eval_steps": 0, "trial_batches": 0, "dev": None, "dev_fraction": 0}
LORA = {"lora": True, "lora_rank": 2, "lr": 0.05}


def pause(output, **options):
    with pytest.raises(finetune.Paused):
        finetune.train(output=output, until="2001-01-01", **options)
    return output


def saved(run):
    """What the model is, and how it came to be."""
    heads = {path.parent.name: json.loads(path.read_text()) for path in run.glob("[1-9]_*/module.json")}
    weights = {name: value.tolist() for name, value in tiny.weights(finetune.Model.load(run)).items()}
    return json.loads((run / "finetune.json").read_text()), heads, tiny.metrics(run), weights


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.usual("qa", "ranking", "preference")
def test_a_full_fine_tune_needs_no_base_folder_even_if_that_has_changed(task, tmp_path):
    options = sample(task, tmp_path) | QUICK
    expected = saved(finetune.train(output=tmp_path / "whole", **options).output)
    run = pause(tmp_path / "run", **options)
    for path in Path(options["model"]).glob("*.json"):
        path.write_text("damaged")
    assert saved(finetune.train(output=run, resume=True, **options).output) == expected


@pytest.fixture
def options(tmp_path):
    return sample("classification", tmp_path) | QUICK


def publish(options, cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    repository = cache / "models--someone--tiny"
    shutil.copytree(options["model"], repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    return options | {"model": "someone/tiny"}


def test_a_full_fine_tune_of_a_hub_model_continues_from_its_mirror_without_the_hub(options, tmp_path, monkeypatch):
    options = publish(options, tmp_path / "hub", monkeypatch)
    expected = saved(finetune.train(output=tmp_path / "whole", **options).output)
    run = pause(tmp_path / "run", mirror=str(tmp_path / "mirror"), **options)
    shutil.rmtree(tmp_path / "hub")
    assert saved(finetune.resume(f"file://{tmp_path}/mirror", output=tmp_path / "fetched").output) == expected
    assert saved(finetune.resume(run, model=next(run.glob("checkpoints/*")), mirror=None).output) == expected


@pytest.mark.parametrize(
    ("task", "base"),
    [
        ("classification", "folder"),
        ("classification", "adapter"),
        *((t, "run") for t in ("ranking", "similarity", "qa")),
    ],
)
@pytest.mark.usual("classification-adapter", "similarity")
def test_a_mirror_holds_all_that_an_adapter_needs(task, base, tmp_path):
    (machine := tmp_path / "machine").mkdir()
    options = sample(task, tmp_path) | QUICK
    options["model"] = shutil.move(options["model"], machine / "model")
    if base != "folder":
        first = options | {"max_steps": 1} | (LORA if base == "adapter" else {})
        first |= {"pooling": "max"} if task in ("ranking", "similarity") else {}
        options["model"] = finetune.train(output=machine / "first", **first).output
    expected = saved(finetune.train(output=machine / "whole", **options | LORA).output)
    pause(machine / "run", mirror=str(tmp_path / "mirror"), **options | LORA)
    shutil.rmtree(machine)
    assert saved(finetune.resume(f"file://{tmp_path}/mirror", output=tmp_path / "fetched").output) == expected
    if base == "folder":  # now its checkpoint names the copy
        assert saved(finetune.resume(tmp_path / "fetched").output) == expected


def test_a_mirror_names_the_revision_of_a_base_on_the_hub(options, tmp_path, monkeypatch):
    pause(tmp_path / "run", mirror=str(tmp_path / "mirror"), **publish(options, tmp_path / "hub", monkeypatch) | LORA)
    (description,) = tmp_path.glob("mirror/checkpoints/*/0_Upstream/module.json")
    base = json.loads(description.read_text())["config"]["lora"]["base"]
    assert (base["name"], base["revision"]) == ("someone/tiny", "a" * 40)
    assert not (tmp_path / "mirror/base").exists()


@pytest.mark.parametrize("old_place", ["gone", "other weights", "hub"])
def test_resuming_with_a_new_model_re_points_a_finished_run(old_place, options, tmp_path, monkeypatch):
    new = shutil.copytree(old := options["model"], tmp_path / "new")
    if old_place == "hub":
        options, old = publish(options, tmp_path / "hub", monkeypatch), tmp_path / "hub"
    run = finetune.train(output=tmp_path / "run", **options | LORA).output
    expected = tiny.weights(finetune.Model.load(run))
    shutil.rmtree(old)
    if old_place == "other weights":
        tiny.save_pretrained(old, seed=1)

    before = files(run)
    with pytest.raises(finetune.FinetuneError, match="trained on other weights"):
        finetune.resume(run, model=tiny.save_pretrained(tmp_path / "wrong", seed=2))
    assert files(run) == before

    finetune.resume(run, model=new)
    finetune.resume(run)
    shipped = shutil.copytree(run, tmp_path / "shipped", ignore=shutil.ignore_patterns("run.json", "best", "check*"))
    for folder in (run, shipped, *run.glob("*/step-*")):
        torch.testing.assert_close(tiny.weights(finetune.Model.load(folder)), expected, rtol=0, atol=0)
    if old_place == "hub":
        exported = finetune.export(run, tmp_path / "export", adapter=True)
        assert json.loads((exported / "adapter_config.json").read_text())["base_model_name_or_path"] == str(new)


def test_using_an_unfinished_run_says_so(options, tmp_path, caplog):
    run = pause(tmp_path / "run", **options | {"dev": options["train"], "dev_fraction": None, "eval_steps": 1})
    killed = shutil.copytree(run, tmp_path / "killed", ignore=shutil.ignore_patterns("finetune_report.json"))

    def warnings(folder):
        caplog.clear()
        finetune.load(folder)
        assert [main([each, str(folder), str(options["train"])]) for each in ("predict", "evaluate")] == [0, 0]
        return caplog.text.count(f"best model so far, of step 0. To continue it: finetune resume {folder}")

    assert (warnings(run), warnings(killed)) == (3, 3)
    assert warnings(finetune.resume(run).output) == 0
    assert "not finished" not in caplog.text
