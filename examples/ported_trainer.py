"""A script written for transformers.Trainer. Only the lines that build and start the trainer have changed."""

import argparse
import csv
from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding, set_seed

import finetune


def compute_metrics(eval_pred):
    logits, labels = eval_pred
    return {"accuracy": (logits.argmax(-1) == labels).mean()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/ported")
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

with (Path(__file__).parent / "data/tickets.csv").open(encoding="utf-8", newline="") as file:
    tickets = Dataset.from_list(list(csv.DictReader(file))).class_encode_column("label")
names = tickets.features["label"].names

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model, id2label=dict(enumerate(names)))
tokenized = tickets.map(lambda batch: tokenizer(batch["text"], truncation=True, max_length=64), batched=True)
splits = tokenized.train_test_split(test_size=0.2, seed=0)

trainer = finetune.Trainer(
    model,
    splits["train"],  # train_dataset
    splits["test"],  # eval_dataset
    collate_fn=DataCollatorWithPadding(tokenizer),  # data_collator
    evaluator=compute_metrics,  # compute_metrics
    output=args.output,  # output_dir
    epochs=args.epochs,  # num_train_epochs
    batch_size=16,  # per_device_train_batch_size, times the processes
    lr=1e-4,  # learning_rate
    metric="accuracy",  # metric_for_best_model
)
print(trainer.fit().scores)  # train(), with load_best_model_at_end

model.save_pretrained(Path(args.output, "final"))
tokenizer.save_pretrained(Path(args.output, "final"))
