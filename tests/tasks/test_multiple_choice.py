"""Multiple choice, against transformers' own classes."""

import json

import numpy as np
import pytest
import reading
import tiny
import torch
import transformers
from export_cases import word_pieces
from task_samples.multiple_choice import questions, write_lines

import finetune
import heads
from finetune.cli import main
from finetune.tasks.choosing import task_of
from finetune.tasks.spec import BUILT_IN

TASK = "multiple-choice"
ANIMALS = ["the cat", "a dog, or so", "it's red"]
UNTRAINED = {"max_steps": 1, "lr": 0, "head_lr": 0, "dev_fraction": 0}
LONG = " ".join(tiny.VOCABULARY[5:] * 3)


@pytest.fixture
def file(tmp_path):
    """Of rows as JSON Lines, or as CSV."""
    return lambda rows, csv=False: (tiny.write_csv if csv else write_lines)(
        tmp_path / f"q.{'csv' if csv else 'jsonl'}", rows
    )


def labelled(labels, choices=ANIMALS):
    return [{"question": f"which {number}", "choices": choices, "label": label} for number, label in enumerate(labels)]


def read_labels(path, known=None):
    return [row["label"] for row in reading.read(TASK, path, known)[0]]


def stock_logits(model, tokenizer, row, **options):
    asked = [f"{row['context']} {row['question']}".strip()] * len(row["choices"])
    pairs = tokenizer(asked, row["choices"], padding=True, return_tensors="pt", **options)
    return model(**{name: values[None] for name, values in pairs.items()}).logits


def published(folder, family="bert"):
    """With token types, for BERT."""
    tokenizer = word_pieces() if family == "bert" else tiny.tokenizer()
    model = tiny.transformer(family, transformers.AutoModelForMultipleChoice, vocab_size=len(tokenizer)).eval()
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model, tokenizer


def chances(folder, rows):
    return [record["probabilities"] for record in finetune.load(folder).predict(rows, probabilities=True)]


def assert_gives(folder, model, tokenizer, rows, **options):
    wanted = [stock_logits(model, tokenizer, row, **options)[0].softmax(0).tolist() for row in rows]
    assert chances(folder, rows) == [pytest.approx(each, abs=1e-5) for each in wanted]


WITH_KEYS = [{"text": text, "label": key} for text, key in zip(ANIMALS, "123", strict=True)]
AS_ARRAYS = {"text": np.array(ANIMALS, object), "label": np.array(list("ABC"), object)}


def columns(*names):
    return dict(zip(names, [*ANIMALS, ""], strict=False))


@pytest.mark.parametrize(
    ("cells", "csv"),
    [
        ({"question": "which", "choices": ANIMALS, "label": 1}, False),
        ({"question": "which", "options": dict(zip("XYZ", ANIMALS, strict=True)), "answer": "Y"}, False),
        ({"question": {"stem": "which", "choices": WITH_KEYS}, "answerKey": "2"}, False),
        ({"question_stem": "which", "choices": {"text": ANIMALS, "label": list("ABC")}, "answerKey": "B"}, False),
        ({"question": "which", "choices": json.dumps(ANIMALS), "label": "a dog, or so"}, True),
        ({"question": "which", "choices": str(ANIMALS), "label": "(b)"}, True),
        ({"question": "which", "choices": str(np.array(ANIMALS)), "label": "1.0"}, True),
        ({"question": "which", "choices": str(AS_ARRAYS), "label": "B"}, True),
        ({"question": "which", **columns("choice1", "choice2", "choice3", "choice4"), "label": "B"}, True),
        (
            {
                "startphrase": "which",
                "sent1": "a",
                "sent2": "b",
                **columns("ending0", "ending1", "ending2"),
                "label": 1,
            },
            True,
        ),
        ({"Question": "which", **columns("Option A", "Option B", "Option C"), "Answer": "b"}, True),
        ({"question": "which", **columns(*"ABCD"), "answer": "B"}, True),
    ],
)
def test_each_shape_is_recognised_and_read(cells, csv, file):
    path = file([cells] * 3, csv)
    assert reading.is_claimed(TASK, path)
    row = reading.read(TASK, path)[0][0]
    assert (row["question"], row["context"], row["choices"], row["label"]) == ("which", "", ANIMALS, 1)


def test_numbered_columns_go_by_their_numbers(file):
    cells = {f"choice{number}": f"text {number}" for number in sorted(range(1, 12), key=str)}
    [row] = reading.inputs(TASK, file([{"question": "which", "passage": "so", **cells}]))
    assert row == {"question": "which", "context": "so", "choices": [f"text {number}" for number in range(1, 12)]}


@pytest.mark.parametrize(
    "cells",
    [
        {"question": "is it", "answer1": "it is", "answer2": "so it is", "label": 1},
        {"text": "a cat", "a": 0, "b": 1, "c": 1},
        {"text": "a cat", "options": ["gift wrap", "express"], "label": "delivery"},
        {"query": "a cat", "candidates": ANIMALS, "labels": [1, 0, 0]},
        {"question": "which", "context": "the cat", "answers": {"text": ["cat"], "answer_start": [4]}},
    ],
)
def test_the_files_of_other_tasks_are_left_to_them(cells, file):
    assert not reading.is_claimed(TASK, file([cells] * 3))


@pytest.mark.parametrize(
    ("labels", "choices", "indices", "warning"),
    [
        ([0, 2], ANIMALS, [0, 2], None),
        ([1, 3], ANIMALS, [0, 2], "read as numbers from 1"),
        ([1, 2], ANIMALS, [1, 2], "no label is 0"),
        ([2, "A", "the cat"], ANIMALS, [2, 0, 0], "no one form"),
        ([1, 20], ["20", "30", "1"], [2, 0], None),
        ([1, 0], ["20", "30", "1"], [1, 0], None),
        (["A", "C"], ["B", "A", "zinc"], [0, 2], None),
        ([0, 1], ["0", "1"], [0, 1], None),
    ],
)
def test_one_rule_reads_all_labels_of_a_file(labels, choices, indices, warning, file, caplog):
    assert read_labels(file(labelled(labels, choices))) == indices
    assert warning in caplog.text if warning else not caplog.text


def test_other_files_count_as_the_training_file_did(file):
    _, decided = reading.read(TASK, file(labelled([1, 3])))
    assert read_labels(file(labelled([1, 2])), decided) == [0, 1]
    assert read_labels(file(labelled(["B", "A"])), decided) == [1, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (labelled([0, 1], ["1", "0"]), "line 1: .*indices from 0 or the choices' texts.*Write them as letters"),
        (labelled("AB", ["B", "A"]), "line 1: .*letters or the choices' texts.*Write them as indices from 0"),
        (labelled([0, 3]), "line 2: the label 3 counts from 1"),
        (labelled([0, -2]), "line 2: the label '-2' names none of its 3 choices. Write an index"),
        (labelled([-1, None]), "no row has a label"),
        (labelled([0, [0, 1]]), "line 2: .* one text or number is needed"),
        (labelled([0], ["a", ""]), "line 1: it has fewer than two choices"),
        (labelled([0], ["a", "", "b"]), "line 1: an empty choice comes before another"),
        (labelled([0], "a|b"), "line 1: the choices 'a|b' are no list"),
        (labelled([0], {"text": ANIMALS, "label": list("AAB")}), "line 1: .*Give each choice one of its own"),
        ([{"question": " ", "choices": ANIMALS, "label": 0}], "line 1: it has no question"),
        ([{"question": "so", **columns("choice1", "choice2", "choice4"), "label": 0}], "hold the choices"),
        ([{"question": "so", "choices": ANIMALS, "truth": 0}], "--label-column"),
    ],
)
def test_a_bad_row_is_named_with_its_remedy(rows, message, file):
    with pytest.raises(finetune.FinetuneError, match=rf"q\.jsonl.*{message}"):
        reading.read(TASK, file(rows))


@pytest.mark.parametrize("fast", [True, False])
def test_the_loss_and_gradients_are_those_of_transformers(fast, tmp_path):
    stock, tokenizer = published(tmp_path)
    head = heads.MultipleChoiceHead(tiny.HIDDEN, pooling="first", activation="tanh", dropout=0)
    head.dense.load_state_dict(stock.bert.pooler.dense.state_dict())
    head.scorer.load_state_dict(stock.classifier.state_dict())
    model, rows = finetune.Model(finetune.Upstream(tmp_path), head), questions(6)
    assert model.upstream.choose_path(fast) == ("packed" if fast else "padded")
    loss, _ = model(model.upstream.collate(task_of(model).codec.encode(rows)))
    each = [-stock_logits(stock, tokenizer, row).log_softmax(1)[0, row["label"]] for row in rows]
    wanted = torch.stack(each).mean()
    torch.testing.assert_close(loss, wanted)
    loss.backward(), wanted.backward()
    bodies = model.upstream.transformer, stock.bert
    torch.testing.assert_close(*(body.embeddings.token_type_embeddings.weight.grad for body in bodies))


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_published_head_is_kept_and_exported_as_it_came(family, file, tmp_path, caplog):
    stock, tokenizer = published(tmp_path / "base", family)
    rows = questions(5)
    run = finetune.train(model=tmp_path / "base", train=file(rows), output=tmp_path / "run", **UNTRAINED).output
    assert "Keeping the trained head" in (run / "log.out").read_text()
    assert_gives(run, stock, tokenizer, rows)
    exported = transformers.AutoModelForMultipleChoice.from_pretrained(finetune.export(run, tmp_path / "out"))
    assert type(exported) is type(stock)
    assert_gives(run, exported, tokenizer, rows)


@pytest.mark.parametrize(("family", "options"), [("gpt2", {}), ("llama", {"lora": True}), ("bert", {"lora": True})])
@pytest.mark.usual("gpt2", "bert")
def test_it_learns_and_the_card_of_its_export_predicts_the_same(family, options, file, tmp_path):
    base, rows = tiny.save_pretrained(tmp_path / "base", family), questions(32)
    options = options | {"epochs": 8, "lr": 0.01, "max_length": 16, "dev": file(rows)}
    result = finetune.train(model=base, train=file(rows), output=tmp_path / "run", **options)
    rows.append(rows[0] | {"context": LONG})
    records = finetune.load(result.output).predict(rows)
    right = [record["index"] == row["label"] for record, row in zip(records, rows[:-1], strict=False)]
    assert result.scores["accuracy"] == pytest.approx(np.mean(right))
    assert np.mean(right) > 0.8

    folder = finetune.export(result.output, tmp_path / "out", adapter="lora" in options)
    names = {}
    code = (folder / "README.md").read_text().split("```python\n")[1].split("```")[0]
    exec(
        "\n".join(f"folder = {str(folder)!r}" if line.startswith("folder =") else line for line in code.split("\n")),
        names,
    )
    assert type(names["model"]).__name__.endswith("ForMultipleChoice")
    for row, record in zip(rows[-4:], records[-4:], strict=True):
        found = names["predict"](row["question"], row["choices"], row["context"])
        assert found | {"label": found["index"]} == pytest.approx(record, abs=1e-4)


@pytest.mark.parametrize("context", [LONG, LONG * 100])
def test_a_long_pair_loses_the_start_of_its_context_and_says_so(context, caplog):
    tokenizer, choices = word_pieces(), ["cat", "red blue green pink grey one two three four"]
    upstream = finetune.Upstream(tiny.transformer(vocab_size=len(tokenizer)), tokenizer, max_length=16)
    model = finetune.Model(upstream, heads.MultipleChoiceHead(tiny.HIDDEN))
    row = {"question": "the fox", "context": context, "choices": choices, "label": 0}
    [example], reference = task_of(model).codec.encode([row]), word_pieces()
    reference.truncation_side = "left"
    for sequence, choice in zip(example["inputs"], choices, strict=True):
        wanted = reference(f"{context} the fox", choice, truncation="only_first", max_length=16)
        assert (sequence["input_ids"], sequence["token_type_ids"]) == (wanted["input_ids"], wanted["token_type_ids"])
    finetune.Predictor(model).predict([row])
    assert "1 of 1 input texts are longer" in caplog.text
    with pytest.raises(finetune.FinetuneError, match=r"leaves no room for its question.*--max-length"):
        finetune.Predictor(model).predict([("the fox", ["cat", LONG])])
    with pytest.raises(finetune.FinetuneError, match="the label 2 is no index of its 2 choices"):
        finetune.Predictor(model).evaluate([row | {"label": 2}])


def test_predictions_and_mistakes_speak_as_the_file_does(bert_folder, file, tmp_path, capsys):
    rows = questions(12)
    path = str(file([row | {"label": "ABCDE"[row["label"]]} for row in rows]))
    run = finetune.train(
        model=bert_folder, train=path, dev=path, output=tmp_path / "run", **UNTRAINED | {"dev_fraction": None}
    ).output
    capsys.readouterr()
    assert main(["predict", str(run), path, "--top-k", "2"]) == 0
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    for row, record, each in zip(rows, records, chances(run, rows), strict=True):
        best, second = np.argsort(each)[::-1][:2]
        assert (record["label"], record["choice"]) == ("ABCDE"[best], row["choices"][best])
        assert [found["index"] for found in record["top_k"]] == [best, second]
    wrong = [(record, row) for record, row in zip(records, rows, strict=True) if record["index"] != row["label"]]
    record, row = max(wrong, key=lambda pair: pair[0]["score"])
    shown = json.loads((run / "finetune_report.json").read_text())["models"]["1"]["examples"][0]
    assert shown["wrong"] == len(wrong)
    first = shown["items"][0]
    assert (first["texts"][-1], first["expected"]) == (row["question"], row["choices"][row["label"]])
    assert first["predicted"] == record["choice"]


def test_the_hold_out_keeps_a_context_together_and_tells_questions_apart_by_their_choices(file):
    rows = [
        {"question": "which", "choices": [f"cat {n}", "dog"], "label": 0, "context": f"so {n // 4}"} for n in range(40)
    ]
    reader = BUILT_IN[TASK].reader
    parts = reader.hold_out(reading.read(TASK, file(rows))[0], 0.2, 0)
    train, dev = ({row["context"] for row in part} for part in parts)
    assert (len(dev), train & dev) == (2, set())
    assert len(reader.hold_out(reading.read(TASK, file([row | {"context": ""} for row in rows]))[0], 0.2, 0)[1]) == 8


def test_it_goes_on_from_a_rankers_head(file, tmp_path):
    ranker, rows = finetune.Model(tiny.upstream(), heads.RankingHead(tiny.HIDDEN, pooling="max")), questions(4)
    ranker.save(tmp_path / "ranker")
    run = finetune.train(model=tmp_path / "ranker", train=file(rows), output=tmp_path / "run", **UNTRAINED).output
    records = finetune.Predictor(ranker).predict([(rows[2]["question"], choice) for choice in rows[2]["choices"]])
    wanted = torch.tensor([record["score"] for record in records]).softmax(0).tolist()
    assert chances(run, rows)[2] == pytest.approx(wanted, abs=1e-5)


def test_it_is_one_of_several_heads(bert_folder, file, tmp_path):
    rows, topics = questions(8), tiny.write_csv(tmp_path / "topics.csv", tiny.rows(9))
    both = {"quiz": {"train": file(rows), "dev": file(rows)}, "topic": {"train": topics, "dev": topics}}
    result = finetune.train(model=bert_folder, heads=both, output=tmp_path / "run", max_steps=4)
    records = finetune.load(result.output, head_name="quiz").predict(rows)
    right = [record["index"] == row["label"] for record, row in zip(records, rows, strict=True)]
    assert result.scores["quiz/accuracy"] == pytest.approx(np.mean(right))


class Endings(finetune.Task):
    reads, output_per_text = "table", True

    @classmethod
    def make_head(cls, hidden_size, rows):
        return heads.MultipleChoiceHead(hidden_size)

    def encode(self, row):
        return {"texts": [(row["question"], choice) for choice in row["choices"]], "label": row.get("label", 0)}

    def decode(self, output):
        return {"scores": output}


def test_a_plugin_makes_real_pairs(file, tmp_path, monkeypatch):
    monkeypatch.setitem(finetune.plugins._registered, "task", {})
    stock, tokenizer = published(tmp_path / "base")
    rows = [row | {"context": ""} for row in questions(5)]
    options = {"model": tmp_path / "base", "train": file(rows), "output": tmp_path / "run", "task": Endings}
    records = finetune.load(finetune.train(**options, **UNTRAINED).output).predict(rows)
    for row, record in zip(rows, records, strict=True):
        assert record["scores"] == pytest.approx(stock_logits(stock, tokenizer, row)[0].tolist(), abs=1e-5)
