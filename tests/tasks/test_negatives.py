"""The contrastive batch in parts, and its negatives. Two processes are in runtime/test_processes.py."""

import itertools

import numpy as np
import pytest
import simulated_gpu
import tiny
import torch
from process_scenarios import PauseAt, contrast_rows
from torch.nn import functional

import finetune
from finetune.errors import FinetuneError
from finetune.tasks.similarity import contrast
from heads import SimilarityHead

ONE_STEP = {"max_steps": 1, "scheduler": "constantlr", "max_grad_norm": 0, "weight_decay": 0, "shuffle": False}
WORDS = tiny.VOCABULARY[5:]


def bi_encoder(dropout=0.0, **options):
    return finetune.Model(tiny.upstream(dropout=dropout), SimilarityHead(tiny.HIDDEN, loss="contrastive", **options))


def gradient(output, model, rows, **options):
    """Of the first step, by plain descent at the rate 1."""
    before = tiny.weights(model)
    options = ONE_STEP | {"batch_size": len(rows), "optimizer": lambda groups: torch.optim.SGD(groups, lr=1)} | options
    finetune.Trainer(model, rows, output=output, **options).fit()
    return {name: before[name] - after for name, after in tiny.weights(model).items()}


def gradient_of(loss, model):
    loss.backward()
    return {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()}


def whole_loss(embeddings, rows):
    """For rows that share no text."""
    starts = np.cumsum([0, *(len(row["texts"]) for row in rows)])[:-1].tolist()
    others = [place for place in range(len(embeddings)) if place not in starts]
    targets = torch.tensor([others.index(start + 1) for start in starts])
    return functional.cross_entropy(20 * embeddings[starts] @ embeddings[others].T, targets)


def embedded(model, texts):
    ids = (torch.tensor([model.upstream.tokenizer(text)["input_ids"]]) for text in texts)
    return functional.normalize(torch.stack([model.upstream.transformer(each)[0][0].mean(0) for each in ids]), dim=1)


def plain_gradient(*batches):
    model = bi_encoder()
    losses = [
        len(rows) * whole_loss(embedded(model, [text for row in rows for text in row["texts"]]), rows)
        for rows in batches
    ]
    return gradient_of(sum(losses) / sum(map(len, batches)), model)


def passes_of(model):
    """The features and random state of each call in training, and whether it kept a graph."""
    calls = []

    def note(module, inputs):
        if module.training:
            calls.append((inputs[0], torch.get_rng_state(), torch.is_grad_enabled()))

    model.register_forward_pre_hook(note)
    return calls


@pytest.mark.parametrize("max_tokens", [None, 30, 1])
def test_any_split_gives_the_gradient_of_the_whole_batch(max_tokens, tmp_path, monkeypatch):
    monkeypatch.setattr(contrast, "_LOGITS_AT_ONCE", 30)
    model, rows = bi_encoder(), contrast_rows(7)
    calls = passes_of(model)
    found = gradient(tmp_path, model, rows, max_tokens=max_tokens)
    torch.testing.assert_close(found, plain_gradient(rows), atol=2e-5, rtol=1e-4)
    parts = sum(has_graph for _, _, has_graph in calls)
    assert len(calls) == 2 * parts - 1 and (parts == 1) == (max_tokens is None)


def test_on_a_gpu_the_parts_are_not_replayed_as_graphs(tmp_path, monkeypatch, caplog):
    with simulated_gpu.installed(monkeypatch):
        found = gradient(tmp_path, bi_encoder(), rows := contrast_rows(7), max_tokens=30, precision="fp32")
    torch.testing.assert_close(found, plain_gradient(rows), atol=2e-5, rtol=1e-4)
    assert "without CUDA graphs" in caplog.text


def test_accumulation_adds_no_negatives(tmp_path):
    rows = contrast_rows(7)
    found = gradient(tmp_path, bi_encoder(), rows, batch_size=4, accumulation_steps=2, max_tokens=30)
    torch.testing.assert_close(found, plain_gradient(rows[:4], rows[4:]), atol=2e-5, rtol=1e-4)


def test_with_dropout_it_is_the_gradient_under_the_masks_that_gave_the_loss(tmp_path):
    model, twin, rows = bi_encoder(0.3), bi_encoder(0.3).train(), contrast_rows(7)
    calls = passes_of(model)
    found = gradient(tmp_path, model, rows, max_tokens=30)
    first = next(place for place, (_, _, has_graph) in enumerate(calls) if has_graph)
    embeddings = []
    twin.upstream.choose_path()
    for features, state, _ in [calls[first], *calls[:first]]:
        torch.set_rng_state(state)
        embeddings.append(twin(features)[1])
    loss = whole_loss(torch.cat(embeddings), rows)
    assert first > 1 and tiny.metrics(tmp_path)[0]["loss_train"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(found, gradient_of(loss, twin), atol=5e-5, rtol=1e-4)


def test_running_out_of_memory_halves_the_parts(tmp_path, caplog):
    def with_memory_for(tokens):
        def check(module, inputs):
            if module.training and inputs[0]["input_ids"].numel() > tokens:
                raise torch.OutOfMemoryError("out of memory")

        model = bi_encoder()
        model.register_forward_pre_hook(check)
        return model

    def fail_once(_):
        if next(calls) == 1:  # when a part's gradient has been added
            raise torch.OutOfMemoryError("out of memory")

    model, rows, calls = with_memory_for(60), contrast_rows(7), itertools.count()
    model.upstream.transformer.encoder.layer[0].output.dense.weight.register_hook(fail_once)
    torch.testing.assert_close(gradient(tmp_path / "a", model, rows), plain_gradient(rows), atol=2e-5, rtol=1e-4)
    assert caplog.text.count("Ran out of device memory") == 2
    with pytest.raises(FinetuneError, match=r"single text.*--max-length"):
        gradient(tmp_path / "b", with_memory_for(2), rows)


def test_a_positive_from_outside_the_batch_is_no_negative(tmp_path):
    rows = [{"texts": texts} for texts in (["cat", "red"], ["dog", "blue", "one"], ["cat", "blue"])]
    cat, dog, red, blue, one = embedded(bi_encoder(), ["cat", "dog", "red", "blue", "one"])
    cosines = [torch.stack([cat @ red, cat @ one]), torch.stack([dog @ blue, dog @ red, dog @ one])]
    gradient(tmp_path, bi_encoder(), rows, batch_size=2)
    expected = -sum((20 * each).log_softmax(0)[0].item() for each in cosines) / 2
    assert tiny.metrics(tmp_path)[0]["loss_train"] == pytest.approx(expected, abs=1e-5)


def test_a_run_of_an_earlier_release_keeps_its_loss_and_its_score(tmp_path):
    rows = [{"texts": texts} for texts in (["cat", "red"], ["dog", "blue"], ["cat", "blue"], ["fox", "one"])]
    options = {"output": tmp_path, "batch_size": 2, "epochs": 2, "shuffle": False, "lr": 0, "resume": True}
    with pytest.raises(finetune.Paused):
        finetune.Trainer(bi_encoder(), rows, rows, callbacks=[PauseAt(1)], **options).fit()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("finetune.tasks.similarity.model.saved_metadata", lambda *_: {})
        with pytest.raises(FinetuneError, match="evaluator was SearchEvaluator and is now RetrievalEvaluator"):
            finetune.Trainer(bi_encoder(), rows, rows, **options).fit()
        scores = finetune.Trainer(bi_encoder(), rows, rows, allow_changes=True, **options).fit().scores
    model = bi_encoder()
    losses = [record["loss_train"] for record in tiny.metrics(tmp_path) if "loss_train" in record]
    assert losses[2] == pytest.approx(whole_loss(embedded(model, ["cat", "red", "dog", "blue"]), rows[:2]).item(), 1e-4)
    assert losses[0] < losses[2] and "mrr_ci95_low" in scores


@pytest.fixture
def mining(tmp_path):
    pairs = [
        {"query": f"{a} {b}", "positive": f"{a} {b} {c}"} for a, b, c in zip(WORDS, WORDS[7:], WORDS[13:], strict=False)
    ]
    pairs.append({"query": pairs[0]["query"], "positive": f"{pairs[0]['query']} so"})
    options = {
        "model": tiny.save_pretrained(tmp_path / "model"),
        "train": tiny.write_csv(tmp_path / "pairs.csv", pairs),
    }
    return pairs, options | {"mine_negatives": 2, "dev_fraction": 0, "shuffle": False, "lr": 1e-2}


@pytest.mark.parametrize("others", [[], [f"{a} {b}" for a, b in itertools.combinations(WORDS[:9], 2)]])
def test_the_nearest_documents_that_are_not_likely_positives_are_mined(mining, others, tmp_path, monkeypatch):
    (pairs, options), seen = mining, []
    if others:
        options["corpus"] = tiny.write_csv(tmp_path / "corpus.csv", [{"text": text} for text in others])
    monkeypatch.setattr("finetune.reading.storage._CHUNK_ROWS", 7)
    parts = contrast.CachedContrast._parts
    monkeypatch.setattr(contrast.CachedContrast, "_parts", lambda self, rows: seen.append(rows) or parts(self, rows))
    finetune.train(**options, output=tmp_path / "run", max_steps=1, batch_size=16)
    documents, model, skipped = [pair["positive"] for pair in pairs] + others, bi_encoder(), 0
    vectors = embedded(model, documents)
    for pair, example in zip(pairs, seen[-1], strict=True):
        cosines = dict(zip(documents, (vectors @ embedded(model, [pair["query"]])[0]).tolist(), strict=True))
        least = min(cosines[each["positive"]] for each in pairs if each["query"] == pair["query"])
        allowed = sorted((text for text in documents if cosines[text] <= 0.95 * least), key=cosines.get, reverse=True)
        assert [each["text"] for each in example["inputs"][2:]] == allowed[:2]
        skipped += len(documents) - len(allowed)
    assert skipped > len(pairs) + 2


def test_a_resumed_run_keeps_the_negatives_of_the_starting_model(mining, tmp_path, caplog):
    options = mining[1] | {"epochs": 2, "batch_size": 4, "checkpoint_steps": 2, "keep_checkpoints": 3}
    finetune.train(**options, output=tmp_path / "run")
    expected = tiny.weights(finetune.Model.load(tmp_path / "run"))
    caplog.clear()
    finetune.resume(tmp_path / "run", checkpoint="2")
    torch.testing.assert_close(tiny.weights(finetune.Model.load(tmp_path / "run")), expected, atol=0, rtol=0)
    assert "after step" not in caplog.text and "hard negatives" not in caplog.text and "Continuing" in caplog.text
    for refused in ({"recipe": "plain"}, {"task": "ranking"}):
        with pytest.raises(FinetuneError, match="--mine-negatives"):
            finetune.train(**options | refused, output=tmp_path / "refused")
