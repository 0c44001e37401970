"""A small supersample study, whose module and data worker processes can import."""

import json
import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_cmi.study import Study


class Noise(TensorDataset):
    """Inputs of shape (10,) with random labels, drawn from the global stream."""

    def __init__(self, size: int = 200):
        super().__init__(torch.randn(size, 10), torch.randint(2, (size,)))


class Net(pl.LightningModule):
    """A classifier with all that an evaluation could disturb: dropout and running statistics."""

    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Linear(10, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)
        )

    def forward(self, inputs):
        """Logits (batch, 2), from inputs (batch, 10)."""
        return self.net(inputs)

    def training_step(self, batch):
        """The mean cross-entropy."""
        inputs, labels = batch
        return nn.functional.cross_entropy(self(inputs), labels)

    def configure_optimizers(self):
        """Plain Adam."""
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def on_train_end(self):
        """Note this run in the file $TOY_LOG, and then fail if the test asks for that.

        $TOY_FATES is JSON that maps a run's number, from 1, to "raise", "die" or "hang".
        """
        if "TOY_LOG" not in os.environ:
            return
        with open(os.environ["TOY_LOG"], "a") as log:
            print(os.getpid(), file=log)
        run_number = len(trained(os.environ["TOY_LOG"]))
        failure = json.loads(os.environ.get("TOY_FATES", "{}")).get(str(run_number))
        if failure == "raise":
            raise ArithmeticError("no luck")
        if failure == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if failure == "hang":
            time.sleep(600)


def trained(log):
    """The process id of each run that is noted in the file ``log``."""
    return [int(line) for line in Path(log).read_text().split()] if Path(log).exists() else []


def wrong_label(module, batch):
    """The 0-1 loss, of shape (batch,)."""
    inputs, labels = batch
    return module(inputs).argmax(1) != labels


def study(**changes):
    """A study of ten short runs, with ``changes`` to its arguments."""
    arguments = {
        "module": Net,
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
        "dataset": Noise,
        "n": 12,
        "k1": 2,
        "k2": 5,
        "loader": {"batch_size": 6},
        "every_n_epochs": 1,
    }
    return Study(**arguments | changes)


#: The same study, for the command.
YAML = """\
module: {class_path: tests.helpers.toys.Net, init_args: {lr: 1e-1}}
dataset: tests.helpers.toys.Noise
trainer:
  max_epochs: 2
  accelerator: cpu
loader: {batch_size: 6}
n: 12
k1: 2
k2: 5
every_n_epochs: 1
"""
