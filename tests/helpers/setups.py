"""A training as plain data, and the means to run it through a real Trainer.

A test changes the fields of `Setup` that it is about, and hands the result to `checks.check`, or to
`fit`. The default trains a small MLP on 12 random vectors for two epochs, in float64.
"""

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

#: The Trainers' root folder. A run that is refused part-way writes a checkpoint there.
SCRATCH = tempfile.TemporaryDirectory()
#: Options for a Trainer on the CPU that prints and writes nothing.
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
#: What a set-up expects if its step is not separable.
REPLAY = {"engine": "replay", "baselines": False}
#: The refusal of `RiskCertificate` for a training set that is random also when it is evaluated.
AUGMENTED = "evaluated with random augmentation"
#: The relative error that is allowed in float64. It is far above rounding, and far below any slip.
FLOAT64_TOLERANCE = 1e-6
HELD_OUT_SIZE = 8


def mlp(*middle):
    """A network from (batch, 4) to logits (batch, 3), with ``middle`` on its 6 hidden units."""
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def vectors(count, shape=(4,)):
    """Examples with normal inputs of this shape, and a random label out of 3."""
    return TensorDataset(torch.randn(count, *shape), torch.randint(3, (count,)))


def learnable(count):
    """Examples with 4 normal inputs, whose label says which of the first 3 is the largest."""
    inputs = torch.randn(count, 4)
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def tokens(count):
    """Examples with 5 random tokens out of 11, and a random label out of 3."""
    return TensorDataset(torch.randint(11, (count, 5)), torch.randint(3, (count,)))


def cross_entropies(net, batch):
    """Each example's loss, of shape (batch,)."""
    inputs, labels, *_ = batch
    return F.cross_entropy(net(inputs), labels, reduction="none")


def langevin(net):
    """Langevin dynamics with a constant learning rate and temperature."""
    return LangevinDynamics(net.parameters(), lr=0.1, beta=300.0)


@dataclass
class Setup:
    """One training, and what the callback is expected to do with it.

    Attributes:
        net: Makes the network.
        data: Makes a dataset with a given number of examples.
        losses: Gives each example's own loss, of shape (batch,), from the network and a batch.
        reduce: Turns those into the batch's loss: ``torch.mean`` or ``torch.sum``.
        penalty: Gives a term that is added to the loss, from the network.
        loss: Gives the whole batch's loss, in the place of ``losses`` and ``reduce``. The oracle
            then knows no example's own gradient, and so no baselines.
        loss_is_sum: For the oracle: whether ``loss`` is a sum over the examples, also one that is
            divided by a constant.
        optimizer: Gives what ``configure_optimizers`` returns, from the network.
        collate: The ``collate_fn`` of both loaders.
        loader: Gives the training loader's options, from the training set.
        trainer: The Trainer's options. A callable is called for each new Trainer, to give the
            value.
        callback: The options of `CMIBound`. The other callbacks take its ``engine`` too.
        certificate: Further options of `RiskCertificate`.
        can_evaluate: Whether ``losses`` gives the same every time, also outside of a training step.
        module: A subclass of `Module` to train in its place.
        edit: For the oracle: does to the network's gradients what the module's hooks do.
        size: The number of training examples.
        engine: The engine that must be in use at the end. Give a set only where that depends on the
            seed or on torch's kernels, and say how.
        certificate_engine: The same for `RiskCertificate`, where that differs.
        baselines: Whether ``bound/li`` and ``bound/negrea`` must be reported or left out. None
            allows both, for where that depends on the seed.
        warns: A regular expression for the `AssumptionWarning` that the fit must give.
        uncertified: A regular expression for the error with which `RiskCertificate` must refuse the
            training. By default that is ``warns``: what is a warning elsewhere is a refusal there.
        tolerance: The error that is allowed against the oracle.
        collate_like: For the oracle: collates its first argument as the real examples, its second
            argument, were collated.
    """

    net: Callable = mlp
    data: Callable = vectors
    losses: Callable = cross_entropies
    reduce: Callable = torch.mean
    penalty: Callable | None = None
    loss: Callable | None = None
    loss_is_sum: bool = False
    optimizer: Callable = langevin
    collate: Callable | None = None
    loader: Callable = lambda data: {"batch_size": 5, "shuffle": True}
    trainer: dict[str, Any] = field(default_factory=dict)
    callback: dict[str, Any] = field(default_factory=dict)
    certificate: dict[str, Any] = field(default_factory=dict)
    can_evaluate: bool = True
    module: type | None = None
    edit: Callable | None = None
    size: int = 12
    engine: str | set[str] = "layerwise"
    certificate_engine: str | set[str] | None = None
    baselines: bool | None = True
    warns: str | None = None
    uncertified: str | None = None
    tolerance: float = FLOAT64_TOLERANCE
    collate_like: Callable | None = None

    @property
    def is_sum(self):
        """Whether the batch's loss, apart from the penalty, is a sum over its examples."""
        return self.loss_is_sum if self.loss else self.reduce is torch.sum

    def total_loss(self, net, batch):
        """What the training step returns: a scalar, or None to skip the batch."""
        with device.context():
            loss = self.loss(net, batch) if self.loss else self.reduce(self.losses(net, batch))
            return loss + self.penalty(net) if self.penalty else loss

    def build(self, seed=0):
        """Seed the global streams, and make the module, the training set and the held-out set."""
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        module = (self.module or Module)(self)
        train = self.data(self.size)
        held_out = self.data(HELD_OUT_SIZE)
        return module, train, held_out

    def make_loader(self, data, **overrides):
        """The training loader over ``data``."""
        return DataLoader(data, **{"collate_fn": self.collate, **self.loader(data), **overrides})

    def make_trainer(self, callbacks, **overrides):
        """A quiet Trainer with ``callbacks``, followed by the set-up's own."""
        options = {
            **QUIET,
            "default_root_dir": SCRATCH.name,
            "max_epochs": 2,
            "precision": "64-true",
            **self.trainer,
            **overrides,
        }
        options = {key: value() if callable(value) else value for key, value in options.items()}
        options["callbacks"] = [*callbacks, *options.get("callbacks", ())]
        return pl.Trainer(**options)


class Module(pl.LightningModule):
    """Trains the network of a `Setup` with its loss and its optimizer."""

    def __init__(self, setup):
        super().__init__()
        self.case = setup  # `setup` is the name of a hook
        self.net = setup.net()

    def training_step(self, batch, batch_idx):
        """The set-up's loss."""
        return self.case.total_loss(self.net, batch)

    def configure_optimizers(self):
        """The set-up's optimizer."""
        return self.case.optimizer(self.net)


def fit(setup, callback, seed=0, ckpt_path=None, callbacks=(), **trainer_options):
    """Train with twins from the validation loader, and return the Trainer.

    ``callback`` may be None. The other ``callbacks`` come after it.
    """
    module, train, held_out = setup.build(seed)
    if callback:
        callbacks = [callback, *callbacks]
    trainer = setup.make_trainer(callbacks, **trainer_options)
    trainer.fit(
        module,
        setup.make_loader(train),
        DataLoader(held_out, 4, collate_fn=setup.collate),
        ckpt_path=ckpt_path,
    )
    return trainer
