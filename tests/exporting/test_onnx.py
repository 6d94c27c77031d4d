"""ONNX exports: against the model that they are made of, and as other programs use them."""

import json
import subprocess
import sys

import export_cases
import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import tokenizers
import torch
import transformers
from every_task import sample
from export_cases import LONG, TEXTS, WORDS, Case, body, classifier, joined, regressor, tagger

import finetune
import heads
from finetune.cli import main

TASKS = ["classification", "multilabel", "regression", "multiple-choice", "tagging", "qa", "similarity", "ranking"]
CASES = [
    *("mean, merged", "lstm on t5", "multilabel", "windows", "apart", "apart, no separator", "stock decoder"),
    *("stock regression", "normed ranker", "crf", "byte tagger", "decoder qa", "attention"),
    *("max windows", "large values", "linear crf"),
]
WITHOUT_TORCH = """
import json, sys

class Barred:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("torch", "transformers", "datasets", "accelerate", "safetensors", "jinja2"):
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Barred())
import finetune
from finetune.cli import main

found = {}
for task, (folder, file) in json.loads(sys.argv[1]).items():
    model = finetune.load(folder)
    found[task] = model.predict_file(file), model.evaluate(file)
    assert main(["predict", folder, file, "--output", f"{task}.csv"]) == main(["evaluate", folder, file, "--json"]) == 0
assert main(["predict", "classification/run", file]) == 1
json.dump(found, open("found.json", "w"))
"""


def assert_close(found, wanted):
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        assert_close(list(found.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_close(*pair)
    else:
        assert found == (pytest.approx(wanted, abs=1e-4, rel=0, nan_ok=True) if isinstance(wanted, float) else wanted)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    torch.manual_seed(0)
    large = heads.RegressionHead(tiny.HIDDEN, [1_700_000_000, 1_700_000_002])
    return export_cases.cases(tmp_path_factory.mktemp("cases")) | {
        "max windows": Case(joined(body(), classifier(pooling="max"), windows={"overlap": 2}), "", TEXTS),
        "large values": Case(joined(body(), large), "", TEXTS),
        "linear crf": Case(joined(body(), tagger(crf=True)), "", WORDS),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, bert_folder):
    folder = tmp_path_factory.mktemp("run")
    files = {name: tiny.write_csv(folder / f"{name}.csv", tiny.rows(60, n)) for n, name in enumerate(("train", "dev"))}
    options = {"recipe": "plain", "epochs": 6, "lr": 1e-2, "eval_steps": 0}
    return finetune.train(model=bert_folder, output=folder / "run", **files, **options).output


@pytest.fixture(scope="module")
def exported(run):
    return finetune.export(run, run.parent / "onnx", format="onnx")


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_model_gives_its_records(name, cases, tmp_path):
    model, _, inputs, _ = cases[name]
    model.save(tmp_path / "saved")
    inputs = [each if len(each) > 1 else each[0] for each in inputs]
    if inputs[0] == WORDS[0][0]:
        inputs += [LONG, "", "Zoë's [SEP] cats"]
    found = finetune.load(finetune.export(tmp_path / "saved", tmp_path / "onnx", format="onnx")).predict(inputs * 2)
    assert_close(found, finetune.load(tmp_path / "saved").predict(inputs * 2))


def test_each_task_predicts_and_scores_files_without_torch(tmp_path):
    folders, wanted = {}, {}
    for task in TASKS:
        (folder := tmp_path / task).mkdir()
        options = sample(task, folder) | {"max_steps": 1}
        model = finetune.load(finetune.train(output=folder / "run", **options).output)
        wanted[task] = model.predict_file(options["train"]), model.evaluate(options["train"])
        del wanted[task][1]["loss"]
        folders[task] = str(finetune.export(folder / "run", folder / "onnx", format="onnx")), str(options["train"])
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCH, json.dumps(folders)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert_close(json.loads((tmp_path / "found.json").read_text()), json.loads(json.dumps(wanted)))


def test_the_graph_alone_gives_calibrated_scores_for_any_shape(run, exported):
    texts = [row["text"] for row in tiny.rows(5, seed=7)]
    tokenizer = tokenizers.Tokenizer.from_file(str(exported / "tokenizer.json"))
    tokenizer.enable_padding(pad_id=json.loads((exported / "finetune_onnx.json").read_text())["pad_id"])
    session = onnxruntime.InferenceSession(exported / "model.onnx")
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feed = {
        each.name: [getattr(text, fields[each.name]) for text in tokenizer.encode_batch(texts)]
        for each in session.get_inputs()
    }
    wanted = [list(each["probabilities"].values()) for each in finetune.load(run).predict(texts, probabilities=True)]
    np.testing.assert_allclose(torch.tensor(session.run(["logits"], feed)[0]).softmax(1), wanted, atol=1e-5)
    assert "| output | logits | float | batch x 3 |" in (exported / "README.md").read_text()


def test_answers_are_withheld_alike_and_it_compares_with_its_run(run, exported):
    dev, models = run.parent / "dev.csv", [finetune.load(each) for each in (exported, run)]
    assert_close(*(each.predict_file(dev, min_precision=0.6, top_k=2) for each in models))
    assert_close(*(each.evaluate(dev, min_precision=0.6)["coverage"] for each in models))
    assert "predict the same" in finetune.compare(run, exported, data=dev)["verdict"]


def test_int8_is_scored_beside_fp32_and_a_large_loss_is_refused(run, exported, tmp_path, capsys, monkeypatch):
    command, dev = ["export", str(run), str(tmp_path / "small"), "--format", "onnx", "--int8"], run.parent / "dev.csv"
    assert main([*command, "--max-loss", "1"]) == 0
    models = [finetune.load(each) for each in (exported, tmp_path / "small")]
    before, after = (each.evaluate(dev)["accuracy"] for each in models)
    changed = sum(a["label"] != b["label"] for a, b in zip(*(each.predict_file(dev) for each in models), strict=True))
    told = f"On 60 dev rows of dev.csv, int8 takes the accuracy from {before:.4f} to {after:.4f}"
    assert told in (errors := capsys.readouterr().err) and f"{changed} of 60 answers change" in errors
    assert models[0].predict(["red fox"]) != models[1].predict(["red fox"])

    finetune.train(
        model=run, train=dev, output=tmp_path / "bad", fresh_head=True, lr=0, head_lr=0, recipe="plain", max_steps=1
    )
    bad = finetune.export(tmp_path / "bad", tmp_path / "bad-onnx", format="onnx") / "model.onnx"
    monkeypatch.setattr("finetune.exporting.int8.quantize", lambda _, target: target.write_bytes(bad.read_bytes()))
    assert main([*command[:2], str(tmp_path / "spoilt"), *command[3:], "--data", str(dev)]) == 1
    assert "larger --max-loss" in capsys.readouterr().err and not (tmp_path / "spoilt").exists()


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5", "albert"])
@pytest.mark.usual("gpt2", "albert")
def test_int8_is_small_and_close_and_no_text_depends_on_its_batch(family, tmp_path):
    kind = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
    transformer, texts = tiny.transformer(family, kind, vocab_size=3000), [row["text"] for row in tiny.rows(9)]
    joined(finetune.Upstream(transformer, tiny.tokenizer()), classifier()).save(tmp_path / "saved")
    exact = finetune.export(tmp_path / "saved", tmp_path / "exact", format="onnx")
    small = finetune.export(
        tmp_path / "saved", tmp_path / "small", format="onnx", int8=True, data=tiny.rows(9), max_loss=1
    )
    graph = onnx.load(small / "model.onnx")
    onnx.checker.check_model(graph)
    assert sum(node.op_type == "MatMulInteger" for node in graph.graph.node) >= 4
    assert (
        max(np.prod(each.dims) for each in graph.graph.initializer if each.data_type == onnx.TensorProto.FLOAT) <= 3000
    )

    def scores(folder, batch_size):
        return [each["score"] for each in finetune.load(folder, batch_size=batch_size).predict(texts)]

    assert 0 < np.abs(np.subtract(scores(small, 9), scores(exact, 9))).max() < 0.02
    assert scores(small, 9) == pytest.approx(scores(small, 1), abs=1e-5)


def test_one_of_several_heads_with_lora_is_checked_on_its_own_held_out_rows(bert_folder, tmp_path, capsys):
    lengths = [row | {"label": len(row["text"]) / 10} for row in tiny.rows(40)]
    given = {"topic": {"train": tiny.rows(30)}, "length": {"train": lengths, "task": "regression"}}
    finetune.train(model=bert_folder, heads=given, lora=True, max_steps=2, lr=0.1, output=tmp_path / "run")
    finetune.export(tmp_path / "run", tmp_path / "onnx", format="onnx", head_name="length", int8=True, max_loss=2)
    assert "On 4 held-out rows, int8 takes the pearson" in capsys.readouterr().err
    wanted = finetune.load(tmp_path / "run", head_name="length").predict(["red fox"])[0]["value"]
    assert finetune.load(tmp_path / "onnx").predict(["red fox"])[0]["value"] == pytest.approx(wanted, abs=0.1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("chat", {"format": "onnx"}, "token by token"),
        ("seq2seq", {"format": "onnx"}, "token by token"),
        ("tagger", {"format": "onnx", "int8": True}, "Give labelled rows as --data"),
        ("tagger", {"int8": True}, "is for --format onnx"),
        ("tagger", {"format": "tflite"}, "transformers or onnx"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(name, options, message, cases, tmp_path):
    cases[name].model.save(tmp_path / "saved")
    with pytest.raises(finetune.FinetuneError, match=message):
        finetune.export(tmp_path / "saved", tmp_path / "onnx", **options)
    assert not (tmp_path / "onnx").exists()


def test_a_head_that_computes_something_else_fails_the_check(tmp_path):
    class Doubled(heads.RegressionHead):
        def logits(self, features):
            return 2 * super().logits(features)

    joined(body(), Doubled(tiny.HIDDEN, [1, 50])).save(tmp_path / "saved")
    with pytest.raises(finetune.FinetuneError, match="failed its check"):
        finetune.export(tmp_path / "saved", tmp_path / "onnx", format="onnx", parts=[Doubled])


def test_a_damaged_folder_is_one_error(exported, tmp_path):
    (tmp_path / "finetune_onnx.json").write_bytes((exported / "finetune_onnx.json").read_bytes())
    with pytest.raises(finetune.FinetuneError, match=r"lacks model.onnx and tokenizer.json"):
        finetune.load(tmp_path)
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).write_bytes((exported / name).read_bytes()[:99])
    with pytest.raises(finetune.FinetuneError, match="is damaged"):
        finetune.load(tmp_path)
    with pytest.raises(finetune.FinetuneError, match="Give its folder"):
        finetune.load(exported / "model.onnx")


def test_int8_never_takes_learnt_rows_for_unseen_ones(bert_folder, tmp_path, capsys):
    file = tiny.write_csv(tmp_path / "train.csv", tiny.rows(40))
    finetune.train(model=bert_folder, train=file, recipe="plain", max_steps=1, output=tmp_path / "run")
    command = ["export", str(tmp_path / "run"), str(tmp_path / "onnx"), "--format", "onnx", "--int8", "--max-loss", "1"]
    tiny.write_csv(file, tiny.rows(45))
    assert main(command) == 1 and "training file has changed" in capsys.readouterr().err
    assert main([*command, "--data", str(file)]) == 0 and "rows that the model has learnt" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pooling", ["mean", "first", "last"])
def test_the_transformers_export_can_be_traced(pooling, tmp_path):
    joined(body(), regressor(pooling=pooling)).save(tmp_path / "saved")
    folder = finetune.export(tmp_path / "saved", tmp_path / "export")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    names = ["input_ids", "attention_mask"]
    short, long = (
        tokenizer(each, padding=True, return_tensors="pt") for each in (["a", "a fox"], ["so", "the red owl", "is"])
    )
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        model,
        tuple(short[name] for name in names),
        tmp_path / "m.onnx",
        dynamo=False,
        input_names=names,
        dynamic_axes=axes,
    )
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {name: long[name].numpy() for name in names})[0]
    np.testing.assert_allclose(found, model(**long).logits.detach(), rtol=1e-5)
