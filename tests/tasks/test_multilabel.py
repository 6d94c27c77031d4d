"""Several labels for each text: reading, loss, threshold and scores."""

import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import places
import pytest
import reading
import tiny
import torch
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer
from task_samples.multilabel import rows

import finetune
from evaluators.multilabel import MultilabelEvaluator, best_threshold
from finetune.cli import main
from heads import ClassificationHead
from heads.multilabel import MultilabelHead

ROWS = rows(30)


def ids(labels):
    return [tiny.LABELS.index(label) for label in labels]


def flags(labels):
    return {label: int(label in labels) for label in tiny.LABELS}


def write(path, cells, header=True):
    table = [{"text": row["text"], **cells(row["labels"])} for row in ROWS]
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table))
    elif not header:
        path.write_text(tiny.write_csv(path, table).read_text().split("\n", 1)[1])
    else:
        tiny.write_csv(path, table)
    return str(path)


@pytest.fixture(autouse=True)
def names_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("names.txt").write_text("\n".join(tiny.LABELS))


NAMES = {"label_names": "names.txt"}
FORMS = {  # the file, a row's cells, options, and whether the task is beyond doubt
    "lists": ("a.jsonl", lambda x: {"labels": x}, {}, True),
    "lists under any name": ("a.jsonl", lambda x: {"kinds": x}, {}, True),
    "lists of ids": ("a.jsonl", lambda x: {"labels": ids(x)}, NAMES, True),
    "vectors": ("a.jsonl", lambda x: {"labels": list(flags(x).values())}, NAMES, True),
    "printed lists": ("a.csv", lambda x: {"labels": str(x)}, {}, True),
    "printed arrays": ("a.csv", lambda x: {"labels": str(np.array(x))}, {}, True),
    "printed arrays of ids": ("a.csv", lambda x: {"labels": str(np.array(ids(x)))}, NAMES, True),
    "commas": ("a.csv", lambda x: {"labels": ", ".join(x)}, {}, False),
    "bars": ("a.csv", lambda x: {"labels": "|".join(x)}, {}, False),
    "a given separator": ("a.csv", lambda x: {"labels": "+".join(x)}, {"label_separator": "+"}, True),
    "ids": ("a.csv", lambda x: {"labels": ",".join(map(str, ids(x)))}, NAMES, True),
    "spaced ids": ("a.csv", lambda x: {"labels": " ".join(map(str, ids(x)))}, NAMES, True),
    "columns": ("a.csv", flags, {}, True),
    "given columns": ("a.csv", lambda x: flags(x) | {"checked": 1}, {"label_columns": tiny.LABELS}, True),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_rows_in_training_and_later(form):
    name, cells, options, is_sure = FORMS[form]
    path = write(Path(name), cells)
    found, known = reading.read("multilabel", path, **options)
    assert [{"text": row["text"], "labels": row["labels"]} for row in found] == ROWS
    assert reading.read("multilabel", path, json.loads(json.dumps(known)))[0] == found
    assert len(reading.inputs("multilabel", path, known)) == len(ROWS)
    assert reading.is_claimed("multilabel", path, **options) == is_sure


def test_columns_are_matched_by_name_and_without_a_header_by_order():
    expected, known = reading.read("multilabel", write(Path("a.csv"), flags))
    turned = write(Path("turned.csv"), lambda x: dict(reversed(flags(x).items())))
    for path in (turned, write(Path("bare.csv"), flags, header=False)):
        found = reading.read("multilabel", path, known)[0]
        assert [row["labels"] for row in found] == [row["labels"] for row in expected]


@pytest.mark.parametrize(
    "cells",
    [
        lambda x: {"label": len(x)},
        lambda x: {"label": "books, music" if x else "home and garden"},
        lambda x: {"label": [len(x)]},
        lambda x: {"label": int(bool(x)), **flags(x)},
        lambda x: {"mood": "good" if x else "bad", **flags(x)},
        lambda x: {"label": [[0, 3, "animal"]] * len(x)},
    ],
)
def test_other_files_are_not_claimed(cells):
    assert not reading.is_claimed("multilabel", write(Path("a.jsonl"), cells))


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (lambda x: {"labels": "0,3"}, "--label-names names.txt", "line 2: the label '3' is not an id from 0 to 2"),
        (lambda x: {"labels": "0,1"}, "--label-names twice.txt", "twice.txt, line 3 repeats 'a'"),
        (lambda x: {"labels": "a,b;c"}, "", "--label-separator"),
        (lambda x: {"labels": "a"}, "", "only the label 'a'"),
        (lambda x: {"a": 1, "b": 2}, "--label-columns a b", "line 2: 'b' must be 0 or 1"),
        (flags, "--label-columns animal plant", "no column 'plant'"),
        (flags, "--label-columns animal colour --label-names names.txt", "2 label columns for 3"),
        (flags, "--task classification --label-columns animal colour", "--label-columns does not apply"),
    ],
)
def test_bad_input_is_refused(cells, options, message, bert_folder, capsys):
    Path("twice.txt").write_text("a\nb\na\n")
    command = f"train --task multilabel --model {bert_folder} --train {write(Path('a.csv'), cells)} --output run"
    assert main(f"{command} {options}".split()) == 1
    assert message in capsys.readouterr().err


def test_the_loss_is_torchs_and_the_biases_start_at_the_priors():
    head = MultilabelHead(4, tiny.LABELS, priors=[0.1, 0.5, 0.02]).eval()
    torch.manual_seed(0)
    states = torch.randn(3, 5, 4)
    loss, _ = head({"token_embeddings": states, "labels": [["number", "animal"], [], [1]]})
    targets = torch.tensor([[1.0, 0, 1], [0, 0, 0], [0, 1, 0]])
    torch.testing.assert_close(loss, torch.nn.BCELoss()(head.classifier(states.mean(1)).sigmoid(), targets))
    assert head.classifier.bias.sigmoid().tolist() == pytest.approx([0.1, 0.5, 0.02], rel=1e-5)
    assert head.label_vector(np.array([0, 1, 1])) == [0, 1, 1]
    assert not isinstance(head, ClassificationHead)
    with pytest.raises(ValueError, match="two ids or a 0/1 vector"):
        MultilabelHead(4, ["a", "b"]).label_vector([0, 1])


@pytest.mark.parametrize("seed", range(3))
def test_scores_are_scikit_learns(seed):
    found, true = np.random.default_rng(seed).random((2, 40, 5)) < 0.3
    scores = MultilabelEvaluator().evaluate(*([np.flatnonzero(row).tolist() for row in x] for x in (found, true)))
    assert [each["f1"] for each in scores.pop("per_class").values()] == pytest.approx(
        metrics.f1_score(true, found, average=None)
    )
    assert scores == pytest.approx(
        {
            "f1_micro": metrics.f1_score(true, found, average="micro"),
            "f1_macro": metrics.f1_score(true, found, average="macro"),
            "precision_micro": metrics.precision_score(true, found, average="micro"),
            "recall_micro": metrics.recall_score(true, found, average="micro"),
            "exact_match": metrics.accuracy_score(true, found),
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_threshold_is_the_best_of_all_also_with_ties(seed):
    draw = np.random.default_rng(seed)
    probabilities = draw.random((20, 4)).round(1)
    true = draw.random((20, 4)) < probabilities

    def f1(threshold):
        return metrics.f1_score(true, probabilities >= threshold, average="micro")

    assert f1(best_threshold(probabilities, true)) == pytest.approx(max(map(f1, np.unique(probabilities))))


def test_a_sample_without_labels_has_no_score_and_no_threshold():
    assert math.isnan(MultilabelEvaluator().evaluate([[]], [[]])["f1_micro"])
    assert best_threshold(np.full((2, 3), 0.4), np.zeros((2, 3), bool)) is None


def test_a_model_learns_and_keeps_the_threshold_of_its_dev_data(tmp_path, capsys):
    train = tiny.write_csv(Path("train.csv"), [row | {"labels": ";".join(row["labels"])} for row in rows(160, seed=1)])
    dev = write(Path("dev.jsonl"), lambda x: {"labels": x})
    options = {"task": "multilabel", "epochs": 10, "lr": 0.01, "head_lr": 0.02, "patience": 0}
    result = finetune.train(model=tiny.save_pretrained(tmp_path / "m"), train=train, dev=dev, output="run", **options)
    assert result.scores["f1_micro"] > 0.85

    capsys.readouterr()
    assert main(["predict", "run", dev, "--probabilities"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    binarize = MultiLabelBinarizer(classes=tiny.LABELS).fit_transform
    true, found = (binarize([row["labels"] for row in each]) for each in (ROWS, records))
    assert metrics.f1_score(true, found, average="micro") == pytest.approx(result.scores["f1_micro"])
    predictor = finetune.load("run")
    threshold = best_threshold(np.array([list(record["probabilities"].values()) for record in records]), true)
    chances = np.array([list(record["probabilities"].values()) for record in records])
    best, threshold = threshold, predictor.model.head.threshold.item()
    assert threshold != 0.5 and ((chances >= threshold) == found).all() and ((chances >= best) == found).all()

    predictor.evaluate([row | {"labels": ["animal"]} for row in ROWS])
    assert predictor.model.head.threshold.item() == pytest.approx(threshold, abs=1e-5)
    with pytest.raises(finetune.FinetuneError, match="line 1: the label 'plant'"):
        predictor.evaluate(write(Path("new.jsonl"), lambda x: {"labels": ["plant"]}))


def test_the_example_runs(bert_folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", str(bert_folder), "--output", "run", "--epochs", "1"])
    runpy.run_path(str(places.ROOT / "examples/multilabel.py"))
    assert "'labels'" in capsys.readouterr().out
