"""sentence-transformers' models are taken whole. That library is the reference."""

import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import finetune
from finetune.cli import main
from finetune.errors import FinetuneError
from finetune.settings.options import RunSettings
from finetune.tasks.similarity import model as similarity

H = tiny.HIDDEN
TEXTS = ["cat", "the Red fox and one OWL", " ".join(["dog two red"] * 9)]
PAIRS = [{"query": f"{a} {b}", "positive": f"the {b} {a}"} for a in ("cat", "dog", "fox") for b in ("red", "one")]
PROMPTS = {"query": "one two ", "document": "three ", "topic": "the "}
EVERY_MODE = ("weightedmean", "cls", "max", "mean", "lasttoken", "mean_sqrt_len_tokens")


def embedder(folder, *after, family="bert", reading=None, **options):
    base = tiny.save_pretrained(folder.with_name(f"{folder.name}-base"), family)
    torch.manual_seed(1)
    transformer = modules.Transformer(str(base))
    transformer.tokenizer.pad_token = "[PAD]"
    model = SentenceTransformer(modules=[transformer, *after], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    edit(folder / "sentence_bert_config.json", **reading or {})
    return folder


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    layers = [
        modules.Dense(6 * H, 12, use_residual=True),
        modules.Normalize(),
        modules.Dropout(0.1),
        modules.Dense(12, 8, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(8),
    ]
    pooling = modules.Pooling(H, EVERY_MODE, include_prompt=False)
    reading = {"max_seq_length": 16, "do_lower_case": True}
    return embedder(tmp_path_factory.mktemp("st") / "whole", pooling, *layers, reading=reading, prompts=PROMPTS)


def ours(predictor, role=None):
    return np.array([each["embedding"] for each in predictor.predict(TEXTS, embed_as=role)])


def assert_same(predictor, folder):
    theirs = SentenceTransformer(str(folder), device="cpu")
    for role, encode in {None: theirs.encode, "query": theirs.encode_query, "document": theirs.encode_document}.items():
        np.testing.assert_allclose(ours(predictor, role), encode(TEXTS), atol=1e-5)
    cosine = theirs.similarity(theirs.encode_query(TEXTS[0]), theirs.encode_document(TEXTS[1]))
    assert predictor.predict([TEXTS[:2]])[0]["similarity"] == pytest.approx(float(cosine), abs=1e-5)


def built(folder, tmp_path, **options):
    train = tiny.write_csv(tmp_path / "pairs.csv", PAIRS)
    return tiny.built(RunSettings.of({"model": folder, "train": train, "output": tmp_path / "run"} | options)).eval()


def test_every_kind_of_module_is_taken_before_training(whole, tmp_path):
    assert_same(finetune.load(whole), whole)
    assert_same(finetune.Predictor(built(whole, tmp_path)), whole)


@pytest.mark.parametrize(
    ("family", "mode"), [("bert", "cls"), ("bert", "mean_sqrt_len_tokens"), ("llama", "weightedmean")]
)
def test_one_pooling_and_a_default_prompt(family, mode, tmp_path):
    options = {"family": family, "prompts": PROMPTS, "default_prompt_name": "topic"}
    folder = embedder(tmp_path / "st", modules.Pooling(H, mode), *[modules.Normalize()] * (mode == "cls"), **options)
    assert_same(finetune.load(folder), folder)


def test_the_older_files_are_read(tmp_path):
    folder = embedder(tmp_path / "st", modules.Pooling(H), dense := modules.Dense(2 * H, 4))
    flags = {"word_embedding_dimension": H, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(dense.state_dict(), folder / "2_Dense/pytorch_model.bin")
    assert_same(finetune.load(folder), folder)


def test_all_of_it_is_trained_saved_exported_and_trained_on(whole, tmp_path, monkeypatch):
    run, train = tmp_path / "run", tiny.write_csv(tmp_path / "pairs.csv", PAIRS)
    finetune.train(model=whole, train=train, output=run, dev_fraction=0, epochs=2, lr=1e-2)
    trained, start = finetune.load(run), finetune.load(whole)
    assert not torch.equal(trained.model.head.layers[3].linear.weight, start.model.head.layers[3].linear.weight)
    exported = finetune.export(run, tmp_path / "export")
    assert_same(trained, exported)
    assert SentenceTransformer(str(exported), device="cpu").prompts == PROMPTS
    assert_same(finetune.load(finetune.export(run, tmp_path / "onnx", format="onnx")), exported)
    for earlier in (run, exported):
        assert_same(finetune.Predictor(built(earlier, tmp_path, output=tmp_path / "next")), exported)
    monkeypatch.setattr(similarity, "_has_sentence_transformers", lambda: False)
    finetune.export(run, tmp_path / "checked by its files")


def test_prefixes_serve_a_model_that_names_none(tmp_path, capsys, caplog):
    folder = embedder(tmp_path / "st", modules.Pooling(H), modules.Normalize())
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, prompt="one ")
    predictor = finetune.Predictor(built(folder, tmp_path, query_prefix="one ", document_prefix="two "))
    np.testing.assert_allclose(ours(predictor, "query"), expected, atol=1e-5)
    assert "--embed-as" not in caplog.text
    assert not np.allclose(ours(predictor), expected, atol=1e-3) and "--embed-as" in caplog.text
    with pytest.raises(FinetuneError, match="single texts"):
        predictor.predict([TEXTS[:2]], embed_as="query")

    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    capsys.readouterr()
    options = ["--document-prefix", "one ", "--embed-as", "document"]
    assert main(["predict", str(folder), str(tmp_path / "texts.txt"), *options]) == 0
    printed = [json.loads(line)["embedding"] for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(printed, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("modules.json", "dropout.Dropout", "lstm.LSTM", "module 4, a LSTM"),
        ("modules.json", "sentence_transformers.base.modules.dense", "theirs", "module 2, a theirs.Dense"),
        ("2_Dense/config.json", "torch.nn.modules.activation", "theirs", "activation theirs.Tanh"),
        ("1_Pooling/config.json", "lasttoken", "median", "pooling 'median'"),
        ("1_Pooling/config.json", "{", "", "damaged"),
        ("sentence_bert_config.json", '"text"', '"message"', "chat template"),
        ("config_sentence_transformers.json", '"prompts"', '"truncate_dim": 4, "prompts"', "truncate_dim to 4"),
    ],
)
def test_what_cannot_be_taken_is_named(whole, tmp_path, file, old, new, message):
    folder = shutil.copytree(whole, tmp_path / "st")
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(FinetuneError, match=message):
        built(folder, tmp_path)
    assert not built(folder, tmp_path, fresh_head=True).head.layers


def test_other_tasks_take_the_transformer_alone(whole, tmp_path):
    train = tiny.write_csv(tmp_path / "labels.csv", tiny.rows(12))
    assert built(whole, tmp_path, train=train).upstream.max_length > 16


def test_a_run_goes_on_with_the_embedder_that_it_began_with(tmp_path):
    """As one of an earlier release does, which took less of the same folder."""
    folder = embedder(tmp_path / "st", modules.Pooling(H), modules.Dense(H, 4), reading={"max_seq_length": 16})
    (listing := folder / "modules.json").rename(tmp_path / "aside")
    train = tiny.write_csv(tmp_path / "pairs.csv", PAIRS)
    finetune.train(model=folder, train=train, output=tmp_path / "run", dev_fraction=0, epochs=1, lora=True)
    (tmp_path / "aside").rename(listing)
    assert finetune.resume(tmp_path / "run", epochs=2).steps == 2
    model = finetune.load(tmp_path / "run").model
    assert not model.head.layers and model.head.normalize and model.upstream.max_length > 16


def test_folds_that_an_earlier_release_began_go_on_by_its_rules(whole, tmp_path, monkeypatch):
    def pause(*_):
        raise finetune.Paused("Paused.")

    run, train = tmp_path / "run", tiny.write_csv(tmp_path / "pairs.csv", PAIRS)
    with monkeypatch.context() as patch:
        patch.setattr("finetune.runs.folds._train_folds", pause)
        with pytest.raises(finetune.Paused):
            finetune.train(model=whole, train=train, output=run, folds=2, epochs=1)
        command = json.loads((run / "run.json").read_text())["command"]
        edit(run / "run.json", command={name: each for name, each in command.items() if name != "mine_negatives"})
        with pytest.raises(finetune.Paused):
            finetune.resume(run)
    assert "mrr_ci95_low" in finetune.resume(run).scores
    model = finetune.load(run).model
    assert not model.head.layers and "contrast_version" not in model.metadata
