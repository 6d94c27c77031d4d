"""Measure calibration, --min-precision, out-of-scope texts and the table of doubtful labels, with MiniLM.

    python benchmarks/trust.py DATA [NAME ...] [--seed 0] [--output DIR]

docs/scores.md says what DATA holds. Each figure is computed here from the predictions, not taken from finetune.
"""

from __future__ import annotations

import argparse
import csv
import json
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from few_labels import INTENTS, MINILM, read
from sklearn.metrics import roc_auc_score

import finetune

PRECISION = 0.95
Train = Callable[..., finetune.Result]


def confidence(files: tuple[str, str], data: Path, train: Train) -> str:
    test = read(data / files[1])
    model = finetune.load(train(train=data / files[0]).output)
    records = model.predict([row["text"] for row in test], min_precision=PRECISION)
    right = np.array([record["best_guess"] == row["label"] for record, row in zip(records, test, strict=True)])
    scores = np.array([record["score"] for record in records])
    answered = np.array([record["label"] is not None for record in records])
    bins = np.minimum(scores * 15, 14).astype(int)
    error = sum(abs((scores - right)[bins == each].sum()) for each in range(15)) / len(test)
    precisions = right[np.argsort(-scores)].cumsum() / np.arange(1, len(test) + 1)
    best = (np.flatnonzero(precisions >= PRECISION).max() + 1) / len(test)
    return (
        f"accuracy {right.mean():.4f}, calibration error {error:.4f}, precision {right[answered].mean():.4f}, "
        f"coverage {answered.mean():.4f}, best threshold's coverage {best:.4f}"
    )


def out_of_scope(data: Path, train: Train) -> str:
    sets = json.loads((data / "clinc150/data_full.json").read_text())
    model = finetune.load(train(train=[{"text": text, "label": label} for text, label in sets["train"]]).output)
    inside, outside = (
        model.predict([text for text, _ in sets[name]], min_precision=PRECISION) for name in ("test", "oos_test")
    )
    truth = [0] * len(inside) + [1] * len(outside)
    by_novelty = roc_auc_score(truth, [record["novelty"] for record in inside + outside])
    by_score = roc_auc_score(truth, [-record["score"] for record in inside + outside])
    answered, guessed = (
        np.mean([record[key] == label for record, (_, label) in zip(inside, sets["test"], strict=True)])
        for key in ("label", "best_guess")
    )
    return (
        f"AUROC {by_novelty:.4f} (of the score alone {by_score:.4f}), in-scope accuracy {answered:.4f} "
        f"(answering all {guessed:.4f}), out-of-scope recall {np.mean([each['label'] is None for each in outside]):.4f}"
    )


def wrong_labels(data: Path, train: Train) -> str:
    rows, generator = read(data / INTENTS["banking77-10"][0]), random.Random(0)
    labels, changed = sorted({row["label"] for row in rows}), generator.sample(rows, round(0.05 * len(rows)))
    for row in changed:
        row["label"] = generator.choice([label for label in labels if label != row["label"]])
    with (train(train=rows, folds=5).output / "label_issues.csv").open(newline="", encoding="utf-8-sig") as file:
        top = {(row["text"].strip(), row["label"]) for row in list(csv.DictReader(file))[: len(rows) // 10]}
    found = sum((row["text"].strip(), row["label"]) in top for row in changed)
    return f"{found} of the {len(changed)} changed rows are in the top tenth"


RUNS: dict[str, Callable[[Path, Train], str]] = {
    "banking77": partial(confidence, ("banking77/train.csv", "banking77/test.csv")),
    "banking77-10": partial(confidence, INTENTS["banking77-10"]),
    "clinc150-10": partial(confidence, INTENTS["clinc150-10"]),
    "out-of-scope": out_of_scope,
    "wrong-labels": wrong_labels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(RUNS)}")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, help="keep the runs in this folder")
    options = parser.parse_args()
    for name in set(options.names) - set(RUNS):
        parser.error(f"there is no run named {name}")
    for name in options.names or RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            train = partial(
                finetune.train, model=MINILM, seed=options.seed, output=Path(options.output or scratch, name)
            )
            print(f"{name}, seed {options.seed}: {RUNS[name](options.data, train)}", flush=True)


if __name__ == "__main__":
    main()
