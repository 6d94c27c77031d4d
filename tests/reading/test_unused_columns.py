"""One line names the columns that are not used."""

import pytest
import reading
import tiny

import finetune
from finetune.errors import FinetuneError
from finetune.reading.earlier import reading_as_earlier

TEXTS = [f"this is text number {n}" for n in range(12)]
TASKS = {
    "classification": lambda n: {"text": TEXTS[n], "label": "ab"[n % 2]},
    "multilabel": lambda n: {"text": TEXTS[n], "labels": ["a", "b"][: n % 3]},
    "regression": lambda n: {"text": TEXTS[n], "score": n / 7},
    "similarity": lambda n: {"anchor": TEXTS[n], "positive": TEXTS[n - 1]},
    "ranking": lambda n: {"query": TEXTS[n], "positive": TEXTS[n - 1], "negative": TEXTS[n - 2]},
    "qa": lambda n: {"question": "Which?", "context": TEXTS[n], "answer": "text", "is_impossible": False},
    "multiple-choice": lambda n: {"question": TEXTS[n], "choices": ["x", "y"], "label": n % 2},
    "tagging": lambda n: {"tokens": ["Ada", "ran"], "tags": ["B-PER", "O"]},
    "seq2seq": lambda n: {"source": TEXTS[n], "target": TEXTS[n - 1]},
    "causal-lm": lambda n: {"prompt": TEXTS[n], "completion": TEXTS[n - 1]},
    "masked-lm": lambda n: {"text": TEXTS[n]},
}


@pytest.mark.parametrize("task", TASKS)
def test_each_task_names_them(task):
    rows = [TASKS[task](n) | {"shop": "xyz"[n % 3], "user": f"u{n // 2}"} for n in range(12)]
    report = finetune.inspect(rows, task=task, group_column="user")
    assert report["unused_columns"] == ["shop"] and "the list: columns not used: 'shop'." in report["notes"]


def test_evaluate_names_them_too(bert_folder, tmp_path, caplog):
    rows = list(map(TASKS["similarity"], range(12)))
    run = finetune.train(model=bert_folder, train=rows, output=tmp_path / "run", max_steps=1, dev_fraction=0)
    test = [row | {"title": "cats", "keep": n % 2} for n, row in enumerate(rows)]
    finetune.load(run.output).evaluate(tiny.write_csv(tmp_path / "test.csv", test))
    assert "test.csv: columns not used: 'title'" in caplog.text and "every row is scored as it stands" in caplog.text


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("review_status", ["approved", "rejected"], "a verdict"),
        ("keep", [True, False], "a verdict"),
        ("Sample Weight", [1, 0.5], "a weight"),
        ("label_2", ["a", "b", "b"], "more answers or labels"),
        ("set", ["train", "test"], "a split"),
        ("is_valid", [0, 1], "a split"),
        ("context", TEXTS[::-1], "more text"),
        ("label_text", ["cat", "dog"], None),
        ("weight", [1], None),
        ("input", [text[5:] for text in TEXTS], None),
        ("split", ["train"], None),
        ("answer_id", range(12), None),
    ],
)
def test_one_that_may_change_what_a_row_means_is_a_warning(name, values, kind):
    report = finetune.inspect([TASKS["classification"](n) | {name: values[n % len(values)]} for n in range(12)])
    assert [f"Check {name!r} ({kind})" in warning for warning in report["warnings"]] == [True] * bool(kind)


def test_a_run_of_the_first_release_keeps_its_columns(tmp_path):
    rows = [{"extra_1": f"Tue Mar {n} 2021", "extra_2": "a lamp"} | TASKS["classification"](n) for n in range(12)]
    path = tiny.write_csv(tmp_path / "a.csv", rows)
    assert finetune.inspect(path)["unused_columns"] == ["extra_1", "extra_2"]
    with reading_as_earlier(True):
        assert finetune.inspect(path)["unused_columns"] == ["text"]


def test_an_option_that_training_refuses_is_refused_without_a_model():
    with pytest.raises(FinetuneError, match="--crf does not apply"):
        finetune.inspect([TASKS["classification"](n) for n in range(12)], crf=True)


def test_a_context_that_training_refuses_is_refused_without_a_model():
    with pytest.raises(FinetuneError, match="Split it into several rows"):
        finetune.inspect([{"question": "Who?", "context": "Ada ran. " * 120_000, "answer": "Ada"}], task="qa")


def test_a_paused_run_keeps_numbered_side_columns_as_its_choices():
    rows = [
        {"text": f"a text {n}", **{f"extra_{k}": f"more {n} {k}" for k in (1, 2, 3)}, "label": n % 3} for n in range(9)
    ]
    assert not reading.is_claimed("multiple-choice", rows)
    with reading_as_earlier(True):
        assert reading.is_claimed("multiple-choice", rows)


def test_a_paused_run_takes_no_dotted_names_for_a_pair():
    rows = [
        dict.fromkeys(("doc.premise", "doc.hypothesis", "review"), f"a text, number {n}") | {"label": n % 2}
        for n in range(6)
    ]
    assert reading.read("classification", rows)[1]["text"] == ("doc.premise", "doc.hypothesis")
    with reading_as_earlier(True):
        assert reading.read("classification", rows)[1]["text"] == ("review",)
