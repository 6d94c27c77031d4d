"""A plugin with a task, two heads and an evaluator. After `pip install examples/plugin`:

finetune train --task ratings --model M --train stars.csv --output runs/stars
finetune train --task classification --head focal --evaluator kappa --model M --train stars.csv --output runs/focal
"""

import torch
from sklearn.metrics import cohen_kappa_score
from torch.nn import functional

import evaluators
import finetune
import heads


class Kappa(evaluators.Evaluator):
    """Agreement beyond chance, in which a miss by two stars costs four times a miss by one."""

    metric = "kappa"

    def evaluate(self, predictions, references):
        guessed, true = (list(map(int, each)) for each in (predictions, references))
        stars = range(min(guessed + true), max(guessed + true) + 1)
        return {"kappa": cohen_kappa_score(guessed, true, labels=stars, weights="quadratic")}


class FocalHead(heads.ClassificationHead):
    """A classifier that learns most from the examples that it gets wrong."""

    def forward(self, features):
        logits, targets = self.logits(features), self.targets(features)
        if targets is None:
            return None, logits
        losses = functional.cross_entropy(logits, targets, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean(), logits


class OrdinalHead(heads.Head):
    """One score, and a threshold between each rating and the next."""

    def __init__(self, hidden_size, ratings):
        super().__init__()
        self.ratings = ratings
        self.pooling, self.score = heads.Pooling("mean"), torch.nn.Linear(hidden_size, 1, bias=False)
        self.thresholds = torch.nn.Parameter(torch.linspace(-1, 1, len(ratings) - 1))

    def forward(self, features):
        logits = (self.score(self.pooling(features)) - self.thresholds).float()
        if "labels" not in features:
            return None, logits
        is_above = features["labels"][:, None] > torch.arange(len(self.thresholds), device=logits.device)
        return functional.binary_cross_entropy_with_logits(logits, is_above.float()), logits

    def get_config(self):
        return {"hidden_size": self.score.in_features, "ratings": self.ratings}


class Ratings(finetune.Task):
    reads = "regression"

    @classmethod
    def make_head(cls, hidden_size, rows):
        return OrdinalHead(hidden_size, sorted({int(row["label"]) for row in rows}))

    def encode(self, row):
        if "label" not in row:
            return row
        if row["label"] not in self.head.ratings:
            raise ValueError(f"the rating {row['label']} is not one of {self.head.ratings}")
        return {**row, "label": self.head.ratings.index(row["label"])}

    def decode(self, output):
        return self.head.ratings[(output > 0).sum()]

    def evaluator(self):
        return Kappa()
