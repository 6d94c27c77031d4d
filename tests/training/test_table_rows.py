"""Updating only the token rows in use gives what plain AdamW gives on the whole table."""

import copy
import random
from functools import partial

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import finetune
from finetune.model.collation import collate_padded

TOKENS, STEPS, BATCH = 5000, 50, 4
OPTIONS = {"batch_size": BATCH, "max_steps": STEPS, "shuffle": False, "scheduler": "constantlr"}


def model(**options):
    return tiny.transformer("bert", transformers.AutoModelForSequenceClassification, vocab_size=TOKENS, **options)


def rows(most_ids=600):
    """New tokens keep turning up, and most are not seen again."""
    draw = random.Random(0)
    ids = (draw.choices(range(5, most_ids), k=draw.randint(2, 14)) for _ in range(STEPS * BATCH))
    return [{"input_ids": each, "labels": each[0] % 2} for each in ids]


def plain_loop(reference, optimizer, data):
    for start in range(0, len(data), BATCH):
        reference.train()(**collate_padded(data[start : start + BATCH], 1)).loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def updated_rows(monkeypatch):
    """How many rows the largest matrix had in each call of the fused kernels."""
    counts = []

    def counting(kernel, weights, *args, **options):
        counts.append(max(map(len, weights)))
        return kernel(weights, *args, **options)

    for name in ("_fused_adamw_", "_fused_adam_"):
        monkeypatch.setattr(torch, name, partial(counting, getattr(torch, name)))
    return counts


@pytest.mark.parametrize(
    ("kind", "options", "most_ids", "ends_by_rows"),
    [
        (torch.optim.AdamW, {"weight_decay": 0.5}, 600, True),
        (torch.optim.AdamW, {"weight_decay": 0.5}, TOKENS, False),  # it goes over to the whole table on the way
        (torch.optim.AdamW, {"amsgrad": True}, 600, False),
        (torch.optim.Adam, {"weight_decay": 0.01}, 600, False),  # whose decay is a gradient for every row
    ],
)
def test_every_row_and_moment_equals_plain_torchs(kind, options, most_ids, ends_by_rows, updated_rows, tmp_path):
    ours, options = model(), options | {"lr": 1e-3, "eps": 1e-4}
    reference, start = copy.deepcopy(ours), ours.get_input_embeddings().weight.detach().clone()
    optimizer, plain = kind(ours.parameters(), fused=True, **options), kind(reference.parameters(), **options)
    finetune.Trainer(ours, rows(most_ids), output=tmp_path, optimizer=optimizer, **OPTIONS).fit()
    plain_loop(reference, plain, rows(most_ids))

    assert (updated_rows[-1] < TOKENS) == ends_by_rows
    torch.testing.assert_close(tiny.weights(ours), tiny.weights(reference), rtol=0, atol=2e-5)
    table, plain_table = (each.get_input_embeddings().weight for each in (ours, reference))
    torch.testing.assert_close(optimizer.state[table], plain.state[plain_table], rtol=1e-2, atol=1e-6)
    assert not torch.equal(table[3], start[3])  # a token that never came has decayed


class PauseAt(finetune.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step:
            run.request_pause()


def test_resuming_is_bit_identical_from_a_checkpoint_without_the_unused_moments(updated_rows, tmp_path):
    whole, resumed = (model(dropout=0.1, hidden_size=18) for _ in range(2))  # rows that fill no whole vectors
    options = OPTIONS | {"max_steps": 16, "lr": 0.01}
    finetune.Trainer(whole, rows(), output=tmp_path / "whole", **options).fit()
    with pytest.raises(finetune.Paused):
        paused = model(dropout=0.1, hidden_size=18)
        finetune.Trainer(paused, rows(), output=tmp_path / "run", callbacks=[PauseAt(7)], **options).fit()
    [state] = (tmp_path / "run").glob("checkpoints/*/state.safetensors")
    assert max(len(each) for each in load_file(state).values() if each.dim()) < 600
    finetune.Trainer(resumed, rows(), output=tmp_path / "run", resume=True, **options).fit()
    assert max(updated_rows) < TOKENS
    torch.testing.assert_close(tiny.weights(resumed), tiny.weights(whole), rtol=0, atol=0)


def test_a_skipped_step_decays_no_row(tmp_path):
    ours = model()
    before = tiny.weights(ours)
    options = OPTIONS | {"max_steps": 2, "skip_grad_norm": 1e-9, "lr": 0.1}
    assert finetune.Trainer(ours, rows(), output=tmp_path, **options).fit().skipped_steps == 2
    torch.testing.assert_close(tiny.weights(ours), before, rtol=0, atol=0)
