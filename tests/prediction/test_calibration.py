"""Calibrated scores, and answers that are withheld."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from report_pages import Page
from scipy.special import expit, softmax
from sklearn.metrics import log_loss

import finetune
from finetune.cli import main
from finetune.scoring.calibration import calibrated, least_score, most_novelty
from finetune.tasks.shared.choices import likeliest

TASKS = {"classification": {}, "multilabel": {}, "multiple-choice": {}, "tagging": {}, "crf": {"crf": True}}


def rows_of(task, count, seed):
    """A fifth of the labels are drawn anew, so that a model has something to be unsure of."""
    draw, made = random.Random(seed), []
    for row in tiny.rows(count, seed):
        text, label = row["text"], draw.choice(tiny.LABELS) if draw.random() < 0.2 else row["label"]
        tags = [f"B-{label}" if word in tiny.WORDS[row["label"]] else "O" for word in text.split()]
        choices = [tiny.WORDS[each][0] for each in tiny.LABELS][: 2 + (label == "number")]
        made.append(
            {
                "classification": {"text": text, "label": label},
                "multilabel": {"text": text, "labels": [label]},
                "multiple-choice": {"question": text, "choices": choices, "label": tiny.LABELS.index(label)},
            }.get(task, {"words": text.split(), "tags": tags})
        )
    return made


@pytest.fixture(scope="module")
def runs(tmp_path_factory, bert_folder):
    made = {}

    def run(task):
        if task not in made:
            data = {"train": rows_of(task, 120, 0), "dev": rows_of(task, 90, 1), "recipe": "plain", **TASKS[task]}
            options = {
                "model": bert_folder,
                "epochs": 6,
                "lr": 1e-2,
                "eval_steps": 0,
                "task": task.replace("crf", "tagging"),
            }
            made[task] = finetune.train(output=tmp_path_factory.mktemp(task), **data, **options).output
        return made[task]

    return run


def calibration_of(folder):
    return json.loads((folder / "finetune.json").read_text())["metadata"].get("calibration")


def answers_in(record):
    """Each answer with its score."""
    if "entities" in record:
        return {(each["label"], each["start"], each["end"]): each["score"] for each in record["entities"]}
    if "labels" in record:
        return dict(zip(record["labels"], record["scores"], strict=True))
    return {} if record["label"] is None else {record["label"]: record["score"]}


def is_right(answer, row):
    if "tags" in row:
        return answer[2] - answer[1] == 1 and row["tags"][answer[1]] == f"B-{answer[0]}"
    return answer in row.get("labels", [row.get("label")])


def test_the_temperature_of_simulated_logits_is_found_and_a_promised_precision_holds():
    generator = np.random.default_rng(0)

    def drawn(count):
        logits = generator.normal(size=(count, 5)) * 3
        return logits * 2.5, (logits + generator.gumbel(size=logits.shape)).argmax(1)

    answers = likeliest(*drawn(3000))
    found = calibrated(answers, answers, 3000)
    assert found["temperature"] == pytest.approx(2.5, rel=0.08)
    scores, right = likeliest(*drawn(20_000))(found["temperature"])
    assert right[scores >= least_score(found, 0.9)].mean() == pytest.approx(0.905, abs=0.015)


def test_rows_without_a_mistake_do_not_give_certainty():
    answers = likeliest(np.tile([3.0, 0.0], (30, 1)), np.zeros(30))
    found = calibrated(answers, answers, 30)
    assert answers(found["temperature"])[0][0] == pytest.approx(31 / 32, abs=2e-3)
    with pytest.raises(finetune.FinetuneError, match=r"30 held-out rows cannot support 0.99. The most is 0.967,"):
        least_score(found, 0.99)
    assert least_score(found, 0.967) < 31 / 32


def test_few_texts_like_the_held_out_ones_pass_the_limit_of_novelty():
    generator = np.random.default_rng(0)
    assert np.mean([1 - most_novelty(generator.random(200)) for _ in range(300)]) == pytest.approx(0.025, abs=0.005)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.usual("classification", "multilabel", "crf")
def test_calibration_changes_scores_but_no_label_and_an_export_carries_it(task, runs, tmp_path):
    rows, model, raw = rows_of(task, 30, 2), finetune.load(runs(task)), finetune.load(runs(task))
    assert abs(raw.model.metadata.pop("calibration")["temperature"] - 1) > 0.01
    ours, before = (list(map(answers_in, each.predict(rows))) for each in (model, raw))
    assert list(map(list, ours)) == list(map(list, before)) and any(ours) and ours != before

    exported = finetune.export(runs(task), tmp_path / "export")
    assert finetune.load(exported).predict(rows, min_precision=0.3) == model.predict(rows, min_precision=0.3)
    card = (exported / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    exec(card.replace("path/to/this/folder", str(exported)), loaded := {})
    for row, record in zip(rows, model.predict(rows), strict=True):
        if task == "multiple-choice":
            assert loaded["predict"](row["question"], row["choices"])["score"] == pytest.approx(
                record["score"], abs=1e-4
            )
        elif "words" in row:
            assert loaded["predict"](row["words"]) == record["tags"]
        else:
            theirs = {each["label"]: each["score"] for each in loaded["classify"]([row["text"]], top_k=None)[0]}
            assert answers_in(record) == pytest.approx({label: theirs[label] for label in answers_in(record)}, abs=1e-4)
            assert task != "multilabel" or loaded["predict"](row["text"]) == record["labels"]


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_scores_are_the_heads_logits_over_a_temperature_that_suits_the_dev_rows(task, runs):
    rows, predictor = rows_of(task, 90, 1), finetune.load(runs(task))
    model, temperature = predictor.model, calibration_of(runs(task))["temperature"]
    with torch.no_grad():
        logits = model(model.upstream.collate(model.upstream.encode([{"text": row["text"]} for row in rows])))[
            1
        ].numpy()

    def chances_at(temperature):
        if task == "classification":
            return softmax(logits / temperature, axis=1)
        pivot = model.head.threshold.logit().item()
        return expit((logits - pivot) / temperature + pivot)

    found = [list(each["probabilities"].values()) for each in predictor.predict(rows, probabilities=True)]
    np.testing.assert_allclose(found, chances_at(temperature), atol=1e-5)

    truth = np.array([[is_right(label, row) for label in model.head.labels] for row in rows])
    chosen = np.ones_like(truth) if task == "multilabel" else logits == logits.max(1, keepdims=True)
    losses = [log_loss(truth[chosen], chances_at(temperature * by)[chosen]) for by in (0.8, 1, 1.25)]
    assert np.argmin(losses) == 1


@pytest.mark.parametrize("task", TASKS)
def test_evaluate_counts_the_answers_that_predict_gives(task, runs):
    rows, model = rows_of(task, 90, 1), finetune.load(runs(task))
    promised = [each[3] for each in calibration_of(runs(task))["thresholds"]]
    precision = max(promised)
    assert precision > promised[-1]
    sure, every = model.predict(rows, min_precision=precision), model.predict(rows)
    given = [is_right(answer, row) for record, row in zip(sure, rows, strict=True) for answer in answers_in(record)]
    scores = model.evaluate(rows, min_precision=precision)
    assert scores["answered_precision" if "tags" in rows[0] else "precision"] == pytest.approx(np.mean(given))
    assert scores["coverage"] == pytest.approx(len(given) / sum(len(answers_in(each)) for each in every))
    assert 0 < scores["coverage"] < 1 and np.mean(given) >= precision
    assert scores.items() >= model.evaluate(rows).items()
    for record, whole in zip(sure, every, strict=True):
        assert record["best_guess"] == whole.get("entities", whole.get("labels", whole.get("label")))
        assert (record["withheld"] is None) == (answers_in(record) == answers_in(whole)) or "novelty" in record


def test_plain_tags_are_withheld_word_by_word(tmp_path, bert_folder):
    rows = [row | {"tags": [tag[-1].upper() * 2 for tag in row["tags"]]} for row in rows_of("tagging", 40, 0)]
    model = finetune.load(
        finetune.train(model=bert_folder, train=rows, dev=rows, output=tmp_path, epochs=3, lr=1e-2).output
    )
    tags = [tag for record in model.predict(rows, min_precision=0.8) for tag in record["tags"]]
    assert 0 < model.evaluate(rows, min_precision=0.8)["coverage"] == sum(map(bool, tags)) / len(tags) < 1


def test_a_text_unlike_those_of_training_is_left_unanswered_in_any_thread(tmp_path, bert_folder):
    rows = [
        {"text": " ".join(random.Random(n).choices(tiny.WORDS[label], k=6)), "label": label}
        for n in range(150)
        for label in tiny.LABELS[:2]
    ]
    result = finetune.train(model=bert_folder, train=rows, output=tmp_path, epochs=2)
    assert calibration_of(result.output)["rows"] > 200  # out of fold, where the hold-out has 30
    model, unseen = finetune.load(result.output), [f"{word} " * 6 for word in tiny.WORDS[None]]
    novelties = [each["novelty"] for each in model.predict(unseen, min_precision=0.5)]
    texts = [rows[0]["text"], unseen[np.argmax(novelties)]]
    known, strange = records = model.predict(texts, min_precision=0.5)
    assert (known["label"], known["withheld"]) == ("animal", None)
    assert (strange["label"], strange["withheld"]) == (None, "unfamiliar") and strange["novelty"] > known["novelty"]
    assert strange["best_guess"] == model.predict(texts)[1]["label"]
    assert model.evaluate([{"text": text, "label": "animal"} for text in texts], min_precision=0.5)["coverage"] == 0.5
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: model.predict(texts[:: 1 if n % 2 else -1], min_precision=0.5), range(24))
        assert list(found) == [records[:: 1 if n % 2 else -1] for n in range(24)]


def test_a_paused_run_ends_with_the_same_calibration_and_its_checkpoints_hold_none(tmp_path, bert_folder):
    options = {"model": bert_folder, "train": rows_of("classification", 300, 0), "epochs": 2, "batch_size": 128}
    whole = finetune.train(output=tmp_path / "whole", **options)
    for _ in range(20):
        try:
            finetune.train(output=tmp_path / "broken", resume=True, until="2001-01-01", **options)
            break
        except finetune.Paused:
            assert calibration_of(max((tmp_path / "broken/checkpoints").iterdir())) is None
    assert calibration_of(tmp_path / "broken") == calibration_of(whole.output)
    assert "centres" in calibration_of(whole.output)


def test_a_scripts_model_is_calibrated_in_memory_until_it_trains_on_without_dev_rows(tmp_path):
    rows, model = rows_of("classification", 40, 0), tiny.classifier()
    trainer = finetune.Trainer(model, rows, rows, output=tmp_path / "first", max_steps=2)
    trainer.fit()
    wanted = finetune.load(tmp_path / "first").predict(rows, min_precision=0.1)
    assert trainer.predict(rows, min_precision=0.1) == list(map(partial(pytest.approx, abs=1e-6), wanted))
    finetune.Trainer(model, rows, output=tmp_path / "second", max_steps=2).fit()
    assert "calibration" not in model.metadata and calibration_of(tmp_path / "second") is None


def test_each_of_several_heads_has_its_own_calibration(tmp_path, bert_folder):
    heads = {
        task: {"train": (rows := rows_of(task, 30, len(task))), "dev": rows}
        for task in ("classification", "multilabel")
    }
    result = finetune.train(model=bert_folder, heads=heads, output=tmp_path, max_steps=2)
    found = [finetune.load(tmp_path, head_name=name).model.metadata["calibration"] for name in heads]
    assert found[0]["centres"] != found[1]["centres"]
    assert result.scores["mean_score_ci95_low"] < result.scores["mean_score"] < result.scores["mean_score_ci95_high"]


def test_too_few_rows_and_bad_precisions_are_told_of(runs, tmp_path, bert_folder, capsys):
    file = tiny.write_csv(tmp_path / "rows.csv", tiny.rows(20))
    finetune.train(model=bert_folder, train=file, output=tmp_path / "run", max_steps=1)
    assert "not calibrated" in capsys.readouterr().err
    for folder, precision, message in [
        (tmp_path / "run", "0.9", "needs a calibrated model"),
        (runs("classification"), "95", "such as 0.95, not 95"),
        (runs("classification"), "0.9999", "90 held-out rows cannot support 0.9999. The most is 0."),
    ]:
        for command in ("predict", "evaluate"):
            assert main([command, str(folder), str(file), "--min-precision", precision]) == 1
            assert message in capsys.readouterr().err


def test_the_report_shows_both_curves_and_the_confidence_that_predict_gives(runs):
    page = Page(runs("classification") / "report.html")
    assert {"Confidence", "Reliability", "Precision against coverage"} <= set(page.headings)
    (shown,) = json.loads((runs("classification") / "finetune_report.json").read_text())["models"].values()
    first = shown["examples"][0]["items"][0]
    assert first["measure"] == pytest.approx(finetune.load(runs("classification")).predict(first["texts"])[0]["score"])


def test_a_head_with_other_last_layers_is_calibrated_too(tmp_path):
    model, rows = tiny.classifier(), tiny.rows(30)
    model.head.classifier = torch.nn.Sequential(torch.nn.Linear(tiny.HIDDEN, 4), torch.nn.Linear(4, 3))
    finetune.Trainer(model, rows, rows, output=tmp_path, max_steps=1).fit()
    assert "novelty" in finetune.Predictor(model).predict(["the cat"], min_precision=0.01)[0]
