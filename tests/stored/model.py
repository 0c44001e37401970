"""The user's side of the stored files: a model, its optimizers and its data.

Do not change the data or the methods of `Model`, since a study's folder holds a hash of them. The
data and the first weights are exact in binary, so those hashes, and the noise's seed, are the same
on every CPU.
"""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import LangevinDynamics, NoisyOptimizer, PoissonSampler
from lightning_cmi.schedules import StepDecay, VarianceDecay

#: One entry for each fit that came to its end.
FINISHED = []


def sixteenths(*shape):
    """A tensor of this shape, with fixed but irregular multiples of 1/16 from about -4 to 4."""
    return ((torch.arange(torch.Size(shape).numel()) ** 2 * 7 % 131 - 65).double() / 16).view(shape)


def examples(start=0, stop=40):
    """A range of fixed examples, each with three features and one of three labels."""
    return TensorDataset(sixteenths(stop, 3)[start:] / 2, torch.arange(start, stop) % 3)


def optimizer(kind, params):
    """Plain SGD for "sgd", noisy AdamW for "adam", and otherwise Langevin dynamics."""
    if kind == "sgd":
        return torch.optim.SGD(params, 0.2)
    if kind == "adam":
        return NoisyOptimizer(
            params, torch.optim.AdamW, gradient_noise=StepDecay(0.3, 0.9), lr=0.05, seed=3
        )
    return LangevinDynamics(
        params, 0.2, noise_std=VarianceDecay(4e-3, 1e-3, 0.5, 2), weight_decay=0.1, seed=3
    )


class Model(pl.LightningModule):
    """A small classifier. A docstring in a method would change its stored hash, so none has one."""

    def __init__(self, kind: str = "langevin"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
        for weight in self.parameters():
            weight.data = sixteenths(*weight.shape) / 8

    def forward(self, inputs):  # noqa: D102
        return self.net(inputs)

    def training_step(self, batch):  # noqa: D102
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):  # noqa: D102
        return optimizer(self.hparams.kind, self.parameters())

    def on_train_end(self):  # noqa: D102
        FINISHED.append(self.global_step)


class Data(pl.LightningDataModule):
    """Thirty training examples and ten for validation."""

    def __init__(self, *, poisson: bool = False):
        super().__init__()
        self.poisson = poisson

    def train_dataloader(self):
        """Batches in a fixed order, or with `poisson` a seeded Poisson sample."""
        if self.poisson:
            return DataLoader(examples(0, 30), batch_sampler=PoissonSampler(30, 0.55, seed=5))
        return DataLoader(examples(0, 30), 12)

    def val_dataloader(self):
        """The other ten examples, in one batch."""
        return DataLoader(examples(30, 40), 10)
