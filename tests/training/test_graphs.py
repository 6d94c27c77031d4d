"""Flash attention, fixed shapes, replays and their fallbacks: on a simulated GPU, and on a real one if there is one."""

import logging
import random
from importlib import import_module

import every_task
import pytest
import simulated_gpu
import tiny
import torch
import transformers
from families import PACKED, PADDED
from process_scenarios import PauseAt
from several_heads import two_heads, two_sets
from torch import nn

import finetune
import heads
from finetune.model.fast import fixed_shapes
from finetune.model.upstream import paths_of
from finetune.training.fast import compiling, replay

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "finetune")
    if request.param == "cuda":
        yield "cuda"
    else:
        with simulated_gpu.installed(monkeypatch):
            yield "cpu"


@pytest.fixture
def recorded(monkeypatch):
    """The graphs that have been made."""
    graphs, record = [], replay.Replays._record
    monkeypatch.setattr(replay.Replays, "_record", lambda *given: graphs.append(record(*given)) or graphs[-1])
    return graphs


def fit(output, model, device, data=None, **options):
    options = {"max_steps": 6, "batch_size": 4, "lr": 1e-3, "precision": "fp32", "device": device} | options
    finetune.Trainer(model, data or tiny.rows(48), output=output, **options).fit()
    return every_task.steps(output)


def notices(caplog):
    return [
        line for line in caplog.messages if "CUDA graphs" in line or "torch.compile" in line or "flash kernel" in line
    ]


@pytest.mark.parametrize(
    "task", [*(each for each in every_task.TASKS if each != "preference"), "classification+lora", "causal-lm+lora"]
)
@pytest.mark.usual("tagging", "qa", "similarity", "causal-lm", "seq2seq")
def test_every_task_replays_to_the_plain_result(task, device, recorded, tmp_path, monkeypatch, caplog):
    every_task.without_head_dropout(monkeypatch)
    task, _, lora = task.partition("+")
    options = import_module(f"task_samples.{task.replace('-', '_')}").write(tmp_path)
    options |= {"lora": True, "lora_dropout": 0} if lora else {}
    # One window again and again, so that a task with groups of varied size repeats its shapes too.
    options |= {"dev_fraction": 0, "max_steps": 4, "batch_size": 8, "accumulation_steps": 2, "shuffle": False}
    options["recipe"] = "plain"
    for level in ("plain", "graphs"):
        finetune.train(output=tmp_path / level, execution=level, lr=1e-3, device=device, precision="fp32", **options)
    assert not notices(caplog)
    assert len(recorded) >= 2
    found, expected = (every_task.steps(tmp_path / level) for level in ("graphs", "plain"))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"pooling": "max"},
        {"pooling": "attention"},
        {"pooling": "last"},
        {"body": "cnn"},
        {"class_weights": [1, 2, 3], "label_smoothing": 0.1},
    ],
    ids=str,
)
def test_filler_reaches_no_pooling_and_no_body(options, device, tmp_path, caplog):
    plain = fit(tmp_path / "plain", tiny.classifier(**options), device, execution="plain")
    torch.testing.assert_close(fit(tmp_path / "fast", tiny.classifier(**options), device), plain, rtol=1e-3, atol=1e-5)
    assert not notices(caplog)


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "gpt2", "llama", "mistral", "modernbert", "deberta-v2", "roformer"]
)
@pytest.mark.usual("-bert", "mistral", "deberta-v2", "roformer")
def test_replayed_equals_eager_equals_padded_in_half_precision(family, device, recorded, tmp_path, caplog):
    def model():
        body = finetune.Upstream(tiny.transformer(family, **(PACKED | PADDED)[family]), tiny.tokenizer())
        return finetune.Model(body, heads.ClassificationHead(tiny.HIDDEN, tiny.LABELS, dropout=0))

    data, exact = tiny.rows(48, longest=30), model()
    expected = fit(tmp_path / "plain", exact, device, data, execution="plain")
    for level in ("eager", "graphs"):
        trained = model()
        found = fit(tmp_path / level, trained, device, data, execution=level, precision="bf16")
        assert paths_of(trained.upstream).kernel == {"deberta-v2": "grouped", "roformer": "padded"}.get(family, "flash")
        torch.testing.assert_close(found, expected, rtol=0.05, atol=0.01)
    assert recorded
    assert not notices(caplog)


def test_a_model_with_its_own_head_replays(device, recorded, tmp_path, caplog):
    def model():
        return tiny.transformer(kind=transformers.AutoModelForTokenClassification, num_labels=3, classifier_dropout=0)

    rows = [dict(tiny.tokenizer()(row["text"])) for row in tiny.rows(48)]
    rows = [row | {"labels": [token % 3 for token in row["input_ids"]]} for row in rows]
    collate_fn = transformers.DataCollatorForTokenClassification(tiny.tokenizer())
    plain = fit(tmp_path / "plain", model(), device, rows, collate_fn=collate_fn, execution="plain")
    found = fit(tmp_path / "fast", model(), device, rows, collate_fn=collate_fn)
    torch.testing.assert_close(found, plain, rtol=1e-3, atol=1e-5)
    assert recorded
    assert not notices(caplog)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_replayed_run_resumes(precision, device, recorded, tmp_path):
    """After the pause the first steps run eagerly, where the whole run replayed them."""
    options = {"max_steps": 10, "accumulation_steps": 2, "precision": precision}
    whole = fit(tmp_path / "whole", tiny.classifier(dropout=0.1), device, **options)
    with pytest.raises(finetune.Paused):
        fit(tmp_path / "broken", tiny.classifier(dropout=0.1), device, callbacks=[PauseAt(6)], **options)
    resumed = fit(tmp_path / "broken", tiny.classifier(dropout=0.1), device, resume=True, **options)
    assert recorded
    assert [loss for loss, _ in resumed] == pytest.approx([loss for loss, _ in whole], abs=0.01 * (device == "cuda"))


class OwnHead(heads.Head):
    def __init__(self, habit=None):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.habit, self.calls = nn.Linear(tiny.HIDDEN, 1), habit, 0

    def forward(self, features):
        mask = features["attention_mask"][..., None]
        scores = self.linear(features["token_embeddings"]).float()
        output = (scores if self.habit == "ignores the mask" else scores * mask).sum((1, 2))
        loss = (output - features["target"]).square().mean()
        if self.habit == "reads" and loss.item() < 0:
            loss = -loss
        if self.habit == "counts" and self.training:
            self.calls += 1
        if self.habit == "draws" and self.training:
            loss = loss * (1 + random.random())
        return loss + (self.habit == "ignores the mask") * mask.shape[1], output


def own(habit=None):
    return finetune.Model(tiny.upstream(), OwnHead(habit))


def targets(bad=None):
    return [
        {"text": row["text"], "target": torch.nan if i == bad else i % 3 / 1} for i, row in enumerate(tiny.rows(48))
    ]


def test_a_bad_step_is_skipped_under_replay(device, recorded, tmp_path, caplog):
    models = {level: own() for level in ("plain", "graphs")}
    for level, model in models.items():
        fit(tmp_path / level, model, device, targets(bad=17), shuffle=False, execution=level)
        assert [record["step"] for record in tiny.metrics(tmp_path / level) if record.get("skipped")] == [5]
    assert len(recorded) == 2
    assert not notices(caplog)
    torch.testing.assert_close(*(tiny.weights(model.head) for model in models.values()), rtol=1e-3, atol=1e-5)


def test_a_sparse_gradient_is_replayed(device, recorded, tmp_path, caplog):
    models = {level: own() for level in ("plain", "graphs")}
    models["graphs"].upstream.transformer.embeddings.position_embeddings.sparse = True  # which Adam cannot take
    losses = [fit(tmp_path / level, model, device, targets(), execution=level) for level, model in models.items()]
    assert recorded and not notices(caplog)
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-5)


def test_shapes_beyond_the_most_graphs_run_as_they_are_and_one_line_says_so(monkeypatch, caplog):
    monkeypatch.setattr(replay, "_MOST_GRAPHS", 2)
    caplog.set_level(logging.INFO, "finetune")
    replays = replay.Replays(recorder := simulated_gpu.Recorder(), torch.device("cpu"))
    for size in (1, 2, 3, 4) * 3:
        assert torch.equal(replays.call(torch.neg, values := torch.rand(size), None), -values)
    assert (recorder.recorded, recorder.replayed, len(notices(caplog))) == (2, 4, 1)


def hooked():
    model = own()
    model.head.register_forward_hook(lambda *_: None)
    return model


FALLBACKS = {
    "synchroniz": (lambda: own("reads"), {}),
    "its own attributes": (lambda: own("counts"), {}),
    "random numbers on the host": (lambda: own("draws"), {}),
    "filler changes the loss": (lambda: own("ignores the mask"), {}),
    "hooks": (hooked, {}),
    "fused Adam": (own, {"optimizer": lambda groups: torch.optim.SGD(groups, momentum=0.9)}),
    "gradient checkpointing": (own, {"gradient_checkpointing": True}),
    "recurrent": (lambda: tiny.classifier(body="gru"), {"data": None}),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_cannot_be_replayed_falls_back_with_one_line_and_the_same_result(reason, device, tmp_path, caplog):
    model, options = FALLBACKS[reason]
    options = {"data": targets()} | options
    plain = fit(tmp_path / "plain", model(), device, execution="plain", **options)
    torch.testing.assert_close(fit(tmp_path / "fast", model(), device, **options), plain, rtol=1e-3, atol=1e-5)
    [line] = notices(caplog)
    assert reason in line


@pytest.mark.parametrize("change", ["number", "buffer"])
def test_a_replay_follows_what_a_callback_changes(change, device, tmp_path):
    class Change(finetune.Callback):
        def on_step_end(self, run):
            if run.step == 3 and change == "number":
                run.model.head.label_smoothing = 0.9
            elif run.step == 3:
                run.model.head.loss_weights = torch.tensor([9.0, 1.0, 1.0], device=device)

    def losses(level):
        model = tiny.classifier(class_weights=[1, 2, 3], label_smoothing=0.1)
        return fit(tmp_path / level, model, device, callbacks=[Change()], execution=level)

    torch.testing.assert_close(losses("graphs"), losses("plain"), rtol=1e-3, atol=1e-5)


def test_a_flash_kernel_that_ignores_the_window_is_refused(tmp_path, monkeypatch, caplog):
    def wrong(*inputs, scale=None, **window):
        return simulated_gpu._forward(*inputs, scale=scale)

    caplog.set_level(logging.INFO, "finetune")
    with simulated_gpu.installed(monkeypatch, wrong):
        fit(tmp_path, model := tiny.classifier(), "cpu", precision="bf16")
    [line] = notices(caplog)
    assert "differ from plain attention" in line
    assert paths_of(model.upstream).kernel == "grouped"


@pytest.fixture
def backend(device, monkeypatch):
    """On a CPU the blocks are traced, but no code is generated."""
    traced, compile_ = [], torch.compile
    torch.compiler.reset()
    if device == "cpu":
        monkeypatch.setattr(compiling, "obstacle", lambda model: None)
        monkeypatch.setattr(
            "finetune.training.fast.graphs.obstacle", lambda model: "the simulation cannot record a trace"
        )
        note = lambda graph, _: traced.append(graph) or graph.forward  # noqa: E731
        monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=note, **options))
    return traced


def test_one_compilation_serves_all_blocks_and_shapes(device, backend, tmp_path, caplog):
    plain = fit(tmp_path / "plain", tiny.classifier("llama"), device, execution="plain")
    found = fit(tmp_path / "fast", tiny.classifier("llama"), device, execution="compiled", precision="bf16")
    torch.testing.assert_close(found, plain, rtol=0.05, atol=0.01)
    assert not [line for line in notices(caplog) if "compile" in line]
    assert len(backend) == (device == "cpu")


def test_only_a_long_run_is_compiled_by_itself():
    with torch.device("meta"):
        bert = transformers.BertModel(transformers.BertConfig())
    assert not compiling.repays(bert, steps=1500, tokens_a_step=500)
    assert compiling.repays(bert, steps=20_000, tokens_a_step=5000)


def test_a_few_buckets_cover_a_run_with_little_filler():
    draw = random.Random(0)
    totals = [sum(int(min(max(draw.lognormvariate(4.8, 0.8), 8), 512)) for _ in range(32)) for _ in range(500)]
    buckets = [fixed_shapes.token_bucket(total)[0] for total in totals]
    assert all(total <= bucket for total, bucket in zip(totals, buckets, strict=True))
    assert len(set(buckets)) <= 12
    assert sum(buckets) < 1.06 * sum(totals)
    assert all(length <= fixed_shapes.width_bucket(length, 40, True) <= 40 for length in range(1, 41))


def test_several_heads_run_without_graphs_to_the_plain_result(device, tmp_path, caplog):
    plain = fit(tmp_path / "plain", two_heads(), device, two_sets(), execution="plain")
    torch.testing.assert_close(fit(tmp_path / "fast", two_heads(), device, two_sets()), plain, rtol=1e-3, atol=1e-5)
    assert notices(caplog) == ["Steps run without CUDA graphs: each batch is shared out among several heads."]
