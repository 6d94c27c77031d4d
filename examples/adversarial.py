"""Two optimizers: a generator learns to pass its points off as draws from a cloud around (2, -1)."""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import finetune


class Contest(finetune.Step):
    """While one optimizer has its turn, the other's weights are frozen."""

    def training_step(self, run, real):
        fake = generator(torch.randn_like(real))
        if run.optimizer_index == 0:
            loss = softplus(-critic(real)).mean() + softplus(critic(fake)).mean()
            return {"loss": loss, "bar": {"fooled": (critic(fake) > 0).float().mean()}}
        return softplus(-critic(fake)).mean()


def centre(run):
    return {"centre": generator(torch.randn(1000, 2)).mean(0).tolist()}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="runs/adversarial")
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

finetune.set_seed(0)
points = 0.5 * torch.randn(1024, 2) + torch.tensor([2.0, -1.0])
generator, critic = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
finetune.Trainer(
    nn.ModuleDict({"generator": generator, "critic": critic}),
    DataLoader(points, batch_size=64, shuffle=True),
    output=args.output,
    step=Contest(),
    optimizer=[torch.optim.Adam(each.parameters(), lr=0.02, betas=(0.5, 0.99)) for each in (critic, generator)],
    callbacks=[finetune.Sample(centre, epochs=5)],
    epochs=args.epochs,
    resume=True,
).fit()
