"""What only a GPU can show. The last test also runs without one, so that it is known to work."""

import pytest
import tiny
import torch
from broken_runs import step_by_step
from families import PACKED
from process_scenarios import train

import finetune

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def run(output, **options):
    options = {"device": "cuda", "optimizer": None, "lr": 0.01, "epochs": 6, "batch_size": 8} | options
    return train(output, tiny.classifier(dropout=0.1), tiny.rows(48), **options)


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_run_learns_and_resumes(precision, tmp_path):
    whole = run(tmp_path / "whole", precision=precision)
    assert run(tmp_path / "broken", precision=precision, pause_at=15)["ending"].startswith("Paused")
    resumed = run(tmp_path / "broken", precision=precision, resume=True)

    expected, found = ([each["loss_train"] for each in tiny.metrics(tmp_path / name)] for name in ("whole", "broken"))
    assert sum(expected[-6:]) < 0.8 * sum(expected[:6])
    assert found == pytest.approx(expected, abs=0.02)
    assert {weight.dtype for weight in resumed["weights"].values()} == {torch.float32}
    assert [each.get("loss_scale") for each in resumed["records"]] == [
        each.get("loss_scale") for each in whole["records"][15:]
    ]


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2", "llama", "mpnet", "deberta-v2"])
def test_a_gpu_predicts_as_the_cpu_does(family, precision):
    texts = [row["text"] for row in tiny.rows(20, longest=50)]
    model = finetune.Model(tiny.upstream(family, **PACKED[family]), tiny.classifier().head)
    on_cpu = finetune.Predictor(model).predict(texts)
    on_gpu = finetune.Predictor(model.cuda(), precision=precision).predict(texts)
    tolerance = 1e-4 if precision == "fp32" else 0.03
    assert [each["score"] for each in on_gpu] == pytest.approx([each["score"] for each in on_cpu], abs=tolerance)


@pytest.mark.parametrize("kind", ["lora", "4 bits", "heads", "few labels", "folds"])
@pytest.mark.usual("lora", "heads")
def test_each_kind_of_run_resumes_and_then_predicts_alike_on_the_cpu(kind, bert_folder, tmp_path):
    if kind == "4 bits":
        pytest.importorskip("bitsandbytes")
    rows, device = tiny.rows(30), "cuda" if torch.cuda.is_available() else "cpu"
    lengths = {"train": [row | {"label": len(row["text"]) / 10} for row in rows], "task": "regression"}
    options = {"model": bert_folder, "device": device, "precision": "fp32", "max_steps": 2} | {
        "lora": {"train": rows, "lora": True},
        "4 bits": {"train": rows, "lora": True, "quantize": "4bit"},
        "heads": {"heads": {"topic": {"train": rows}, "length": lengths}},
        "few labels": {"train": rows},
        "folds": {"train": rows, "folds": 2},
    }[kind]
    finetune.train(output=tmp_path / "whole", **options)
    assert step_by_step(lambda **launch: finetune.train(output=tmp_path / "broken", **options, **launch))[1] > 0

    def scores(name, device):
        model = finetune.load(tmp_path / name, device=device, head_name="topic" if kind == "heads" else None)
        return [each["score"] for each in model.predict([row["text"] for row in rows])]

    assert scores("broken", device) == pytest.approx(scores("whole", "cpu"), abs=1e-3)
