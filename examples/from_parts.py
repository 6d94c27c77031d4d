"""An upstream, a head and an evaluator of your own. Stop it with Ctrl-C, and run it again to continue."""

import argparse
import csv
import sys
from pathlib import Path

import finetune
from evaluators import Evaluator
from heads import ClassificationHead


class WorstClassRecall(Evaluator):
    """Prefers the model that neglects no class."""

    metric = "worst_recall"

    def evaluate(self, predictions, references):
        hits = {label: [] for label in references}
        for predicted, label in zip(predictions, references, strict=True):
            hits[label].append(predicted == label)
        recalls = [sum(each) / len(each) for each in hits.values()]
        return {"worst_recall": min(recalls), "mean_recall": sum(recalls) / len(recalls)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/from-parts")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

with (Path(__file__).parent / "data/tickets.csv").open(encoding="utf-8", newline="") as file:
    rows = list(csv.DictReader(file))  # each has a "text" and a "label"

finetune.set_seed(0)
upstream = finetune.Upstream(args.model)
head = ClassificationHead(upstream.hidden_size, sorted({row["label"] for row in rows}), pooling="attention")
trainer = finetune.Trainer(
    finetune.Model(upstream, head),
    rows[60:],
    rows[:60],
    evaluator=WorstClassRecall(),
    output=args.output,
    epochs=args.epochs,
    resume=True,  # starts afresh if there is nothing to continue
)
try:
    result = trainer.fit()
except finetune.Paused as pause:
    print(pause, file=sys.stderr)
    sys.exit(pause.exit_status)

print(result.scores)
print(finetune.load(args.output).predict(["I was charged twice for one order."]))
