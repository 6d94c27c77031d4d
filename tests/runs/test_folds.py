"""`--folds`."""

import csv
import json
import shutil
import signal
from collections import Counter
from functools import partial

import numpy as np
import pytest
import tiny
from broken_runs import assert_same_model, end_at, launch, step_by_step
from every_task import TASKS, sample
from report_pages import Page
from sklearn.metrics import accuracy_score, f1_score

import finetune
from finetune.cli import main
from finetune.reading.holdout import folds_of

ROWS = [row | {"label": "number"} if place in (0, 31) else row for place, row in enumerate(tiny.rows(60, longest=4))]
RESULTS = ("folds.json", "out_of_fold.jsonl", "label_issues.csv", "metrics.jsonl")


@pytest.fixture(scope="module")
def options(tmp_path_factory, bert_folder):
    file = tiny.write_csv(tmp_path_factory.mktemp("data") / "train.csv", ROWS)
    return {"model": bert_folder, "train": file, "folds": 3, "epochs": 2, "batch_size": 20, "lr": 3e-3}


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    return finetune.train(output=tmp_path_factory.mktemp("whole"), **options)


def lines_of(folder):
    return [json.loads(line) for line in (folder / "out_of_fold.jsonl").read_text().splitlines()]


def flags(options):
    return [each for name, value in options.items() for each in (f"--{name.replace('_', '-')}", value)]


def assert_same_run(folder, whole):
    assert_same_model(folder, whole.output)
    for name in RESULTS:
        assert (folder / name).read_text() == (whole.output / name).read_text()
    assert not (folder / "folds").exists()


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_stratified_and_keep_groups_and_equal_texts_together(seed):
    generator = np.random.default_rng(seed)
    rows = [
        {"text": f"text {n}", "label": int(label)}
        for n, label in enumerate(generator.choice(6, 200, p=[0.5, 0.3, 0.1, 0.06, 0.02, 0.02]))
    ]
    folds = folds_of(rows, 5, seed)
    assert np.bincount(folds).tolist() == [40] * 5 and folds.tolist() != folds_of(rows, 5, seed + 1).tolist()
    for label in range(6):
        assert np.ptp(np.bincount(folds[[row["label"] == label for row in rows]], minlength=5)) <= 1
    grouped = [row | {"group": int(generator.integers(40))} for row in rows] + [{"text": "TEXT  7", "label": 0}]
    folds = folds_of(grouped, 5, seed)
    assert set(
        Counter(
            group for group, _ in {(row["group"], fold) for row, fold in zip(grouped[:-1], folds, strict=False)}
        ).values()
    ) == {1}
    assert folds[-1] == folds[7] and np.bincount(folds).min() >= 30


def test_each_row_is_predicted_by_a_run_without_its_fold_and_the_model_learns_all(whole, options, tmp_path):
    lines, alone = lines_of(whole.output), options | {"folds": None, "dev_fraction": 0}
    assert [(each["text"], each["reference"]) for each in lines] == [(row["text"], row["label"]) for row in ROWS]
    found, truth = [each["prediction"] for each in lines], [row["label"] for row in ROWS]
    assert whole.scores["accuracy"] == accuracy_score(truth, found)
    assert whole.scores["f1_macro"] == pytest.approx(f1_score(truth, found, average="macro"))

    rest = [row for row, line in zip(ROWS, lines, strict=True) if line["fold"] != 2]
    held = [line for line in lines if line["fold"] == 2]
    model = finetune.load(finetune.train(output=tmp_path / "fold", **alone | {"train": rest}).output)
    model.model.metadata["calibration"] = calibration = finetune.Model.load(whole.output).metadata["calibration"]
    records = model.predict([each["text"] for each in held])
    assert [each["label"] for each in records] == [each["prediction"] for each in held]
    assert [each["score"] for each in records] == pytest.approx([each["confidence"] for each in held], abs=1e-5)
    assert calibration["rows"] == 60 and "centres" in calibration
    assert tiny.metrics(finetune.train(output=tmp_path / "all", **alone).output) == tiny.metrics(whole.output)


def test_the_changed_labels_top_the_table_and_the_report_and_card_show_the_folds(whole, options, tmp_path):
    with (whole.output / "label_issues.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    doubts = [float(row["doubt"]) for row in table]
    assert len(table) == 60 and doubts == sorted(doubts, reverse=True)
    assert {row["place"] for row in table[:10]} >= {f"{options['train']}, line {line}" for line in (2, 33)}
    page = Page(whole.output / "report.html")
    assert f"Out-of-fold accuracy {whole.scores['accuracy']:.4f} 95%" in page.text
    assert {"Reliability", "Most confident mistakes"} <= set(page.headings)
    assert "| out of fold |" in (finetune.export(whole.output, tmp_path) / "README.md").read_text()


def test_killed_in_a_fold_between_folds_and_in_the_last_run_it_ends_the_same(whole, options, tmp_path):
    command = ["train", *flags(options), "--output", tmp_path, "--resume", "--checkpoint-steps", 1]
    assert end_at(tmp_path / "folds/1/checkpoints", *command) == -signal.SIGKILL
    assert end_at(tmp_path / "folds/2/metrics.jsonl", "resume", tmp_path, number=signal.SIGTERM) == 75
    for name in ("folds/3", "label_issues.csv", "checkpoints"):
        assert end_at(tmp_path / name, "resume", tmp_path) == -signal.SIGKILL
    assert finetune.resume(tmp_path).scores == whole.scores
    assert_same_run(tmp_path, whole)


def test_an_option_that_a_paused_fold_refuses_is_not_kept(whole, options, tmp_path):
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path, until="2001-01-01", **options)
    with pytest.raises(finetune.FinetuneError, match="precision was fp32 and is now bf16"):
        finetune.resume(tmp_path, precision="bf16")
    assert finetune.resume(tmp_path).scores == whole.scores


def test_paused_at_every_step_on_a_new_machine_each_time_it_ends_the_same(whole, options, tmp_path):
    def start(**launch):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return finetune.train(output=tmp_path / "run", mirror=tmp_path / "mirror", **options, **launch)

    result, pauses = step_by_step(start)
    assert pauses > 12 and result.scores == whole.scores
    assert_same_run(tmp_path / "run", whole)
    assert not list((tmp_path / "mirror").glob("folds/**/*.*"))


def test_two_processes_give_what_one_gives(options, tmp_path):
    options = options | {"model": tiny.save_pretrained(tmp_path / "base"), "folds": 2}
    alone = finetune.train(output=tmp_path / "one", **options)
    process = launch("train", *flags(options), "--output", tmp_path / "two", "--processes", 2)
    errors = process.communicate(200)[1]
    assert process.returncode == 0, errors
    found, wanted = ([line["confidence"] for line in lines_of(each)] for each in (tmp_path / "two", alone.output))
    assert found == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("task", [each for each in TASKS if each != "classification"])
@pytest.mark.usual("multilabel", "tagging", "similarity", "seq2seq")
def test_every_task_cross_validates(task, tmp_path):
    options = sample(task, tmp_path) | {"dev": None, "eval_steps": None, "max_steps": 1, "folds": 2}
    result = finetune.train(output=tmp_path / "run", **options)
    told = json.loads((tmp_path / "run/folds.json").read_text())
    losses = [each["loss"] for each in told["of_each"]]
    assert min(losses) - 1e-6 <= result.scores["loss"] <= max(losses) + 1e-6
    assert f"Out-of-fold {told['metric']}" in Page(tmp_path / "run/report.html").text
    for name, value in told["tuned"].items():
        assert finetune.Model.load(result.output).head.get_buffer(name).item() == pytest.approx(value)
    assert told["tuned"] or task != "multilabel"


def test_dev_rows_choose_each_model_and_the_folds_scores_come_beside_theirs(options, tmp_path):
    options = options | {"folds": 2, "epochs": 1, "metric": "f1_macro"}
    both = finetune.train(output=tmp_path / "both", dev=tiny.rows(9, seed=4), **options).scores
    assert {"f1_macro_ci95_low", "out_of_fold/f1_macro_ci95_low"} <= both.keys()
    tested = finetune.train(output=tmp_path / "tested", test=tiny.rows(9, seed=4), **options)
    assert "f1_macro_ci95_low" in tested.scores.keys() & tested.test_scores.keys()


def test_it_goes_on_only_as_it_began_and_is_replaced_whole(options, tmp_path):
    start = partial(finetune.train, output=tmp_path / "run", **options)
    with pytest.raises(finetune.Paused):
        start(until="2001-01-01")
    changed = tiny.write_csv(tmp_path / "changed.csv", ROWS[1:])
    for change, message in [
        ({"lr": 1}, "--lr has changed"),
        ({"train": changed}, "the data has"),
        ({"folds": None}, "with --folds 3"),
    ]:
        with pytest.raises(finetune.FinetuneError, match=message):
            start(resume=True, allow_changes=True, **change)
    (tmp_path / "run/folds/1/notes.txt").write_text("mine")
    start(overwrite=True, folds=None, max_steps=1)
    assert [path.name for path in (tmp_path / "run/folds").rglob("*")] == ["1", "notes.txt"]
    (tmp_path / "run/label_issues.csv").write_text("mine")
    with pytest.raises(finetune.FinetuneError, match=r"label_issues\.csv was not written by a run"):
        start(overwrite=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": 100}, "since rows with the same text or group"),
        ({"dev_fraction": 0.1}, "takes no --dev-fraction"),
        ({"metric": "f2"}, "no number named 'f2'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(change, message, options, tmp_path, capsys):
    assert main(["train", *map(str, flags(options | change)), "--output", str(tmp_path / "run")]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
