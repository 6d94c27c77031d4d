"""Predicting from files and pipes, and into files."""

import csv
import io
import json
import sys

import pandas as pd
import pytest
import reading
import tiny

import finetune
from finetune.cli import main
from finetune.errors import FinetuneError
from finetune.tasks.spec import BUILT_IN

ROWS = tiny.rows(12)
TEXTS = [row["text"] for row in ROWS]


@pytest.fixture(scope="module")
def run(bert_folder, tmp_path_factory):
    """Trained on a DataFrame, and resumed from the copy of it."""
    folder = tmp_path_factory.mktemp("run")
    frame = pd.DataFrame(ROWS).rename(columns={"text": "message"})
    with pytest.raises(finetune.Paused):
        finetune.train(model=bert_folder, train=frame, output=folder, max_steps=2, recipe="plain", until="2001-01-01")
    with pytest.raises(FinetuneError, match=f"no saved model yet.*finetune resume {folder}"):
        finetune.load(folder)
    finetune.resume(folder)
    return str(folder)


def scores(records):
    return pytest.approx([record["score"] for record in records], abs=1e-6)


def test_standard_input_gives_a_line_for_each_line_across_chunks(run, monkeypatch, capsys):
    texts = ["", *TEXTS[:5], "", *TEXTS[5:]]
    monkeypatch.setattr("finetune.reading.storage._CHUNK_ROWS", 4)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(texts).encode("utf-16"))))
    capsys.readouterr()
    assert main(["predict", run, "-"]) == 0
    printed = [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()]
    assert printed == scores(finetune.load(run).predict(texts))


def test_records_come_before_the_rest_is_encoded_and_a_failed_output_leaves_nothing(run, monkeypatch, tmp_path):
    monkeypatch.setattr("finetune.reading.storage._CHUNK_ROWS", 4)
    rows = [{"message": text} for text in [*TEXTS, ["no text"]]]
    assert "label" in next(finetune.load(run).stream(rows))
    with pytest.raises(FinetuneError, match=r"row 13.*The model is for the task classification"):
        finetune.load(run).write(rows, tmp_path / "out.csv")
    assert not list(tmp_path.iterdir())


def test_a_file_is_written_as_it_is_read_and_no_row_is_kept(run, monkeypatch, tmp_path):
    class Watched(dict):
        def __del__(self):
            counts["held"] -= 1

    def inputs(*arguments):
        for row in read(*arguments):
            counts["held"] += 1
            counts["most"] = max(counts["most"], counts["held"])
            yield row | {"cells": Watched(row["cells"])}

    reader = BUILT_IN["classification"].reader
    counts, read = {"held": 0, "most": 0}, reader.inputs
    monkeypatch.setattr("finetune.reading.storage._CHUNK_ROWS", 8)
    monkeypatch.setattr(reader, "inputs", inputs)
    path = tiny.write_csv(tmp_path / "new.csv", [{"message": text} for text in TEXTS * 10])
    assert finetune.load(run, batch_size=256).write(path, tmp_path / "out.csv") == 120
    assert 8 <= counts["most"] <= 24


def test_output_stands_beside_the_input_and_formulas_stay_text(run, tmp_path):
    texts = ["=SUM(A1:A2)", "@cat", " +dog", "-5", 'two\n"lines", é', ""]
    rows = [{"=id": f"00{number}", "message": text, "label": "old"} for number, text in enumerate(texts)]
    path, expected = str(tiny.write_csv(tmp_path / "new.csv", rows)), finetune.load(run).predict(texts)
    for name in ("out.csv", "out.jsonl"):
        assert main(["predict", run, path, "--output", str(tmp_path / name)]) == 0
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [{key: row[key] for key in rows[0]} for row in written] == rows
    assert [row["score"] for row in written] == scores(expected)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *table = csv.reader(file)
    assert header == ["'=id", "message", "label", "predicted_label", "score"]
    assert [row[1] for row in table] == ["'=SUM(A1:A2)", "'@cat", "' +dog", *texts[3:]]
    assert [row[3] for row in table] == [record["label"] for record in expected]

    assert main(["predict", run, path, "--output", str(tmp_path / "out.csv")]) == 1
    assert main(["predict", run, path, "--output", str(tmp_path / "out.csv"), "--overwrite"]) == 0
    assert main(["predict", run, path, "--output", path, "--overwrite"]) == 1


def test_another_text_column_is_named(run, tmp_path, caplog):
    predictor = finetune.load(run)
    assert predictor.predict(pd.DataFrame({"message": TEXTS})) == predictor.predict(TEXTS) and not caplog.text
    predictor.predict_file(tiny.write_csv(tmp_path / "a.csv", [{"id": 1, "remark": "the red cat"}]))
    assert "trained on 'message'" in caplog.text and "'remark' is read" in caplog.text


def test_misplaced_paths_are_clear_errors(run, tmp_path):
    path = tiny.write_csv(tmp_path / "a.csv", ROWS)
    with pytest.raises(FinetuneError, match="predict_file"):
        finetune.load(run).predict(path)
    for place in (path / "inside.jsonl", tmp_path / ("long" * 99)):
        with pytest.raises(FinetuneError, match=r"Cannot write.*--save-predictions"):
            finetune.load(run).evaluate(path, save_predictions=place)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("the cat sat\nthe dog ran\n\nmy owl flew\n", ["the cat sat", "the dog ran", "", "my owl flew"]),
        (
            "我的卡在哪里呢朋友\n你的卡在哪里呢朋友\n\n他的卡在哪里呢朋友\n",
            ["我的卡在哪里呢朋友", "你的卡在哪里呢朋友", "", "他的卡在哪里呢朋友"],
        ),
        ("text\nthe cat, too\nthe dog\n", ["the cat, too", "the dog"]),
    ],
)
def test_a_tagger_takes_sentences_for_sentences(content, texts, tmp_path):
    (tmp_path / "new.txt").write_text(content, encoding="utf-8")
    assert reading.inputs("tagging", tmp_path / "new.txt") == [{"text": text} for text in texts]


def test_short_texts_share_larger_batches_unless_a_size_is_given(run):
    texts, found = TEXTS * 10, {}
    for size in (None, 32):
        predictor, sizes = finetune.load(run, batch_size=size), []
        predictor.model.head.register_forward_pre_hook(lambda _, given, to=sizes: to.append(given[0]["layout"].lengths))
        found[size] = predictor.predict(texts), sizes
    assert max(map(len, found[32][1])) == 32 < max(map(len, found[None][1]))
    assert max(map(sum, found[None][1])) <= 1024
    assert [record["score"] for record in found[None][0]] == scores(found[32][0])
