"""Reading a base model straight into bf16 or 4 bits, against transformers, peft and bitsandbytes."""

import json
import logging
import pickle
import re
import sys

import bitsandbytes
import every_task
import peft
import pytest
import simulated_gpu
import tiny
import torch
import transformers
from every_task import sample
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import finetune
from finetune.settings.options import RunSettings

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
IDS = torch.randint(5, 25, (3, 7), generator=torch.Generator().manual_seed(0))
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def causal(folder, family="llama", **options):
    base = folder / family
    tiny.transformer(family, transformers.AutoModelForCausalLM, **options).save_pretrained(base)
    tiny.tokenizer(decoder=True).save_pretrained(base)
    return sample("causal-lm", folder) | {"model": str(base), "lora": True, "lora_rank": 2, "trial_batches": 0}


def built(**options):
    return tiny.built(RunSettings.of(options))


class Fp32Sizes(TorchDispatchMode):
    """Of all fp32 tensors that get memory of their own."""

    def __init__(self):
        super().__init__()
        self.sizes = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32 and not result.is_meta:
            self.sizes.add(result.untyped_storage().nbytes() // 4)
        return result


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe"])
def test_reading_into_bf16_gives_what_rounding_afterwards_gives(family, tmp_path):
    options = causal(tmp_path, family, **EXPERTS if family == "qwen3_moe" else {})
    lean, wide = (built(precision=precision, **options) for precision in ("bf16", "fp32"))
    assert {weight.dtype for weight in wide.parameters()} == {torch.float32}
    for name, model in (("lean", lean), ("wide", wide)):
        finetune.Trainer(model, [{"text": "red fox"}], output=tmp_path / name, max_steps=2, precision="bf16").fit()
    assert_identical(tiny.weights(lean), tiny.weights(wide))
    saved = (
        json.loads((tmp_path / name / "0_Upstream/module.json").read_text())["config"] for name in ("lean", "wide")
    )
    assert next(saved) == next(saved)
    halves = [name for name, weight in lean.named_parameters() if weight.dtype == torch.bfloat16]
    assert len(halves) == {"llama": 14, "gpt2": 8, "qwen3_moe": 12}[family]


def test_a_bf16_run_never_has_a_frozen_matrix_in_fp32(tmp_path):
    options = causal(tmp_path, intermediate_size=1009) | {"precision": "bf16"}
    transformers.AutoModelForCausalLM.from_pretrained(options["model"]).bfloat16().save_pretrained(options["model"])
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path / "run", until="2001-01-01", **options)
    with Fp32Sizes() as lean:
        built(**options)
        built(output=tmp_path / "run", resume=True, **options | {"precision": "auto"})
        finetune.Model.load(next(tmp_path.glob("run/checkpoints/step-*")))
    with Fp32Sizes() as wide:
        built(**options | {"precision": "fp32"})
    assert 1009 * tiny.HIDDEN in wide.sizes - lean.sizes


def test_experts_in_bf16_compute_in_fp32_outside_autocast_and_resume_exactly(tmp_path):
    options = causal(tmp_path, "qwen3_moe", **EXPERTS) | {"precision": "bf16", "keep": "last"}
    whole = finetune.train(output=tmp_path / "whole", **options).output
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path / "broken", until="2001-01-01", **options)
    assert tiny.metrics(finetune.resume(tmp_path / "broken").output) == tiny.metrics(whole)
    ours = pickle.loads(pickle.dumps(finetune.Model.load(whole))).upstream.transformer
    assert ours.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    theirs = transformers.AutoModelForCausalLM.from_pretrained(finetune.export(whole, tmp_path / "export"))
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits)


def test_experts_that_an_earlier_release_left_in_fp32_stay_so(tmp_path, monkeypatch):
    options = causal(tmp_path, "qwen3_moe", **EXPERTS) | {"precision": "bf16", "keep": "last"}
    with monkeypatch.context() as earlier:
        earlier.setattr("finetune.model.adapters.half_layers.are_experts", lambda layer: False)
        whole = finetune.train(output=tmp_path / "whole", **options).output
        with pytest.raises(finetune.Paused):
            finetune.train(output=tmp_path / "broken", until="2001-01-01", **options)
    assert tiny.metrics(finetune.resume(tmp_path / "broken").output) == tiny.metrics(whole)
    experts = finetune.Model.load(tmp_path / "broken").upstream.transformer.model.layers[0].mlp.experts
    assert experts.down_proj.dtype == torch.float32


def test_a_matrix_that_a_script_trains_beside_the_adapter_is_not_rounded_on_loading(tmp_path):
    upstream = finetune.Upstream(causal(tmp_path)["model"]).add_lora(2, targets=["q_proj"])
    upstream.transformer.layers[0].mlp.up_proj.requires_grad_(True)
    model = finetune.Model(upstream, tiny.classifier().head)
    finetune.Trainer(model, tiny.rows(4), output=tmp_path / "run", max_steps=2, precision="bf16").fit()
    assert_identical(tiny.weights(finetune.Model.load(tmp_path / "run")), tiny.weights(model))


# 4 bits


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_4_bit_steps_equal_those_of_peft_on_transformers_own_4_bits(family, tmp_path):
    options = causal(tmp_path, family) | {"quantize": "4bit", "lora_dropout": 0}
    model = built(**options)
    config = transformers.BitsAndBytesConfig(**NF4)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(options["model"], quantization_config=config)
    theirs = peft.get_peft_model(theirs, peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear")).train()
    ours = {name: weight for name, weight in model.upstream.transformer.named_parameters() if weight.requires_grad}
    assert not theirs.base_model.model.load_state_dict(ours, strict=False).unexpected_keys
    optimizer = torch.optim.SGD([weight for weight in theirs.parameters() if weight.requires_grad], lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        theirs(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
    rows = [{"input_ids": row, "labels": row} for row in IDS.tolist()]
    plain = {"scheduler": "constantlr", "max_grad_norm": 0, "weight_decay": 0, "lr": 0.5, "optimizer": torch.optim.SGD}
    finetune.Trainer(model, rows, output=tmp_path / "run", epochs=3, batch_size=3, **plain).fit()
    expected = {name: weight for name, weight in theirs.base_model.model.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    loaded = finetune.Model.load(tmp_path / "run").upstream.transformer
    assert_identical(loaded(IDS).logits, model.upstream.transformer.eval()(IDS).logits)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_4_bit_gradients_after_an_evaluation_equal_those_without_one(precision, tmp_path, monkeypatch):
    sizes = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64}  # which bitsandbytes can repack
    options = causal(tmp_path, **sizes) | {"quantize": "4bit", "lora_dropout": 0}

    def gradients(is_evaluated):
        # It repacks only on such a CPU, and there also in the probes of the start.
        monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: is_evaluated)
        model = built(**options)
        assert any(isinstance(each, bitsandbytes.nn.Linear4bit) for each in model.modules())
        if is_evaluated:
            finetune.Predictor(model, precision="bf16").evaluate([{"prompt": "the red", "completion": "fox"}])
        with torch.autocast("cpu", enabled=precision != torch.float32):
            loss = model.upstream.transformer.train()(IDS, labels=IDS).loss
        return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])

    assert_identical(gradients(True), gradients(False))


@pytest.mark.parametrize(
    ("task", "precision"), [("causal-lm", "bf16"), ("classification", "fp32"), ("seq2seq", "fp32")]
)
@pytest.mark.usual("causal-lm")
def test_a_4_bit_run_resumes_exactly_and_its_export_says_what_changed(task, precision, tmp_path, caplog):
    caplog.set_level(logging.INFO, "finetune")
    options = sample(task, tmp_path) | {"lora": True, "lora_rank": 2, "quantize": "4bit", "precision": precision}
    options |= {"keep": "last", "eval_steps": 0, "trial_batches": 0, "lr": 0.02}
    whole = finetune.train(output=tmp_path / "whole", **options).output
    with pytest.raises(finetune.Paused):
        finetune.train(output=tmp_path / "broken", until="2001-01-01", **options)
    with pytest.raises(finetune.FinetuneError, match="was trained with --quantize"):
        finetune.train(output=tmp_path / "broken", resume=True, **options | {"quantize": None})
    assert tiny.metrics(finetune.resume(tmp_path / "broken").output) == tiny.metrics(whole)

    folder = finetune.export(whole, tmp_path / "export")
    told = re.search(r"that takes the (\w+) from (\S+) to (\S+) ", caplog.text)
    assert told[0] in (folder / "README.md").read_text().replace("\\", "")
    scores = [finetune.load(each).evaluate(str(options["train"]))[told[1]] for each in (whole, folder)]
    assert scores == pytest.approx([float(told[2]), float(told[3])], abs=1e-3)
    assert "quantization" not in (folder / "config.json").read_text()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_4_bit_adapter_is_merged_into_the_original_weights(family, tmp_path, caplog):
    options = causal(tmp_path, family) | {"quantize": "4bit", "lr": 0.05, "eval_steps": 0}
    run = finetune.train(output=tmp_path / "run", **options).output
    (tmp_path / "train.csv").unlink()
    expected, adapter = (
        load_file(f"{options['model']}/model.safetensors"),
        load_file(run / "0_Upstream/adapter.safetensors"),
    )
    for name in (name.removesuffix(".lora_A.weight") for name in adapter if "lora_A" in name):
        change = 2 * adapter[f"{name}.lora_B.weight"] @ adapter[f"{name}.lora_A.weight"]
        assert change.any()
        expected[f"{name}.weight"] += change.T if family == "gpt2" else change
    folder = finetune.export(run, tmp_path / "export")
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected)
    assert "no dev rows" in (folder / "README.md").read_text() and "give rows as --data" in caplog.text

    rows = [{"prompt": "red", "completion": "fox"}]
    alone = finetune.export(run, tmp_path / "alone", adapter=True, data=rows)
    assert "On 1 rows of --data" in (alone / "README.md").read_text()
    wanted = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(peft.AutoPeftModelForCausalLM.from_pretrained(alone)(IDS).logits, wanted(IDS).logits)
    torch.testing.assert_close(finetune.Upstream(run).transformer.state_dict(), wanted.base_model.state_dict())

    tiny.transformer(family, transformers.AutoModelForCausalLM, seed=1).save_pretrained(options["model"])
    with pytest.raises(finetune.FinetuneError, match="was trained on other weights"):
        finetune.load(run)


def test_a_4_bit_run_goes_back_to_the_revision_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--tiny"
    (repository / "refs").mkdir(parents=True)
    options = sample("classification", tmp_path) | {"model": "someone/tiny", "lora": True, "quantize": "4bit"}
    upstreams = []
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        tiny.save_pretrained(repository / "snapshots" / commit, seed=seed)
        (repository / "refs/main").write_text(commit)
        upstreams.append(built(**options).upstream.eval())
    upstreams[0].save(tmp_path / "saved")
    upstreams[1].reload(tmp_path / "saved")
    assert_identical(*(each.transformer(IDS)[0] for each in upstreams))


def test_4_bit_layers_replay_as_graphs(tmp_path, monkeypatch):
    options = causal(tmp_path) | {"quantize": "4bit", "lora_dropout": 0, "precision": "fp32", "eval_steps": 0}
    with simulated_gpu.installed(monkeypatch) as recorder:
        for level in ("plain", "graphs"):
            finetune.train(output=tmp_path / level, execution=level, **options | {"batch_size": 16, "max_steps": 4})
    assert recorder.replayed
    torch.testing.assert_close(*(every_task.steps(tmp_path / each) for each in ("graphs", "plain")), rtol=1e-4, atol=0)


def test_what_cannot_be_kept_in_4_bits_is_refused(tmp_path, monkeypatch):
    def refused(message, **options):
        with pytest.raises(finetune.FinetuneError, match=message):
            finetune.train(output=tmp_path / "run", quantize="4bit", **options)
        assert not (tmp_path / "run").exists()

    options = causal(tmp_path)
    refused("--quantize has no effect without --lora", **options | {"lora": False, "lora_rank": 16})
    refused(r"cannot hold its experts, which are \d+%", **causal(tmp_path, "qwen3_moe", **EXPERTS))
    refused("read their matrices", **causal(tmp_path, "mamba"))
    config = transformers.BitsAndBytesConfig(**NF4)
    quantized = transformers.AutoModelForCausalLM.from_pretrained(options["model"], quantization_config=config)
    quantized.save_pretrained(options["model"])
    refused("quantised already", **options)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    refused("pip install bitsandbytes", **options)
