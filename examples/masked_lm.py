"""An encoder adapts to your texts. Its run then serves as the model of another task."""

import argparse

from transformers import AutoModelForMaskedLM, AutoTokenizer

import finetune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--output", default="runs/masked-lm")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

texts = [
    "Ease the sheet when the wind comes from behind.",
    "The keel keeps the boat from sliding sideways.",
    "Reef the mainsail before the wind gets strong.",
    "A tack turns the bow through the wind.",
    "The halyard hoists the sail up the mast.",
    "Push the tiller away and the boat turns into the wind.",
]
rows = [{"text": text} for text in texts]

tokenizer = AutoTokenizer.from_pretrained(args.model)
upstream = finetune.Upstream(AutoModelForMaskedLM.from_pretrained(args.model), tokenizer)
trainer = finetune.Trainer(finetune.Model(upstream), rows[2:], rows[:2], output=args.output, epochs=args.epochs)

print(trainer.fit().scores)
print(finetune.load(args.output).predict([f"Hoist the {tokenizer.mask_token} up the mast."], top_k=3))
