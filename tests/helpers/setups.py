"""A training set-up as plain data, and the means to run it through a real Trainer."""

import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import LangevinDynamics
from tests.helpers import device

SCRATCH = tempfile.TemporaryDirectory()  # for the checkpoint of a run that is refused part-way
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
REPLAY = {"engine": "replay", "baselines": False}


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def vectors(count, shape=(4,)):
    return TensorDataset(torch.randn(count, *shape), torch.randint(3, (count,)))


def tokens(count):
    return TensorDataset(torch.randint(11, (count, 5)), torch.randint(3, (count,)))


def cross_entropies(net, batch):
    return F.cross_entropy(net(batch[0]), batch[1], reduction="none")


def langevin(net):
    return LangevinDynamics(net.parameters(), lr=0.1, beta=300.0)


@dataclass
class Setup:
    """``losses`` gives one loss per example, for a separable step. ``loss``, if set, gives the whole batch's."""

    net: Callable = mlp
    data: Callable = vectors
    losses: Callable = cross_entropies
    reduce: Callable = torch.mean
    penalty: Callable | None = None
    loss: Callable | None = None
    optimizer: Callable = langevin
    collate: Callable | None = None
    loader: Callable = lambda data: {"batch_size": 5, "shuffle": True}
    trainer: dict[str, Any] = field(default_factory=dict)
    callback: dict[str, Any] = field(default_factory=dict)
    module: type | None = None
    edit: Callable | None = None  # what the module's hooks do to the gradients, for the oracle
    size: int = 12
    engine: str = "layerwise"  # the one that must be in use at the end
    baselines: bool = True
    warns: str | None = None
    tolerance: float = 1e-6
    collate_like: Callable | None = (
        None  # for the oracle: collates examples as the real ones, its second argument, were
    )

    def total_loss(self, net, batch):
        with device.context():
            loss = self.loss(net, batch) if self.loss else self.reduce(self.losses(net, batch))
            return loss + self.penalty(net) if self.penalty else loss

    def build(self, seed=0):
        """The module, the training set and the held-out set."""
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        return (self.module or Module)(self), self.data(self.size), self.data(8)

    def make_loader(self, data, **overrides):
        return DataLoader(data, **{"collate_fn": self.collate, **self.loader(data), **overrides})

    def make_trainer(self, callbacks, **overrides):
        options = {
            **QUIET,
            "default_root_dir": SCRATCH.name,
            "max_epochs": 2,
            "precision": "64-true",
            **self.trainer,
            **overrides,
        }
        options = {key: value() if callable(value) else value for key, value in options.items()}
        return pl.Trainer(**{**options, "callbacks": [*callbacks, *options.get("callbacks", ())]})


class Module(pl.LightningModule):
    def __init__(self, setup):
        super().__init__()
        self.case, self.net = setup, setup.net()

    def training_step(self, batch, batch_idx):
        return self.case.total_loss(self.net, batch)

    def configure_optimizers(self):
        return self.case.optimizer(self.net)


def fit(setup, callback, seed=0, ckpt_path=None, callbacks=(), **trainer_options):
    """Train with twins from the validation loader, and return the Trainer."""
    module, train, held_out = setup.build(seed)
    trainer = setup.make_trainer([*([callback] if callback else []), *callbacks], **trainer_options)
    trainer.fit(
        module,
        setup.make_loader(train),
        DataLoader(held_out, 4, collate_fn=setup.collate),
        ckpt_path=ckpt_path,
    )
    return trainer
