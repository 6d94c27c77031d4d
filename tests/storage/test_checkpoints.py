"""When checkpoints are taken, which are kept, and what happens to damaged ones."""

import json
import pickle
import shutil
from types import SimpleNamespace

import pytest
import resumable
import tiny
import torch
from resumable import At, Weights, bits, checkpoint_steps, crashed, outcome, paused, resumed, trainer

import finetune
from finetune.training import checkpointer


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [3, 6, 9]),
        ({"checkpoint_every": "8m"}, [4, 8, 9]),
        ({"checkpoint_steps": 5}, [5, 9]),
        ({"checkpoint_epochs": 2}, [6, 9]),
        ({"checkpoint_epochs": 1, "checkpoint_steps": 4}, [3, 4, 6, 8, 9]),
        ({"checkpoint_steps": 1, "keep_checkpoints": 3}, [7, 8, 9]),
    ],
)
def test_checkpoints_go_by_the_clock_steps_or_epochs(tmp_path, monkeypatch, options, steps):
    steps_taken = []
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: 120 * len(steps_taken)))
    trainer(tmp_path, At(range(10), steps_taken.append), **{"keep_checkpoints": 9} | options).fit()
    assert checkpoint_steps(tmp_path) == steps


def test_rotation_leaves_the_best_model_alone(tmp_path):
    history = Weights()
    each = trainer(tmp_path, history, scores={2: 1.0}, eval_steps=2, checkpoint_steps=3, keep_checkpoints=1)
    assert each.fit().best_step == 2
    assert checkpoint_steps(tmp_path) == [9]
    loaded = finetune.Model.load(tmp_path, [resumable.Body, resumable.Head])
    assert bits(tiny.weights(each.model)) == bits(tiny.weights(loaded)) == bits(history.at[2])


def test_only_best_models_that_a_checkpoint_needs_are_kept(tmp_path):
    trainer(tmp_path, scores={step: step for step in range(10)}, eval_steps=1, checkpoint_steps=4).fit()
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("best/step-*")) == [8, 9]


def truncate(path):
    path.write_bytes(path.read_bytes()[:-5])


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, lambda path: path.unlink()], ids=["cut", "flip", "missing"])
@pytest.mark.usual("flip", "missing")
def test_any_damaged_file_is_named_and_the_earlier_checkpoint_used(tmp_path, caplog, damage):
    trainer(tmp_path / "whole").fit()
    source = crashed(tmp_path / "source", 9, checkpoint_steps=4)
    newest = "checkpoints/step-00000008"
    for number, name in enumerate(resumable.files(source / newest)):
        folder, history = shutil.copytree(source, tmp_path / str(number)), Weights()
        damage(folder / newest / name)
        resumed(folder, history).fit()
        assert f"{folder / newest} is damaged: {name}" in caplog.text
        assert min(history.at) == 4
        assert outcome(folder) == outcome(tmp_path / "whole")


def test_without_a_whole_checkpoint_nothing_is_touched(tmp_path):
    truncate(paused(tmp_path, 4) / "checkpoints/step-00000004/state.json")
    before = resumable.files(tmp_path)
    with pytest.raises(finetune.FinetuneError, match="No whole checkpoint"):
        resumed(tmp_path).fit()
    assert resumable.files(tmp_path) == before


def test_a_damaged_best_model_is_named_and_may_be_given_up(tmp_path):
    scores = {3: 0.9, 6: 0.5}
    truncate(next(paused(tmp_path, 4, scores=scores).glob("best/step-*/1_Head/model.safetensors")))
    with pytest.raises(finetune.FinetuneError, match=r"best/step-00000003.*damaged: 1_Head/model.safetensors"):
        resumed(tmp_path, scores=scores).fit()
    assert resumed(tmp_path, scores=scores, allow_changes=True).fit().best_step == 6


def test_resuming_repairs_the_model_in_the_root(tmp_path):
    trainer(tmp_path).fit()
    expected = outcome(tmp_path)
    shutil.rmtree(tmp_path / "1_Head")
    resumed(tmp_path).fit()
    assert outcome(tmp_path) == expected


def test_a_second_run_in_the_same_folder_is_refused(tmp_path):
    refused = []

    def intrude(run):
        for options in ({"resume": True}, {"overwrite": True}):
            with pytest.raises(finetune.FinetuneError, match="Another run is using"):
                trainer(run.output, **options).fit()
            refused.append(options)

    trainer(tmp_path / "whole").fit()
    trainer(tmp_path / "run", At(4, intrude)).fit()
    assert len(refused) == 2
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


def test_a_dead_runs_lock_file_is_no_obstacle(tmp_path):
    (paused(tmp_path, 4) / ".lock").write_text("12345")
    assert resumed(tmp_path).fit().steps == 9


def test_overwrite_replaces_the_run_and_keeps_other_files(tmp_path):
    trainer(tmp_path / "whole").fit()
    folder = paused(tmp_path / "run", 11, epochs=5, lr=0.5)
    (folder / "notes.txt").write_text("mine")
    trainer(folder, overwrite=True).fit()
    assert checkpoint_steps(folder) == [9]
    assert outcome(folder) == outcome(tmp_path / "whole")
    assert (folder / "notes.txt").read_text() == "mine"


def test_nothing_is_pickled(tmp_path, monkeypatch):
    for name, content in resumable.files(paused(tmp_path, 4)).items():
        if name.endswith(".json"):
            json.loads(content)
        else:
            assert name.endswith((".safetensors", "metrics.jsonl", "speed.jsonl", "log.out", "report.html"))
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load"), (torch, "save")):
        monkeypatch.setattr(module, name, None)
    assert resumed(tmp_path).fit().steps == 9
