"""Exports, as a process without the toolkit sees them; their cards and folders; and training on from them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import export_cases
import places
import pytest
import tiny
import torch
import transformers
import yaml
from every_task import sample
from export_cases import body, classifier, joined

import finetune
import heads
from finetune.cli import main
from finetune.model.stock import embedders, networks
from finetune.model.upstream import adapter_of
from finetune.tasks.similarity import model as embeddings

UNTRAINED = {"max_steps": 1, "lr": 0, "head_lr": 0, "dev_fraction": 0}


def essence(record):
    """The part of one of our records that a card's `predict` gives."""
    if "masks" in record:
        return record["masks"][0]["token"]
    if "label" in record:
        return pytest.approx(record, abs=1e-5)
    if "labels" in record or "tags" in record or "answer" in record or "text" in record:
        return next(record[key] for key in ("labels", "tags", "answer", "text") if key in record)
    return pytest.approx(next(record[key] for key in ("value", "similarity", "score") if key in record), 1e-5, 1e-5)


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved(model, folder):
    model.save(folder)
    return folder


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("exports"), {}
    for number, (name, case) in enumerate(export_cases.cases(root).items()):
        folder = finetune.export(
            saved(case.model, root / f"saved{number}"), root / f"out{number}", adapter=case.adapter
        )
        found[name] = case, folder
    return found


def test_a_process_without_the_toolkit_gets_our_predictions(exports, tmp_path, subtests):
    jobs = {name: (str(folder), case.inputs) for name, (case, folder) in exports.items()}
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    command = [sys.executable, places.SUPPORT / "stranger.py", "jobs.json", "results.json"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    for name, (case, folder) in exports.items():
        with subtests.test(name):
            assert "error" not in results[name], results[name]["error"]
            records = finetune.Predictor(case.model).predict([each if each[1:] else each[0] for each in case.inputs])
            assert results[name]["predictions"] == list(map(essence, records))
            assert results[name]["class"] == case.loaded_as
            needs_code = case.loaded_as.startswith("Finetuned") or name == "attention"
            assert len(list(folder.rglob("*.py"))) == needs_code
            assert ("trust_remote_code" in (folder / "README.md").read_text()) == needs_code

    assert {bool(answer) for answer in results["qa"]["predictions"]} == {True, False}

    # A pipeline passes no words, so the modelling file has to find them.
    words = zip(export_cases.WORDS, results["crf"]["predictions"], strict=True)
    by_piece = [
        [tag for word, tag in zip(each, tags, strict=True) for _ in range(1 + word.endswith("s"))]
        for (each,), tags in words
    ]
    assert results["crf"]["pipeline"] == by_piece


def test_the_modelling_file_is_never_passed_over_in_silence(exports):
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForSequenceClassification.from_pretrained(exports["windows"][1], trust_remote_code=False)
    assert not [name for name in sys.modules if name.startswith("transformers_modules") and "partial" in name]
    assert not list(Path(transformers.utils.HF_MODULES_CACHE).glob("*/*partial*"))


@pytest.mark.parametrize("name", ["lstm on t5", "multilabel", "stock decoder", "decoder qa", "attention", "chat"])
def test_an_export_holds_the_upstream(name, exports):
    case, folder = exports[name]
    weights = tiny.weights(finetune.Upstream(folder).transformer)
    torch.testing.assert_close(weights, tiny.weights(case.model.upstream.transformer.base_model), rtol=0, atol=0)


def test_tokens_start_and_end_as_in_training(exports):
    case, folder = exports["byte tagger"]
    assert transformers.AutoTokenizer.from_pretrained(folder)("dog") == case.model.upstream.tokenizer(" dog")
    ends = transformers.GenerationConfig.from_pretrained(exports["chat"][1]).eos_token_id
    assert ends == [tiny.VOCABULARY.index(token) for token in ("[MASK]", "[SEP]")]


def test_an_adapter_alone_is_small_and_no_model(exports):
    folder = exports["mean, adapter"][1]
    assert not (folder / "model.safetensors").exists()
    with pytest.raises(finetune.FinetuneError, match="without --adapter"):
        finetune.Upstream(folder)


@pytest.mark.parametrize(("task", "more"), [("classification", {"lora": True}), ("ranking", {})])
def test_training_goes_on_from_an_export_without_running_its_code(task, more, tmp_path):
    options = sample(task, tmp_path) | {"max_steps": 1, "dev": None, "dev_fraction": 0, "warmup_ratio": 0} | more
    first = finetune.train(output=tmp_path / "first", **options).output
    assert main(["export", str(first), str(tmp_path / "out")]) == 0
    for path in (tmp_path / "out").glob("*.py"):
        path.write_text("raise SystemExit")
    second = finetune.train(output=tmp_path / "second", **options | UNTRAINED | {"model": tmp_path / "out"}).output
    inputs = ["the red fox" if task == "classification" else ("is one", "the red fox")]
    before, after = (finetune.load(each).predict(inputs)[0] for each in (first, second))
    assert after == pytest.approx(before, abs=1e-5)
    if more:
        with pytest.raises(finetune.FinetuneError, match="holds the base model, without which the adapter is lost"):
            finetune.export(second, tmp_path / "out", overwrite=True)


@pytest.mark.parametrize(
    ("task", "family"),
    [
        ("multilabel", "gpt2"),
        ("regression", "llama"),
        ("ranking", "distilbert"),
        ("classification", "roberta"),
    ],
)
def test_a_stock_head_exports_without_code(task, family, tmp_path):
    model = tiny.save_pretrained(tmp_path / family, family, num_hidden_layers=1)
    options = sample(task, tmp_path) | {"model": model, "stock_head": True, "max_steps": 1, "dev": None}
    run = finetune.train(output=tmp_path / "run", dev_fraction=0, **options).output
    folder = finetune.export(run, tmp_path / "out")
    assert not list(folder.glob("*.py"))
    if family == "llama":  # training on keeps the head's shape without being told
        again = options | UNTRAINED | {"model": folder, "stock_head": False}
        before, after = (
            finetune.Model.load(each) for each in (run, finetune.train(output=tmp_path / "2", **again).output)
        )
        torch.testing.assert_close(tiny.weights(after.head), tiny.weights(before.head))


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("classification", {"pooling": "mean"}, "has no --pooling mean"),
        ("regression", {"windows": True}, "has no --windows"),
        ("tagging", {"crf": True}, "has no --crf"),
        ("similarity", {"pooling": "attention"}, "has no attention pooling"),
        ("multilabel", {"model": "t5"}, "classifier for t5"),
        ("qa", {"model": "t5"}, "no AutoModelForQuestionAnswering with a head like ours"),
    ],
)
def test_what_cannot_keep_to_the_stock_head_is_refused(task, changes, message, tmp_path):
    changes = changes | ({"model": tiny.save_pretrained(tmp_path / "t5", "t5")} if "model" in changes else {})
    with pytest.raises(finetune.FinetuneError, match=message):
        finetune.train(output=tmp_path / "run", stock_head=True, **sample(task, tmp_path) | changes)


def test_the_card_tells_of_the_run_and_of_nothing_private(bert_folder, tmp_path):
    names = dict(zip(tiny.LABELS, ["<img src=x>", "a|b *c*", "[d](http://e)"], strict=True))
    rows = [row | {"label": names[row["label"]]} for row in tiny.rows(30)]
    train, test = (tiny.write_csv(tmp_path / name, each) for name, each in (("my.csv", rows), ("t.csv", rows[:7])))
    heads_options = {"topic": {"train": train, "test": test, "dev_fraction": 0.2}, "other": {"train": test}}
    result = finetune.train(model=bert_folder, heads=heads_options, max_steps=2, lr=0.003, output=tmp_path / "run")
    folder = finetune.export(result.output, tmp_path / "out", head_name="topic")
    card = (folder / "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["pipeline_tag"] == "text-classification"
    scores = [f"{each['topic/loss']:.4g}" for each in (result.scores, result.test_scores)]
    for line in (
        "| training | my.csv | 24 |",
        "| test | t.csv | 7 |",
        "| lr | 0.003 |",
        f"| loss | {scores[0]} | {scores[1]} |",
        "| 0 | &lt;img src=x&gt; |",
        r"| 1 | \[d\](http\://e) |",
        r"| 2 | a\|b \*c\* |",
        f"from a local bert model, {bert_folder.name}.",
    ):
        assert line in card
    assert not [name for name, content in files(folder).items() if str(tmp_path.parent).encode() in content]


def test_an_unfinished_run_exports_with_a_warning(tmp_path, caplog):
    options = sample("classification", tmp_path) | {"eval_steps": 1, "output": tmp_path / "run"}
    finetune.export(finetune.train(**options).output, tmp_path / "whole")
    assert "not finished" not in caplog.text
    with pytest.raises(finetune.Paused):
        finetune.resume(tmp_path / "run", epochs=9, until="2001-01-01")
    finetune.export(tmp_path / "run", tmp_path / "half")
    assert "not finished" in caplog.text
    with pytest.raises(finetune.FinetuneError, match="is an export"):
        finetune.export(tmp_path / "half", tmp_path / "again")


def test_only_an_earlier_export_is_replaced(tmp_path, monkeypatch):
    coded = saved(joined(body(), classifier()), tmp_path / "coded")
    stock = saved(joined(body(), classifier(pooling="first", body="pooler")), tmp_path / "stock")
    out = finetune.export(coded, tmp_path / "out")
    (out / "LICENSE").write_text("mine")
    before = files(out)
    for target, options, message in (
        (out, {}, "Pass --overwrite"),
        (coded, {"overwrite": True}, "holds no export to replace"),
        (out / "LICENSE/in", {}, "is not a folder"),
        (out, {"overwrite": True, "adapter": True}, "trained without LoRA"),
    ):
        with pytest.raises(finetune.FinetuneError, match=message):
            finetune.export(stock, target, **options)
    with monkeypatch.context() as patch:
        broken = tmp_path / networks.MODELLING_FILE.name
        broken.write_text(networks.MODELLING_FILE.read_text().replace(".softmax(1)", ".softmax(1) * 1.01"))
        patch.setattr(networks, "MODELLING_FILE", broken)
        for target in (out, tmp_path / "new/deep"):
            with pytest.raises(finetune.FinetuneError, match="its logits differ from ours"):
                finetune.export(coded, target, overwrite=True)
    assert files(out) == before
    assert {path.name for path in tmp_path.iterdir()} == {"coded", "stock", "out", broken.name}

    finetune.export(stock, out, overwrite=True)
    assert files(out).keys() == before.keys() - {broken.name}
    (out / broken.name).write_text("mine")
    with pytest.raises(finetune.FinetuneError, match="was not written by an export"):
        finetune.export(coded, out, overwrite=True)


class OtherLoss(heads.ClassificationHead):
    def forward(self, features):
        loss, logits = super().forward(features)
        return None if loss is None else loss**2, logits


class OtherLogits(heads.ClassificationHead):
    def logits(self, features):
        return super().logits(features).tanh()


class Unknown(heads.Head):
    pass


def test_a_users_head_exports_where_its_function_is_known(tmp_path):
    def export(head):
        folder = saved(joined(body(), head), tmp_path / type(head).__name__)
        return finetune.export(folder, folder / "out", parts=[type(head)])

    assert (export(OtherLoss(tiny.HIDDEN, 3)) / "model.safetensors").exists()
    with pytest.raises(finetune.FinetuneError, match="Your OtherLogits computes something"):
        export(OtherLogits(tiny.HIDDEN, 3))
    with pytest.raises(finetune.FinetuneError, match="The head Unknown is your own"):
        export(Unknown())


def test_a_transformers_classifier_exports_as_it_is(tmp_path):
    model = joined(body("gpt2", kind=transformers.AutoModelForSequenceClassification))
    folder = finetune.export(saved(model, tmp_path / "saved"), tmp_path / "out")
    found = transformers.pipeline("text-classification", str(folder), function_to_apply="none", batch_size=2)
    texts = ["the red fox", "one"]
    expected = [logits.max() for logits in finetune.Predictor(model).predict(texts)]
    assert [each["score"] for each in found(texts)] == pytest.approx(expected, abs=1e-5)


def test_an_adapter_trained_in_bf16_says_so(tmp_path, caplog):
    upstream = export_cases.adapted(tmp_path / "base", body())
    adapter_of(upstream).keep_frozen_in_bf16()
    folder = saved(joined(upstream, classifier()), tmp_path / "saved")
    assert "bf16" not in (finetune.export(folder, tmp_path / "merged") / "README.md").read_text()
    assert "compared loosely" in (finetune.export(folder, tmp_path / "alone", adapter=True) / "README.md").read_text()
    assert "compared loosely" in caplog.text


def test_similarity_is_checked_without_sentence_transformers(tmp_path, monkeypatch, caplog):
    folder = saved(joined(body(), heads.SimilarityHead(tiny.HIDDEN, pooling="max")), tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    finetune.export(folder, tmp_path / "out")
    assert "sentence-transformers was not installed" in caplog.text
    write = embedders.write_modules
    monkeypatch.setattr(embeddings, "write_modules", lambda _, *more: write(heads.SimilarityHead(tiny.HIDDEN), *more))
    with pytest.raises(finetune.FinetuneError, match="its embeddings differ"):
        finetune.export(folder, tmp_path / "wrong")
