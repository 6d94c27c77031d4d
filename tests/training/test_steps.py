"""Each kind of step against a plain torch loop, and through a pause."""

import itertools
import logging
from typing import NamedTuple

import pytest
import tiny
import torch
from plain_modules import BARE, MSE, assert_resumes, assert_same_weights, loader, network, sgd, update
from torch import nn
from torch.utils.data import DataLoader

import finetune
from finetune.model.collation import to_device


def fit(output, model, data=None, dev=None, **options):
    options = BARE | {"loss": MSE, "optimizer": sgd(model)} | options
    return finetune.Trainer(model, data or loader(), dev, output=output, **options).fit()


def batches(**options):
    return list(loader(**options)) * 3


def test_a_plain_module_trains_scores_predicts_and_reloads(tmp_path):
    model, reference, dev = network(), network(), loader(7, seed=2)

    def mae(predictions, references):
        return sum(abs(found - wanted).item() for found, wanted in zip(predictions, references, strict=True)) / 7

    trainer = finetune.Trainer(
        model,
        loader(),
        dev,
        output=tmp_path / "run",
        loss=MSE,
        optimizer=sgd(model),
        evaluator=mae,
        keep="last",
        **BARE,
    )
    result, optimizer = trainer.fit(), sgd(reference)
    for inputs, targets in batches():
        update(optimizer, MSE(reference(inputs), targets))
    assert_same_weights(model, reference)
    inputs, targets = dev.dataset.tensors
    errors = (reference(inputs) - targets).detach()
    assert result.scores == pytest.approx(
        {"mae": errors.abs().mean().item(), "loss": errors.square().mean().item()}, rel=1e-3
    )
    for rows in (list(inputs), [(row,) for row in inputs]):
        assert [each.item() for each in trainer.predict(rows)] == pytest.approx(model(inputs)[:, 0].tolist(), abs=1e-6)
    assert_same_weights(finetune.Model.load(tmp_path / "run", parts=[network()]).upstream, model)
    assert_resumes(tmp_path, lambda model: {})


class Picky(finetune.Step):
    """Skips batches whose first target is negative, and notes what it sees."""

    def __init__(self):
        self.seen = []

    def training_step(self, run, batch):
        self.seen.append((run.epoch, run.progress))
        inputs, targets = batch
        if targets[0] < 0:
            return None
        return {"loss": run.model(batch)[0], "size": len(inputs), "bar": {"target": targets.mean()}}

    def evaluation_step(self, run, batch):
        return {"error": run.model(batch)[0], "target": batch[1].mean()}

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_a_step_skips_batches_logs_values_and_scores_by_example_count(tmp_path, caplog):
    caplog.set_level(logging.INFO, "finetune")
    model, reference, step, dev = network(), network(), Picky(), loader(7, seed=2)
    result = fit(tmp_path / "run", model, dev=dev, step=step, accumulation_steps=5, keep="last")
    inputs, targets = (torch.cat(part) for part in zip(*(each for each in loader() if each[1][0] >= 0), strict=True))
    assert 0 < len(inputs) < 18
    optimizer = sgd(reference)
    for _ in range(3):
        update(optimizer, MSE(reference(inputs), targets))
    assert_same_weights(model, reference)
    assert step.seen == [(epoch, epoch / 3) for epoch in range(3) for _ in range(5)]
    assert tiny.metrics(tmp_path / "run")[0]["target_train"] == pytest.approx(targets.mean().item())
    assert f"target {targets.mean():.4g}" in caplog.text
    assert "size" not in caplog.text

    inputs, targets = dev.dataset.tensors
    expected = {"error": MSE(reference(inputs), targets).item(), "target": targets.mean().item()}
    assert result.scores == pytest.approx(expected, rel=1e-3)
    assert finetune.Trainer(model, loss=MSE, step=step).evaluate(dev) == pytest.approx(expected, rel=1e-3)

    steps = []
    assert_resumes(tmp_path, lambda model: {"step": steps.append(Picky()) or steps[-1]})
    assert steps[2].seen == steps[0].seen


@pytest.mark.parametrize("result", ["loss", (torch.ones(()), 1), torch.ones(2), {"value": 1.0}, 1.0], ids=str)
def test_any_other_result_of_a_step_is_an_error(result, tmp_path):
    class Odd(finetune.Step):
        def training_step(self, run, batch):
            return result

    with pytest.raises(finetune.FinetuneError, match="training_step must return"):
        fit(tmp_path, network(), step=Odd())


def test_a_none_batch_is_skipped_with_a_notice(tmp_path, caplog):
    given = list(loader())
    model, reference = network(), network()
    holed = DataLoader([0, 1, -1, 2, 3, 4], None, collate_fn=lambda place: None if place < 0 else given[place])
    result = fit(tmp_path / "holed", model, holed, holed, keep="last")
    whole = fit(tmp_path / "whole", reference, dev=loader(), keep="last")
    assert result.scores["loss"] == pytest.approx(whole.scores["loss"])
    assert_same_weights(model, reference)
    assert "Batch 3 of epoch 3 is None and is skipped" in caplog.text


def test_nested_batches_reach_the_device():
    class Pair(NamedTuple):
        left: torch.Tensor
        right: list

    moved = to_device({"pair": Pair(torch.ones(1), [{"deep": torch.ones(1)}, "text"])}, "meta")["pair"]
    assert (moved.left.device.type, moved.right[0]["deep"].device.type, moved.right[1]) == ("meta", "meta", "text")


class Opposed(finetune.Step):
    def training_step(self, run, batch):
        net = run.model.upstream
        assert [net[0].weight.requires_grad, net[5].weight.requires_grad] == [i == run.optimizer_index for i in (0, 1)]
        return run.model(batch)[0] * (1, -0.1)[run.optimizer_index]


def two(model, frequencies):
    optimizers = sgd(model[:3]), torch.optim.Adam(model[3:].parameters(), 0.01)
    schedulers = (torch.optim.lr_scheduler.ExponentialLR(each, 0.9) for each in optimizers)
    return [
        finetune.Optimization(*each[:2], frequency=each[2])
        for each in zip(optimizers, schedulers, frequencies, strict=True)
    ]


@pytest.mark.parametrize("frequencies", [(None, None), (2, 1)])
def test_two_optimizers_take_turns(frequencies, tmp_path):
    model, reference = network(), network()
    fit(tmp_path / "run", model, step=Opposed(), optimizer=two(model, frequencies))
    both, turns = two(reference, frequencies), [[0], [0], [1]] if frequencies[0] else [[0, 1]]
    for (inputs, targets), due in zip(batches(), itertools.cycle(turns)):
        for index in due:
            update(both[index].optimizer, MSE(reference(inputs), targets) * (1, -0.1)[index])
            both[index].scheduler.step()
    assert_same_weights(model, reference)
    assert all(weight.requires_grad for weight in model.parameters())
    assert tiny.metrics(tmp_path / "run")[2]["loss_train/1"] < 0
    assert_resumes(tmp_path, lambda model: {"step": Opposed(), "optimizer": two(model, frequencies)})


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), 0.5, max_iter=3, history_size=4, line_search_fn="strong_wolfe")


def test_an_optimizer_that_takes_a_closure(tmp_path):
    model, reference = network(), network()
    data = loader()
    data.dataset.tensors[1][9] = torch.nan
    assert fit(tmp_path / "run", model, data, optimizer=lbfgs(model)).skipped_steps == 3
    optimizer = lbfgs(reference)
    for inputs, targets in (batch for batch in list(data) * 3 if batch[1].isfinite().all()):

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = MSE(reference(inputs), targets)
            loss.backward()
            return loss

        optimizer.step(closure)
    assert_same_weights(model, reference)
    assert_resumes(tmp_path, lambda model: {"optimizer": lbfgs(model)})
    with pytest.raises(finetune.FinetuneError, match="bf16 or fp32"):
        fit(tmp_path / "half", model, optimizer=lbfgs(model), precision="fp16")


class EveryOther(finetune.ManualStep):
    def training_step(self, run, batch):
        loss = run.model(batch)[0]
        self.backward(loss / 2)
        if run.step % 2:
            self.update(run.optimizers[0])
        return loss


def test_manual_optimization_keeps_its_gradients_across_steps_and_pauses(tmp_path):
    model, reference = network(), network()
    fit(tmp_path / "run", model, step=EveryOther())
    optimizer = sgd(reference)
    for step, (inputs, targets) in enumerate(batches()):
        (MSE(reference(inputs), targets) / 2).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)
    assert_resumes(tmp_path, lambda model: {"step": EveryOther()})
    assert_resumes(tmp_path / "half", lambda model: {"step": EveryOther(), "precision": "fp16"})


def test_a_bad_manual_step_leaves_running_statistics_alone(tmp_path):
    model, data = nn.Sequential(nn.BatchNorm1d(3), network()), loader()
    data.dataset.tensors[0][9] = torch.nan
    assert fit(tmp_path, model, data, step=finetune.ManualStep()).skipped_steps == 3
    assert all(value.isfinite().all() for value in model.state_dict().values())


class Recurrent(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.out = nn.LSTM(3, 4, batch_first=True), nn.Sequential(nn.Dropout(dropout), nn.Linear(4, 1))

    def forward(self, inputs, state=None):
        outputs, state = self.lstm(inputs, state)
        return self.out(outputs), state


class InParts(finetune.TruncatedStep):
    def training_step(self, run, batch):
        outputs, state = run.model.upstream(batch[0], self.state)
        return {"loss": MSE(outputs, batch[1]), "state": state}


class Backwards(InParts):
    def split(self, batch):
        return super().split(batch)[::-1]


@pytest.mark.parametrize(("step", "starts"), [(InParts, (0, 3, 6)), (Backwards, (6, 3, 0))])
def test_truncated_back_propagation_carries_each_micro_batchs_state(step, starts, tmp_path):
    model, reference = Recurrent(), Recurrent()
    fit(tmp_path / "run", model, loader(size=2, shape=(8, 3)), step=step(3), accumulation_steps=2)
    optimizer = sgd(reference)
    for inputs, targets in batches(shape=(8, 3)):
        state = None
        for start in starts:
            outputs, state = reference(inputs[:, start : start + 3], state)
            update(optimizer, MSE(outputs, targets[:, start : start + 3]))
            state = tuple(each.detach() for each in state)
    assert_same_weights(model, reference)
    assert_resumes(tmp_path, lambda model: {"step": step(3)}, Recurrent, shape=(8, 3))


def test_auxiliary_data_is_drawn_alongside_and_starts_again(tmp_path):
    model, reference = network(), network()
    fit(tmp_path / "run", model, auxiliary_data=loader(7, 2, seed=3))
    optimizer = sgd(reference)
    for main, other in zip(batches(), itertools.cycle(loader(7, 2, seed=3))):
        update(optimizer, MSE(reference(main[0]), main[1]) + MSE(reference(other[0]), other[1]))
    assert_same_weights(model, reference)
    assert_resumes(tmp_path, lambda model: {"auxiliary_data": loader(7, 2, shuffle=True, seed=3)})
    rows = {"train_data": tiny.rows(18), "auxiliary_data": tiny.rows(10, seed=1), "batch_size": 4, "loss": None}
    assert_resumes(tmp_path / "rows", lambda model: rows, lambda dropout: tiny.classifier(dropout=dropout))
