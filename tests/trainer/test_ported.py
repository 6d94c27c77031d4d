"""What a `transformers.Trainer` script brings works unchanged: its model, rows, collator and compute_metrics."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers
from torch.nn import functional
from torch.testing import assert_close

import finetune

TOKENIZER = tiny.tokenizer()
SPARE = {"text": "as it was read", "id": "row-1", "tokens": ["as", "it"], "meta": {"source": "web"}, "note": None}


class FocalBert(transformers.BertForSequenceClassification):
    def forward(self, input_ids, attention_mask=None, labels=None, importance=None):
        logits = super().forward(input_ids, attention_mask).logits
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return {"loss": (importance * (1 - (-losses).exp()) * losses).mean(), "logits": logits}


def tokenized(targets, count=8):
    rows = []
    for i, row in enumerate(tiny.rows(count, longest=40)):
        encoded = dict(TOKENIZER(row["text"]))
        rows.append(encoded | targets(encoded["input_ids"], i))
    return rows


def classes(ids, i):
    return {"label": i % 3}


def tags(ids, i):
    return {"labels": [-100, *(token % 3 for token in ids[1:-1]), -100]}


def classifier(family="bert", **options):
    return tiny.transformer(family, transformers.AutoModelForSequenceClassification, **{"num_labels": 3} | options)


def with_head(family, name, **options):
    return lambda: tiny.transformer(family, getattr(transformers, f"AutoModelFor{name}"), **options)


def focal():
    torch.manual_seed(0)
    return FocalBert(tiny.config(num_labels=3))


PADDING = transformers.DataCollatorWithPadding(TOKENIZER)
LABEL_PADDING = transformers.DataCollatorForSeq2Seq(TOKENIZER)
SCRIPTS = {
    "sequence": (classifier, classes, PADDING),
    "regression": (lambda: classifier(num_labels=1), lambda ids, i: {"label": i / 8}, PADDING),
    "multi-label": (classifier, lambda ids, i: {"labels": [float(i % 2), 1.0, 0.0]}, PADDING),
    "token": (
        with_head("bert", "TokenClassification", num_labels=3),
        tags,
        transformers.DataCollatorForTokenClassification(TOKENIZER),
    ),
    "question answering": (
        with_head("bert", "QuestionAnswering"),
        lambda ids, i: {"start_positions": 1, "end_positions": len(ids) - 2},
        PADDING,
    ),
    "causal": (with_head("gpt2", "CausalLM"), lambda ids, i: {"labels": ids}, LABEL_PADDING),
    "llama": (with_head("llama", "CausalLM"), lambda ids, i: {"labels": ids}, LABEL_PADDING),
    "t5": (
        with_head("t5", "Seq2SeqLM", decoder_start_token_id=1),
        lambda ids, i: {"labels": ids[: i + 2]},
        LABEL_PADDING,
    ),
    "own loss": (focal, lambda ids, i: {"label": i % 3, "importance": i / 2}, PADDING),
}


def one_sgd_step(model, rows, output, **options):
    options |= {"max_steps": 1, "batch_size": len(rows), "lr": 0.2, "scheduler": "constantlr", "max_grad_norm": 0}
    finetune.Trainer(model, rows, output=output, optimizer=torch.optim.SGD, **options).fit()


def plain_step(model, batch):
    model(**batch)["loss"].backward()
    torch.optim.SGD(model.parameters(), 0.2).step()
    return model.state_dict()


@pytest.mark.parametrize("has_collator", [True, False], ids=["collator", "no collator"])
@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.usual("no collator", "sequence", "causal")
def test_a_step_equals_plain_torch_and_the_model_saves_afterwards(script, has_collator, tmp_path):
    build, targets, collator = SCRIPTS[script]
    model, rows = build(), tokenized(targets)
    expected = plain_step(build(), collator(copy.deepcopy(rows)))
    rows = [row | SPARE | {"spans": [[0, 1]] * (i % 3), "number": i} for i, row in enumerate(rows)]

    one_sgd_step(model, rows, tmp_path / "run", collate_fn=collator if has_collator else None)

    assert_close(model.state_dict(), expected, atol=1e-5, rtol=1e-4)
    model.save_pretrained(tmp_path / "plain")
    assert_close(type(model).from_pretrained(tmp_path / "plain").state_dict(), model.state_dict(), atol=0, rtol=0)
    loaded = finetune.Model.load(tmp_path / "run", [FocalBert]).upstream.transformer
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_causal_model_without_a_pad_token_learns_its_end_token_and_generates(tmp_path):
    tokenizer, model = tiny.tokenizer(decoder=True), with_head("llama", "CausalLM")()
    sequences = tokenizer(["cat dog [SEP]", "red blue green pink grey [SEP]"]).input_ids
    rows = [{"input_ids": ids, "labels": ids} for ids in sequences]
    finetune.Trainer(model, rows, tokenizer=tokenizer, output=tmp_path, epochs=25, lr=0.03).fit()
    for ids in sequences:
        assert model.generate(torch.tensor([ids[:1]]), max_new_tokens=10).tolist() == [ids]


def test_a_decoders_classifier_without_a_pad_token_reads_the_last_real_token(tmp_path):
    model, reference = classifier("gpt2"), classifier("gpt2")
    rows = [{"input_ids": ids, "label": 1} for ids in ([5, 6, 0], [7], [8, 9, 10, 11, 12])]
    losses = [reference(torch.tensor([row["input_ids"]]), labels=torch.tensor([1])).loss.item() for row in rows]
    one_sgd_step(model, rows, tmp_path, tokenizer=tiny.tokenizer(decoder=True))
    assert tiny.metrics(tmp_path)[0]["loss_train"] == pytest.approx(np.mean(losses), rel=1e-5)


def test_labels_take_precedence_over_a_spare_label_column(tmp_path):
    build, targets, collator = SCRIPTS["causal"]
    model, rows = build(), tokenized(targets)
    expected = plain_step(build(), collator(copy.deepcopy(rows)))
    one_sgd_step(model, [row | {"label": 1} for row in rows], tmp_path)
    assert_close(model.state_dict(), expected, atol=1e-5, rtol=1e-4)


def test_spare_columns_do_not_disturb_our_own_head(tmp_path):
    plain, cluttered, rows = tiny.classifier(), tiny.classifier(), tokenized(classes)
    one_sgd_step(plain, rows, tmp_path / "plain")
    rows = [
        row | SPARE | {"spans": [[0, 1]] * (i % 3), "inputs": "a prompt", "layout": 2} for i, row in enumerate(rows)
    ]
    one_sgd_step(cluttered, rows, tmp_path / "cluttered")
    assert_close(cluttered.state_dict(), plain.state_dict())


@pytest.mark.parametrize("collator", [PADDING, None], ids=["collator", "no collator"])
@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_a_tokenized_datasets_table_works_in_each_format(form, collator, tmp_path):
    import datasets

    model, rows = classifier(), tokenized(classes)
    data = datasets.Dataset.from_list([row | SPARE for row in rows]).with_format(form)
    one_sgd_step(model, data, tmp_path, collate_fn=collator)
    assert_close(model.state_dict(), plain_step(classifier(), PADDING(rows)), atol=1e-5, rtol=1e-4)


def test_a_users_collator_gets_the_raw_rows(tmp_path):
    def collate(rows):
        batch = TOKENIZER([row["sentence"] for row in rows], padding=True, return_tensors="pt")
        batch["labels"] = torch.tensor([tiny.LABELS.index(row["topic"]) for row in rows])
        return batch

    model, rows = classifier(), [{"sentence": row["text"], "topic": row["label"]} for row in tiny.rows(6)]
    one_sgd_step(model, rows, tmp_path, collate_fn=collate)
    assert_close(model.state_dict(), plain_step(classifier(), collate(rows)), atol=1e-5, rtol=1e-4)


def test_a_masked_language_model_learns_and_is_scored_on_fixed_masks(tmp_path):
    model, rows = with_head("bert", "MaskedLM")(), tokenized(lambda ids, i: SPARE, 16)
    collator = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.3)
    trainer = finetune.Trainer(model, rows, rows, collate_fn=collator, output=tmp_path, epochs=8, lr=0.02)
    before = trainer.evaluate()["loss"]
    result = trainer.fit()
    assert result.scores["loss"] < 0.85 * before
    assert trainer.evaluate()["loss"] == pytest.approx(result.scores["loss"])


def class_metrics(prediction):
    logits, labels = prediction
    return {"accuracy": (logits.argmax(-1) == labels).mean(), "trend": float(logits[:, 0] @ np.arange(len(labels)))}


def tag_metrics(prediction):
    counted = prediction.label_ids != -100
    return class_metrics((prediction.predictions[counted], prediction.label_ids[counted]))


def span_metrics(prediction):
    (starts, ends), (first, last) = prediction
    rows = np.arange(len(first))
    return {"trend": float((starts[rows, first] - ends[rows, last]) @ rows)}


def regression_metrics(prediction):
    return {"mse": float(((prediction.predictions.squeeze() - prediction.label_ids) ** 2).mean())}


@pytest.mark.parametrize(
    ("script", "compute_metrics"),
    [
        ("sequence", class_metrics),
        ("regression", regression_metrics),
        ("token", tag_metrics),
        ("llama", tag_metrics),  # for GPT-2, transformers divides the loss by the unpredicted first tokens too
        ("question answering", span_metrics),
        ("own loss", class_metrics),
    ],
)
def test_compute_metrics_gives_what_transformers_trainer_gives(script, compute_metrics, tmp_path):
    build, targets, collator = SCRIPTS[script]
    model, rows = build(), tokenized(targets, 11)
    options = {"max_steps": 2, "batch_size": 4, "lr": 0.01}
    trainer = finetune.Trainer(
        model, rows, rows, collate_fn=collator, evaluator=compute_metrics, output=tmp_path / "ours", **options
    )
    found = trainer.fit().scores

    # One batch, since transformers averages the batches' losses by examples, whatever their targets.
    arguments = transformers.TrainingArguments(
        tmp_path / "theirs", per_device_eval_batch_size=11, use_cpu=True, report_to=[], disable_tqdm=True
    )
    expected = transformers.Trainer(model, arguments, collator, compute_metrics=compute_metrics).evaluate(rows)
    # A span's softmax runs over the padding too, so that loss depends on the batches.
    names = found.keys() - {"loss"} if script == "question answering" else found.keys()
    assert names - {"loss"}
    assert {name: found[name] for name in names} == pytest.approx({n: expected[f"eval_{n}"] for n in names}, rel=1e-3)


def test_label_names_are_refused_by_a_head_that_takes_ids(tmp_path):
    with pytest.raises(finetune.FinetuneError, match="label ids"):
        one_sgd_step(classifier(), tiny.rows(3), tmp_path, tokenizer=TOKENIZER)


def test_a_model_without_a_head_is_refused(tmp_path):
    with pytest.raises(finetune.FinetuneError, match="has no head"):
        finetune.Trainer(tiny.transformer(), tokenized(classes), output=tmp_path)
