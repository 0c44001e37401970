"""The user's side of the stored files. Do not edit the classes: a study's folder holds a hash of their code and data.

The data and the first weights are exact in binary, so those hashes, and the noise's seed, are the same on every CPU.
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
    return ((torch.arange(torch.Size(shape).numel()) ** 2 * 7 % 131 - 65).double() / 16).view(shape)


def examples(start=0, stop=40):
    return TensorDataset(sixteenths(stop, 3)[start:] / 2, torch.arange(start, stop) % 3)


def optimizer(kind, params):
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
    def __init__(self, kind: str = "langevin"):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3)).double()
        for weight in self.parameters():
            weight.data = sixteenths(*weight.shape) / 8

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return optimizer(self.hparams.kind, self.parameters())

    def on_train_end(self):
        FINISHED.append(self.global_step)


class Data(pl.LightningDataModule):
    def __init__(self, poisson: bool = False):
        super().__init__()
        self.poisson = poisson

    def train_dataloader(self):
        if self.poisson:
            return DataLoader(examples(0, 30), batch_sampler=PoissonSampler(30, 0.55, seed=5))
        return DataLoader(examples(0, 30), 12)

    def val_dataloader(self):
        return DataLoader(examples(30, 40), 10)
