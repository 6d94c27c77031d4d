"""Truncated back-propagation through time: an LSTM reads 128 characters, and learns from 16 at a time."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import finetune


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.guess = nn.Embedding(256, 32), nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 256)

    def forward(self, characters, state=None):
        outputs, state = self.lstm(self.embed(characters), state)
        return self.guess(outputs).transpose(1, 2), state


class NextCharacter(finetune.TruncatedStep):
    def training_step(self, run, batch):
        characters, following = batch
        scores, state = reader(characters, self.state)
        return {"loss": cross_entropy(scores, following), "state": state}

    def evaluation_step(self, run, batch):
        characters, following = batch
        scores, _ = reader(characters)
        return {"loss": cross_entropy(scores, following), "accuracy": (scores.argmax(1) == following).float().mean()}


def loader(text, **options):
    pieces = torch.tensor(list(text)).unfold(0, 129, 128)
    return DataLoader(TensorDataset(pieces[:, :-1], pieces[:, 1:]), batch_size=16, **options)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="runs/truncated")
parser.add_argument("--epochs", type=int, default=10)
args = parser.parse_args()

text = (Path(__file__).parent / "data/tickets.csv").read_bytes()
finetune.set_seed(0)
reader = Reader()
result = finetune.Trainer(
    reader,
    loader(text[2000:], shuffle=True),
    loader(text[:2000]),
    output=args.output,
    step=NextCharacter(length=16),
    epochs=args.epochs,
    lr=0.01,
    resume=True,
).fit()
print(result.scores)
