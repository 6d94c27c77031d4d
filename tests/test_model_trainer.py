import copy
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

import finetune
import heads
from evaluators import ClassificationEvaluator
from finetune import CollateFunction, FinetuneError, ModelTrainer, batch_to_device
from finetune.classic import devices

ROWS, DEV = (
    [{"text": row["text"], "label": tiny.LABELS.index(row["label"])} for row in tiny.rows(count, seed)]
    for count, seed in ((22, 0), (9, 1))
)


class OwnUpstream(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(len(tiny.VOCABULARY), tiny.HIDDEN)
        self.norm, self.dropout = nn.LayerNorm(tiny.HIDDEN), nn.Dropout(dropout)

    def padding_features(self, examples):
        ids = [torch.tensor([tiny.VOCABULARY.index(word) for word in row["text"].split()]) for row in examples]
        ids = pad_sequence(ids, batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": torch.tensor([row["label"] for row in examples])}

    def forward(self, features):
        if isinstance(features, list):
            return self(features[0])
        return {**features, "token_embeddings": self.dropout(self.norm(self.embedding(features["input_ids"])))}

    def save(self, folder):
        torch.save(self.state_dict(), folder + "/up.pt")

    def reload(self, output_path):
        restored = OwnUpstream()
        restored.load_state_dict(torch.load(output_path + "/0_OwnUpstream/up.pt"))
        return restored


class OwnHead(nn.Linear):
    def __init__(self):
        super().__init__(tiny.HIDDEN, len(tiny.LABELS))

    def forward(self, features):
        mask = features["attention_mask"][..., None]
        logits = super().forward((features["token_embeddings"] * mask).sum(1) / mask.sum(1))
        return nn.functional.cross_entropy(logits, labels_of(features)), logits

    def save(self, folder):
        torch.save(self.state_dict(), folder + "/head.pt")

    def load_saved(self, output_path):
        self.load_state_dict(torch.load(output_path + "/1_OwnHead/head.pt"))


class Classic:
    """Measures loss and accuracy, or gives the scores in `scripted` in turn."""

    def __init__(self, early_stop_on="accuracy", scripted=None):
        self.early_stop_on, self.scripted = early_stop_on, scripted
        self.dataloader, self.calls, self.weights = None, [], []

    def reset_dataloader(self, loader):
        self.dataloader = loader

    def reset_logger(self, output_path):
        Path(output_path + "/evaluator.log").touch()

    def __call__(self, model, collate_fn, output_path=None, epoch=-1, steps=-1):
        model.eval()
        self.calls.append((epoch, steps))
        self.given = (model, collate_fn, output_path)
        self.weights.append(tiny.weights(model))
        if self.scripted:
            return {self.early_stop_on: self.scripted[len(self.calls) - 1]}
        self.dataloader.collate_fn = collate_fn
        batches = [batch_to_device(batch, "cpu")[0] for batch in self.dataloader]
        logits, labels = torch.cat([model(batch)[1] for batch in batches]), torch.cat(list(map(labels_of, batches)))
        loss = nn.functional.cross_entropy(logits, labels)
        return {"accuracy": (logits.argmax(-1) == labels).float().mean(), "loss": loss.item()}


class WholeBatches(IterableDataset):
    def __init__(self, rows, form="list"):
        self.batches, self.form = [rows[start : start + 4] for start in range(0, len(rows), 4)], form
        self.pad = OwnUpstream().padding_features

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for rows in self.batches:
            features = self.pad(rows)
            if self.form == "ready":
                yield {"labels": [features.pop("labels")], "features": [features]}
            else:
                yield rows if self.form == "list" else {"features": features, "labels": "skip-device"}


class At(finetune.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run):
        if run.step == self.step:
            self.action()


def crash():
    raise RuntimeError("crash")


def labels_of(features):
    features = features[0] if isinstance(features, list) else features
    return features["labels"] if "labels" in features else features["label_space_0"]


def make(folder, init=0, dropout=0.0, **options):
    """Six steps an epoch."""
    torch.manual_seed(init)
    parts = {"up_model": OwnUpstream(dropout), "down_layer": OwnHead(), "train_dataset": ROWS}
    if "dev_evaluator" in options:
        parts["dev_dataset"] = DEV
    defaults = {"per_gpu_train_batch_size": 4, "optimizer_params": {"lr": 0.01}, "output_path": folder}
    return ModelTrainer(**parts | defaults | options)


def trained(folder, **options):
    trainer = make(folder, **options)
    trainer.train()
    return trainer


def read(path):
    return json.loads(path.read_text())


def logged(folder, name):
    return [record[name] for record in tiny.metrics(folder) if name in record]


def assert_same(model, weights, tolerance=0.0):
    torch.testing.assert_close(tiny.weights(model), weights, rtol=0, atol=tolerance)


def test_arguments_keep_their_order_and_defaults():
    parameters = inspect.signature(ModelTrainer).parameters.values()
    expected = {"up_model": inspect.Parameter.empty}
    expected |= dict.fromkeys(["down_layer", "train_dataset", "dev_dataset", "dev_evaluator"])
    expected |= {"epochs": 1, "visiable_device": "0", "scheduler": "warmuplinear", "warmup_ratio": 0.1}
    expected |= {"optimizer_class": finetune.AdamW, "optimizer_params": None, "weight_decay": 0.01, "early_stop": 20}
    expected |= {"evaluation_steps": 500, "output_path": None, "save_best_model": True, "max_grad_norm": 1}
    expected |= {"fp16": False, "accumulation_steps": 1, "fp16_opt_level": "O1", "seed": 122}
    expected |= {"data_loader_shuffle": True, "device": None, "dev_batch_size": -1, "n_gpu": None, "report_model": True}
    expected |= {"per_gpu_train_batch_size": 8, "restore_training": False, "local_rank": -1, "wandb_config": None}
    assert [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD] == list(expected.items())


@pytest.mark.parametrize(
    ("options", "lr", "schedule"),
    [
        ({"optimizer_params": None}, 5e-5, transformers.get_linear_schedule_with_warmup),
        ({"scheduler": "WarmupCosine"}, 0.01, transformers.get_cosine_schedule_with_warmup),
    ],
)
def test_steps_equal_a_plain_loop_that_clips_once_and_keeps_the_last_window(tmp_path, options, lr, schedule):
    options = options | {"weight_decay": 0.5, "max_grad_norm": 0.1, "warmup_ratio": 0.2, "data_loader_shuffle": False}
    trainer = make(tmp_path, epochs=2, accumulation_steps=2, per_gpu_train_batch_size=5, **options)
    plain = copy.deepcopy(trainer.model)
    trainer.train()

    decayed = [plain[0].embedding.weight, plain[1].weight]
    groups = [{"params": decayed, "weight_decay": 0.5}, {"params": [*plain[0].norm.parameters(), plain[1].bias]}]
    optimizer = torch.optim.AdamW(groups, lr=lr, eps=1e-6, weight_decay=0)
    scheduler = schedule(optimizer, 2, 6)
    for rows in [ROWS[:10], ROWS[10:20], ROWS[20:]] * 2:
        plain(plain[0].padding_features(rows))[0].backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_same(trainer.model, tiny.weights(plain), 1e-6)


def test_optimizer_seed_and_shuffle_each_change_the_run(tmp_path):
    variants = [
        {},
        {"optimizer_params": {"lr": 0.01, "correct_bias": False}},
        {"optimizer_class": torch.optim.SGD, "optimizer_params": None},
        {"seed": 1},
        {"data_loader_shuffle": False},
        {"local_rank": 3, "n_gpu": 1, "device": torch.device("cpu"), "visible_device": "0,1"},
    ]
    biases = [tuple(trained(tmp_path / str(i), **each).down_layer.bias.tolist()) for i, each in enumerate(variants)]
    assert len(set(biases)) == 5
    assert biases[-1] == biases[0]


@pytest.mark.parametrize("kind", ["classic", "ours", "function"])
@pytest.mark.parametrize("own_head", [True, False])
@pytest.mark.parametrize("own_upstream", [True, False])
def test_any_mix_of_parts_and_evaluators(tmp_path, own_upstream, own_head, kind):
    def accuracy(predictions, references):
        return ClassificationEvaluator().evaluate(predictions, references)["accuracy"]

    torch.manual_seed(0)
    upstream = OwnUpstream() if own_upstream else tiny.upstream()
    head = OwnHead() if own_head else heads.ClassificationHead(tiny.HIDDEN, tiny.LABELS)
    evaluator = {"classic": Classic(), "ours": ClassificationEvaluator(), "function": accuracy}[kind]
    trainer = trained(tmp_path, up_model=upstream, down_layer=head, dev_evaluator=evaluator, evaluation_steps=3)
    assert list(trainer.model) == [trainer.up_model, trainer.down_layer] == [upstream, head]

    features, _ = batch_to_device(trainer.collate_fn(DEV), "cpu")
    loss, logits = trainer.model(features)
    scores = read(tmp_path / "ck_report.json")["eval_scores_on_dev"]
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert scores["accuracy"] == pytest.approx((logits.argmax(-1) == features["labels"]).float().mean().item())

    best = tiny.weights(trainer.model)
    for weight in trainer.model.parameters():
        nn.init.zeros_(weight)
    head.load_saved(str(tmp_path))
    assert_same(finetune.Model(upstream.reload(str(tmp_path)), head), best)


def test_a_classic_evaluator_gets_the_label_ids_that_training_uses(tmp_path):
    head = heads.ClassificationHead(tiny.HIDDEN, [2, 0, 1])
    trainer = trained(tmp_path, up_model=tiny.upstream(), down_layer=head, dev_evaluator=Classic())
    assert logged(tmp_path, "loss_dev") == pytest.approx([finetune.Predictor(trainer.model).evaluate(DEV)["loss"]])
    assert "packed" in (tmp_path / "log.out").read_text()


def test_no_head_trains_a_language_model(tmp_path):
    model = tiny.transformer("gpt2", transformers.AutoModelForCausalLM)
    rows = [{"input_ids": [5, 6, 7, 8], "labels": [5, 6, 7, 8]}] * 24
    trainer = trained(tmp_path, up_model=finetune.Upstream(model), down_layer=None, train_dataset=rows)
    assert isinstance(trainer.down_layer, heads.EmptyHeads)
    assert logged(tmp_path, "loss_train")[-1] < logged(tmp_path, "loss_train")[0] - 0.5


@pytest.mark.parametrize("form", ["list", "ready", "skip-device"])
@pytest.mark.parametrize("evaluator", [Classic, ClassificationEvaluator])
def test_whole_batches_train_and_score_as_their_rows_do(tmp_path, form, evaluator):
    by_rows = trained(tmp_path / "rows", dev_evaluator=Classic(), data_loader_shuffle=False)
    data = {"train_dataset": WholeBatches(ROWS, form), "dev_dataset": WholeBatches(DEV, form)}
    by_batches = trained(tmp_path / "batches", dev_evaluator=evaluator(), **data)
    assert_same(by_batches.model, tiny.weights(by_rows.model), 1e-6)
    assert logged(tmp_path / "batches", "loss_dev") == pytest.approx(logged(tmp_path / "rows", "loss_dev"))


def test_collate_function_and_batch_to_device():
    upstream, labels = OwnUpstream(), [torch.ones(2), torch.zeros(2)]
    batch = CollateFunction(upstream)(DEV)
    torch.testing.assert_close(batch, {"features": upstream.padding_features(DEV), "labels": None})

    ready = {"features": [{"x": torch.ones(2)}, {"x": torch.ones(2)}], "labels": labels}
    features, named = batch_to_device(ready, "meta")
    assert [list(part) for part in features] == [["x", "label_space_0", "label_space_1"]] * 2
    assert list(named) == ["label_space_0", "label_space_1"]
    assert all(value.is_meta for part in (*features, named) for value in part.values())
    torch.testing.assert_close(batch_to_device(ready, "cpu", keep_label=True)[1], labels)
    assert batch_to_device(ready | {"labels": "skip-device"}, "meta")[0] is ready["features"]


def test_a_collate_fn_set_before_training_serves_training_and_evaluation(tmp_path):
    evaluator, seen = Classic(), []
    trainer = make(tmp_path, dev_evaluator=evaluator)
    default = trainer.collate_fn
    trainer.collate_fn = lambda rows: seen.extend(rows) or default(rows)
    trainer.train()
    assert sorted(seen, key=str) == sorted(ROWS + DEV, key=str)
    assert evaluator.given == (trainer.model, trainer.collate_fn, str(tmp_path))


@pytest.mark.parametrize(
    ("options", "calls", "batch_size"),
    [
        ({"evaluation_steps": 4}, [(0, 4), (1, 2), (1, 6)], 4),
        ({"evaluation_steps": 2, "accumulation_steps": 2}, [(0, 2), (1, 1), (1, 3)], 4),
        ({"evaluation_steps": 0, "dev_batch_size": 7}, [(1, 6)], 7),
        ({"evaluation_steps": -1}, [(1, 6)], 4),
        ({}, [(1, 6)], 4),
    ],
)
def test_a_classic_evaluator_runs_when_due_and_at_the_end_with_no_trial(tmp_path, options, calls, batch_size):
    evaluator = Classic()
    trained(tmp_path, dev_evaluator=evaluator, epochs=2, **options)
    assert evaluator.calls == calls
    assert evaluator.dataloader.dataset is DEV
    assert evaluator.dataloader.batch_size == batch_size


def test_evaluating_leaves_dropout_on_and_the_run_unchanged(tmp_path):
    evaluated = trained(tmp_path / "a", dropout=0.3, dev_evaluator=Classic(), evaluation_steps=1, save_best_model=False)
    assert_same(trained(tmp_path / "b", dropout=0.3).model, tiny.weights(evaluated.model))


@pytest.mark.parametrize(("metric", "best"), [("loss", 1.0), ("perplexity", 1.0), ("f1", 3.0), ("error", 3.0)])
def test_only_loss_and_perplexity_are_minimised_and_none_is_logged_negated(tmp_path, metric, best):
    trained(tmp_path, dev_evaluator=Classic(metric, [2.0, torch.tensor(1.0), 3.0]), evaluation_steps=2)
    assert logged(tmp_path, f"best_score_for_{metric}")[-1] == best
    assert read(tmp_path / "ck_report.json")["eval_scores_on_dev"] == {metric: best}


@pytest.mark.parametrize(("save_best_model", "kept_step"), [(True, 3), (False, 5)])
def test_ties_use_patience_and_early_stopping_returns_with_the_kept_model(tmp_path, save_best_model, kept_step):
    evaluator = Classic("f1", [0.2, 0.1, 0.5, 0.5, 0.4, 0.9])
    trainer = make(tmp_path, dev_evaluator=evaluator, evaluation_steps=1, early_stop=2, save_best_model=save_best_model)
    assert trainer.train().stopped_early
    assert logged(tmp_path, "patience_used") == [0, 1, 0, 1, 2]
    assert read(tmp_path / "ck_report.json")["saved_at_total_steps"] == kept_step
    assert_same(trainer.model, evaluator.weights[kept_step - 1])


def test_the_files_of_a_run_at_the_path_as_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = make("run", dev_evaluator=Classic("f1", [0.25, 0.5, 0.25]), epochs=2, evaluation_steps=4)
    trainer.up_model.norm.requires_grad_(False)
    assert trainer.output_path == "run"
    assert not list(tmp_path.iterdir())
    trainer.train()

    (folder,) = tmp_path.iterdir()
    for name in ("0_OwnUpstream/up.pt", "1_OwnHead/head.pt", "evaluator.log", "tensorboard/events.out.*"):
        assert list(tmp_path.glob(f"run/{name}"))
    assert read(folder / "modules.json") == [
        {"idx": 0, "name": "0", "path": "0_OwnUpstream", "type": __name__},
        {"idx": 1, "name": "1", "path": "1_OwnHead", "type": __name__},
    ]
    assert read(folder / "ck_report.json") == {
        "epoch": 2,
        "total_epochs": 2,
        "steps": 2,
        "saved_at_total_steps": 8,
        "steps_per_epoch": 6,
        "evaluation_steps": 4,
        "train_batch_size": 4,
        "training_examples (when pos_num=1 for ranking)": 22,
        "eval_scores_on_dev": {"f1": 0.5},
    }
    assert read(folder / "hyperparams.json").items() >= {"seed": 122, "optimizer_params": {"lr": 0.01}}.items()
    log = (folder / "log.out").read_text()
    assert "(embedding): Embedding(28, 16)" in log
    assert "531 total, 499 trainable, 32 frozen" in log
    assert "step 12, epoch 2: f1 0.2500 | best f1 0.5000 | patience used 1/20 | took " in log


def test_without_an_evaluator_the_last_model_is_saved(tmp_path):
    trainer = trained(tmp_path, report_model=False)
    assert read(tmp_path / "ck_report.json")["saved_at_total_steps"] == 6
    assert_same(OwnUpstream().reload(str(tmp_path)), tiny.weights(trainer.up_model))
    assert "trainable" not in (tmp_path / "log.out").read_text()


@pytest.mark.parametrize(
    ("fp16", "level", "dtype"), [(False, "O2", torch.float32), (True, "O0", torch.float32), (True, "O2", torch.float16)]
)
def test_precision(tmp_path, fp16, level, dtype):
    trainer, seen = make(tmp_path, fp16=fp16, fp16_opt_level=level), set()
    trainer.down_layer.register_forward_hook(lambda module, inputs, output: seen.add(output[1].dtype))
    trainer.train()
    assert seen == {dtype}


@pytest.mark.parametrize("whole_batches", [False, True])
@pytest.mark.parametrize("crash_step", [1, 3, 5, 8])
def test_restore_training_is_exact(tmp_path, whole_batches, crash_step):
    def run(name, **options):
        data = WholeBatches(ROWS) if whole_batches else ROWS
        options |= {"epochs": 3, "accumulation_steps": 2, "evaluation_steps": 2, "dropout": 0.3, "train_dataset": data}
        return trained(tmp_path / name, dev_evaluator=Classic("loss"), **options)

    whole = run("whole")
    with pytest.raises(RuntimeError, match="crash"):
        run("broken", callbacks=[At(crash_step, crash)])
    # Once there is a checkpoint, the weights that the script starts with no longer matter.
    restored = run("broken", restore_training=True, init=int(crash_step > 2))
    assert_same(restored.model, tiny.weights(whole.model))
    assert tiny.metrics(tmp_path / "broken") == tiny.metrics(tmp_path / "whole")
    assert read(tmp_path / "broken/ck_report.json") == read(tmp_path / "whole/ck_report.json")


def test_a_signal_pauses_before_a_classic_evaluation_and_train_continues(tmp_path):
    evaluator, stop = Classic(), At(3, lambda: signal.raise_signal(signal.SIGTERM))
    trainer = make(tmp_path, dev_evaluator=evaluator, evaluation_steps=3, callbacks=[stop])
    with pytest.raises(finetune.Paused, match="restore_training=True"):
        trainer.train()
    assert evaluator.calls == []
    trainer.train()
    assert evaluator.calls == [(0, 3), (0, 6)]


@pytest.mark.parametrize("has_head", [True, False])
def test_a_folder_of_an_old_trainer_restores_its_weights_and_says_so(tmp_path, has_head):
    head = OwnHead() if has_head else heads.EmptyHeads()
    old = finetune.Model(OwnUpstream(), head)
    names = [f"{i}_{type(module).__name__}" for i, module in enumerate(old)]
    for name, module in zip(names, old, strict=True):
        (tmp_path / name).mkdir()
        if module.state_dict():
            module.save(str(tmp_path / name))
    (tmp_path / "modules.json").write_text(json.dumps([{"path": name} for name in names]))

    parts = {} if has_head else {"down_layer": None}
    trainer = make(tmp_path, init=5, restore_training=True, optimizer_params={"lr": 0.0}, **parts)
    if not has_head:
        trainer.up_model.register_forward_hook(
            lambda module, inputs, output: output["token_embeddings"].square().mean()
        )
    trainer.train()
    assert_same(trainer.model, tiny.weights(old))
    assert "holds weights but no checkpoint" in (tmp_path / "log.out").read_text()


def test_restoring_from_nothing_is_an_error(tmp_path):
    with pytest.raises(FinetuneError, match="nothing to restore"):
        trained(tmp_path / "run", dev_evaluator=Classic(), restore_training=True)
    assert not list(tmp_path.iterdir())


def test_a_used_folder_is_refused_untouched_and_each_remedy_works(tmp_path):
    def contents():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}

    folder = tmp_path / "run"
    trained(folder)
    before, refused = contents(), make(folder, dev_evaluator=Classic())
    for _ in range(2):
        with pytest.raises(FinetuneError, match=r"restore_training=True.*overwrite=True.*output_path"):
            refused.train()
    assert contents() == before

    refused.output_path = tmp_path / "other"
    assert refused.train().output == tmp_path / "other"
    assert make(folder, restore_training=True, epochs=2).train().steps == 12
    trained(folder, overwrite=True)
    assert len(logged(folder, "lr")) == read(folder / "ck_report.json")["saved_at_total_steps"] == 6


def test_save_writes_the_present_model_and_spares_the_kept_one(tmp_path):
    upstream, head = tiny.classifier()
    trainer = trained(tmp_path / "run", up_model=upstream, down_layer=head)
    kept = tiny.weights(trainer.model)
    nn.init.zeros_(head.classifier.weight)
    for folder in (tmp_path / "copy", tmp_path / "run"):
        trainer.save(str(folder), {"f1": torch.tensor(0.5)})
        assert read(folder / "ck_report.json") == {"f1": 0.5}
        assert_same(finetune.Model.load(folder), tiny.weights(trainer.model))
    assert_same(finetune.Model.load(next(tmp_path.glob("run/best/step-*"))), kept)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_path": None}, "output_path is required"),
        ({"train_dataset": None}, "train_dataset"),
        ({"per_gpu_train_batch_size": 0}, "^per_gpu_train_batch_size must be at least 1, not 0"),
        ({"dev_batch_size": 0}, "^dev_batch_size must be at least 1"),
        ({"evaluation_steps": "often"}, "^evaluation_steps must be a whole number"),
        ({"scheduler": "linear"}, "^scheduler must be one of warmuplinear"),
        ({"fp16": True, "fp16_opt_level": "01"}, "fp16_opt_level must be one of O0"),
        ({"visiable_device": "first"}, "visiable_device must be GPU ids"),
        ({"device": "abacus"}, "device"),
        ({"n_gpu": 2, "visiable_device": "2,3"}, "accelerate launch --multi_gpu --num_processes 2 --gpu_ids 2,3"),
        ({"optimizer_class": torch.optim.AdamW, "optimizer_params": {"correct_bias": False}}, "finetune.AdamW"),
        ({"dev_evaluator": Classic(), "dev_dataset": None}, "dev_dataset"),
        ({"dev_evaluator": ClassificationEvaluator(), "dev_dataset": None}, "dev_dataset"),
        ({"dev_evaluator": Classic(None)}, "early_stop_on"),
        ({"dev_evaluator": Classic}, "is a class"),
        ({"dev_evaluator": "accuracy"}, "is not an evaluator"),
        ({"overwrit": True}, "Did you mean 'overwrite'"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(FinetuneError, match=message):
        trained(tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_an_unknown_early_stop_on_lists_the_scores(tmp_path):
    with pytest.raises(FinetuneError, match="early_stop_on to one of its scores: accuracy, loss"):
        trained(tmp_path, dev_evaluator=Classic("f1"))


def test_gpu_ids_choose_one_gpu_and_idle_ones_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda name: torch.device(name or "cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.device_name(None, devices.gpu_ids("2, 3"), None) == "cuda:2"
    assert devices.device_name("cpu", ["2"], None) == devices.device_name(None, devices.gpu_ids(-1), None) == "cpu"
    with pytest.raises(FinetuneError, match="names GPU 7"):
        make(tmp_path, visible_device="7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert devices.device_name("cuda", ["7"], 1) == "cuda:3"
    assert "accelerate launch --multi_gpu --num_processes 4 " in devices.idle_gpus_notice("cuda:0", ["0"])
    assert devices.idle_gpus_notice("cpu", ["0"]) is None
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert devices.device_name(None, ["7"], 4) == "cuda"
    assert devices.idle_gpus_notice("cuda", ["0"]) is None


def test_two_processes_equal_one_and_only_the_main_one_evaluates(tmp_path):
    script = """
import sys
from test_model_trainer import Classic, trained
evaluator = Classic("loss")
trainer = trained(sys.argv[1], dev_evaluator=evaluator, evaluation_steps=2, per_gpu_train_batch_size=2, n_gpu=2)
print([len(evaluator.calls), trainer.down_layer.bias.tolist()])
"""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    environment = os.environ | place | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, tmp_path / "two"]
    processes = [
        subprocess.Popen(command, env=environment | {"RANK": rank, "LOCAL_RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        alone = trained(tmp_path / "one", dev_evaluator=Classic("loss"), evaluation_steps=2)
        outputs = [json.loads(process.communicate(timeout=120)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    bias = pytest.approx(alone.down_layer.bias.tolist(), abs=1e-6)
    assert outputs == [[3, bias], [0, bias]]
    assert read(tmp_path / "two/ck_report.json")["train_batch_size"] == 4


def test_time_diff_shows_days():
    start = datetime(2026, 1, 1)
    assert ModelTrainer.time_diff(start, start + timedelta(hours=1, minutes=2, seconds=3)) == "1h 2m 3s"
    assert ModelTrainer.time_diff(start, start + timedelta(days=40, seconds=3)) == "40d 0h 0m 3s"
    assert ModelTrainer.time_diff(10.0, 71.2) == "1m 1s"


def test_count_params_and_set_seed(caplog):
    finetune.set_seed(3, 0)
    head = OwnHead()
    finetune.set_seed(3, n_gpu=1)
    assert_same(OwnHead(), tiny.weights(head))
    head.bias.requires_grad = False
    assert finetune.count_params(nn.Sequential(head, head), print_details=True) == (51, 48, 3)
    assert "0.bias [3] frozen" in caplog.text
