"""The command line and its Python mirror, on good input."""

import json
import os
import pty
import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import places
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

import finetune
import heads
from finetune.cli import main
from finetune.settings.options import RunSettings
from finetune.trainer import trainer

TRAIN, TEST = tiny.rows(90, longest=5), tiny.rows(30, seed=1)
TEXTS, GOLD = [row["text"] for row in TEST], [row["label"] for row in TEST]
RECIPE = {"epochs": 6, "lr": 0.01, "patience": 0, "metric": "loss"}


@pytest.fixture
def command(capsys):
    def call(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return printed

    return call


@pytest.fixture
def train(command, bert_folder, tmp_path):
    def call(file, *options):
        file = tiny.write_csv(tmp_path / "train.csv", file) if isinstance(file, list) else file
        arguments = "--model", bert_folder, "--train", file, "--output", tmp_path / "run", "--max-steps", 2
        return command("train", *arguments, "--recipe", "plain", *options)

    return call


@pytest.fixture
def given_to_trainer(monkeypatch):
    """The training and dev rows of each run."""
    given, original = [], trainer.Trainer.__init__

    def recording(self, model, train_data, dev_data, **options):
        given.append((train_data, dev_data))
        original(self, model, train_data, dev_data, **options)

    monkeypatch.setattr(trainer.Trainer, "__init__", recording)
    return given


@pytest.fixture(scope="module")
def run(bert_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    tiny.write_csv(folder / "test.csv", TEST)
    finetune.train(
        model=bert_folder, train=tiny.write_csv(folder / "train.csv", TRAIN), output=folder / "run", **RECIPE
    )
    return folder / "run"


def plain_probabilities(run, *texts):
    """From the saved files, with transformers and torch alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "0_Upstream")
    model = transformers.AutoModel.from_pretrained(run / "0_Upstream")
    head = load_file(run / "1_ClassificationHead/model.safetensors")
    inputs = (tokenizer(*([text] for text in each), return_tensors="pt") for each in zip(*texts, strict=True))
    states = [model(**each).last_hidden_state for each in inputs]
    if len(texts) == 2:  # pairs get BERT's own head
        pooled = (torch.cat([each[:, 0] for each in states]) @ head["pooler.weight"].T + head["pooler.bias"]).tanh()
    else:
        pooled = torch.cat([each.mean(1) for each in states])
    return (pooled @ head["classifier.weight"].T + head["classifier.bias"]).softmax(1).detach()


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_the_command_trains_the_model_that_python_does(command, run, bert_folder, tmp_path):
    flags = [word for name, value in RECIPE.items() for word in (f"--{name}", value)]
    printed = command(
        "train", "--model", bert_folder, "--train", run.parent / "train.csv", "--output", tmp_path, *flags
    )
    scores = dict(line.split() for line in printed.out.splitlines())
    assert float(scores["accuracy"]) > 0.85
    assert "holding out 9 of 90" in printed.err
    assert "holding out 9 of 90" in (tmp_path / "log.out").read_text()
    assert finetune.load(tmp_path).predict(TEXTS) == finetune.load(run).predict(TEXTS)


def test_evaluate_prints_one_flat_object_with_scikit_learns_scores(command, run):
    probabilities = plain_probabilities(run, TEXTS)
    predicted = [tiny.LABELS[i] for i in probabilities.argmax(1)]
    expected = {
        "accuracy": metrics.accuracy_score(GOLD, predicted),
        "f1_macro": metrics.f1_score(GOLD, predicted, average="macro"),
        "f1_weighted": metrics.f1_score(GOLD, predicted, average="weighted"),
        "mcc": metrics.matthews_corrcoef(GOLD, predicted),
        "loss": metrics.log_loss(GOLD, probabilities.numpy()),
    }
    file = run.parent / "test.csv"
    found = json.loads(command("evaluate", run, file, "--json").out)
    assert found.pop("loss_ci95_low") < expected["loss"] < found.pop("loss_ci95_high")
    assert found == pytest.approx(expected, rel=1e-4)
    assert f"{expected['accuracy']:.4f}" in command("evaluate", run, file).out
    details = json.loads(command("evaluate", run, file, "--json", "--details").out)
    assert details["confusion_matrix"]["counts"] == metrics.confusion_matrix(GOLD, predicted).tolist()
    assert all(label in command("evaluate", run, file, "--details").out for label in tiny.LABELS)


def test_evaluate_matches_labels_by_name_whatever_their_order_and_with_one_absent(command, run, tmp_path):
    rows = [{"label": row["label"], "text": row["text"]} for row in reversed(TEST) if row["label"] != "animal"]
    predicted = [tiny.LABELS[i] for i in plain_probabilities(run, [row["text"] for row in rows]).argmax(1)]
    scores = json.loads(command("evaluate", run, tiny.write_csv(tmp_path / "part.csv", rows), "--json").out)
    assert scores["accuracy"] == metrics.accuracy_score([row["label"] for row in rows], predicted)


def test_evaluate_reads_a_file_for_a_model_with_numbered_labels(command, tmp_path):
    model = finetune.Model(tiny.upstream(), heads.ClassificationHead(tiny.HIDDEN, 3))
    model.save(tmp_path / "model")
    numbers = [tiny.LABELS.index(label) for label in GOLD]
    file = tiny.write_csv(tmp_path / "test.csv", [{"text": t, "label": n} for t, n in zip(TEXTS, numbers, strict=True)])
    accuracy = metrics.accuracy_score(numbers, plain_probabilities(tmp_path / "model", TEXTS).argmax(1))
    assert json.loads(command("evaluate", tmp_path / "model", file, "--json").out)["accuracy"] == accuracy
    assert "support" in command("evaluate", tmp_path / "model", file, "--details").out


def test_predict_prints_a_line_for_each_row_in_order(command, run, tmp_path):
    texts = [*TEXTS[:4], "", *TEXTS[4:9]]
    file = tiny.write_csv(tmp_path / "new.csv", [{"id": i, "text": text} for i, text in enumerate(texts)])
    plain = json_lines(command("predict", run, file).out)
    full = json_lines(command("predict", run, file, "--top-k", 2, "--probabilities", "--batch-size", 3).out)
    for short, long, expected in zip(plain, full, plain_probabilities(run, texts), strict=True):
        scores, rows = expected.topk(2)
        best = [
            {"label": tiny.LABELS[row], "score": pytest.approx(score, abs=1e-5)}
            for score, row in zip(scores.tolist(), rows, strict=True)
        ]
        assert short == best[0]
        assert long["top_k"] == best
        assert long["probabilities"] == pytest.approx(dict(zip(tiny.LABELS, expected.tolist(), strict=True)), abs=1e-5)
    assert finetune.load(run).predict(texts) == plain


def test_predict_takes_no_texts_and_refuses_a_bare_string_or_a_pair(run):
    predictor = finetune.load(run)
    assert predictor.predict([]) == []
    for inputs in ("cat", [("cat", "dog")], [None]):
        with pytest.raises(finetune.FinetuneError):
            predictor.predict(inputs)


@pytest.mark.parametrize("flags", [[], ["--text-column", "premise", "hypothesis", "--label-column", "label"]])
def test_pairs(command, train, flags, tmp_path):
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    train([{"premise": a, "hypothesis": b, "label": label} for (a, b), label in zip(pairs, GOLD, strict=True)], *flags)
    records = json_lines(command("predict", tmp_path / "run", tmp_path / "train.csv").out)
    expected = plain_probabilities(tmp_path / "run", *zip(*pairs, strict=True)).amax(1).tolist()
    assert [record["score"] for record in records] == pytest.approx(expected, abs=1e-5)
    assert finetune.load(tmp_path / "run").predict(pairs) == records


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("train.tsv", ["text\tlabel", *(f"{row['text']}\t{row['label']}" for row in TEST)]),
        ("train.jsonl", list(map(json.dumps, TEST))),
    ],
    ids=["tsv", "jsonl"],
)
def test_each_format_gives_the_same_run(command, train, name, lines, tmp_path):
    train(TEST)
    expected = command("predict", tmp_path / "run", tmp_path / "train.csv").out
    (tmp_path / name).write_text("\n".join(lines) + "\n")
    train(tmp_path / name, "--overwrite")
    assert command("predict", tmp_path / "run", tmp_path / name).out == expected


def test_a_dev_file_is_scored_and_nothing_is_held_out(command, train, run, given_to_trainer, tmp_path):
    printed = train(TRAIN, "--dev", run.parent / "test.csv")
    assert [len(rows) for rows in given_to_trainer[0]] == [90, 30]
    assert "holding out" not in printed.err
    assert printed.out == command("evaluate", tmp_path / "run", run.parent / "test.csv").out


def test_the_hold_out_is_seeded_and_stratified_and_keeps_a_class_of_one(train, given_to_trainer):
    for seed in (1, 1, 2):
        train([*TRAIN, {"text": "so so", "label": "rare"}], "--seed", seed, "--overwrite")
    first, again, other = given_to_trainer
    assert first == again != other
    kept, held = first
    assert Counter(row["label"] for row in held) == dict.fromkeys(tiny.LABELS, 3)
    assert not {row["text"] for row in kept} & {row["text"] for row in held}


def test_groups_stay_on_one_side(train, given_to_trainer):
    rows = [row | {"text": f"{row['text']} {i}", "author": f"a{i // 3}"} for i, row in enumerate(TRAIN)]
    train(rows, "--group-column", "author")
    author = {row["text"]: row["author"] for row in rows}
    kept, held = ({author[row["text"]] for row in part} for part in given_to_trainer[0])
    assert held
    assert not kept & held


@pytest.mark.parametrize(("metric", "key", "choose"), [("mcc", "eval_mcc_dev", max), ("loss", "loss_dev", min)])
def test_metric_chooses_the_deciding_score(train, metric, key, choose, tmp_path):
    train(TRAIN, "--metric", metric, "--eval-steps", 1, "--scheduler", "constantlr")
    records = [record for record in tiny.metrics(tmp_path / "run") if key in record]
    assert records[-1][f"best_score_for_{metric}"] == choose(record[key] for record in records)


def test_balanced_class_weights_are_scikit_learns(train, tmp_path):
    rows = [row for i, row in enumerate(TRAIN) if row["label"] == "animal" or i < 20]
    train(rows, "--class-weights", "balanced", "--dev-fraction", 0)
    expected = compute_class_weight("balanced", classes=np.array(tiny.LABELS), y=[row["label"] for row in rows])
    assert finetune.Model.load(tmp_path / "run").head.class_weights == pytest.approx(expected)


def test_label_names_stand_for_ids_in_training_and_later(train, tmp_path):
    names = ["number", "plant", "animal", "colour"]
    (tmp_path / "names.txt").write_text("\n".join(names) + "\n")
    numbered = [row | {"label": names.index(row["label"])} for row in TEST]
    train(numbered, "--label-names", tmp_path / "names.txt", "--class-weights", "balanced")
    (tmp_path / "names.txt").unlink()
    predictor = finetune.load(tmp_path / "run")
    assert predictor.model.head.labels == names
    expected = predictor.evaluate(TEST)
    assert predictor.evaluate(tmp_path / "train.csv") == expected
    assert predictor.evaluate(tiny.write_csv(tmp_path / "named.csv", TEST)) == expected
    with pytest.raises(finetune.FinetuneError, match="line 3: the label '4' is not an id from 0 to 3"):
        predictor.evaluate(tiny.write_csv(tmp_path / "bad.csv", [numbered[0], {"text": "cat", "label": 4}]))


def test_flags_take_precedence_over_the_config_file(train, tmp_path):
    (tmp_path / "run.toml").write_text('max-steps = 9\nlr = 0.25\nscheduler = "constantlr"\ntext_column = "text"\n')
    train(TEST, "--config", tmp_path / "run.toml")
    assert [record["lr"] for record in tiny.metrics(tmp_path / "run") if "lr" in record] == [0.25, 0.25]


def test_overwrite_replaces_only_the_runs_own_files(train, tmp_path):
    train(TEST)
    mine = [tmp_path / "run" / name for name in ("notes.txt", "plots/curve.txt", "checkpoints/mine.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train([row | {"label": row["label"].upper()} for row in TEST], "--overwrite", "--max-steps", 1)
    assert [path.read_text() for path in mine] == ["mine"] * 3
    assert {record["step"] for record in tiny.metrics(tmp_path / "run")} == {1}
    assert finetune.load(tmp_path / "run").predict(["cat"])[0]["label"].isupper()


def test_a_decoder_is_pooled_at_its_last_token(train, tmp_path):
    train(TEST, "--model", tiny.save_pretrained(tmp_path / "gpt2", "gpt2"))
    predictor = finetune.load(tmp_path / "run")
    assert predictor.model.head.pooling.mode == "last"
    assert predictor.predict([""])[0]["label"] in tiny.LABELS


@pytest.mark.parametrize(
    ("slip", "meant"), [("--epoch", "--epochs"), ("--batch_size", "--batch-size"), ("--learning-rate", "--lr")]
)
def test_a_mistyped_flag_is_answered_with_the_nearest(slip, meant, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", slip, "3"])
    assert f"(did you mean {meant}?). See finetune train --help." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('[heads.topic]\ntrain = "a.csv"\nwieght = 2', "Did you mean 'weight'?"),
        ('[head.topic]\ntrain = "a.csv"', "write [heads.NAME]"),
        ('[heads.topic]\ntrain = "absent.csv"', "train in [heads.topic]"),
    ],
)
def test_a_slip_in_a_heads_table_is_named(config, message, tmp_path, capsys):
    (tmp_path / "run.toml").write_text(config)
    assert main(["train", "--config", str(tmp_path / "run.toml"), "--model", "m", "--output", str(tmp_path / "o")]) == 1
    assert message in capsys.readouterr().err


def printed_by(*arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


def test_the_help_of_train_opens_with_a_dozen_options_and_groups_the_rest(capsys):
    sections = printed_by("train", "--help", capsys=capsys).split("\n\n")
    _, first, *rest = filter(None, (re.findall(r"^  (?:-h, )?--([\w-]+)", each, re.M) for each in sections))
    assert len(first) == 12 and first[:3] == ["model", "train", "output"]
    assert max(map(len, rest)) <= 20
    listed = sorted(name.replace("-", "_") for group in (first, *rest) for name in group)
    assert listed == sorted({"config", *RunSettings().part(RunSettings)} - {"heads", "search"})


def test_the_version_is_the_one_that_the_upgrade_notes_open_with(capsys):
    noted = re.search(r"^## ([\d.]+)", (places.ROOT / "docs/upgrading.md").read_text(), re.M)[1]
    assert printed_by("--version", capsys=capsys) == f"finetune {noted}\n" == f"finetune {finetune.__version__}\n"


def test_help_imports_no_torch():
    script = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None; from finetune.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "train", "--help"], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert "--accumulation-steps" in done.stdout


def test_a_terminal_gets_a_bar_with_loss_speed_and_time_left(train, monkeypatch, tmp_path):
    reading, writing = pty.openpty()
    chunks = []

    def read():
        with suppress(OSError):  # how a terminal says that its other end is closed
            while chunk := os.read(reading, 4096):
                chunks.append(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    with os.fdopen(writing, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "80")
        patch.setattr(sys, "stderr", terminal)
        printed = train(TEST)
    reader.join()
    os.close(reading)
    shown = b"".join(chunks).decode()
    bar = [line for line in shown.splitlines() if "━" in line][-1]
    assert all(word in bar for word in ("step 2/2", "loss", "steps/s", "left"))
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l")  # the cursor is back
    assert printed.out.startswith("accuracy")
    assert "\x1b" not in (tmp_path / "run/log.out").read_text()


def test_several_threads_share_a_model_from_a_read_only_folder(run):
    def listing():  # root may write anywhere, so the permissions alone prove nothing
        return {path: path.stat().st_mtime_ns for path in (run, *run.rglob("*"))}

    before = listing()
    for path in before:
        path.chmod(path.stat().st_mode & ~0o222)
    try:
        predictor = finetune.load(run, batch_size=4)
        requests = [[*TEXTS[i : i + 7], "cat " * (60 + i)] for i in range(16)]
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(predictor.predict, requests))
        assert found == [predictor.predict(request) for request in requests]
        assert listing() == before
    finally:
        for path in before:
            path.chmod(path.stat().st_mode | 0o200)
