"""Any number of labels for each text. The threshold is chosen on the dev rows and saved with the model."""

import argparse

import finetune
from heads import MultilabelHead

LABELS = ["price", "service", "taste"]
TRAIN = [
    ("The soup was delicious.", ["taste"]),
    ("Far too expensive for a sandwich.", ["price"]),
    ("Our waiter forgot us twice.", ["service"]),
    ("Cheap, and the noodles are full of flavour.", ["price", "taste"]),
    ("Friendly staff, but bland food.", ["service", "taste"]),
    ("A huge bill and a rude host.", ["price", "service"]),
    ("We went on a Tuesday.", []),
    ("It is next to the station.", []),
]
DEV = [
    ("Tasty and good value.", ["price", "taste"]),
    ("The staff were quick and kind.", ["service"]),
    ("We came by bus.", []),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/multilabel")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

rows, dev_rows = ([{"text": text, "labels": labels} for text, labels in part] for part in (TRAIN, DEV))
finetune.set_seed(0)
upstream = finetune.Upstream(args.model)
model = finetune.Model(upstream, MultilabelHead(upstream.hidden_size, LABELS))
result = finetune.Trainer(model, rows, dev_rows, output=args.output, epochs=args.epochs, resume=True).fit()

print(result.scores, "threshold", model.head.threshold.item())
print(finetune.load(args.output).predict(["Lovely curry, though it cost a fortune."]))
