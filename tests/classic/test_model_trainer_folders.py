"""`ModelTrainer`'s files, and restoring from them."""

import json
import signal

import pytest
import tiny
import torch
from classic_parts import (
    ROWS,
    At,
    Classic,
    OwnHead,
    OwnUpstream,
    WholeBatches,
    assert_same,
    crash,
    logged,
    make,
    read,
    trained,
)
from torch import nn

import finetune
import heads
from finetune import FinetuneError


def test_the_files_of_a_run_at_the_path_as_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = make("run", dev_evaluator=Classic("f1", [0.25, 0.5, 0.25]), epochs=2, evaluation_steps=4)
    trainer.up_model.norm.requires_grad_(False)
    assert trainer.output_path == "run"
    assert not list(tmp_path.iterdir())
    trainer.train()

    (folder,) = tmp_path.iterdir()
    for name in ("0_OwnUpstream/up.pt", "1_OwnHead/head.pt", "evaluator.log", "tensorboard/events.out.*"):
        assert list(tmp_path.glob(f"run/{name}"))
    assert read(folder / "modules.json") == [
        {"idx": 0, "name": "0", "path": "0_OwnUpstream", "type": "classic_parts"},
        {"idx": 1, "name": "1", "path": "1_OwnHead", "type": "classic_parts"},
    ]
    assert read(folder / "ck_report.json") == {
        "epoch": 2,
        "total_epochs": 2,
        "steps": 2,
        "saved_at_total_steps": 8,
        "steps_per_epoch": 6,
        "evaluation_steps": 4,
        "train_batch_size": 4,
        "training_examples (when pos_num=1 for ranking)": 22,
        "eval_scores_on_dev": {"f1": 0.5},
    }
    assert read(folder / "hyperparams.json").items() >= {"seed": 122, "optimizer_params": {"lr": 0.01}}.items()
    log = (folder / "log.out").read_text()
    assert "(embedding): Embedding(28, 16)" in log
    assert "531 total, 499 trainable, 32 frozen" in log
    assert "step 12, epoch 2: f1 0.2500 | best f1 0.5000 | patience used 1/20 | took " in log


def test_without_an_evaluator_the_last_model_is_saved(tmp_path):
    trainer = trained(tmp_path, report_model=False)
    assert read(tmp_path / "ck_report.json")["saved_at_total_steps"] == 6
    assert_same(OwnUpstream().reload(str(tmp_path)), tiny.weights(trainer.up_model))
    assert "trainable" not in (tmp_path / "log.out").read_text()


@pytest.mark.parametrize("whole_batches", [False, True])
@pytest.mark.parametrize("crash_step", [1, 3, 5, 8])
@pytest.mark.usual("1-True", "3-False", "8-False")
def test_restore_training_is_exact(tmp_path, whole_batches, crash_step):
    def run(name, **options):
        data = WholeBatches(ROWS) if whole_batches else ROWS
        options |= {"epochs": 3, "accumulation_steps": 2, "evaluation_steps": 2, "dropout": 0.3, "train_dataset": data}
        return trained(tmp_path / name, dev_evaluator=Classic("loss"), **options)

    whole = run("whole")
    with pytest.raises(RuntimeError, match="crash"):
        run("broken", callbacks=[At(crash_step, crash)])
    # Once there is a checkpoint, the weights that the script starts with no longer matter.
    restored = run("broken", restore_training=True, init=int(crash_step > 2))
    assert_same(restored.model, tiny.weights(whole.model))
    assert tiny.metrics(tmp_path / "broken") == tiny.metrics(tmp_path / "whole")
    assert read(tmp_path / "broken/ck_report.json") == read(tmp_path / "whole/ck_report.json")


def test_a_signal_pauses_before_a_classic_evaluation_and_train_continues(tmp_path):
    evaluator, stop = Classic(), At(3, lambda: signal.raise_signal(signal.SIGTERM))
    trainer = make(tmp_path, dev_evaluator=evaluator, evaluation_steps=3, callbacks=[stop])
    with pytest.raises(finetune.Paused, match="restore_training=True"):
        trainer.train()
    assert evaluator.calls == []
    trainer.train()
    assert evaluator.calls == [(0, 3), (0, 6)]


@pytest.mark.parametrize("has_head", [True, False])
def test_a_folder_of_an_old_trainer_restores_its_weights_and_says_so(tmp_path, has_head):
    head = OwnHead() if has_head else heads.EmptyHeads()
    old = finetune.Model(OwnUpstream(), head)
    names = [f"{i}_{type(module).__name__}" for i, module in enumerate(old)]
    for name, module in zip(names, old, strict=True):
        (tmp_path / name).mkdir()
        if module.state_dict():
            module.save(str(tmp_path / name))
    (tmp_path / "modules.json").write_text(json.dumps([{"path": name} for name in names]))

    parts = {} if has_head else {"down_layer": None}
    trainer = make(tmp_path, init=5, restore_training=True, optimizer_params={"lr": 0.0}, **parts)
    if not has_head:
        trainer.up_model.register_forward_hook(
            lambda module, inputs, output: output["token_embeddings"].square().mean()
        )
    trainer.train()
    assert_same(trainer.model, tiny.weights(old))
    assert "holds weights but no checkpoint" in (tmp_path / "log.out").read_text()


def test_restoring_from_nothing_is_an_error(tmp_path):
    with pytest.raises(FinetuneError, match="nothing to restore"):
        trained(tmp_path / "run", dev_evaluator=Classic(), restore_training=True)
    assert not list(tmp_path.iterdir())


def test_a_used_folder_is_refused_untouched_and_each_remedy_works(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}

    folder = tmp_path / "run"
    trained(folder)
    before, refused = contents(), make(folder, dev_evaluator=Classic())
    for _ in range(2):
        with pytest.raises(FinetuneError, match=r"restore_training=True.*overwrite=True.*output_path"):
            refused.train()
    assert contents() == before

    refused.output_path = tmp_path / "other"
    assert refused.train().output == tmp_path / "other"
    assert make(folder, restore_training=True, epochs=2).train().steps == 12
    trained(folder, overwrite=True)
    assert len(logged(folder, "lr")) == read(folder / "ck_report.json")["saved_at_total_steps"] == 6


def test_save_writes_the_present_model_and_spares_the_kept_one(tmp_path):
    upstream, head = tiny.classifier()
    trainer = trained(tmp_path / "run", up_model=upstream, down_layer=head)
    kept = tiny.weights(trainer.model)
    nn.init.zeros_(head.classifier.weight)
    for folder in (tmp_path / "copy", tmp_path / "run"):
        trainer.save(str(folder), {"f1": torch.tensor(0.5)})
        assert read(folder / "ck_report.json") == {"f1": 0.5}
        assert_same(finetune.Model.load(folder), tiny.weights(trainer.model))
    assert_same(finetune.Model.load(next(tmp_path.glob("run/best/step-*"))), kept)
