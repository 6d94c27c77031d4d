"""Encoders that run from their own parts, against transformers' code for them."""

import copy
import pickle

import pytest
import tiny
import torch
import transformers
from families import PACKED
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import finetune
from finetune.model.collation import collate_padded
from finetune.model.fast.encoder_families import FAMILIES
from finetune.model.upstream import fast_layers, paths_of

V3 = {"position_buckets": 16, "share_att_key": True, "norm_rel_ebd": "layer_norm", "position_biased_input": False}
CASES = [(family, {}) for family in FAMILIES] + [("deberta-v2", V3), ("electra", {"embedding_size": 8})]


def rows(lengths):
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(5, 25, (each,), generator=generator), "labels": each % 2} for each in lengths]


def classifier(family, **options):
    options = PACKED.get(family, {}) | options | ({"pooler_hidden_size": tiny.HIDDEN} if "deberta" in family else {})
    return tiny.transformer(family, transformers.AutoModelForSequenceClassification, **options)


def results(model, loss):
    loss.backward()
    return loss, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def our_loss(stock, data):
    upstream = finetune.Upstream(stock, tiny.tokenizer())
    upstream.choose_path()
    return upstream(paths_of(upstream).prepare(upstream.collate(data), 64, loss_only=True))["loss"], upstream


@pytest.mark.parametrize("lengths", [(3, 60, 5, 57, 4), (7, 3), (6, 6)], ids=str)
@pytest.mark.parametrize(("family", "options"), CASES)
def test_a_classifier_has_transformers_loss_and_gradients(family, options, lengths):
    stock = classifier(family, **options).eval()
    reference = copy.deepcopy(stock)
    loss, upstream = our_loss(stock, rows(lengths))
    assert paths_of(upstream)._lean is not None and paths_of(upstream)._split_head is not None
    expected = results(reference, reference(**collate_padded(rows(lengths), 1)).loss)
    assert_close(results(stock, loss), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("change", [None, "hook", "lora", "no bias"])
@pytest.mark.parametrize(("family", "options"), CASES)
def test_predicting_by_the_first_token_gives_transformers_logits(family, options, change):
    stock, data = classifier(family, **options).eval(), rows((3, 60, 1, 57, 4, 60, 60))
    upstream = finetune.Upstream(stock, tiny.tokenizer())
    if change == "lora":
        upstream.add_lora(2).eval()
    upstream.choose_path()
    with torch.no_grad():
        for name, weight in stock.named_parameters():
            if name.endswith(("bias", "lora_B.default.weight")):  # which start at zero
                weight.normal_(std=0.3)
        lean = paths_of(upstream)._lean
        _, key, value = lean._family.parts_of(lean._layers[-1]).projections
        if change == "hook":
            key.register_forward_hook(lambda *call: call[2] * 3)
        if change == "no bias":
            value.bias = None
        found = upstream(paths_of(upstream).prepare(upstream.collate(data), 64, loss_only=False))["logits"]
        assert_close(found, stock(**collate_padded(data, 1)).logits, rtol=1e-4, atol=1e-5)


def test_predicting_by_the_first_token_makes_no_keys_in_the_last_layer():
    model, operations = tiny.classifier(pooling="first").eval(), []
    model.upstream.choose_path()
    for trains in (True, False):
        with torch.set_grad_enabled(trains), FlopCounterMode(display=False) as counter:
            model(model.upstream.collate(rows((40, 40))))
        operations.append(counter.get_flop_counts()["Global"][torch.ops.aten.addmm])
    assert operations[0] - operations[1] == 2 * tiny.HIDDEN**2 * (3 * 80 - 2)


def test_first_token_pooling_spares_work_and_keeps_the_dropout_masks():
    found = []
    for is_watched in (False, True):
        model, seen = tiny.classifier(dropout=0.3, pooling="first").train(), []
        model.upstream.choose_path()
        if is_watched:
            model.upstream.register_forward_hook(lambda *call, seen=seen: seen.append(call[2]["token_embeddings"]))
        features = model.upstream.collate(rows((9, 30, 12)))
        torch.manual_seed(0)
        with FlopCounterMode(display=False) as counter:
            loss = model(features)[0]
        found.append((results(model, loss), counter.get_total_flops()))
    assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-6)
    assert found[0][1] < 0.85 * found[1][1]
    assert seen[0].any(-1).all()


class Residual(torch.nn.Module):
    """As an adapter does, it starts by changing nothing."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.gain = inner, torch.nn.Parameter(torch.zeros(()))
        self.dense, self.dropout, self.LayerNorm = inner.dense, inner.dropout, inner.LayerNorm

    def forward(self, *inputs):
        return self.inner(*inputs) + self.gain * inputs[1]


@pytest.mark.parametrize("family", ["bert", "mpnet"])
@pytest.mark.parametrize("change", ["hook", "module", "forward"])
@pytest.mark.parametrize("is_late", [False, True])
def test_nothing_that_a_script_adds_is_skipped(family, change, is_late):
    model, gain = tiny.classifier(family), torch.zeros((), requires_grad=True)
    if is_late:
        model.upstream.choose_path()
    layer = model.upstream.transformer.encoder.layer[0]
    if change == "hook":
        layer.output.register_forward_hook(lambda _, inputs, output: output + gain * inputs[1])
    elif change == "forward":
        layer.output.forward = lambda *inputs, own=layer.output.forward: own(*inputs) + gain * inputs[1]
    else:
        layer.output = Residual(layer.output)
        gain = layer.output.gain
    model(model.upstream.collate(rows((9, 4))))[0].backward()
    assert gain.grad.item() != 0


def test_a_classifier_of_a_scripts_own_gets_every_token():
    class Mean(torch.nn.Linear):
        def forward(self, states):
            return super().forward(states.mean(1))

    stock = classifier("roberta").eval()
    stock.classifier = Mean(tiny.HIDDEN, 2)
    torch.nn.init.zeros_(stock.classifier.weight)  # so that no probe could tell
    reference = copy.deepcopy(stock)
    expected = results(reference, reference(**collate_padded(rows((7, 7)), 1)).loss)
    assert_close(results(stock, our_loss(stock, rows((7, 7)))[0]), expected, rtol=1e-3, atol=1e-6)


def test_a_copy_made_meanwhile_runs_on_its_own_weights_and_the_layers_come_back():
    model, ids = tiny.classifier().eval(), torch.tensor([[5, 6, 7]])
    model.upstream.choose_path()
    body = model.upstream.transformer
    expected = body(ids)[0]
    with fast_layers(model):
        copies = copy.deepcopy(body), pickle.loads(pickle.dumps(body))
    assert "forward" not in vars(body.encoder.layer[0])
    torch.nn.init.zeros_(body.encoder.layer[0].output.dense.weight)
    for each in copies:
        assert_close(each(ids)[0], expected)
