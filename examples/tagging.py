"""Named entities with a CRF, from texts with character spans."""

import argparse
import itertools

import finetune
from heads import TaggingHead

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/tagging")
parser.add_argument("--epochs", type=int, default=8)
args = parser.parse_args()

people = ["Ada Okafor", "Jonas", "Mei Lin", "Priya Nair", "Tomás"]
places = ["Lisbon", "New Delhi", "Oslo", "Cape Town"]
patterns = ["{person} moved to {place} last year.", "In {place}, nobody had heard of {person}."]
rows = []  # {"words": [...], "tags": [...]} would do as well
for person, place, pattern in itertools.product(people, places, patterns):
    text = pattern.format(person=person, place=place)
    found = ((text.index(name), name, label) for name, label in ((person, "PER"), (place, "LOC")))
    spans = [{"start": start, "end": start + len(name), "label": label} for start, name, label in found]
    rows.append({"text": text, "spans": spans})

finetune.set_seed(0)
upstream = finetune.Upstream(args.model)
head = TaggingHead(upstream.hidden_size, ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"], crf=True)
model = finetune.Model(upstream, head)
result = finetune.Trainer(model, rows[8:], rows[:8], output=args.output, epochs=args.epochs, resume=True).fit()

print(result.scores)
print(finetune.load(args.output).predict(["Sara Berg moved to Buenos Aires."])[0]["entities"])
