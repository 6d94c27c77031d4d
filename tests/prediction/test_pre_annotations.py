"""Predictions that go back to Label Studio, and those that `evaluate` saves."""

import json

import every_task
import pytest
import reading
import tiny
import torch

import finetune
from finetune.cli import main
from finetune.errors import FinetuneError
from finetune.runs.splits import read
from finetune.settings.options import RunSettings
from heads import ClassificationHead, MultilabelHead, RegressionHead, TaggingHead

TEXTS = ["😀 the red cat", 'a "blue"\ndog', "one", "very red 😀 very blue"]


def predictor(head, trained=None):
    torch.manual_seed(0)
    model = finetune.Model(finetune.Upstream(tiny.transformer(), tiny.tokenizer()), head)
    for weight in head.parameters():
        torch.nn.init.normal_(weight)
    if trained:
        model.metadata["columns"] = trained
    return finetune.Predictor(model)


def written(predictor, data, tmp_path):
    predictor.write(data, tmp_path / "tasks.json", format="label-studio", overwrite=True)
    return json.loads((tmp_path / "tasks.json").read_text(encoding="utf-8"))


def accepted(tasks):
    return [{"data": task["data"], "annotations": [{"result": task["predictions"][0]["result"]}]} for task in tasks]


def test_classes_read_back_as_predicted(tmp_path):
    model = predictor(ClassificationHead(tiny.HIDDEN, ["a", "b", "c"]))
    tasks, records = written(model, [{"message": text, "n": 1} for text in TEXTS], tmp_path), model.predict(TEXTS)
    result = {
        "from_name": "sentiment",
        "to_name": "text",
        "type": "choices",
        "value": {"choices": [records[0]["label"]]},
    }
    prediction = {"model_version": "finetune", "score": pytest.approx(records[0]["score"]), "result": [result]}
    assert tasks[0] == {"data": {"message": TEXTS[0], "n": 1, "text": TEXTS[0]}, "predictions": [prediction]}
    rows, _ = reading.read("classification", accepted(tasks))
    assert [(row["text"], row["label"]) for row in rows] == [
        (t, r["label"]) for t, r in zip(TEXTS, records, strict=True)
    ]


def test_label_sets_read_back_as_predicted(tmp_path):
    model = predictor(MultilabelHead(tiny.HIDDEN, list("abcdef")))
    rows, _ = reading.read("multilabel", accepted(written(model, [{"text": text} for text in TEXTS], tmp_path)))
    assert [set(row["labels"]) for row in rows] == [set(record["labels"]) for record in model.predict(TEXTS)]


@pytest.mark.parametrize("given", [[{"text": t} for t in TEXTS], [{"words": t.split()} for t in TEXTS]])
def test_entities_read_back_as_predicted(tmp_path, given):
    model = predictor(TaggingHead(tiny.HIDDEN, ["O", "B-X", "B-Y"], crf=True))
    rows, _ = reading.read("tagging", accepted(written(model, given, tmp_path)))
    found = [[(row["text"][span["start"] : span["end"]], span["label"]) for span in row["spans"]] for row in rows]
    assert any(found)
    assert found == [[(each["text"], each["label"]) for each in record["entities"]] for record in model.predict(given)]


def export(from_name, key):
    result = {"from_name": from_name, "to_name": "doc", "type": "choices"}
    return [
        {"data": {key: text}, "annotations": [{"result": [result | {"value": {"choices": [label]}}]}]}
        for text, label in zip(TEXTS, "abab", strict=True)
    ]


@pytest.mark.parametrize(
    ("given", "from_name", "key"),
    [([{"review": TEXTS[0]}], "topic", "review"), (export("theme", "body"), "theme", "body")],
)
def test_the_names_are_those_of_the_users_project(tmp_path, given, from_name, key):
    _, trained = reading.read("classification", export("topic", "review"))
    task = written(predictor(ClassificationHead(tiny.HIDDEN, ["a", "b"]), trained), given, tmp_path)[0]
    result = task["predictions"][0]["result"][0]
    assert (task["data"], result["from_name"], result["to_name"]) == ({key: TEXTS[0]}, from_name, "doc")


def test_what_cannot_be_written_is_refused_before_the_data_is_read(tmp_path, capsys):
    model, path = predictor(ClassificationHead(tiny.HIDDEN, ["a", "b"])), tmp_path / "out.json"
    with pytest.raises(FinetuneError, match="this model is for regression"):
        predictor(RegressionHead(tiny.HIDDEN)).write("absent.csv", path, format="label-studio")
    with pytest.raises(FinetuneError, match=r"with \.json"):
        model.write("absent.csv", tmp_path / "out.csv", format="label-studio")
    assert not list(tmp_path.iterdir())
    path.write_text("mine")
    with pytest.raises(FinetuneError, match="exists already"):
        model.write("absent.csv", path, format="label-studio")
    assert main(["predict", "run", "new.csv", "--format", "label-studio"]) == 1
    assert "without --output" in capsys.readouterr().err


@pytest.mark.parametrize("task", [task for task in every_task.TASKS if not task.endswith("lm")])
def test_saved_predictions_have_their_rows(task, tmp_path):
    options = every_task.sample(task, tmp_path)
    (data,) = read(settings := RunSettings.of(options)).heads.values()
    model = data.spec.task.build(settings, data.training.rows)
    model.metadata |= {"task": task, "columns": data.training.decided}
    finetune.Predictor(model).evaluate(options["train"], save_predictions=tmp_path / "saved")
    rows = {row["origin"]: row for row in reversed(data.training.rows)}
    for line in map(json.loads, (tmp_path / "saved").read_text(encoding="utf-8").splitlines()):
        row = rows[line["place"]]
        key = next(filter(row.get, ("text", "texts", "words", "source", "context", "question", "query", "chosen")))
        assert line[key] == row[key] and {"prediction", "reference"} < line.keys()
        has_confidence = task not in ("regression", "ranking", "similarity", "seq2seq", "preference")
        assert 0 <= line["confidence"] <= 1 if has_confidence else "confidence" not in line
