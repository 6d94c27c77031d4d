"""An encoder-decoder learns to put records into words. A list of targets gives several references."""

import argparse

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import finetune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google-t5/t5-small")
parser.add_argument("--output", default="runs/seq2seq")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

rows = [
    {"source": "city: Oslo, sky: snow", "target": ["It is snowing in Oslo.", "Oslo has snow."]},
    {"source": "city: Lima, sky: fog", "target": "It is foggy in Lima."},
    {"source": "city: Rome, sky: sun", "target": ["It is sunny in Rome.", "Rome has sun."]},
    {"source": "city: Cork, sky: rain", "target": "It is raining in Cork."},
    {"source": "city: Riga, sky: snow", "target": "It is snowing in Riga."},
    {"source": "city: Bern, sky: fog", "target": "It is foggy in Bern."},
]

tokenizer = AutoTokenizer.from_pretrained(args.model)
upstream = finetune.Upstream(AutoModelForSeq2SeqLM.from_pretrained(args.model), tokenizer)
trainer = finetune.Trainer(finetune.Model(upstream), rows[2:], rows[:2], output=args.output, epochs=args.epochs)

print(trainer.fit().scores)
print(finetune.load(args.output).predict(["city: Kyiv, sky: rain"], max_new_tokens=16))
