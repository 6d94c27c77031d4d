"""Transformers models against their own Auto classes, and exports against their runs."""

import json
import shutil

import export_cases
import huggingface_hub
import pytest
import tiny
import torch
import transformers
from every_task import TASKS, sample
from safetensors.torch import load_file, save_file
from task_samples import multiple_choice, qa, tagging

import finetune
from finetune import FinetuneError
from finetune.cli import main

ROWS = tiny.rows(9)
TEXTS = [row["text"] for row in ROWS]
NAMES = ["NUMBER", "ANIMAL", "COLOUR"]
IDS = [NAMES.index(row["label"].upper()) for row in ROWS]


def published(folder, kind, family="bert", labels=None, **options):
    """The folder, and transformers' own model and tokenizer from it."""
    auto = getattr(transformers, f"AutoModelFor{kind}")
    options |= {"id2label": dict(enumerate(labels))} if labels else {}
    folder = tiny.save_pretrained(folder / "published", family, kind=auto, num_hidden_layers=1, **options)
    return (
        folder,
        auto.from_pretrained(folder).requires_grad_(False),
        transformers.AutoTokenizer.from_pretrained(folder),
    )


def logits(model, tokenizer, *columns):
    return torch.cat([model(**tokenizer(*texts, return_tensors="pt")).logits for texts in zip(*columns, strict=True)])


def table(folder, **columns):
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return tiny.write_csv(folder / "data.csv", rows)


def names_file(folder, names):
    (folder / "names.txt").write_text("\n".join(names))
    return folder / "names.txt"


def leaves(value):
    if isinstance(value, dict):
        value = list(value.items())
    return [leaf for each in value for leaf in leaves(each)] if isinstance(value, list | tuple) else [value]


def assert_same(found, expected):
    assert leaves(found) == [pytest.approx(x, 1e-4, 1e-5) if isinstance(x, float) else x for x in leaves(expected)]


@pytest.mark.parametrize("family", ["bert", "distilbert", "gpt2"])
def test_a_classifier_gives_its_own_probabilities(family, tmp_path):
    folder, *theirs = published(tmp_path, "SequenceClassification", family, NAMES)
    predictor = finetune.load(folder)
    for columns in ({"review": TEXTS}, {"premise": TEXTS, "hypothesis": TEXTS[::-1]}):
        records = predictor.predict_file(table(tmp_path, **columns), probabilities=True)
        expected = logits(*theirs, *columns.values()).softmax(1).tolist()
        assert_same([each["probabilities"] for each in records], [dict(zip(NAMES, p, strict=True)) for p in expected])


def test_a_files_labels_are_matched_to_the_models(tmp_path, caplog, capsys):
    folder, *theirs = published(tmp_path, "SequenceClassification", labels=NAMES)
    loss = pytest.approx(torch.nn.functional.cross_entropy(logits(*theirs, TEXTS), torch.tensor(IDS)).item(), 1e-4)
    assert main(["evaluate", str(folder), str(tiny.write_csv(tmp_path / "small.csv", ROWS)), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == loss

    predictor = finetune.load(folder)
    assert predictor.evaluate(table(tmp_path, text=TEXTS, label=IDS))["loss"] == loss
    assert "0: NUMBER, 1: ANIMAL, 2: COLOUR" in caplog.text
    in_own_order = table(tmp_path, text=TEXTS, label=[tiny.LABELS.index(row["label"]) for row in ROWS])
    assert predictor.evaluate(in_own_order, label_names=names_file(tmp_path, tiny.LABELS))["loss"] == loss

    with pytest.raises(FinetuneError, match="is not among the model's 3 labels"):
        predictor.evaluate(table(tmp_path, text=TEXTS, label=[each + 1 for each in IDS]))
    with_another = tiny.write_csv(tmp_path / "more.csv", [*ROWS, {"text": "so so", "label": "plant"}])
    assert predictor.evaluate(with_another, count_unknown_labels=True)["loss"] == loss


def test_labels_without_names(tmp_path):
    folder, *theirs = published(tmp_path, "SequenceClassification", num_labels=3)
    expected, predictor = logits(*theirs, TEXTS), finetune.load(folder)
    loss = pytest.approx(torch.nn.functional.cross_entropy(expected, torch.tensor(IDS)).item(), 1e-4)
    ids, names = table(tmp_path, text=TEXTS, label=IDS), names_file(tmp_path, NAMES)
    assert predictor.evaluate(ids)["loss"] == loss
    assert predictor.predict(TEXTS)[0]["label"] == f"LABEL_{expected[0].argmax()}"
    for path in (ids, tiny.write_csv(tmp_path / "named.csv", ROWS)):
        assert predictor.evaluate(path, label_names=names)["loss"] == loss
    records = predictor.predict_file(ids, label_names=names)
    assert [each["label"] for each in records] == [NAMES[each] for each in expected.argmax(1)]
    with pytest.raises(FinetuneError, match="2 lines for the model's 3 labels"):
        predictor.evaluate(ids, label_names=names_file(tmp_path, NAMES[:2]))


def test_multilabel(tmp_path):
    folder, *theirs = published(
        tmp_path, "SequenceClassification", labels=NAMES, problem_type="multi_label_classification"
    )
    expected, predictor = logits(*theirs, TEXTS), finetune.load(folder)
    flags = torch.eye(3)[IDS].index_fill(1, torch.tensor(0), 1)
    loss = pytest.approx(torch.nn.functional.binary_cross_entropy_with_logits(expected, flags).item(), 1e-4)
    for columns in (
        {"labels": [f"number;{row['label']}" for row in ROWS]},
        {"labels": flags.int().tolist()},
        dict(zip(NAMES, flags.T.int().tolist(), strict=True)),
    ):
        assert predictor.evaluate(table(tmp_path, text=TEXTS, **columns))["loss"] == loss
    chosen = [{name for name, logit in zip(NAMES, row, strict=True) if logit >= 0} for row in expected]
    assert [set(each["labels"]) for each in predictor.predict(TEXTS)] == chosen


def test_regression(tmp_path):
    folder, *theirs = published(tmp_path, "SequenceClassification", "roberta", num_labels=1)
    expected, path = logits(*theirs, TEXTS)[:, 0], table(tmp_path, text=TEXTS, score=IDS)
    assert_same(finetune.load(folder).predict_file(path), [{"value": each} for each in expected.tolist()])
    assert_same(finetune.load(folder).evaluate(path)["mae"], (expected - torch.tensor(IDS)).abs().mean().item())


@pytest.mark.parametrize("tags", [["I-animal", "O", "B-colour", "B-animal", "I-colour"], ["O", "I-ANIMAL", "I-COLOUR"]])
def test_a_tagger_gives_each_word_its_likeliest_tag(tags, tmp_path):
    folder, model, tokenizer = published(tmp_path, "TokenClassification", labels=tags)
    rows, predictor = tagging.sentences(8), finetune.load(folder)
    best = [logits(model, tokenizer, [" ".join(row["words"])])[0, 1:-1].argmax(1).tolist() for row in rows]
    expected = [[tags[each] for each in ids] for ids in best]
    assert [
        each["tags"] for each in predictor.predict_file(tagging.write_conll(tmp_path / "a.conll", rows))
    ] == expected
    for written in (expected, best, [[tag.swapcase() for tag in each] for each in expected]):
        answers = [row | {"tags": each} for row, each in zip(rows, written, strict=True)]
        assert predictor.evaluate(tagging.write_conll(tmp_path / "b.conll", answers))["f1"] == 1


def test_a_tagger_without_names(tmp_path):
    folder, model, tokenizer = published(tmp_path, "TokenClassification", num_labels=5)
    rows, predictor = tagging.sentences(4), finetune.load(folder)
    for row in rows:
        row["tags"] = logits(model, tokenizer, [" ".join(row["words"])])[0, 1:-1].argmax(1).tolist()
    path = multiple_choice.write_lines(tmp_path / "ids.jsonl", rows)
    assert predictor.evaluate(path)["accuracy"] == 1
    assert predictor.evaluate(path, label_names=names_file(tmp_path, export_cases.TAGS))["f1"] == 1


def test_question_answering(tmp_path):
    folder, model, tokenizer = published(tmp_path, "QuestionAnswering")
    rows, expected = qa.rows(4, longest=12, unanswerable=False), []
    for row in rows:
        output, words = model(**tokenizer(row["question"], row["context"], return_tensors="pt")), row["context"].split()
        starts, ends = (each[0, -1 - len(words) : -1] for each in (output.start_logits, output.end_logits))
        spans = [(starts[i] + ends[j], words[i : j + 1]) for i in range(len(words)) for j in range(i, len(words))]
        expected.append(" ".join(max(spans)[1]))
    path, predictor = multiple_choice.write_lines(tmp_path / "qa.jsonl", rows), finetune.load(folder)
    assert [each["answer"] for each in predictor.predict_file(path)] == expected
    assert "f1" in predictor.evaluate(path)
    predictor.model.head.abstains = True
    predictor.model.head.no_answer_threshold.fill_(99)
    assert not any(each["answer"] for each in predictor.predict_file(path))


def test_multiple_choice(tmp_path):
    folder, model, tokenizer = published(tmp_path, "MultipleChoice")
    rows, losses = multiple_choice.questions(6)[::2], []
    for row in rows:
        pairs = tokenizer([row["question"]] * len(row["choices"]), row["choices"], padding=True, return_tensors="pt")
        losses.append(
            model(**{key: each[None] for key, each in pairs.items()}, labels=torch.tensor([row["label"]])).loss
        )
    scores = finetune.load(folder).evaluate(multiple_choice.write_lines(tmp_path / "quiz.jsonl", rows))
    assert_same(scores["loss"], torch.stack(losses).mean().item())


@pytest.mark.parametrize(("kind", "family"), [("CausalLM", "gpt2"), ("Seq2SeqLM", "t5")])
def test_a_model_that_writes(kind, family, tmp_path):
    start = {"decoder_start_token_id": 1, "num_decoder_layers": 1} if family == "t5" else {}
    folder, model, tokenizer = published(tmp_path, kind, family, **start)
    model.generation_config.update(max_new_tokens=4, num_beams=2 if start else 1)
    model.generation_config.save_pretrained(folder)
    ids, predictor = tokenizer(TEXTS[0], return_tensors="pt").input_ids, finetune.load(folder)
    expected = tokenizer.decode(model.generate(ids)[0, 1 if start else ids.shape[1] :], skip_special_tokens=True)
    assert predictor.predict(TEXTS[:1])[0]["text"].strip() == expected
    target = torch.tensor([tokenizer("red fox").input_ids + ([] if start else [tokenizer.eos_token_id])])
    inputs = (ids, target) if start else (torch.cat([ids, target], 1), torch.cat([ids * 0 - 100, target], 1))
    scores = predictor.evaluate(table(tmp_path, prompt=TEXTS[:1], completion=["red fox"]))
    assert_same(scores["loss"], model(inputs[0], labels=inputs[1]).loss.item())


def test_a_masked_language_model(tmp_path):
    folder, *theirs = published(tmp_path, "MaskedLM")
    best = logits(*theirs, ["the [MASK] fox"])[0, 2].softmax(0)[5:].max(0)
    [mask] = finetune.load(folder).predict(["the [MASK] fox"])[0]["masks"]
    assert_same([mask["token"], mask["score"]], [tiny.VOCABULARY[5 + best.indices], best.values.item()])
    assert "perplexity" in finetune.load(folder).evaluate(table(tmp_path, text=TEXTS))


@pytest.mark.parametrize(
    ("family", "claimed", "message"),
    [
        ("bert", "BertModel", "has no trained head.*finetune train --model"),
        ("gpt2", "GPT2Model", "has no trained head"),
        ("bert", "BertForMaskedLM", "has no trained head"),
        ("bert", "BertForSequenceClassification", "lacks the weight classifier.*finetune train --model"),
    ],
)
def test_no_head_is_made_up(family, claimed, message, tmp_path):
    config = tiny.save_pretrained(tmp_path, family) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [claimed]}))
    with pytest.raises(FinetuneError, match=message):
        finetune.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "t5", "decoder_start_token_id": 1}, "reads the decoder.*Run it with transformers"),
        ({"problem_type": "regression"}, "has 2 outputs"),
        ({"labels": ["a", "a"]}, "each once"),
    ],
)
def test_a_head_unlike_ours_is_refused(options, message, tmp_path):
    with pytest.raises(FinetuneError, match=message):
        finetune.load(published(tmp_path, "SequenceClassification", **options)[0])


@pytest.mark.parametrize("name", ["tikets", "runs/tikets", "rnus/tickets", "./runs/a/b"])
def test_a_mistyped_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(FinetuneError, match=r"^There is no folder"):
        finetune.load(name)


def test_names_on_the_hub(tmp_path, monkeypatch):
    folder = published(tmp_path, "SequenceClassification")[0]
    export_cases.joined(export_cases.body(), export_cases.classifier()).save(tmp_path / "saved")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, source in (("theirs", folder), ("ours", finetune.export(tmp_path / "saved", tmp_path / "out"))):
        cached = shutil.copytree(source, tmp_path / f"hub/models--me--{name}/snapshots/{'0' * 40}").parents[1]
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0" * 40)
        assert finetune.load(f"me/{name}").predict(TEXTS) == finetune.load(source).predict(TEXTS)


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.usual("multilabel", "tagging", "similarity", "ranking", "causal-lm")
def test_an_export_is_its_run(task, tmp_path):
    options = sample(task, tmp_path) | {"max_steps": 1, "dev": None, "dev_fraction": 0, "recipe": "plain"}
    options |= {"tagging": {"window_overlap": 5}, "classification": {"windows": True, "max_length": 8}}.get(task, {})
    run = finetune.train(output=tmp_path / "run", **options).output
    ours, exported = finetune.load(run), finetune.load(finetune.export(run, tmp_path / "out"))
    if task == "preference":  # an export does not name the folder of its starting model
        exported.model.metadata["reference"]["name"] = options["model"]
    assert exported.model.metadata == ours.model.metadata
    assert_same(exported.predict_file(options["train"]), ours.predict_file(options["train"]))
    assert_same(exported.evaluate(options["train"]), ours.evaluate(options["train"]))
    assert str(tmp_path) not in (tmp_path / "out/finetune_settings.json").read_text()


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return export_cases.cases(tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", ["mean, merged", "windows", "apart", "stock decoder", "byte tagger", "decoder qa"])
def test_an_export_with_and_without_its_settings(name, cases, tmp_path, caplog):
    model, inputs = cases[name].model, [each if each[1:] else each[0] for each in cases[name].inputs]
    model.metadata["mine"] = {"any": [1.5]}
    model.save(tmp_path / "saved")
    folder, expected = finetune.export(tmp_path / "saved", tmp_path / "out"), finetune.Predictor(model).predict(inputs)
    for path in folder.glob("*.py"):
        path.write_text("raise SystemExit")
    weights = load_file(folder / "model.safetensors")
    of_head = [key for key in weights if key.startswith(("output.", "score.", "classifier.", "qa_outputs."))]
    assert of_head
    save_file(weights | {key: weights[key] * 3 for key in of_head}, folder / "model.safetensors")
    predictor = finetune.load(folder)
    assert predictor.model.metadata == model.metadata
    assert_same(predictor.predict(inputs), expected)

    (folder / "finetune_settings.json").unlink()
    assert_same(finetune.load(folder).predict(inputs), expected)
    assert "export the run again" in caplog.text


def test_an_export_of_a_chat_model_keeps_its_end_tokens(cases, tmp_path):
    model = export_cases.joined(
        export_cases.body("llama", cases["chat"].model.upstream.tokenizer, 40, transformers.AutoModelForCausalLM)
    )
    model.save(tmp_path / "saved")
    exported = finetune.load(finetune.export(tmp_path / "saved", tmp_path / "out"))
    assert exported.model.upstream.transformer.generation_config.eos_token_id == tiny.VOCABULARY.index("[SEP]")
    assert_same(exported.predict(TEXTS), finetune.Predictor(model).predict(TEXTS))


def test_an_adapter_is_refused(cases, tmp_path):
    cases["mean, adapter"].model.save(tmp_path / "saved")
    with pytest.raises(FinetuneError, match="without --adapter"):
        finetune.load(finetune.export(tmp_path / "saved", tmp_path / "out", adapter=True))
