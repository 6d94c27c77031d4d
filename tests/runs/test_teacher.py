"""`--teacher`."""

import shutil
from functools import partial

import pytest
import tiny
import torch
import transformers
from broken_runs import assert_same_model, step_by_step
from every_task import without_head_dropout
from export_cases import byte_pieces
from torch.nn import functional

import finetune

ROWS, TEXTS = tiny.rows(6, longest=4), [{"text": row["text"]} for row in tiny.rows(90, seed=5, longest=4)]


def as_task(rows, task):
    return rows if task == "classification" else [{"text": row["text"], "labels": [row["label"]]} for row in rows]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory, bert_folder):
    options = {"model": bert_folder, "recipe": "plain", "epochs": 12, "lr": 1e-2, "dev_fraction": 0}
    return {
        task: finetune.train(
            train=as_task(tiny.rows(90, 1, 4), task), task=task, output=tmp_path_factory.mktemp(task), **options
        ).output
        for task in ("classification", "multilabel")
    }


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_the_loss_is_against_the_teachers_probabilities_and_any_label(task, teachers, tmp_path, monkeypatch):
    without_head_dropout(monkeypatch)
    base, texts = tiny.save_pretrained(tmp_path / "base"), [{"text": text} for text in ("so red", "owl", "is two")]
    options = {
        "task": task,
        "unlabelled": texts,
        "dev_fraction": 0,
        "max_steps": 1,
        "lr": 0,
        "head_lr": 0,
        "precision": "fp32",
    }
    for name, split in {"whole": {"batch_size": 9}, "parts": {"batch_size": 3, "accumulation_steps": 3}}.items():
        finetune.train(
            model=base, train=as_task(ROWS, task), teacher=teachers[task], output=tmp_path / name, **options, **split
        )
    student, rows = finetune.Model.load(tmp_path / "whole"), [{"text": row["text"]} for row in ROWS] + texts
    targets = torch.tensor(
        [
            list(each["probabilities"].values())
            for each in finetune.load(teachers[task]).predict(rows, probabilities=True)
        ]
    )
    targets[:6] = (targets[:6] + torch.eye(3).repeat(2, 1)) / 2
    logits = student(student.upstream.collate(student.upstream.encode(rows)))[1]
    loss = functional.cross_entropy if task == "classification" else functional.binary_cross_entropy_with_logits
    for name in ("whole", "parts"):
        assert tiny.metrics(tmp_path / name)[0]["loss_train"] == pytest.approx(loss(logits, targets).item(), abs=1e-5)


def test_a_student_with_another_tokenizer_learns_from_unlabelled_texts_what_its_labels_cannot_teach(teachers, tmp_path):
    tokenizer = byte_pieces()
    tiny.transformer("roberta", transformers.AutoModel, vocab_size=len(tokenizer)).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    start = partial(
        finetune.train,
        model=tmp_path / "base",
        train=ROWS[:3],
        test=tiny.rows(60, 9, 3),
        dev_fraction=0,
        lr=5e-3,
        max_steps=120,
    )
    taught = start(output=tmp_path / "taught", teacher=teachers["classification"], unlabelled=TEXTS)
    assert (
        taught.test_scores["accuracy"] > start(output=tmp_path / "alone", recipe="plain").test_scores["accuracy"] + 0.15
    )


def test_texts_that_the_teacher_cuts_get_one_warning(bert_folder, tmp_path, capsys):
    start = partial(finetune.train, model=bert_folder, train=ROWS, max_steps=1, dev_fraction=0)
    start(output=tmp_path / "teacher", max_length=8, recipe="plain")
    capsys.readouterr()
    start(
        output=tmp_path / "run",
        teacher=tmp_path / "teacher",
        unlabelled=[{"text": f"{n} a a a a a a"} for n in range(300)],
    )
    told = capsys.readouterr().err
    assert told.count("The teacher read only the start of 300 of 306 texts") == 1 and "were cut" not in told


def test_inspect_takes_unlabelled_texts_for_a_teacher(teachers, tmp_path):
    rows, texts = as_task(ROWS, "multilabel"), tiny.write_csv(tmp_path / "texts.csv", TEXTS)
    with pytest.raises(finetune.FinetuneError, match="not for the task multilabel"):
        finetune.inspect(rows, task="multilabel", unlabelled=texts)
    finetune.inspect(rows, task="multilabel", unlabelled=texts, teacher=teachers["multilabel"])


def test_it_resumes_exactly_even_when_the_teacher_is_gone(teachers, bert_folder, tmp_path):
    teacher = shutil.copytree(teachers["classification"], tmp_path / "teacher")
    options = {
        "model": bert_folder,
        "train": tiny.rows(30),
        "teacher": teacher,
        "unlabelled": TEXTS[:9],
        "epochs": 2,
        "batch_size": 20,
    }
    whole = finetune.train(output=tmp_path / "whole", **options)

    def start(**launch):
        if list(tmp_path.glob("broken/best/*")):
            shutil.rmtree(teacher, ignore_errors=True)
        return finetune.train(output=tmp_path / "broken", **options, **launch)

    assert step_by_step(start)[0].scores == whole.scores and not teacher.exists()
    assert_same_model(tmp_path / "broken", whole.output)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train": [*ROWS, {"text": "a", "label": "plant"}]}, "It lacks: 'plant'"),
        ({"train": as_task(ROWS, "multilabel"), "task": "multilabel"}, "It is for classification"),
        (
            {"train": [row | {"label": n / 7} for n, row in enumerate(ROWS)], "task": "regression"},
            "not for the task regression",
        ),
        ({"class_weights": "balanced"}, "takes no --class-weights"),
        ({"teacher": "/no/such/run"}, "--teacher /no/such/run: There is no folder"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused_before_training(change, message, teachers, bert_folder, tmp_path):
    options = {"model": bert_folder, "train": ROWS, "teacher": teachers["classification"], "output": tmp_path / "run"}
    with pytest.raises(finetune.FinetuneError, match=message):
        finetune.train(**options | change)
    assert not (tmp_path / "run").exists()
