"""The runs that the first release paused."""

import json
import shutil
from pathlib import Path

import places
import pytest
import tiny
import torch
from safetensors.torch import load_file

import finetune

RECORDED = places.FIXTURES / "first-release"


def unpacked(case, folder, monkeypatch):
    shutil.unpack_archive(RECORDED / f"{case}.tar.xz", folder)
    monkeypatch.chdir(folder)
    return json.loads(Path("expected.json").read_text())


def assert_ends_as_recorded(expected):
    losses = [record["loss_train"] for record in tiny.metrics(Path("run")) if "loss_train" in record]
    assert losses == pytest.approx(expected["losses"], abs=1e-4)
    found, wanted = tiny.weights(finetune.Model.load("run")), load_file("finished.safetensors")
    assert found.keys() == wanted.keys()
    errors = torch.cat([(found[name] - wanted[name]).abs().flatten() for name in wanted])
    # A few weights, such as the keys' biases, have only rounding noise for a gradient, which Adam makes a step of.
    assert errors.quantile(0.97) < 2e-5
    assert errors.max() < 1e-2
