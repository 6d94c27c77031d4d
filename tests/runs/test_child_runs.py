"""A recipe reads once, and runs on parts of what it read."""

import dataclasses

import tiny
import torch

import finetune
from finetune.runs.one_run import run
from finetune.runs.splits import read
from finetune.settings.options import RunSettings
from finetune.trainer.trainer import Caller


def test_a_run_on_selected_rows_is_the_run_on_files_of_those_rows(tmp_path, bert_folder):
    rows, options = tiny.rows(24), {"model": str(bert_folder), "epochs": 2, "batch_size": 4}
    path = tiny.write_csv(tmp_path / "all.csv", rows)
    settings = RunSettings.of(options | {"train": str(path), "test": str(path)})
    splits = read(settings)
    path.unlink()

    for fold, dev in enumerate([range(6), range(18, 24)]):
        train = [index for index in range(24) if index not in dev]
        child = dataclasses.replace(settings, output=str(tmp_path / f"fold{fold}"))
        found = run(child, splits.select(train, dev), Caller())
        parts = {"train": [rows[index] for index in train], "dev": [rows[index] for index in dev]}
        wanted = finetune.train(output=tmp_path / f"alone{fold}", **parts, **options)

        assert found.scores == wanted.scores
        assert not found.test_scores
        weights = (tiny.weights(finetune.Model.load(each.output)) for each in (found, wanted))
        torch.testing.assert_close(*weights, rtol=0, atol=0)
