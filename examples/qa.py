"""Extractive question answering from parts, with questions that have no answer."""

import argparse

import finetune
from heads import SpanHead

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/qa")
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

rows = []
for name, town, day in [
    ("Amara", "Lisbon", "Monday"),
    ("Jonas", "Tartu", "Friday"),
    ("Mei", "Quito", "Sunday"),
    ("Pavel", "Accra", "Tuesday"),
    ("Ines", "Perth", "Saturday"),
    ("Tariq", "Bergen", "Thursday"),
]:
    context = f"On {day}, {name} sent a parcel to {town}."
    rows += [
        {"question": "Who sent the parcel?", "context": context, "answers": [name]},
        {"question": "Where did it go?", "context": context, "answers": [town]},
        {"question": "When was it sent?", "context": context, "answers": [{"text": day, "answer_start": 3}]},
        {"question": "What did it weigh?", "context": context, "answers": []},
    ]

finetune.set_seed(0)
upstream = finetune.Upstream(args.model)
model = finetune.Model(upstream, SpanHead(upstream.hidden_size, abstains=True))
result = finetune.Trainer(model, rows[8:], rows[:8], output=args.output, epochs=args.epochs, batch_size=4).fit()

print(result.scores)
print(finetune.load(args.output).predict([("Where did it go?", "On Wednesday, Noor sent a parcel to Osaka.")]))
