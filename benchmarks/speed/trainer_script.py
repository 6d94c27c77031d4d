"""What `finetune train --epochs 1 --batch-size 32` does, as a script for the Trainer: MODEL TRAIN DEV OUTPUT."""

import sys

import datasets
import torch
import transformers

name, train, dev, output = sys.argv[1:]
data = datasets.load_dataset("csv", data_files={"train": train, "dev": dev}, cache_dir=f"{output}/cache")
labels = sorted(set(data["train"]["category"]))
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
data = data.map(
    lambda rows: {**tokenizer(rows["text"], truncation=True), "label": list(map(labels.index, rows["category"]))},
    batched=True,
)
arguments = transformers.TrainingArguments(
    output,
    num_train_epochs=1,
    per_device_train_batch_size=32,
    per_device_eval_batch_size=32,
    bf16=torch.cuda.is_available(),
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    report_to="none",
)
trainer = transformers.Trainer(
    transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(labels)),
    arguments,
    train_dataset=data["train"],
    eval_dataset=data["dev"],
    processing_class=tokenizer,
    compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
)
trainer.train()
trainer.save_model()
