"""Packing and the chunked loss for mixtures of experts and models that cap their scores, against transformers."""

import copy
import logging
import random

import every_task
import pytest
import simulated_gpu
import tiny
import tiny_architectures
import torch
import transformers

import finetune
from finetune.model.collation import collate_padded
from finetune.model.fast import chunked_loss
from finetune.model.fast.fixed_shapes import with_fixed_shapes
from finetune.model.upstream import paths_of

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}
CAPS = {"attn_logit_softcapping": 0.3, "final_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}


def token_rows(count=5):
    draw = random.Random(0)
    rows = (draw.choices(range(5, 25), k=draw.randint(3, 30)) for _ in range(count))
    return [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]} for ids in rows]


def steps(model, output, count=1, **options):
    options |= {"max_steps": count, "batch_size": 5, "max_grad_norm": 0, "scheduler": "constantlr"}
    sgd = torch.optim.SGD(model.parameters(), lr=0.3)
    trainer = finetune.Trainer(
        finetune.Model(finetune.Upstream(model)), token_rows(), output=output, optimizer=sgd, **options
    )
    trainer.fit()
    return paths_of(trainer.model.upstream)


def plain_steps(model, count=1):
    losses = []
    for _ in range(count):
        model.zero_grad()
        losses.append(model.train()(**collate_padded(token_rows(), 1)).loss)
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), lr=0.3).step()
    return [loss.item() for loss in losses]


def losses(output):
    return [loss for loss, _ in every_task.steps(output)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2_moe", BALANCED),
        ("qwen3_moe", {}),
        ("qwen3_moe", BALANCED),
        ("mixtral", BALANCED),
        ("deepseek_v3", {"output_router_logits": True}),
        ("gemma2", CAPS),
        ("gemma4_text", {"final_logit_softcapping": 0.5}),
    ],
)
def test_a_packed_step_with_the_chunked_loss_is_the_models_own(family, options, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS_IN_A_CHUNK", 300)
    model = tiny_architectures.model(family, **options)
    reference = copy.deepcopy(model)
    paths = steps(model, tmp_path)
    assert paths.kernel == "grouped" and paths._split_head is not None
    assert losses(tmp_path) == pytest.approx(plain_steps(reference), rel=1e-5)
    torch.testing.assert_close(tiny.weights(model), tiny.weights(reference), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("family", "execution"), [("mixtral", "plain"), ("jamba", "auto")])
def test_without_packing_the_routers_loss_is_still_that_of_the_whole_batch(family, execution, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune.Upstream, "group_cost", 0)  # at which any padding is worth cutting a batch for
    model = tiny_architectures.model(family, **BALANCED)
    reference = copy.deepcopy(model)
    steps(model, tmp_path, execution=execution)
    assert losses(tmp_path) == pytest.approx(plain_steps(reference), rel=1e-5)


def test_filler_has_no_part_in_the_routers_loss():
    upstream = finetune.Upstream(tiny_architectures.model("qwen3_moe", **BALANCED)).train()
    upstream.choose_path()
    padded = collate_padded(token_rows(1), 1)
    packed, expected = paths_of(upstream).prepare(padded, 64, True), upstream.transformer(**padded).loss
    torch.testing.assert_close(upstream(with_fixed_shapes(packed, "grouped", 64, None))["loss"], expected)
    with torch.autocast("cpu"):  # where a CPU fills the row up too
        torch.testing.assert_close(upstream(packed)["loss"], expected, rtol=0.01, atol=0)


def test_capped_attention_keeps_its_cap_on_a_gpu(tmp_path, monkeypatch):
    model = tiny_architectures.model("gemma2", **CAPS)
    reference = copy.deepcopy(model)
    with simulated_gpu.installed(monkeypatch) as recorder:
        assert steps(model, tmp_path, 4, precision="bf16").kernel == "grouped"
    assert recorder.replayed
    assert losses(tmp_path) == pytest.approx(plain_steps(reference, 4), rel=0.01)


def test_a_head_that_caps_otherwise_than_its_config_says_runs_whole(tmp_path, caplog):
    caplog.set_level(logging.INFO, "finetune")
    model = tiny.transformer("llama", transformers.AutoModelForCausalLM, final_logit_softcapping=500.0)
    assert steps(model, tmp_path)._split_head is None
    assert "its head differs" in caplog.text


def test_the_option_sets_the_weight_of_the_routers_loss(tmp_path):
    options = every_task.sample("causal-lm", tmp_path) | {"max_steps": 1, "batch_size": 16, "trial_batches": 0}
    with pytest.raises(finetune.FinetuneError, match="gpt2 has none"):
        finetune.train(output=tmp_path / "dense", router_loss=0.5, **options)
    tiny_architectures.model("mixtral", **BALANCED).save_pretrained(options["model"])
    runs = {each: finetune.train(output=tmp_path / str(each), router_loss=each, **options) for each in (0, None, 1.4)}
    none, usual, twice = (losses(each.output)[0] for each in runs.values())
    assert usual - none > 0.7 and twice - none == pytest.approx(2 * (usual - none), rel=1e-5)
    with pytest.raises(finetune.FinetuneError, match=r"router_aux_loss_coef was 1\.4 and is now 0\.1"):
        finetune.resume(runs[1.4].output, router_loss=0.1, max_steps=2)
