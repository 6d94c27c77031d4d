"""What saves time or memory in a step leaves its update as the model's own code computes it."""

import copy
import random

import every_task
import pytest
import tiny
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import finetune
from finetune.data.windows import deal_by_tokens
from finetune.model.collation import collate_padded
from finetune.model.fast import chunked_loss
from finetune.model.recomputing import recomputes
from finetune.model.upstream import paths_of
from finetune.runtime import precision

KINDS = {
    "causal": (transformers.AutoModelForCausalLM, ["gpt2", "llama", "qwen3", "opt"]),
    "masked": (transformers.AutoModelForMaskedLM, ["bert", "roberta", "distilbert", "electra", "modernbert", "mpnet"]),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, ["t5", "bart"]),
    "sequence": (transformers.AutoModelForSequenceClassification, ["bert", "roberta", "distilbert", "llama"]),
    "token": (transformers.AutoModelForTokenClassification, ["bert", "deberta-v2"]),
}
OPTIONS = {
    "t5": {"decoder_start_token_id": 1},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": tiny.HIDDEN},
}


def token_rows(kind, count=6):
    draw, rows = random.Random(0), []
    for _ in range(count):
        ids = draw.choices(range(5, len(tiny.VOCABULARY)), k=draw.randint(3, 40))
        some = [token if place % 3 else -100 for place, token in enumerate(ids)]
        labels = {"seq2seq": ids[:-9:-2], "sequence": ids[0] % 2, "token": [token % 2 for token in ids]}.get(kind, some)
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def built(kind, family, **options):
    model = tiny.transformer(family, KINDS[kind][0], **OPTIONS.get(family, {}), **options)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def one_step(model, rows, output, **options):
    options = {"max_steps": 1, "batch_size": len(rows), "max_grad_norm": 0, "scheduler": "constantlr"} | options
    sgd = torch.optim.SGD(model.parameters(), lr=1)
    trainer = finetune.Trainer(model, rows, output=output, tokenizer=tiny.tokenizer(), optimizer=sgd, **options)
    trainer.fit()
    return trainer


@pytest.mark.parametrize(("kind", "family"), [(kind, family) for kind in KINDS for family in KINDS[kind][1]])
def test_a_stock_model_run_in_two_parts_takes_its_own_gradient(kind, family, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS_IN_A_CHUNK", 300)
    model, rows = built(kind, family), token_rows(kind)
    reference = copy.deepcopy(model)
    trainer = one_step(model, rows, tmp_path)
    assert paths_of(trainer.model.upstream)._split_head is not None

    reference.config.pad_token_id = model.config.pad_token_id
    loss = reference.train()(**collate_padded(rows, 1)).loss
    loss.backward()
    torch.optim.SGD(reference.parameters(), lr=1).step()
    assert tiny.metrics(tmp_path)[0]["loss_train"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(tiny.weights(model), tiny.weights(reference), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("softmax", [chunked_loss._SoftmaxInPlace, chunked_loss._Softmax], ids=["a CPU's", "a GPU's"])
def test_the_chunked_loss_equals_torchs(half, softmax, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_SoftmaxInPlace", softmax)
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS_IN_A_CHUNK", 100)
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS_IN_THE_CACHE", 60)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((23, 8), (30, 8), (30,))]
    labels = torch.randint(30, (23,)).masked_fill(torch.arange(23) % 4 == 0, -100)
    expected = torch.nn.functional.cross_entropy(torch.nn.functional.linear(*inputs), labels)
    with torch.autocast("cpu", enabled=half):
        found = chunked_loss.chunked_cross_entropy(*inputs, labels)
    results = ([loss, *torch.autograd.grad(3 * loss, inputs)] for loss in (found, expected))
    torch.testing.assert_close(*results, rtol=0, atol=0.03 if half else 1e-5)


class LargestLogits(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dim() > 1 and result.shape[-1] == 1009:
            self.rows = max(self.rows, result.numel() // 1009)
        return result


@pytest.mark.parametrize(("kind", "family"), [("causal", "gpt2"), ("masked", "bert"), ("seq2seq", "t5")])
def test_the_full_logits_never_exist_in_training_or_evaluation(kind, family, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS_IN_A_CHUNK", 20 * 1009)
    model, rows = finetune.Model(finetune.Upstream(built(kind, family, vocab_size=1009))), token_rows(kind, 12)
    model.upstream.choose_path()  # its probe compares with the full logits
    with LargestLogits() as seen:
        result = finetune.Trainer(model, rows, rows, output=tmp_path, max_steps=1, batch_size=12).fit()
    assert 0 < seen.rows <= 20
    assert result.scores["loss"] == pytest.approx(model.upstream.transformer(**collate_padded(rows, 1)).loss.item())


def test_a_token_budget_splits_the_micro_batch_and_keeps_the_update(tmp_path):
    whole, split, sizes = built("causal", "llama"), built("causal", "llama"), []
    one_step(whole, token_rows("causal"), tmp_path / "whole")
    split.model.embed_tokens.register_forward_hook(lambda table, ids, _: sizes.append(table.training * ids[0].numel()))
    one_step(split, token_rows("causal"), tmp_path / "split", max_tokens=50)
    assert 0 < max(sizes) <= 50
    torch.testing.assert_close(tiny.weights(split), tiny.weights(whole), rtol=1e-4, atol=2e-5)


def trained(output, model, **options):
    finetune.Trainer(model, tiny.rows(24), output=output, epochs=2, batch_size=3, lr=0.01, **options).fit()
    return tiny.weights(model)


def test_gradient_checkpointing_runs_each_block_twice_to_the_same_weights(tmp_path):
    model, passes = tiny.classifier(dropout=0.1), []
    model.upstream.transformer.encoder.layer[0].attention.register_forward_hook(lambda m, *_: passes.append(m.training))
    found = trained(tmp_path / "lean", model, gradient_checkpointing=True)
    assert sum(passes) == 2 * 16
    assert not recomputes(model)
    torch.testing.assert_close(found, trained(tmp_path / "usual", tiny.classifier(dropout=0.1)), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", [None, lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True)])
def test_kept_table_gradients_train_as_fresh_ones(optimizer, tmp_path):
    for level in ("plain", "eager"):
        model = tiny.classifier()
        trained(tmp_path / level, model, execution=level, optimizer=optimizer, accumulation_steps=2)
    torch.testing.assert_close(*(every_task.steps(tmp_path / each) for each in ("plain", "eager")), rtol=1e-3, atol=0)
    assert not model.upstream.transformer.get_input_embeddings().sparse


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kept_output_gradients_train_as_the_models_own_loss(precision, tied, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS_IN_A_CHUNK", 1000)
    monkeypatch.setattr(chunked_loss, "_CPU_ROWS_IN_A_SLICE", 7)
    model, rows = built("causal", "llama", tie_word_embeddings=tied), token_rows("causal")
    reference, start = copy.deepcopy(model), copy.deepcopy(model)
    options = {"max_steps": 3, "accumulation_steps": 2, "batch_size": 3, "max_grad_norm": 0.1}
    one_step(model, rows, tmp_path, precision=precision, **options)
    for _ in range(3):
        reference.zero_grad()
        reference(**collate_padded(rows, 1)).loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        torch.optim.SGD(reference.parameters(), lr=1).step()
    for found, expected, before in zip(*(each.parameters() for each in (model, reference, start)), strict=True):
        assert (found - expected).norm() <= (0.1 if precision == "bf16" else 1e-3) * (expected - before).norm()


def test_a_hook_on_the_output_matrix_gets_its_gradient(tmp_path):
    model, seen = built("causal", "gpt2"), []
    reference = copy.deepcopy(model)
    model.lm_head.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    one_step(model, token_rows("causal"), tmp_path)
    reference(**collate_padded(token_rows("causal"), 1)).loss.backward()
    torch.testing.assert_close(seen, [reference.lm_head.weight.grad], rtol=1e-4, atol=2e-5)


def test_half_precision_on_a_cpu_meets_few_shapes(tmp_path):
    model, sizes = tiny.classifier(), set()
    layer = model.upstream.transformer.encoder.layer[0].intermediate
    layer.register_forward_hook(lambda module, inputs, _: sizes.add(module.training * inputs[0].shape[1]))
    trained(tmp_path, model, precision="bf16")
    assert max(sizes) > 0 and {size % 16 for size in sizes} == {0}


def test_processes_get_like_numbers_of_tokens_and_every_example_once():
    draw = random.Random(0)
    lengths = [int(min(draw.lognormvariate(4.8, 0.8), 512)) for _ in range(61)]
    dealt = deal_by_tokens([range(32), range(32, 61)], lengths, 4)
    assert sorted(slot for shares in dealt for share in shares for slot in share) == list(range(61))
    assert max(len(share) for shares in dealt for share in shares) == 8
    loads = [sum(lengths[slot] for shares in dealt for slot in shares[rank]) for rank in range(4)]
    assert max(loads) < 1.05 * min(loads)


@pytest.mark.parametrize(
    ("has_bf16", "width", "chosen"), [(True, 384, "bf16"), (True, 16, "fp32"), (False, 384, "fp32")]
)
def test_a_cpu_trains_in_bf16_where_that_is_faster(has_bf16, width, chosen, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    assert precision.automatic_precision(torch.device("cpu"), width) == chosen
