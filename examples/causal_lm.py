"""A decoder learns to answer. Rows may also hold a plain `text`, or chat `messages`."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import finetune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--output", default="runs/causal-lm")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

answers = {
    "Where is my parcel?": "Open your orders and choose Track.",
    "Can I change my address?": "Open your profile and choose Address.",
    "How do I return a jacket?": "Open your orders and choose Return.",
    "I need an invoice.": "Open your orders and choose Invoice.",
    "I forgot my password.": "Open your profile and choose Password.",
    "Stop sending me emails.": "Open your profile and choose Emails.",
}
rows = [{"prompt": question, "completion": answer} for question, answer in answers.items()]

tokenizer = AutoTokenizer.from_pretrained(args.model)
upstream = finetune.Upstream(AutoModelForCausalLM.from_pretrained(args.model), tokenizer)
trainer = finetune.Trainer(
    finetune.Model(upstream), rows[2:], rows[:2], output=args.output, epochs=args.epochs, batch_size=4
)

print(trainer.fit().scores)
print(finetune.load(args.output).predict([{"prompt": "How do I cancel an order?"}], max_new_tokens=16))
