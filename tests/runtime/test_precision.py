"""Real fp16 and bf16 autocast on the CPU, and the loss scale."""

from itertools import pairwise

import pytest
import resumable
import tiny
import torch
from resumable import At, Weights, bits, outcome, paused, resumed, step_records, trainer

import finetune
from finetune.runtime import precision

TYPES = {"auto": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def watch_types(network):
    """Of training and evaluation. The check of the saved model, on one example, is always in fp32."""
    types = set()
    network.head.linear.register_forward_hook(lambda _, inputs, out: types.add(out.dtype) if len(out) > 1 else None)
    return types


def with_loss(spoil, seed=0):
    network = resumable.model(seed)
    network.head.spoil = spoil
    return network


@pytest.mark.parametrize("name", TYPES)
def test_each_precision_computes_in_its_type_and_keeps_fp32_weights(tmp_path, name):
    network = resumable.model()
    types = watch_types(network)
    trainer(tmp_path, network=network, precision=name).fit()
    assert types == {TYPES[name]}
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_a_transformer_learns_and_resumes_exactly_in_half_precision(tmp_path, name):
    options = {"data": tiny.rows(12), "dev": False, "lr": 0.01, "batch_size": 12, "epochs": 10, "precision": name}
    trainer(tmp_path / "whole", network=tiny.classifier(dropout=0.1), **options).fit()
    paused(tmp_path / "run", 4, network=tiny.classifier(dropout=0.1), **options)
    resumed(tmp_path / "run", network=tiny.classifier(dropout=0.1, seed=1), **options | {"precision": "auto"}).fit()
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    losses = [record["loss_train"] for record in step_records(tmp_path / "run")]
    assert losses[-1] < 0.8 * losses[0]


def test_a_run_that_moves_to_a_processor_without_bf16_is_told_a_remedy_that_works(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "_is_avx2_supported", lambda: True)
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: True)
    for name in ("kept", "changed"):
        paused(tmp_path / name, 2, precision="bf16")
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: False)
    types = watch_types(network := resumable.model())
    resumed(tmp_path / "changed", network=network, precision="fp32", allow_changes=True).fit()
    assert types == {torch.float32} and "no bf16 instructions" not in caplog.text

    resumed(tmp_path / "kept").fit()
    assert caplog.text.count("no bf16 instructions") == 1 and "--allow-changes" in caplog.text
    finetune.Predictor(tiny.classifier(), precision="bf16")
    assert caplog.text.count("no bf16 instructions") == 2


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD])
def test_the_loss_scale_is_taken_out_before_clipping_and_updating(tmp_path, optimizer):
    histories = {"fp32": Weights(), "fp16": Weights()}
    for name, history in histories.items():
        options = {"optimizer": optimizer, "max_grad_norm": 0.05, "precision": name, "lr": 0.01}
        result = trainer(tmp_path / name, history, network=with_loss(lambda loss, _: loss / 8), **options).fit()
        assert result.skipped_steps == 0
    norms = [[record["grad_norm"] for record in step_records(tmp_path / name)] for name in histories]
    assert norms[1] == pytest.approx(norms[0], rel=0.01)
    moves = [history.at[9]["1.linear.weight"] - history.at[0]["1.linear.weight"] for history in histories.values()]
    assert (moves[1] - moves[0]).norm() < 0.02 * moves[0].norm()


def test_an_overflow_skips_the_step_and_the_scale_is_restored_on_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_GROWTH_INTERVAL", 3)
    options = {"make_model": lambda seed: with_loss(lambda loss, _: loss * 32, seed), "precision": "fp16", "epochs": 5}
    history = Weights()
    # Finding the scale is no fault of the run's, so it does not count towards max_bad_steps.
    trainer(
        tmp_path / "whole", history, network=options["make_model"](0), precision="fp16", epochs=5, max_bad_steps=1
    ).fit()
    records = step_records(tmp_path / "whole")
    assert records[0]["skipped"] and records[1]["skipped"] and bits(history.at[0]) == bits(history.at[2])
    scales = [record["loss_scale"] for record in records]
    assert scales[:3] == [2**16, 2**15, 2**14]
    assert any(later == 2 * earlier for earlier, later in pairwise(scales))

    result, _ = resumable.fit_pausing_at_every_step(tmp_path / "run", **options)
    assert result.skipped_steps == sum("skipped" in record for record in records) < len(records)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("spoil", "last_step"),
    [(lambda loss, logits: loss + (logits * 1e3 * 1e3).abs().max(), 5), (lambda loss, logits: loss * 1e7, 21)],
    ids=["forward", "backward"],
)
def test_a_head_that_always_overflows_ends_the_run_and_names_the_remedy(tmp_path, spoil, last_step):
    with pytest.raises(finetune.FinetuneError, match=rf"at step {last_step} .*bf16 or fp32"):
        trainer(tmp_path / "fp16", network=with_loss(spoil), precision="fp16", epochs=20, dev=False).fit()
    assert trainer(tmp_path / "bf16", network=with_loss(spoil), precision="bf16").fit().skipped_steps == 0


def test_two_trainers_keep_their_own_settings(tmp_path):
    outer = {"precision": "fp16"}
    inner = {"precision": "bf16", "accumulation_steps": 1}
    trainer(tmp_path / "outer-alone", **outer).fit()
    trainer(tmp_path / "inner-alone", **inner).fit()
    nested = trainer(tmp_path / "inner", **inner)
    types = watch_types(nested.model)
    trainer(tmp_path / "outer", At(4, lambda run: nested.fit()), **outer).fit()
    assert types == {torch.bfloat16}
    for name in ("outer", "inner"):
        assert outcome(tmp_path / name) == outcome(tmp_path / f"{name}-alone")
