"""A classic script with its own upstream, head and evaluator. It takes only the trainer and two helpers from us."""

import argparse
import csv
from pathlib import Path

import torch
from safetensors.torch import load_model, save_model
from torch import nn
from transformers import AutoModel, AutoTokenizer

from finetune import ModelTrainer, batch_to_device, set_seed


class Encoder(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.transformer = AutoModel.from_pretrained(name)

    def padding_features(self, examples):
        texts = [example["text"] for example in examples]
        tokens = self.tokenizer(texts, padding=True, truncation=True, max_length=64, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([example["label"] for example in examples])}

    def forward(self, features):
        states = self.transformer(features["input_ids"], features["attention_mask"]).last_hidden_state
        mask = features["attention_mask"].unsqueeze(-1)
        return {**features, "sentence": (states * mask).sum(1) / mask.sum(1)}

    def save(self, folder):
        self.transformer.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def reload(self, output_path):
        return Encoder(Path(output_path, "0_Encoder"))


class Classifier(nn.Linear):
    def forward(self, features):
        logits = super().forward(features["sentence"])
        return nn.functional.cross_entropy(logits, features["labels"]), logits

    def save(self, folder):
        save_model(self, Path(folder, "head.safetensors"))

    def load_saved(self, output_path):
        load_model(self, Path(output_path, "1_Classifier", "head.safetensors"))


class Accuracy:
    early_stop_on = "accuracy"

    def reset_dataloader(self, loader):
        self.loader = loader

    def reset_logger(self, output_path):
        self.log = Path(output_path, "accuracy.log")

    def __call__(self, model, collate_fn, output_path=None, epoch=-1, steps=-1):
        model.eval()
        self.loader.collate_fn = collate_fn
        hits = []
        with torch.no_grad():
            for batch in self.loader:
                features, _ = batch_to_device(batch, next(model.parameters()).device)
                _, logits = model(features)
                hits.append(logits.argmax(-1) == features["labels"])
        accuracy = torch.cat(hits).float().mean()
        with self.log.open("a") as log:
            print(f"epoch {epoch}, step {steps}: {accuracy:.3f}", file=log)
        return {"accuracy": accuracy}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
parser.add_argument("--output", default="runs/classic")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

with (Path(__file__).parent / "data/tickets.csv").open(encoding="utf-8", newline="") as file:
    tickets = list(csv.DictReader(file))
names = sorted({ticket["label"] for ticket in tickets})
rows = [{"text": ticket["text"], "label": names.index(ticket["label"])} for ticket in tickets]

set_seed(122, n_gpu=0)
encoder = Encoder(args.model)
trainer = ModelTrainer(
    encoder,
    Classifier(encoder.transformer.config.hidden_size, len(names)),
    train_dataset=rows[60:],
    dev_dataset=rows[:60],
    dev_evaluator=Accuracy(),
    epochs=args.epochs,
    optimizer_params={"lr": 1e-4},
    evaluation_steps=20,
    output_path=args.output,
)
trainer.train()
print(Path(args.output, "ck_report.json").read_text())
