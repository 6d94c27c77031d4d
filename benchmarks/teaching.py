"""Score a teacher, its student and the student alone, on Banking77 with 10 labelled rows a class.

    python benchmarks/teaching.py DATA [NAME ...] --output DIR

docs/scores.md says what DATA holds. The set's other training texts are the unlabelled ones.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from few_labels import INTENTS, MINILM, read

import finetune

STUDENT = "sentence-transformers/paraphrase-MiniLM-L3-v2"
NAMES = ("teacher", "student", "untaught", "self-trained")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of: {', '.join(NAMES)}")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the runs")
    options = parser.parse_args()
    train, test = (options.data / each for each in INTENTS["banking77-10"])
    unlabelled = [{"text": row["text"]} for row in read(options.data / "banking77/train.csv")]
    runs = {
        "teacher": {"model": MINILM, "unlabelled": unlabelled},
        "student": {"model": STUDENT, "unlabelled": unlabelled, "teacher": options.output / "teacher"},
        "untaught": {"model": STUDENT},
        "self-trained": {"model": STUDENT, "unlabelled": unlabelled},
    }
    for name in options.names or NAMES:
        result = finetune.train(train=train, test=test, output=options.output / name, resume=True, **runs[name])
        print(f"{name}: accuracy {result.test_scores['accuracy']:.4f}", flush=True)


if __name__ == "__main__":
    main()
