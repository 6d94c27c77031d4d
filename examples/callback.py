"""A callback of your own: it asks for an evaluation when the loss is low, and ends the run at a good score."""

import argparse
import csv
from pathlib import Path

import finetune
from heads import ClassificationHead


class GoodEnough(finetune.Callback):
    def __init__(self, loss, accuracy):
        self.loss, self.accuracy, self.recent = loss, accuracy, []

    def on_log(self, run, record):
        if record.get("loss_train") is not None:
            self.recent = [*self.recent[-4:], record["loss_train"]]
        if len(self.recent) == 5 and max(self.recent) < self.loss:
            self.recent = []
            run.request_evaluation()

    def on_evaluation_end(self, run, scores):
        if scores["accuracy"] >= self.accuracy:
            run.end_run()

    def state_dict(self):
        return {"recent": self.recent}

    def load_state_dict(self, state):
        self.recent = state["recent"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/callback")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--loss", type=float, default=0.8)
parser.add_argument("--accuracy", type=float, default=0.9)
args = parser.parse_args()

with (Path(__file__).parent / "data/tickets.csv").open(encoding="utf-8", newline="") as file:
    rows = list(csv.DictReader(file))

finetune.set_seed(0)
upstream = finetune.Upstream(args.model)
result = finetune.Trainer(
    finetune.Model(upstream, ClassificationHead(upstream.hidden_size, sorted({row["label"] for row in rows}))),
    rows[60:],
    rows[:60],
    output=args.output,
    callbacks=[GoodEnough(args.loss, args.accuracy), finetune.Freeze(upstream, until_epoch=1)],
    epochs=args.epochs,
    eval_steps=0,
    resume=True,
).fit()
print(result.steps, result.scores)
