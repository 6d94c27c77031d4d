"""However a step's examples are split, its update is that of one plain batch."""

import copy

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import finetune
from heads.pooled import BODIES
from heads.pooling import POOLING_MODES

LENGTHS = [2, 60, 5, 3, 41, 9, 4, 17]
CLASSES = [0, 0, 0, 1, 2, 2, 0, 1]
PLAIN_SGD = {"scheduler": "constantlr", "max_grad_norm": 0, "shuffle": False, "optimizer": torch.optim.SGD}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(tiny.HIDDEN, 3)

    def count_targets(self, features):
        return int((features["labels"] != -100).sum())

    def forward(self, features):
        logits = self.linear(features["token_embeddings"])
        return functional.cross_entropy(logits.transpose(1, 2), features["labels"]), logits


class TokenPenalty(nn.Linear):
    def count_targets(self, features):
        return int(features["attention_mask"].sum())

    def forward(self, features):
        return super().forward(features["token_embeddings"])[features["attention_mask"].bool()].square().mean(), None


def examples(targets):
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length, label in zip(LENGTHS, CLASSES, strict=True):
        ids = torch.randint(5, len(tiny.VOCABULARY), (length,), generator=generator)
        tags = torch.where(ids % 4 == 0, -100, ids % 3) if length != 3 else torch.full_like(ids, -100)
        labels = {"class": torch.tensor(label), "tags": tags, "tokens": ids}[targets]
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    return rows


def one_batch(rows):
    def padded(name, fill):
        values = [torch.tensor(row[name]) for row in rows]
        return pad_sequence(values, True, fill) if values[0].dim() else torch.stack(values)

    ids = padded("input_ids", 1)
    return {"input_ids": ids, "attention_mask": (ids != 1).long(), "labels": padded("labels", -100)}


def plain_loss(model, batch):
    if isinstance(model, transformers.PreTrainedModel):
        return model(**batch).loss
    states = model.upstream.transformer(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    return model.head(batch | {"token_embeddings": states})[0]


def assert_every_split_gives_the_plain_update(model, rows, folder):
    reference = copy.deepcopy(model)
    loss = plain_loss(reference, one_batch(rows))
    loss.backward()
    torch.optim.SGD(reference.parameters(), 0.5).step()
    for size in (1, 4, 8):
        trained, output = copy.deepcopy(model), folder / str(size)
        options = {"batch_size": size, "accumulation_steps": 8 // size, "max_steps": 1, "lr": 0.5}
        finetune.Trainer(trained, rows, output=output, **options, **PLAIN_SGD).fit()
        assert_close(trained.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)
        assert tiny.metrics(output)[0]["loss_train"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"body": body} for body in BODIES]
    + [{"pooling": mode} for mode in POOLING_MODES[1:]]
    + [{"class_weights": [0.2, 1, 7]}, {"class_weights": [0.2, 1, 7], "label_smoothing": 0.2}],
    ids=str,
)
@pytest.mark.usual("lstm", "cnn", "attention", "class_weights")
def test_classification_heads(options, tmp_path):
    assert_every_split_gives_the_plain_update(tiny.classifier(**options), examples("class"), tmp_path)


def test_a_users_head_with_token_targets(tmp_path):
    assert_every_split_gives_the_plain_update(finetune.Model(tiny.upstream(), Tagger()), examples("tags"), tmp_path)


def test_a_users_head_counts_targets_in_the_padded_batch_that_it_will_see(tmp_path):
    model = finetune.Model(tiny.upstream(), TokenPenalty(tiny.HIDDEN, 1))
    assert_every_split_gives_the_plain_update(model, examples("class"), tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "targets"),
    [
        ("bert", transformers.AutoModelForSequenceClassification, "class"),
        ("bert", transformers.AutoModelForTokenClassification, "tags"),
        ("bert", transformers.AutoModelForMaskedLM, "tags"),
        ("gpt2", transformers.AutoModelForCausalLM, "tokens"),
        ("llama", transformers.AutoModelForCausalLM, "tokens"),
    ],
)
def test_transformers_own_heads(family, kind, targets, tmp_path):
    assert_every_split_gives_the_plain_update(tiny.transformer(family, kind, num_labels=3), examples(targets), tmp_path)


def test_the_short_last_window_counts_in_full(tmp_path):
    options = {"batch_size": 2, "accumulation_steps": 2, "epochs": 1, "lr": 0, "shuffle": False}
    finetune.Trainer(tiny.classifier(), tiny.rows(2) * 5, output=tmp_path, **options).fit()
    records = tiny.metrics(tmp_path)
    for name in ("loss_train", "grad_norm"):
        assert [record[name] for record in records] == pytest.approx([records[0][name]] * 3, rel=1e-5)
