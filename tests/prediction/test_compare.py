"""Several models on the same rows."""

import csv
import json

import numpy as np
import pytest
import tiny
import transformers
from every_task import sample
from scipy import stats
from sklearn.metrics import f1_score

import finetune
from finetune.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory, bert_folder):
    folder = tmp_path_factory.mktemp("compared")
    tiny.write_csv(folder / "test.csv", tiny.rows(60, seed=3))
    options = {"model": bert_folder, "train": tiny.rows(90), "recipe": "plain", "dev_fraction": 0}
    finetune.train(output=folder / "good", epochs=10, lr=1e-2, **options)
    finetune.train(output=folder / "poor", max_steps=1, lr=0, head_lr=0, **options)
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def labels_by(name):
    return np.array([each["label"] for each in finetune.load(name).predict_file("test.csv")])


def test_the_better_model_comes_first_with_a_paired_interval_and_the_rows_that_differ(tmp_path):
    result = finetune.compare("poor", "good", data="test.csv", output=tmp_path / "rows.csv")
    truth, good, poor = np.array([row["label"] for row in tiny.rows(60, seed=3)]), labels_by("good"), labels_by("poor")
    assert [(each["model"], each["score"]) for each in result["models"]] == [
        ("good", np.mean(good == truth)),
        ("poor", np.mean(poor == truth)),
    ]
    (lead,) = result["differences"]
    wanted = stats.ttest_rel((good == truth) * 1.0, (poor == truth) * 1.0).confidence_interval()
    assert (lead["low"], lead["high"]) == pytest.approx(wanted, abs=0.01)
    assert lead["is_clear"] and result["verdict"].startswith("good is better than poor")
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        found = [(row["place"], row["by good"], row["by poor"], row["reference"]) for row in csv.DictReader(file)]
    assert found == [(f"test.csv, line {i + 2}", good[i], poor[i], truth[i]) for i in np.flatnonzero(good != poor)]


def test_a_run_its_export_and_a_transformers_model_in_one_command(tmp_path, capsys):
    finetune.export("good", tmp_path / "export")
    names = dict(enumerate(map(str.upper, tiny.LABELS)))
    stock = tiny.transformer(kind=transformers.AutoModelForSequenceClassification, id2label=names)
    stock.save_pretrained(tmp_path / "stock")
    tiny.tokenizer().save_pretrained(tmp_path / "stock")
    command = ["compare", "good", str(tmp_path / "export"), str(tmp_path / "stock"), "--data", "test.csv"]
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    same, other = json.loads(capsys.readouterr().out)["differences"]
    assert (same["difference"], same["is_clear"], other["is_clear"]) == (0, False, True)
    assert main(command) == 0
    shown = capsys.readouterr().out
    theirs = np.char.lower(labels_by(tmp_path / "stock"))
    assert f"differ on {sum(theirs != labels_by('good'))} rows" in shown
    assert "predict the same for all 60 rows" in shown and "good is better than" in shown and "test.csv, line" in shown


def test_any_score_and_any_evaluator_may_decide():
    def macro_error(y_true, y_pred):
        return 1 - sum(a == b for a, b in zip(y_true, y_pred, strict=True)) / len(y_true)

    truth = [row["label"] for row in tiny.rows(60, seed=3)]
    by_f1 = finetune.compare("poor", "good", data="test.csv", metric="f1_macro")["models"][1]
    assert by_f1["score"] == pytest.approx(f1_score(truth, labels_by("poor"), average="macro"))
    for options in ({"metric": "loss"}, {"evaluator": macro_error}):
        (lead,) = finetune.compare("poor", "good", data="test.csv", **options)["differences"]
        assert lead["model"] == "good" and lead["high"] < 0


@pytest.mark.parametrize("task", ["tagging", "qa", "regression", "causal-lm", "similarity"])
@pytest.mark.usual("tagging", "causal-lm")
def test_other_tasks_compare_too_but_not_with_each_other(task, tmp_path):
    options = sample(task, tmp_path)
    runs = [finetune.train(output=tmp_path / str(seed), **options | {"seed": seed, "max_steps": 1}) for seed in (0, 1)]
    result = finetune.compare(*(each.output for each in runs), data=options["train"])
    wanted = sorted(each.scores[result["metric"]] for each in runs)
    assert sorted(each["score"] for each in result["models"]) == pytest.approx(wanted, rel=1e-4)
    assert json.loads(json.dumps(result["rows"])) == result["rows"]
    with pytest.raises(finetune.FinetuneError, match="good: "):
        finetune.compare(runs[0].output, "good", data=options["train"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good --data test.csv", "two or more different models"),
        ("good good --data test.csv", "two or more different models"),
        ("good poor --data -", "cannot be a pipe"),
        ("good poor --data test.csv --metric f2", "no score 'f2'"),
        ("good poor --data test.csv --output test.csv --overwrite", "the data to read"),
    ],
)
def test_what_cannot_be_compared_is_one_error(arguments, message, capsys):
    assert main(["compare", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_one_models_groups_count_for_all_and_its_training_file_is_warned_of(tmp_path, bert_folder, caplog):
    file = tiny.write_csv(tmp_path / "rows.csv", [row | {"user": n // 5} for n, row in enumerate(tiny.rows(30))])
    run = finetune.train(
        model=bert_folder, train=file, group_column="user", max_steps=1, output=tmp_path / "run"
    ).output
    assert finetune.compare("good", run, data=file) == finetune.compare("good", run, data=file, group_column="user")
    assert f"The model was trained on {file}" in caplog.text
