"""A number for each text, predicted in the units of the training rows: here, minutes of work."""

import argparse

import finetune
from heads import RegressionHead

TRAIN = [
    ("Change a light bulb", 5),
    ("Tighten a loose handle", 10),
    ("Hang a small picture", 15),
    ("Unblock the kitchen sink", 45),
    ("Assemble a wardrobe", 180),
    ("Paint the whole bedroom", 420),
    ("Tile the bathroom floor", 600),
    ("Rewire the whole kitchen", 900),
]
DEV = [("Replace a battery", 5), ("Assemble a desk", 90), ("Paint the whole hallway", 360)]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/regression")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

rows, dev_rows = ([{"text": text, "label": minutes} for text, minutes in part] for part in (TRAIN, DEV))
finetune.set_seed(0)
upstream = finetune.Upstream(args.model)
model = finetune.Model(upstream, RegressionHead(upstream.hidden_size, targets=[row["label"] for row in rows]))
trainer = finetune.Trainer(model, rows, dev_rows, output=args.output, epochs=args.epochs, metric="rmse", resume=True)

print(trainer.fit().scores)
print(finetune.load(args.output).predict(["Tile the whole kitchen"]))
