"""Runs the snippets of the README and the manual, on tiny models and files under the names that they use."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import places
import pytest
import tiny
import torch
import transformers
from support import exports
from task_samples import multilabel, multiple_choice, qa, ranking, similarity, tagging

import evaluators
import finetune
import heads
from finetune import plugins
from finetune.cli import main
from finetune.cli.commands import command_parser
from finetune.training import defaults

ROOT = places.ROOT
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(bash|python|toml)\n(.*?)^```", re.M | re.S)
MODELS = {
    "bert": r"sentence-transformers/all-MiniLM-L6-v2|cross-encoder/[\w-]+|distilbert/distilbert-base-uncased|\bMODEL\b",
    "gpt2": r"distilbert/distilgpt2|HuggingFaceTB/[\w-]+",
    "t5": r"google-t5/t5-small",
}
KINDS = {"bert": "AutoModelForMaskedLM", "gpt2": "AutoModelForCausalLM", "t5": "AutoModelForSeq2SeqLM"}
TOPICS = {"animal": "billing", "colour": "delivery", "number": "billing"}
ROWS = [row | {"label": TOPICS[row["label"]]} for row in tiny.rows(20)]


class MyHead(heads.ClassificationHead):
    def __init__(self, hidden_size):
        super().__init__(hidden_size, ["billing", "delivery"])

    def get_config(self):
        return {"hidden_size": self.classifier.in_features}


def write_lines(path, lines):
    path.write_text("".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("docs"), [row["text"] for row in ROWS]
    for family, kind in KINDS.items():
        start = {"decoder_start_token_id": 0} if family == "t5" else {}
        tiny.save_pretrained(folder / family, family, kind=getattr(transformers, kind), **start)
    tables = {
        "tickets dev test new": ROWS,
        "march": [*ROWS, {"text": "one two", "label": "refund"}],
        "reviews": [row | {"labels": ";".join(row["labels"])} for row in multilabel.rows(16)],
        "pairs": similarity.scored_pairs(16),
        "judged": ranking.candidates(6),
        "replies": [{"prompt": text, "chosen": "the cat", "rejected": "so red"} for text in texts],
        "summaries": [{"source": text, "target": text[:7]} for text in texts],
    }
    for names, table in tables.items():
        for name in names.split():
            tiny.write_csv(folder / f"{name}.csv", table)
    for name in ("train", "dev", "test"):
        tagging.write_conll(folder / f"{name}.conll", tagging.sentences(12))
    for name in ("texts", "notes", "questions", "articles"):
        write_lines(folder / f"{name}.txt", texts)
    write_lines(folder / "inbox.txt", [row["text"] for row in tiny.rows(20, seed=1)])
    write_lines(folder / "pairs.tsv", ["a\tb\tverdict", *(f"{row['text']}\tthe cat\t{row['label']}" for row in ROWS)])
    write_lines(folder / "answers.jsonl", [{"prompt": text, "completion": f"so very {text}"} for text in texts])
    write_lines(folder / "questions.jsonl", [{"question": "the cat", "context": text} for text in texts[:3]])
    tasks = [exports.task(row["text"], exports.annotation(exports.choice(row["label"]))) for row in ROWS]
    exports.json_list(folder / "project-3.json", tasks)
    shutil.copytree(ROOT / "examples/data", folder / "examples/data")
    write_lines(folder / "all.json", [{"train": ROWS, "val": ROWS[:4]}])
    write_lines(folder / "rows.jsonl", [{"data": {"text": row["text"]}, "votes": [row]} for row in ROWS])
    write_lines(folder / "quiz.jsonl", multiple_choice.questions(16))
    (folder / "scifact/qrels").mkdir(parents=True)
    for name in ("corpus", "queries"):
        write_lines(folder / f"scifact/{name}.jsonl", [{"_id": n, "text": text} for n, text in enumerate(texts)])
    for name, numbers in {"train": range(15), "test": range(15, 20)}.items():
        lines = ["query-id\tcorpus-id\tscore", *(f"{n}\t{19 - n}\t1" for n in numbers)]
        write_lines(folder / f"scifact/qrels/{name}.tsv", lines)
    (folder / "qa").mkdir()
    shutil.copy(qa.write(folder / "qa")["train"], folder / "squad.json")
    finetune.train(model=folder / "bert", train=folder / "tickets.csv", output=folder / "runs/tickets", epochs=1)
    rows = [row | {"label": TOPICS[row["label"]]} for row in tiny.rows(60, longest=4)]
    well = {"recipe": "plain", "epochs": 10, "lr": 1e-2, "eval_steps": 0}
    finetune.train(model=folder / "bert", train=rows, dev=rows, output=folder / "runs/routing", **well)
    finetune.Model(tiny.upstream(), MyHead(tiny.HIDDEN)).save(folder / "runs/parts")
    return folder


def given_names():
    """What the snippets take for granted."""
    model = finetune.Model(tiny.upstream(), heads.ClassificationHead(tiny.HIDDEN, ["billing", "delivery"]))
    loader = torch.utils.data.DataLoader([(torch.ones(2), torch.ones(1))] * 4, 2)
    return {
        **{"finetune": finetune, "heads": heads, "evaluators": evaluators, "torch": torch, "sys": sys},
        **dict.fromkeys(["rows", "train_rows", "dev_rows"], ROWS),
        **{"model": model, "upstream": model.upstream, "head": model.head, "MyHead": MyHead},
        **{"network": torch.nn.Linear(2, 1), "train_loader": loader, "dev_loader": loader},
        "evaluator": evaluators.ClassificationEvaluator(),
        "trainer": finetune.Trainer(model, ROWS, output="runs/given"),
    }


def run_command(line):
    words = shlex.split(line, comments=True)
    if words[:1] != ["finetune"]:
        return
    if "..." in words or "://" in line or words[1] == "serve":  # these need more or never end: check their flags alone
        command_parser().parse_args([word for word in words[1:] if word != "..."])
    else:
        assert main(words[1:]) == 0, line


def has_snippets(page):
    return any(kind == "python" or "finetune " in code for kind, code in BLOCK.findall(page.read_text()))


@pytest.mark.parametrize("page", list(filter(has_snippets, PAGES)), ids=lambda page: page.stem)
def test_the_snippets_run(page, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(defaults, "epochs", lambda *_: 1)
    monkeypatch.setattr(plugins, "_registered", {kind: {} for kind in plugins._registered})
    monkeypatch.setattr("finetune.model.folders._registered", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    text = page.read_text().replace("MyHead(384)", f"MyHead({tiny.HIDDEN})").replace("--model M ", "--model MODEL ")
    for family, pattern in MODELS.items():
        text = re.sub(pattern, family, text)
    names = given_names()
    for kind, code in BLOCK.findall(text):
        for output in re.findall(r'(?:--output |output\w*=")(runs/\w+)', code):
            shutil.rmtree(output, ignore_errors=True)  # a page may show the same run in two ways
        if file_name := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(file_name[1]).write_text(code)
        elif kind == "python":
            exec(code, names)
        elif kind == "bash":
            for line in code.splitlines():
                run_command(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], anchor


def test_the_paths_that_the_pages_name_exist():
    named = {
        path
        for page in PAGES
        for path in re.findall(r"[` ]((?:finetune|tests|benchmarks)/[\w/.]+)[` \n]", page.read_text())
    }
    assert len(named) > 20
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_tutorial_shows_what_inspect_prints(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert main(["inspect", "examples/data/tickets.csv"]) == 0
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs/tutorial.md").read_text()
