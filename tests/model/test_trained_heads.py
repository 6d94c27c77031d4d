"""A model that transformers trained, as --model: its head is kept, or a warning says why not."""

import http.server
import json
import logging
import shutil
import threading
from functools import partial

import huggingface_hub
import pytest
import tiny
import torch
import transformers
from every_task import sample
from first_release import assert_ends_as_recorded, unpacked
from safetensors.torch import load_file, save_file
from task_samples import multilabel, regression, tagging

import finetune
from finetune.model.stock.trained_heads import published_pooling
from finetune.settings.options import RunSettings
from heads import EmptyHeads

SEQUENCES, TOKENS = transformers.AutoModelForSequenceClassification, transformers.AutoModelForTokenClassification
LABELS = ["number", "Animal", "COLOUR"]
TAGS = ["O", "I-animal", "B-colour", "B-animal", "I-colour"]
TEXTS = ["the red fox", "one two and a very blue owl"]


def trained(folder, labels=LABELS, family="bert", kind=SEQUENCES, **options):
    """With no weight at its initial 0 or 1, so that one that is left behind shows."""
    model = tiny.transformer(family, kind, id2label=dict(enumerate(labels)), num_hidden_layers=1, **options).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder / "trained")
    tiny.tokenizer(decoder=family in ("gpt2", "llama")).save_pretrained(folder / "trained")
    return model


def options_for(folder, rows, task):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"model": folder / "trained", "train": folder / "rows.jsonl", "task": task, "dev": folder / "rows.jsonl"}


def built(folder, rows, task="classification", **options):
    return tiny.built(RunSettings.of(options_for(folder, rows, task) | options)).eval()


def ours(model, texts=TEXTS):
    return model(model.upstream.collate(model.upstream.encode([{"text": text} for text in texts])))[1]


def theirs(stock, model, texts=TEXTS):
    return torch.cat([stock(torch.tensor([model.upstream.tokenizer(text)["input_ids"]])).logits for text in texts])


def warnings(caplog):
    return "\n".join(
        each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING and "head" in each.getMessage()
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *(
            (family, {})
            for family in ("bert", "roberta", "distilbert", "electra", "albert", "modernbert", "gpt2", "llama")
        ),
        ("deberta-v2", {"pooler_hidden_size": tiny.HIDDEN}),
        ("modernbert", {"classifier_pooling": "mean"}),
        ("big_bird", {"attention_type": "original_full", "hidden_act": "relu"}),
    ],
)
def test_a_classifier_starts_from_its_own_logits(family, options, tmp_path, caplog):
    stock, model = trained(tmp_path, family=family, **options), built(tmp_path, tiny.rows(9))
    assert model.head.labels == ["number", "animal", "colour"]
    torch.testing.assert_close(ours(model), theirs(stock, model))
    assert not warnings(caplog)


@pytest.mark.parametrize("family", ["roberta", "llama"])
@pytest.mark.parametrize("task", ["multilabel", "regression"])
def test_so_do_several_labels_and_a_number(task, family, tmp_path, caplog):
    rows = [row | {"label": 9 * row["label"] - 3} for row in regression.rows(9)]
    stock = trained(tmp_path, ["LABEL_0"] if task == "regression" else LABELS, family)
    model = built(tmp_path, rows if task == "regression" else multilabel.rows(12), task)
    torch.testing.assert_close(ours(model).float(), theirs(stock, model).squeeze(1))
    assert not warnings(caplog)


def test_a_number_in_other_units_is_a_warning(tmp_path, caplog):
    trained(tmp_path, ["LABEL_0"])
    built(tmp_path, [row | {"label": 1000 + row["label"]} for row in regression.rows(9)], "regression")
    assert "other units" in warnings(caplog)


@pytest.mark.parametrize(("family", "crf"), [("bert", False), ("modernbert", False), ("gpt2", False), ("bert", True)])
def test_a_tagger_starts_from_its_own_logits(family, crf, tmp_path, caplog):
    stock, model = trained(tmp_path, TAGS, family, TOKENS), built(tmp_path, tagging.sentences(9), "tagging", crf=crf)
    ids = torch.tensor([model.upstream.tokenizer(TEXTS[1])["input_ids"]])
    words = {"word_positions": torch.arange(ids.shape[1])[None], "word_count": torch.tensor([ids.shape[1]])}
    torch.testing.assert_close(model({"input_ids": ids, **words})[1], stock(ids).logits)
    assert model.head.tags == TAGS and (model.head.crf is not None) == crf
    assert not warnings(caplog)


def relabelled(names):
    return [row | {"label": names[tiny.LABELS.index(row["label"])]} for row in tiny.rows(9)]


@pytest.mark.parametrize(
    ("before", "now", "rows", "said"),
    [
        (
            LABELS,
            ["animal", "blank", "number"],
            {"animal": 1, "number": 0},
            "rows: 'blank'. Not in this data, and left out: 'COLOUR'",
        ),
        (["us", "US", "Uk"], ["US", "uk", "Us"], {"US": 1, "uk": 2}, "fresh rows: 'Us'"),
        (["LABEL_0", "LABEL_1", "LABEL_2"], [2, 0, 1], {"0": 0, "1": 1, "2": 2}, ""),
        (LABELS, [2, 0, 1], {"0": 0, "1": 1, "2": 2}, "'0: number', '1: Animal', '2: COLOUR'"),
        (["2", "1", "0"], [0, 1, 2], {"0": 2, "1": 1, "2": 0}, ""),
    ],
)
def test_each_label_takes_its_row(before, now, rows, said, tmp_path, caplog):
    stock, model = trained(tmp_path, before), built(tmp_path, relabelled(now), keep_label_case=True)
    places = list(map(model.head.label_id, rows))
    torch.testing.assert_close(ours(model)[:, places], theirs(stock, model)[:, list(rows.values())])
    assert said in warnings(caplog) and bool(said) == bool(warnings(caplog))


def test_label_names_name_the_rows_of_a_head_that_has_none(tmp_path):
    stock = trained(tmp_path, ["LABEL_0", "LABEL_1", "LABEL_2"])
    (tmp_path / "names.txt").write_text("colour\nnumber\nanimal\n")
    model = built(tmp_path, tiny.rows(9), label_names=tmp_path / "names.txt")
    assert model.head.labels == ["colour", "number", "animal"]
    torch.testing.assert_close(ours(model), theirs(stock, model))


def test_class_weights_follow_their_labels(tmp_path):
    trained(tmp_path)
    head = built(tmp_path, tiny.rows(4), class_weights="balanced").head
    assert dict(zip(head.labels, head.class_weights, strict=True)) == {
        "animal": 2 / 3,
        "colour": 4 / 3,
        "number": 4 / 3,
    }


BART = {
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "decoder_layers": 1,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}


@pytest.mark.parametrize(
    ("source", "task", "options", "reason"),
    [
        ({"labels": ["bad", "good"]}, "classification", {}, "has other labels ('bad', 'good')"),
        ({"labels": ["LABEL_0", "LABEL_1", "LABEL_2"]}, "classification", {}, "--label-names"),
        ({}, "classification", {"pooling": "mean"}, "another pooling"),
        ({}, "classification", {"body": "lstm"}, "another body"),
        ({}, "regression", {}, "has 3 outputs"),
        ({}, "ranking", {}, "has 3 outputs"),
        *(({}, task, {}, "for another task") for task in ("tagging", "qa", "similarity", "masked-lm")),
        ({"kind": TOKENS}, "classification", {}, "BertForTokenClassification"),
        ({"family": "modernbert", "classifier_activation": "silu"}, "classification", {}, "layers that ours lack"),
        ({"family": "bart", **BART}, "classification", {}, "reads the decoder"),
    ],
)
def test_a_head_that_is_not_kept_is_a_warning_unless_that_is_asked_for(source, task, options, reason, tmp_path, caplog):
    trained(tmp_path, **source)
    options = sample(task, tmp_path) | {"model": tmp_path / "trained"} | options
    fresh = tiny.built(RunSettings.of(options | {"fresh_head": True}))
    assert "trained head" not in caplog.text
    model = tiny.built(RunSettings.of(options))
    assert reason in warnings(caplog) and caplog.text.count("so a fresh one trains") == 1
    torch.testing.assert_close(tiny.weights(model.head), tiny.weights(fresh.head))


def test_a_head_that_only_the_config_names_is_not_taken_for_trained(tmp_path, caplog):
    trained(tmp_path)
    path = tmp_path / "trained/model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if "classifier" not in name}, path)
    built(tmp_path, tiny.rows(9))
    assert "lacks the weight classifier.bias" in warnings(caplog)


def test_a_classifier_that_a_script_saved_whole_keeps_its_head(tmp_path):
    stock = trained(tmp_path)
    finetune.Model(finetune.Upstream(stock, tiny.tokenizer()), EmptyHeads()).save(tmp_path / "saved")
    model = built(tmp_path, tiny.rows(9), model=tmp_path / "saved")
    torch.testing.assert_close(ours(model), theirs(stock, model))


@pytest.mark.parametrize(
    ("labels", "options", "rate"),
    [
        (LABELS, {}, 1e-4),
        (LABELS, {"lr": 3e-5}, 3e-5),
        (LABELS, {"head_lr": 1e-2}, 1e-2),
        (["animal", "fish"], {}, 2e-3),
    ],
)
def test_a_whole_head_trains_at_the_bodys_rate(labels, options, rate, tmp_path):
    """Adam's first step is as long as the rate."""
    trained(tmp_path, labels)
    before = built(tmp_path, tiny.rows(9)).head.classifier.bias
    options = options_for(tmp_path, tiny.rows(9), "classification") | options
    run = finetune.train(output=tmp_path / "run", max_steps=1, scheduler="constantlr", **options).output
    assert (finetune.Model.load(run).head.classifier.bias - before).abs().max().item() == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize(
    ("task", "family", "more", "is_stock"),
    [
        ("classification", "distilbert", {"class_weights": "balanced"}, True),
        ("classification", "modernbert", {}, False),
        ("classification", "llama", {"lora": True}, True),
        ("tagging", "modernbert", {}, False),
    ],
)
@pytest.mark.usual("distilbert", "tagging")
def test_a_kept_head_resumes_without_its_source_and_exports(task, family, more, is_stock, tmp_path):
    is_tagging = task == "tagging"
    trained(tmp_path, TAGS if is_tagging else LABELS, family, TOKENS if is_tagging else SEQUENCES)
    options = options_for(tmp_path, tagging.sentences(8) if is_tagging else tiny.rows(8), task)
    options |= {"max_steps": 3, "batch_size": 4, "lr": 1e-3} | more
    whole = finetune.train(output=tmp_path / "whole", **options).output
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path / "broken", until="2001-01-01", **options)
    if "lora" not in more:
        shutil.rmtree(tmp_path / "trained")
    resumed = finetune.resume(tmp_path / "broken").output
    assert tiny.metrics(resumed) == tiny.metrics(whole)

    exported = finetune.export(resumed, tmp_path / "out")  # which compares its outputs with the run's
    assert (not list(exported.glob("*.py"))) == is_stock
    again = tiny.built(RunSettings.of(options | {"model": exported}))
    torch.testing.assert_close(tiny.weights(again.head), tiny.weights(finetune.Model.load(whole).head))


@pytest.mark.parametrize("case", ["on-classifier", "on-reranker", "on-answerer"])
def test_a_run_of_the_first_release_goes_on_with_its_head_when_the_source_is_gone(case, tmp_path, monkeypatch):
    expected = unpacked(case, tmp_path, monkeypatch)
    shutil.rmtree("model")
    finetune.resume("run", model=tmp_path / "model")
    assert_ends_as_recorded(expected)


@pytest.mark.parametrize(("cached", "pooling"), [("snapshots", "first"), (".no_exist", None), (None, None)])
def test_offline_the_pooling_is_known_from_the_cache_or_a_warning(cached, pooling, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--embedder", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    if cached:
        (folder := repository / cached / commit / "1_Pooling").mkdir(parents=True)
        (folder / "config.json").write_text('{"pooling_mode_cls_token": true}')
    assert published_pooling("someone/embedder") == pooling
    assert ("--pooling" in caplog.text) == (cached is None)


@pytest.mark.parametrize(("status", "code"), [(404, "EntryNotFound"), (404, ""), (403, "")])
def test_only_a_hub_that_says_so_means_no_pooling_file(status, code, tmp_path, monkeypatch, caplog):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **here))
        assert published_pooling("someone/embedder") is None
    assert ("--pooling" in caplog.text) == (status != 404)
