"""Texts longer than the model, read in windows."""

import random

import pytest
import tiny
import torch
from torch.testing import assert_close

import finetune
import heads
from finetune.tasks.choosing import task_of
from finetune.tasks.shared.windows import in_windows
from heads.pooling import POOLING_MODES

LIMIT = 13


def text(length, seed=0, words=tiny.VOCABULARY[5:]):
    return " ".join(random.Random(seed).choices(words, k=length))


def upstream(family="bert"):
    tokenizer = tiny.tokenizer(decoder=family == "gpt2", model_input_names=["input_ids", "token_type_ids"])
    return finetune.Upstream(tiny.transformer(family), tokenizer, max_length=LIMIT)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
@pytest.mark.parametrize("length", [3, 11, 12, 14, 20, 100])
@pytest.mark.parametrize(("first", "second"), [(None, None), ("cat dog", None), (None, "cat dog")])
def test_windows_are_the_tokenizers_overflow(family, length, first, second):
    body, texts = upstream(family), [each for each in (first, text(length), second) if each]
    [example] = in_windows(body, [dict(zip(("text", "text_pair"), texts, strict=False))], overlap=2)
    options = {"max_length": LIMIT, "stride": 2, "return_overflowing_tokens": True}
    expected = body.tokenizer(
        *([each] for each in texts), truncation="only_second" if first else "only_first", **options
    )
    assert [window["input_ids"] for window in example["inputs"]] == expected["input_ids"]
    assert [window["token_type_ids"] for window in example["inputs"]] == expected["token_type_ids"]


def test_no_token_of_two_long_texts_is_left_out():
    body, first, second = upstream(), tiny.VOCABULARY[5:13], tiny.VOCABULARY[13:]
    [example] = in_windows(body, [{"text": " ".join(first), "text_pair": " ".join(second)}], overlap=None)
    seen = {pair for each in example["inputs"] for pair in zip(each["input_ids"], each["token_type_ids"], strict=True)}
    assert seen >= {(tiny.VOCABULARY.index(word), int(word in second)) for word in first + second}
    assert max(len(window["input_ids"]) for window in example["inputs"]) == LIMIT


@pytest.mark.parametrize("mode", POOLING_MODES)
def test_each_example_pools_its_own_windows(mode):
    model = finetune.Model(upstream(), heads.ClassificationHead(tiny.HIDDEN, 3, pooling=mode)).eval()
    model.metadata["windows"] = {"overlap": None}
    examples = task_of(model).codec.encode([{"text": text(length, length)} for length in (40, 2, 15)])

    def plain(example):
        inputs = ({key: torch.tensor([value]) for key, value in window.items()} for window in example["inputs"])
        states = [model.upstream.transformer(**each).last_hidden_state[0] for each in inputs]
        if mode in ("first", "last"):
            states = [each[0 if mode == "first" else -1].expand_as(each) for each in states]
        return torch.cat(states).amax(0) if mode == "max" else torch.cat(states).mean(0)

    expected = model.head.classifier(torch.stack(list(map(plain, examples))))
    assert_close(model(model.upstream.collate(examples))[1], expected)


@pytest.mark.parametrize(
    ("task", "labels", "score"),
    [
        ("classification", ("a", "b"), "accuracy"),
        ("multilabel", ("a;c", "b"), "f1_micro"),
        ("regression", (0, 9), "pearson"),
    ],
)
@pytest.mark.usual("classification")
def test_what_lies_beyond_the_limit_is_learnt_and_read_after_loading(task, labels, score, tmp_path, caplog):
    endings = ["cat dog fox", "red blue pink"]
    rows = [{"text": f"{text(14, i, tiny.WORDS[None])} {endings[i % 2]}", "label": labels[i % 2]} for i in range(32)]
    train, model = tiny.write_csv(tmp_path / "train.csv", rows), tiny.save_pretrained(tmp_path / "model")
    options = {"windows": True, "max_length": LIMIT, "epochs": 7, "lr": 0.01, "metric": "loss"}
    finetune.train(task=task, model=model, train=train, dev=train, output=tmp_path / "run", **options)
    predictor = finetune.load(tmp_path / "run")
    assert predictor.evaluate(train)[score] > 0.9
    assert len(predictor.predict(["so " * 200, ""])) == 2
    assert "were cut" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window_overlap": 2}, "without --windows"), ({"windows": True, "window_overlap": 11}, "room for 11")],
)
def test_an_overlap_that_cannot_work_is_refused(options, message, bert_folder, tmp_path):
    train = tiny.write_csv(tmp_path / "train.csv", tiny.rows(12))
    with pytest.raises(finetune.FinetuneError, match=message):
        finetune.train(model=bert_folder, train=train, output=tmp_path / "run", max_length=LIMIT, **options)
