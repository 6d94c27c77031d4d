"""Retrieval scores over a corpus, and folders in BEIR's layout."""

import gzip
import json
import math
import random
import re
import shutil
import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
import reading
import tiny
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sklearn.metrics import ndcg_score

import finetune
from evaluators import SearchEvaluator
from finetune.cli import main
from finetune.errors import FinetuneError
from finetune.reading.corpus import corpus_at, documents_of
from finetune.settings.options import ReadingSettings
from finetune.tasks.similarity.searching import Judgement, searched

WORDS = tiny.VOCABULARY[5:]
PROMPTS = {"query": "so ", "document": "not "}


def trec_scores(qrels, run):
    """trec_eval's definitions, over the first 100 results. Of equal scores, the greater id comes first."""
    found = defaultdict(list)
    for query, judged in qrels.items():
        ranked = sorted(run[query], key=lambda name: (run[query][name], name), reverse=True)
        gains = [judged.get(name, 0) for name in ranked]
        found["ndcg_at_10"].append(ndcg_score([gains], [range(len(gains), 0, -1)], k=10))
        found["mrr"].append(next((1 / place for place, gain in enumerate(gains[:100], 1) if gain), 0))
        for k in (1, 5, 10, 100):
            found[f"recall_at_{k}"].append(np.count_nonzero(gains[:k]) / np.count_nonzero(gains))
    return {name: np.mean(values) for name, values in found.items()}


def scores_of(pairs):
    return SearchEvaluator().evaluate(*zip(*pairs, strict=True))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("st")
    parts = [modules.Transformer(str(tiny.save_pretrained(folder / "base"))), modules.Pooling(tiny.HIDDEN)]
    SentenceTransformer(modules=parts, device="cpu", prompts=PROMPTS).save(str(folder / "st"), create_model_card=False)
    return folder / "st"


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    """The folder, its documents, its queries and the judgements of each split."""
    folder, draw = tmp_path_factory.mktemp("beir"), random.Random(0)
    texts = list({tuple(sorted(draw.sample(WORDS, 5))): None for _ in range(130)})
    corpus = [{"_id": f"d{n}", "title": words[0], "text": " ".join(words[1:])} for n, words in enumerate(texts)]
    queries = {str(n): " ".join(draw.sample(texts[n], 3)) for n in range(40)}
    qrels = {query: {f"d{query}": 2, f"d{40 + int(query)}": int(query) % 2} for query in queries}
    splits = {"train": dict(list(qrels.items())[:28]), "test": dict(list(qrels.items())[28:])}
    (folder / "corpus.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, corpus)).encode()))
    write_lines(folder / "queries.jsonl", [{"_id": key, "text": text, "metadata": {}} for key, text in queries.items()])
    (folder / "qrels").mkdir()
    for split, judged in splits.items():
        lines = [f"{query}\t{name}\t{score}\n" for query, each in judged.items() for name, score in each.items()]
        (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    return folder, {row["_id"]: f"{row['title']} {row['text']}" for row in corpus}, queries, splits


def expected_of(folder, documents, queries, qrels):
    model = SentenceTransformer(str(folder), device="cpu")
    vectors = model.encode_query([queries[each] for each in qrels]), model.encode_document(list(documents.values()))
    cosines = model.similarity(*vectors).tolist()
    run = {query: dict(zip(documents, row, strict=True)) for query, row in zip(qrels, cosines, strict=True)}
    return trec_scores(qrels, run) | {"queries": len(qrels), "documents": len(documents)}


def assert_has(scores, expected):
    assert {name: scores[name] for name in expected} == pytest.approx(expected)


def test_scores_are_trec_evals_with_grades_and_ties(monkeypatch):
    monkeypatch.setattr("finetune.reading.storage._CHUNK_ROWS", 37)
    monkeypatch.setattr("finetune.tasks.similarity.nearest._COSINES_AT_ONCE", 200)
    draw = np.random.default_rng(0)
    queries, documents = draw.integers(-2, 3, (25, 3)).astype("f4"), draw.integers(-2, 3, (300, 3)).astype("f4")
    names = list(map(str, range(300)))
    run = {query: dict(zip(names, documents @ vector, strict=True)) for query, vector in enumerate(queries)}
    near = {query: sorted(names, key=run[query].get, reverse=True)[: 8 + 12 * query] for query in run}
    qrels = {query: {str(name): int(draw.integers(1, 4)) for name in draw.choice(near[query], 14)} for query in run}
    judgements = [
        Judgement(query, np.vstack([queries[query], documents[int(name)], documents]), [None, name, *names], gain)
        for query, judged in qrels.items()
        for name, gain in judged.items()
    ]
    assert_has(scores_of(searched(judgements + judgements[:3])), trec_scores(qrels, run) | {"documents": 300})


def test_embeddings_that_have_collapsed_or_are_not_finite_get_no_good_score():
    judgements = [Judgement(n, np.ones((2, 1), "f4"), [-n, n]) for n in range(1, 51)]
    assert scores_of(searched(judgements))["recall_at_1"] == 1 / 50
    judgements[3].vectors[1] = np.nan
    assert math.isnan(scores_of(searched(judgements))["ndcg_at_10"])


def test_memory_does_not_grow_with_queries_times_documents(monkeypatch):
    monkeypatch.setattr("finetune.tasks.similarity.nearest._COSINES_AT_ONCE", 1 << 15)
    vectors = np.random.default_rng(0).normal(size=(1000, 11, 2)).astype("f4")
    judgements = [Judgement(n, each, range(11 * n, 11 * n + 11)) for n, each in enumerate(vectors)]
    tracemalloc.start()
    searched(judgements)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 10_000 * 4 / 3


def test_a_plain_model_is_scored_on_the_test_split(model, beir, capsys):
    folder, documents, queries, splits = beir
    assert main(["evaluate", str(model), str(folder), "--json"]) == 0
    assert_has(json.loads(capsys.readouterr().out), expected_of(model, documents, queries, splits["test"]))
    predictor = finetune.load(model)
    assert predictor.evaluate(f"{folder}:train")["queries"] == 28
    assert "spearman" in predictor.evaluate([{"texts": ["cat", word], "label": n} for n, word in enumerate(WORDS)])


def test_a_run_scores_its_start_and_never_sees_the_test_split(model, beir, tmp_path, monkeypatch, caplog):
    (folder, documents, queries, splits), run = beir, tmp_path / "run"
    monkeypatch.setattr("finetune.tasks.similarity.reader._FEWEST_SAMPLED", 50)
    result = finetune.train(model=model, train=folder, test=folder, output=run)
    assert "Dev after step 0" in caplog.text and 50 < result.scores["documents"] < 60
    exported = finetune.export(run, tmp_path / "export")
    assert_has(result.test_scores, expected := expected_of(exported, documents, queries, splits["test"]))
    assert_has(finetune.load(finetune.export(run, tmp_path / "onnx", format="onnx")).evaluate(folder), expected)
    finetune.load(run).evaluate(folder)
    assert "too high" not in caplog.text
    assert finetune.compare(model, run, data=folder)["metric"] == "ndcg_at_10"

    (shutil.copytree(folder, tmp_path / "without") / "qrels/test.tsv").unlink()
    finetune.train(model=model, train=tmp_path / "without", output=tmp_path / "again")
    assert finetune.load(tmp_path / "again").predict(["cat"]) == finetune.load(run).predict(["cat"])
    with pytest.raises(FinetuneError, match=r"no split 'dev'.*Leave --dev out"):
        finetune.train(model=model, train=folder, dev=folder, output=tmp_path / "leak")


def test_a_corpus_adds_documents_to_pairs(model, beir, tmp_path):
    folder, documents, queries, splits = beir
    qrels = {query: {name: 1 for name, score in each.items() if score} for query, each in splits["test"].items()}
    pairs = [{"passage": documents[name], "query": queries[query]} for query in qrels for name in qrels[query]]
    file, corpus = tiny.write_csv(tmp_path / "pairs.csv", pairs), folder / "corpus.jsonl.gz"
    assert_has(finetune.load(model).evaluate(file, corpus=corpus), expected_of(model, documents, queries, qrels))
    own = {name: documents[name] for each in qrels.values() for name in each}
    assert_has(finetune.load(model).evaluate(file), expected_of(model, own, queries, qrels))
    untitled = [pair | {"passage": pair["passage"].partition(" ")[2]} for pair in pairs]
    found = finetune.load(model).evaluate(tiny.write_csv(tmp_path / "untitled.csv", untitled), corpus=corpus)
    assert found["documents"] == len(documents)

    result = finetune.train(model=model, train=file, dev=file, corpus=corpus, output=tmp_path / "run", max_steps=1)
    assert result.scores["documents"] == len(documents)
    with pytest.raises(FinetuneError, match="no label column"):  # it is no embedding model
        finetune.inspect(file, model=model.with_name("base"))
    with pytest.raises(FinetuneError, match="--corpus is for the task similarity"):
        finetune.inspect(tiny.rows(9), corpus=corpus)


def test_a_querys_own_text_does_not_compete(model, tmp_path):
    pairs = tiny.write_csv(tmp_path / "pairs.csv", [{"query": "cat dog", "positive": "one two"}])
    (tmp_path / "corpus.txt").write_text("cat dog\n")
    scores = finetune.load(model, query_prefix="not ").evaluate(pairs, corpus=tmp_path / "corpus.txt")
    assert (scores["mrr"], scores["documents"]) == (1, 2)


def test_rank_orders_by_the_cosine(model):
    theirs = SentenceTransformer(str(model), device="cpu")
    cosines = theirs.similarity(theirs.encode_query("cat"), theirs.encode_document(WORDS))[0]
    ranked = finetune.load(model).rank("cat", WORDS)
    assert [each["index"] for each in ranked] == cosines.argsort(descending=True).tolist()
    assert ranked[0]["score"] == pytest.approx(cosines.max().item(), abs=1e-5)
    with pytest.raises(FinetuneError, match="a list of candidates"):
        finetune.load(model).rank("cat", {"id": "dog"})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("qrels/train.tsv", "query-id\tcorpus-id\tscore\n1\td1\thigh\n", "line 2: the score 'high'"),
        ("qrels/train.tsv", "query-id\tcorpus-id\tscore\n1\td1\t1\n1\td1\t2\n", "line 3: an earlier row"),
        ("qrels/train.tsv", "query-id\tcorpus-id\tscore\nd1\t1\t1\n", "the same ids"),
        ("queries.jsonl", '{"_id": 1, "text": "cat"}\n{"_id": "1", "text": "dog"}\n', "the id '1' twice"),
        ("queries.jsonl", '{"text": "cat"}\n', "no ids"),
        ("queries.csv", "_id,text\n1,cat\n", "Keep one"),
    ],
)
def test_a_bad_folder_is_refused(beir, tmp_path, file, content, message):
    (shutil.copytree(beir[0], tmp_path / "data") / file).write_text(content)
    with pytest.raises(FinetuneError, match=message):
        reading.read("similarity", tmp_path / "data")


def test_trecs_judgements_are_read_and_unknown_ids_are_told(beir, tmp_path, caplog):
    (shutil.copytree(beir[0], tmp_path / "data") / "qrels/train.tsv").write_text("1.0 0 d1 2e0\n1 0 gone 1\n2 0 d2 0\n")
    (row,), _ = reading.read("similarity", tmp_path / "data")
    assert (row["texts"], row["relevance"]) == ([beir[2]["1"], beir[1]["d1"]], 2)
    assert "left out 1 row whose" in caplog.text and "1 queries with no relevant" in caplog.text


def test_trecs_judgements_with_short_ids_are_no_labelled_lines(beir, tmp_path):
    (shutil.copytree(beir[0], tmp_path / "data") / "qrels/train.tsv").unlink()
    (tmp_path / "data/qrels/train.txt").write_text("".join(f"{n // 3} 0 d{n} 1\n" for n in range(12)))
    rows, _ = reading.read("similarity", tmp_path / "data")
    assert [(row["query_id"], row["document_id"]) for row in rows] == [(str(n // 3), f"d{n}") for n in range(12)]


def sentences(count):
    return [[" ".join(random.Random(9 * row + n).sample(WORDS, 5)) for n in range(count)] for row in range(12)]


@pytest.mark.parametrize("known", [{}, {"text": ["query", "passage"], "label": None}])
@pytest.mark.parametrize("names", ["query passage negative", "question answer negative_0 negative_1"])
def test_negatives_are_read_whatever_the_pair_is_called_and_whatever_training_had(names, known, tmp_path):
    texts = sentences(len(names.split()))
    file = tiny.write_csv(tmp_path / "rows.csv", [dict(zip(names.split(), each, strict=True)) for each in texts])
    assert [row["texts"] for row in reading.read("similarity", file, known)[0]] == texts
    assert [row["texts"] for row in reading.inputs("similarity", file, known)] == texts


def test_a_negative_is_not_guessed_to_be_the_positive(tmp_path):
    rows = [{"query": "", "passage": a, "negative": b} for a, b in sentences(2)]
    with pytest.raises(FinetuneError, match="cannot tell which"):
        reading.read("similarity", tiny.write_csv(tmp_path / "rows.csv", rows))


def test_passages_may_be_objects(tmp_path):
    def listed(text):
        return [{"docid": "7", "title": text.partition(" ")[0], "text": text.partition(" ")[2]}]

    rows = [{"query": a, "positive_passages": listed(b), "negative_passages": listed(c)} for a, b, c in sentences(3)]
    found, _ = reading.read("similarity", write_lines(tmp_path / "rows.jsonl", rows), text_column=list(rows[0]))
    assert [row["texts"] for row in found] == sentences(3)


@pytest.mark.parametrize(
    ("second", "number", "score"),
    [("passage", "pid", None), ("positive", "page", None), ("passage", "page", "page"), ("positive", "score", "score")],
)
def test_other_numbers_are_no_score_in_silence(second, number, score, tmp_path, caplog):
    rows = [{number: 7 * n % 11, "query": a, second: b} for n, (a, b) in enumerate(sentences(2))]
    assert reading.read("similarity", tiny.write_csv(tmp_path / "rows.csv", rows))[1]["label"] == score
    assert ("taken as the pairs' score" in caplog.text) == (score == "page")


def test_a_corpus_is_read_whole(beir, tmp_path, caplog):
    def texts(name):
        return [each.text for each in documents_of(corpus_at(str(name), ReadingSettings()))]

    assert texts(beir[0]) == list(beir[1].values())
    lines = ["\t".join(each) for each in sentences(2)]
    (file := tmp_path / "documents.txt").write_text("\n".join(lines))
    assert texts(file) == lines
    file.write_text("\n".join(prose := ["Mind, body, soul", "Rest, sleep, and eat"]))
    assert texts(file) == prose
    for header in ("source url,text", "doc id, text"):
        file.write_text(f"{header}\n1,hello there\n2,good bye\n")
        assert texts(file) == ["hello there", "good bye"]
    file.write_text("\n".join(["title\ttext", *lines]))
    assert texts(file) == [line.replace("\t", " ") for line in lines]
    assert "not searched" not in caplog.text
    file.write_text("\n".join(["name\ttext", *lines]))
    texts(file)
    assert "the text in 'name' is not searched" in caplog.text


def test_folds_show_the_score_before_training(model, tmp_path, caplog, monkeypatch):
    file = tiny.write_csv(tmp_path / "rows.csv", [{"query": a, "positive": b} for a, b in sentences(2)])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("finetune.runs.folds._conclude", lambda *_: 1 / 0)
        finetune.train(model=model, train=file, output=tmp_path / "run", folds=2, max_steps=1, lr=1e-12)
    result = finetune.resume(tmp_path / "run")
    assert caplog.text.count("Before training, over all") == 1
    assert re.search(rf"Before training.*ndcg_at_10 {result.scores['ndcg_at_10']:.4f}", caplog.text)
