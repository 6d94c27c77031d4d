"""LoRA and a frozen upstream, against peft and plain torch."""

import copy
import json
import shutil
import sys

import peft
import pytest
import tiny
import torch
import transformers
from every_task import TASKS, sample
from safetensors.torch import load_file

import finetune
import heads


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def saved_names(folder):
    return {name for path in folder.glob("0_Upstream/*.safetensors") for name in load_file(path)}


@pytest.fixture
def options(tmp_path):
    return sample("classification", tmp_path) | {"lora": True, "lora_rank": 2, "lr": 0.05, "keep": "last"}


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.usual("classification", "preference", "seq2seq")
def test_a_task_trains_its_adapter_alone_and_resumes_exactly(task, tmp_path):
    options = sample(task, tmp_path) | {"lora": True, "lora_rank": 2, "eval_steps": 0, "trial_batches": 0}
    options["keep"] = "last"
    whole = finetune.train(output=tmp_path / "whole", **options)
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path / "broken", until="2001-01-01", **options)
    resumed = finetune.resume(tmp_path / "broken")
    assert tiny.metrics(resumed.output) == tiny.metrics(whole.output)

    predictor = finetune.load(resumed.output, batch_size=4)
    scores = predictor.evaluate(str(options["train"]))
    assert {name: scores[name] for name in whole.scores} == pytest.approx(whole.scores, rel=1e-5)
    assert all(weight.any() for name, weight in predictor.model.named_parameters() if "lora_B" in name)
    for folder in (whole.output, *whole.output.glob("checkpoints/step-*")):
        assert saved_names(folder) and all(".lora_" in name for name in saved_names(folder))


def test_steps_equal_those_of_peft_under_plain_torch(tmp_path):
    folder = tiny.save_pretrained(tmp_path / "base", "llama", kind=transformers.AutoModelForCausalLM)
    ours, theirs = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in range(2))
    upstream = finetune.Upstream(ours).add_lora(2, alpha=6, dropout=0, targets=["q_proj", "down_proj"])
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"])
    theirs = peft.get_peft_model(theirs, config)
    theirs.base_model.model.load_state_dict(ours.state_dict())
    ids = torch.randint(5, 25, (4, 7), generator=torch.Generator().manual_seed(0))

    optimizer = torch.optim.SGD([weight for weight in theirs.parameters() if weight.requires_grad], lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        theirs(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
    rows = [{"input_ids": row, "labels": row} for row in ids.tolist()]
    plain = {"scheduler": "constantlr", "max_grad_norm": 0, "weight_decay": 0, "lr": 0.5, "optimizer": torch.optim.SGD}
    finetune.Trainer(finetune.Model(upstream), rows, output=tmp_path / "run", epochs=3, batch_size=4, **plain).fit()
    loaded = finetune.Model.load(tmp_path / "run").upstream.transformer
    torch.testing.assert_close(loaded.state_dict(), theirs.base_model.model.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_in_bf16_frozen_matrices_are_halved_and_the_reloaded_model_is_the_one_in_memory(family, tmp_path):
    upstream = finetune.Upstream(tiny.save_pretrained(tmp_path / "base", family)).add_lora(2)
    model = finetune.Model(upstream, heads.ClassificationHead(tiny.HIDDEN, tiny.LABELS))
    trainer = finetune.Trainer(model, tiny.rows(8), output=tmp_path / "run", epochs=2, lr=0.05, precision="bf16")
    trainer.fit()
    assert {weight.dtype for weight in model.parameters() if weight.requires_grad} == {torch.float32}
    frozen = [weight for name, weight in model.named_parameters() if name.endswith("base_layer.weight")]
    assert sum(weight.dtype == torch.bfloat16 for weight in frozen) > 0.8 * len(frozen)
    batch = upstream.collate(upstream.encode([{"text": row["text"]} for row in tiny.rows(4)]))
    in_half = model(batch)[1]
    reloaded = finetune.load(tmp_path / "run").model
    assert {weight.dtype for weight in reloaded.parameters()} == {torch.float32}
    torch.testing.assert_close(reloaded(batch)[1], in_half)


def test_what_the_base_model_lacks_is_saved_with_the_adapter(tmp_path, caplog):
    folder = tiny.save_pretrained(tmp_path / "base")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3)
    stock.resize_token_embeddings(40, mean_resizing=False)
    never_saved = tiny.transformer(kind=transformers.AutoModelForSequenceClassification, seed=3)
    for name, transformer in (("changed", stock), ("new", never_saved)):
        model = finetune.Model(finetune.Upstream(transformer, tiny.tokenizer()).add_lora(2))
        assert transformer.classifier.weight.requires_grad
        model.save(tmp_path / name)
        assert_identical(tiny.weights(finetune.Model.load(tmp_path / name)), tiny.weights(model))
    others = {name for name in saved_names(tmp_path / "changed") if ".lora_" not in name}
    assert others == {"classifier.weight", "classifier.bias", "bert.embeddings.word_embeddings.weight"}
    assert "every save holds them too" in caplog.text


def test_a_base_model_that_changed_or_moved_is_named(options, tmp_path):
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path / "paused", until="2001-01-01", **options)
    run = finetune.train(output=tmp_path / "run", **options).output
    expected = finetune.load(run).predict(["the red fox"])
    moved = shutil.move(options["model"], tmp_path / "moved")
    with pytest.raises(finetune.FinetuneError, match=r"adapter for .*model, which cannot be read"):
        finetune.load(run)
    assert tiny.metrics(finetune.resume(tmp_path / "paused", model=moved).output) == tiny.metrics(run)
    tiny.save_pretrained(options["model"], seed=1)
    with pytest.raises(finetune.FinetuneError, match="was trained on other weights"):
        finetune.load(run)

    description = json.loads((run / "0_Upstream/module.json").read_text())
    description["config"]["lora"]["base"]["name"] = str(moved)
    (run / "0_Upstream/module.json").write_text(json.dumps(description))
    assert finetune.load(run).predict(["the red fox"]) == expected
    (run / "1_ClassificationHead/model.safetensors").unlink()
    with pytest.raises(finetune.FinetuneError, match="is missing"):
        finetune.load(run)


def test_a_hub_model_is_read_at_the_revision_that_was_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, seed):
        tiny.save_pretrained(repository / "snapshots" / commit, seed=seed)
        (repository / "refs/main").write_text(commit)

    publish("a" * 40, seed=0)
    upstream = finetune.Upstream("someone/tiny").add_lora(2)
    upstream.save(tmp_path / "saved")
    publish("b" * 40, seed=1)
    assert all(".lora_" in name for name in load_file(tmp_path / "saved/adapter.safetensors"))
    assert_identical(tiny.weights(finetune.Upstream.load(tmp_path / "saved")), tiny.weights(upstream))
    resumed = finetune.Upstream("someone/tiny").add_lora(2).reload(tmp_path / "saved")
    assert_identical(tiny.weights(resumed), tiny.weights(upstream))


@pytest.mark.parametrize("again_with_lora", [False, True])
def test_a_lora_run_serves_as_a_model(again_with_lora, options, tmp_path):
    first = finetune.train(output=tmp_path / "first", **options).output
    options |= {"model": first, "lr": 0, "head_lr": 0, "lora": again_with_lora, "lora_rank": 16}
    second = finetune.train(output=tmp_path / "second", **options).output
    before, after = (finetune.load(each).predict(["the red fox"], probabilities=True)[0] for each in (first, second))
    assert after["probabilities"] == pytest.approx(before["probabilities"], abs=1e-5)
    assert all(".lora_" in name for name in saved_names(second)) == again_with_lora


def test_a_frozen_upstream_stays_as_it_was(options, tmp_path):
    options |= {"lora": False, "lora_rank": 16, "freeze_upstream": True}
    model = finetune.Model.load(finetune.train(output=tmp_path / "run", **options).output)
    assert_identical(tiny.weights(model.upstream), tiny.weights(finetune.Upstream(options["model"])))
    untrained = finetune.train(output=tmp_path / "none", **options | {"lr": 0}).output
    assert not torch.equal(model.head.classifier.weight, finetune.Model.load(untrained).head.classifier.weight)


def test_adapters_have_a_higher_rate_by_default(options, tmp_path):
    options |= {"lr": None, "scheduler": "constantlr", "max_steps": 1}
    whole = finetune.train(output=tmp_path / "whole", **options | {"lora": False, "lora_rank": 16})
    adapted = finetune.train(output=tmp_path / "adapted", **options)
    assert tiny.metrics(adapted.output)[1]["lr"] == pytest.approx(10 * tiny.metrics(whole.output)[1]["lr"])


def test_a_copy_saves_its_own_adapter(bert_folder, tmp_path):
    twin = copy.deepcopy(finetune.Upstream(bert_folder).add_lora(2))
    torch.nn.init.ones_(next(weight for weight in twin.parameters() if weight.requires_grad))
    twin.save(tmp_path)
    assert_identical(tiny.weights(finetune.Upstream.load(tmp_path)), tiny.weights(twin))


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("classification", {"lora_rank": 4}, "--lora-rank has no effect without --lora"),
        ("classification", {"lora": True, "freeze_upstream": True}, "Give one of them"),
        ("classification", {"lora": True, "lora_targets": "q_proj"}, "no linear layer 'q_proj'. It has: query, key"),
        ("causal-lm", {"freeze_upstream": True}, "leaves nothing to train"),
    ],
)
def test_bad_options_are_refused(task, changes, message, tmp_path):
    with pytest.raises(finetune.FinetuneError, match=message):
        finetune.train(output=tmp_path / "run", **sample(task, tmp_path) | changes)
    assert not (tmp_path / "run").exists()


def test_without_peft_the_error_says_how_to_install_it(options, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(finetune.FinetuneError, match="pip install peft"):
        finetune.train(output=tmp_path / "run", **options)


def test_nothing_replaces_the_base_model_of_an_adapter(options, tmp_path):
    base = finetune.train(output=tmp_path / "base", **options | {"lora": False, "lora_rank": 16}).output
    adapted = finetune.train(output=tmp_path / "adapted", **options | {"model": base}).output
    exported = finetune.export(base, tmp_path / "exported")
    on_export = finetune.train(output=tmp_path / "other", **options | {"model": base / ".." / "exported"}).output
    model = finetune.Model.load(adapted)
    for harm in (
        lambda: finetune.train(output=base, overwrite=True, **options | {"model": adapted}),
        lambda: finetune.Trainer(model, tiny.rows(4), output=base, overwrite=True).fit(),
        lambda: model.save(base),
        lambda: finetune.export(on_export, exported, overwrite=True),
    ):
        with pytest.raises(finetune.FinetuneError, match="holds the base model"):
            harm()
    assert_identical(tiny.weights(finetune.Model.load(adapted)), tiny.weights(model))


@pytest.mark.parametrize("kind", ["whole", "lora", "lora on a run", "export", "saved"])
@pytest.mark.usual("on a run", "export")
def test_an_adapter_outlives_the_run_or_export_that_it_was_trained_on(kind, options, tmp_path):
    def train(name, model, lora=True, **more):
        chosen = options | {"model": model, "lora": lora, "lora_rank": 2 if lora else 16, "trial_batches": 0}
        return finetune.train(output=tmp_path / "runs" / name, **chosen | more).output

    root = train("root", options["model"], False) if kind == "lora on a run" else options["model"]
    base = first = train("first", root, kind.startswith("lora"))
    if kind == "export":
        base = finetune.export(first, tmp_path / "runs/export")
    if kind == "saved":
        finetune.Model.load(first).save(base := tmp_path / "runs/saved")
    whole = train("whole", base)
    expected = tiny.weights(finetune.Model.load(whole))
    for name in ("paused", "orphan"):
        with pytest.raises(finetune.Paused):
            train(name, base, until="2001-01-01")
    assert all(".lora_" in name for name in saved_names(whole))

    finetune.resume(first, epochs=4)
    if kind == "export":
        finetune.export(first, base, overwrite=True)
    if kind == "saved":
        finetune.Model.load(first).save(base)
    assert_identical(tiny.weights(finetune.Model.load(whole)), expected)
    assert_identical(tiny.weights(finetune.Model.load(finetune.resume(tmp_path / "runs/paused").output)), expected)

    for name in ("paused", "orphan"):
        shutil.move(tmp_path / "runs" / name, tmp_path)
    shutil.rmtree(tmp_path / "runs")
    assert_identical(tiny.weights(finetune.Model.load(tmp_path / "paused")), expected)
    assert_identical(tiny.weights(finetune.Model.load(finetune.resume(tmp_path / "orphan").output)), expected)


def test_a_finished_run_is_told_where_its_base_model_went(options, tmp_path):
    run = finetune.train(output=tmp_path / "run", **options).output
    expected = tiny.weights(finetune.Model.load(run))
    finetune.resume(run, model=shutil.move(options["model"], tmp_path / "moved"))
    for folder in (run, *run.glob("checkpoints/step-*")):
        assert_identical(tiny.weights(finetune.Model.load(folder)), expected)


def test_weights_that_change_after_the_adapter_came_are_saved_and_restored(bert_folder, tmp_path):
    upstream = finetune.Upstream(bert_folder).add_lora(2)
    upstream.save(tmp_path / "before")
    before = tiny.weights(upstream)
    upstream.transformer.embeddings.LayerNorm.bias.add_(1)
    upstream.save(tmp_path / "after")
    assert_identical(tiny.weights(finetune.Upstream.load(tmp_path / "after")), tiny.weights(upstream))
    assert_identical(tiny.weights(upstream.reload(tmp_path / "before")), before)


def test_a_head_that_was_trained_on_a_lora_run_is_attached_to_it(options, tmp_path):
    adapted = finetune.train(output=tmp_path / "adapted", **options).output
    options |= {"model": adapted, "lora": False, "lora_rank": 16, "freeze_upstream": True}
    probe = finetune.train(output=tmp_path / "probe", **options).output
    joined = finetune.Predictor(finetune.Model.load(adapted).with_head(probe, "probe"), head_name="probe")
    assert joined.predict(["red"])[0] == pytest.approx(finetune.load(probe).predict(["red"])[0], abs=1e-5)
