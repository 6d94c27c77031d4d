import itertools
import json
import math
import random
import runpy
import sys

import numpy as np
import places
import pytest
import reading
import tiny
import torch
import transformers
from sklearn.metrics import average_precision_score, ndcg_score
from task_samples.ranking import candidates
from torch.nn import functional

import finetune
from evaluators.ranking import RankingEvaluator
from finetune.cli import main
from finetune.data.batching import Batcher
from finetune.errors import FinetuneError
from finetune.settings.options import RunSettings
from finetune.tasks.ranking.model import RankingTask, ranking_model
from finetune.tasks.spec import BUILT_IN
from heads.layout import padded_view
from heads.ranking import LOSSES, RankingHead

ROWS = [
    {"query": "cat", "candidates": ["dog", "red blue", "fox owl bee", "one"], "labels": [2, 0, 1, 0]},
    {"query": "red so", "candidates": ["pink", "two"], "labels": [1, 0]},
    {"query": "one", "candidates": ["cat", "grey", "the"], "labels": [0, 0, 0]},
]
WORDS = tiny.VOCABULARY[5:]
LARGE = {"query": "cat", "candidates": WORDS, "labels": [int(i in (3, 20)) for i in range(len(WORDS))]}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return str(tiny.save_pretrained(tmp_path_factory.mktemp("model")))


def cross_encoder(**options):
    return finetune.Model(tiny.upstream(), RankingHead(tiny.HIDDEN, **options)).eval()


def scores_of(model, row):
    records = finetune.Predictor(model).predict([(row["query"], text) for text in row["candidates"]])
    return [record["score"] for record in records]


def read(path, labelled=True, **options):
    return reading.read("ranking", path, **options)[0] if labelled else reading.inputs("ranking", path, **options)


def test_scores_equal_scikit_learn():
    draw = np.random.default_rng(0)
    for _ in range(10):
        scores, grades = draw.random(15), np.array([0, 2, *draw.integers(0, 4, 13)])
        found = RankingEvaluator().evaluate([scores], [grades])
        assert found["map"] == pytest.approx(average_precision_score(grades > 0, scores))
        tied = RankingEvaluator().evaluate([scores.round(1)], [grades])
        assert tied["ndcg"] == pytest.approx(ndcg_score([grades], [scores.round(1)]))
        assert tied["ndcg_at_10"] == pytest.approx(ndcg_score([grades], [scores.round(1)], k=10))


def test_ties_score_the_mean_over_all_orders():
    draw = random.Random(0)
    for _ in range(20):
        scores, labels = draw.choices([0, 1, 2], k=6), [1, 0, *draw.choices([0, 1], k=4)]
        orders = (sorted(order, key=lambda i: -scores[i]) for order in itertools.permutations(range(6)))
        hits = [[rank for rank, i in enumerate(order, 1) if labels[i]] for order in orders]
        found = RankingEvaluator().evaluate([scores], [labels])
        assert found["map"] == pytest.approx(np.mean([[n / rank for n, rank in enumerate(each, 1)] for each in hits]))
        assert found["mrr"] == pytest.approx(np.mean([1 / each[0] for each in hits]))


def test_queries_without_both_classes_are_left_out_and_counted():
    found = RankingEvaluator().evaluate([[1, 2], [1, 2], [1, 2]], [[1, 1], [0, 0], [1, 0]])
    assert (found["map"], found["queries"], found["skipped_queries"]) == (0.5, 1, 2)
    assert math.isnan(RankingEvaluator().evaluate([[1, 2]], [[0, 0]])["map"])
    assert math.isnan(RankingEvaluator().evaluate([[math.nan, 2]], [[1, 0]])["map"])


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_equal_plain_torch_however_the_batch_is_split(loss):
    model = cross_encoder(loss=loss, max_relevance=2)
    terms = []
    for row in ROWS:
        scores, labels = torch.tensor(scores_of(model, row)), torch.tensor(row["labels"])
        if loss == "pointwise":
            terms += functional.binary_cross_entropy(scores.sigmoid(), labels / 2, reduction="none")
        elif loss == "pairwise" and labels.any():
            pairs = [(i, j) for i, j in itertools.permutations(range(len(labels)), 2) if labels[i] > labels[j]]
            terms.append(-sum(functional.logsigmoid(scores[i] - scores[j]) for i, j in pairs) / len(pairs))
        elif labels.any():
            terms.append(functional.cross_entropy(scores, labels / labels.sum()))
    batcher = Batcher(model, RankingTask(model).codec.encode)
    whole, *parts = (batcher.collate(batcher.encode(rows)) for rows in (ROWS, ROWS[:1], ROWS[1:2], ROWS[2:]))
    expected = torch.stack(terms).mean()
    torch.testing.assert_close(model(padded_view(whole.features))[0], expected)
    torch.testing.assert_close(sum(model(part.features)[0] * part.targets for part in parts) / whole.targets, expected)
    model(whole.features)[0].backward()
    assert model.head.scorer.weight.grad.isfinite().all()


def test_a_large_group_is_sampled_afresh_with_both_classes():
    model = cross_encoder(group_size=4)
    task = RankingTask(model)
    batcher, examples = Batcher(model, task.codec.encode, vary=task.codec.vary), task.codec.encode([LARGE])
    drawn = [batcher.varied(examples, 0, epoch)[0] for epoch in range(4)]
    assert all(sorted(each["labels"]) == [0, 0, 1, 1] for each in drawn)
    assert len({str(each["inputs"]) for each in drawn}) == 4


def test_a_large_group_is_scored_in_full_a_few_at_a_time(tmp_path):
    model, sizes = cross_encoder(group_size=4), []
    expected = scores_of(model, LARGE)
    model.head.register_forward_hook(lambda module, inputs, output: sizes.append(len(output[1])))
    finetune.Predictor(model).evaluate([LARGE, ROWS[1]], save_predictions=tmp_path / "saved.jsonl")
    saved = json.loads((tmp_path / "saved.jsonl").read_text().splitlines()[0])
    assert saved["prediction"] == pytest.approx(expected, abs=1e-5) and saved["reference"] == LARGE["labels"]
    assert max(sizes) <= 6 and sum(sizes) == len(WORDS) + 2


def test_a_query_stays_on_one_side_even_if_its_rows_are_scattered(tmp_path):
    table = candidates(20)
    random.Random(0).shuffle(table)
    kept, held = BUILT_IN["ranking"].reader.hold_out(read(tiny.write_csv(tmp_path / "train.csv", table)), 0.25, seed=0)
    assert len(held) == 5 and len({row["query"] for row in kept + held}) == len(kept + held) == 20
    assert sum(len(row["labels"]) for row in kept + held) == len(table)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "electra", "modernbert", "gpt2"])
def test_a_reranker_keeps_its_head(family, tmp_path):
    tiny.save_pretrained(tmp_path, family, kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    stock, model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path), ranking_model(tmp_path)
    encoded = (model.upstream.tokenizer("cat", text, return_tensors="pt") for text in ROWS[0]["candidates"])
    assert scores_of(model, ROWS[0]) == pytest.approx([stock(**each).logits.item() for each in encoded], abs=1e-5)
    assert RankingTask(model).rules().head_lr is None


def test_a_file_is_learnt_and_the_run_keeps_its_head_as_a_model(pretrained, tmp_path, capsys):
    table = candidates(10, seed=1)
    random.Random(0).shuffle(table)
    train, dev = tiny.write_csv(tmp_path / "train.csv", candidates(24)), tiny.write_csv(tmp_path / "dev.csv", table)
    run = tmp_path / "run"
    result = finetune.train(model=pretrained, train=train, dev=dev, task="ranking", output=run, lr=5e-3, epochs=3)
    assert result.scores["map"] > 0.95
    predictor = finetune.load(run)
    assert predictor.rank("so very", ["red blue", "cat dog", "pink pink"])[0]["index"] == 1
    assert predictor.rank("so very", dict.fromkeys(["red blue", "cat dog"]))[0]["text"] == "cat dog"

    capsys.readouterr()
    assert main(["predict", str(run), str(dev)]) == 0
    printed = [json.loads(line)["score"] for line in capsys.readouterr().out.splitlines()]
    settings = RunSettings(model=str(run), train=dev, task="ranking", ranking_loss="pairwise")
    again = finetune.Predictor(tiny.built(settings))
    assert [record["score"] for record in again.predict(table)] == pytest.approx(printed, abs=1e-5)


@pytest.mark.parametrize(
    "row",
    [
        {"query": "cat", "candidates": ["dog", "red", "one"], "labels": [1, 0, 0]},
        {"query": "cat", "positive": "dog", "negative": ["red", "one"]},
    ],
)
def test_listed_candidates_are_recognised_and_read(row, tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text(json.dumps(row) + "\n")
    assert reading.is_claimed("ranking", path)
    assert [(each["candidates"], each["labels"]) for each in read(path)] == [(["dog", "red", "one"], [1, 0, 0])]
    assert [each["text_pair"] for each in read(path, labelled=False)] == ["dog", "red", "one"]


def test_the_repeating_text_is_the_query_but_such_a_file_is_not_claimed(tmp_path):
    table = [{"atext": row["candidate"], "label": row["label"], "qtext": row["query"]} for row in candidates(4)]
    path = tiny.write_csv(tmp_path / "train.csv", table)
    assert len(read(path)) == 4
    assert not reading.is_claimed("ranking", path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("query,passage,label\na,b,1\na,c,maybe\n", "line 3: the relevance 'maybe'"),
        ("query,passage,label\na,b,1\na,c,-1\n", "line 3: the relevance -1 is negative"),
        ("query,passage,label\na,b,1\na,c,2\n", "Write 0 for irrelevant"),
        ("query,passage\na,b\n", "--label-column"),
        ('{"query": "a", "candidates": ["b", "c"], "labels": [1]}\n', "line 1: .* one for each candidate"),
    ],
)
def test_bad_files_are_refused(tmp_path, content, message):
    (tmp_path / "data.txt").write_text(content)
    with pytest.raises(FinetuneError, match=message):
        read(tmp_path / "data.txt")


def test_the_example_runs(pretrained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", pretrained, "--output", str(tmp_path / "run"), "--epochs", "1"])
    runpy.run_path(str(places.ROOT / "examples/ranking.py"))
    assert "'index': 1" in capsys.readouterr().out
