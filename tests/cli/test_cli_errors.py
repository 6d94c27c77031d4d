"""Bad input gives one message and a non-zero status, and leaves every file as it was."""

import shutil
from pathlib import Path

import pytest
import tiny

import finetune
from finetune.cli import main

TRAIN = "train --model model --train train.csv --max-steps 1 --output"

BAD_TRAINING = {
    "--train absent.csv": "absent.csv",
    "--train model": "model",
    "--train empty.csv": "empty.csv",
    "--train one_label.csv": "two or more",
    "--dev absent.csv": "absent.csv",
    "--dev unseen.csv": "line 3: the label 'plant'",
    "--text-column body": "'body'",
    "--label-column topic": "'topic'",
    "--group-column author": "'author'",
    "--model no/such-model": "no/such-model",
    "--model train.csv": "train.csv",
    "--model notes": "notes",
    "--epochs 0": "--epochs",
    "--epochs many": "--epochs",
    "--lr nan": "--lr",
    "--batch-size -1": "--batch-size",
    "--max-length 500": "66",
    "--class-weights heavy": "balanced",
    "--task poetry": "classification",
    "--metric bleu": "f1_macro",
    "--device abacus": "abacus",
    "--learning-rate 1": "--learning-rate",
    "--config absent.toml": "absent.toml",
    "--config train.csv": "TOML",
    "--config typo.toml": "'epochs'",
}
BAD_COMMANDS = {
    f"{TRAIN} run": "--overwrite",
    f"{TRAIN} notes": "not empty",
    f"{TRAIN} train.csv": "is a file",
    f"{TRAIN} train.csv/run": "train.csv",
    f"{TRAIN} run --overwrite --metric bleu": "bleu",
    f"{TRAIN} run --overwrite --dev unseen.csv": "plant",
    f"{TRAIN} run --overwrite --model no/such-model": "no/such-model",
    f"{TRAIN} notes --overwrite": "log.out",
    f"{TRAIN} runs/new --metric bleu": "bleu",
    "train --train train.csv --output new": "--model",
    "evaluate run absent.csv": "absent.csv",
    "evaluate run unseen.csv": "line 3: the label 'plant'",
    "evaluate run train.csv --label-column topic": "'topic'",
    "evaluate run unlabelled.csv": "label",
    "evaluate absent train.csv": "There is no folder absent",
    "evaluate model train.csv": "no trained head",
    "evaluate notes train.csv": "no saved model",
    "predict run absent.csv": "absent.csv",
    "predict run train.csv --text-column body": "'body'",
    "predict run train.csv --top-k 0": "--top-k",
    "predict run train.csv --batch-size 0": "--batch-size",
    "predict run train.csv --device abacus": "abacus",
    "predict train.csv run": "train.csv",
    "predict run": "FILE",
} | {f"{TRAIN} new {flags}": message for flags, message in BAD_TRAINING.items()}


@pytest.fixture(scope="module")
def template(bert_folder, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("files"), tiny.rows(30)
    shutil.copytree(bert_folder, folder / "model")
    tiny.write_csv(folder / "train.csv", rows)
    tiny.write_csv(folder / "unseen.csv", [rows[0], {"text": "the green one", "label": "plant"}])
    tiny.write_csv(folder / "one_label.csv", rows[::3])
    tiny.write_csv(folder / "unlabelled.csv", [{"text": row["text"]} for row in rows])
    (folder / "empty.csv").touch()
    (folder / "typo.toml").write_text("epoch = 3\n")
    (folder / "notes").mkdir()
    (folder / "notes/log.out").write_text("another program's")
    finetune.train(model=folder / "model", train=folder / "train.csv", output=folder / "run", max_steps=1)
    return folder


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(("command", "message"), BAD_COMMANDS.items(), ids=list(BAD_COMMANDS))
def test_bad_input(command, message, template, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "files"))
    before = contents()
    capsys.readouterr()
    try:
        status = main(command.split())
    except SystemExit as ending:
        status = ending.code
    printed = capsys.readouterr()
    assert status in (1, 2)
    assert printed.out == ""
    *notices, last = printed.err.splitlines()
    assert last.startswith("Error: ")
    assert message in last
    assert not any("Error" in line or "Traceback" in line for line in notices)
    assert contents() == before
