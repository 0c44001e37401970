"""Small modules and data that worker processes can import."""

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
    """Random labels, drawn from the global stream."""

    def __init__(self, size: int = 200):
        super().__init__(torch.randn(size, 10), torch.randint(2, (size,)))


class Net(pl.LightningModule):
    """Has all that an evaluation could disturb: dropout, running statistics and a shuffled loader."""

    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr = lr
        self.net = nn.Sequential(
            nn.Linear(10, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2)
        )

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def on_train_end(self):
        """Count the runs in $TOY_LOG, and meet the fate that $TOY_FATES names for this one's number."""
        if "TOY_LOG" not in os.environ:
            return
        with open(os.environ["TOY_LOG"], "a") as log:
            print(os.getpid(), file=log)
        fate = json.loads(os.environ.get("TOY_FATES", "{}")).get(
            str(len(trained(os.environ["TOY_LOG"])))
        )
        if fate == "raise":
            raise ArithmeticError("no luck")
        if fate == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == "hang":
            time.sleep(600)


def trained(log):
    """The process id of each run so far."""
    return [int(line) for line in Path(log).read_text().split()] if Path(log).exists() else []


def wrong_label(module, batch):
    return module(batch[0]).argmax(1) != batch[1]


def study(**changes):
    arguments = {
        "module": Net,
        "trainer": {"max_epochs": 2, "accelerator": "cpu"},
        "dataset": Noise,
    }
    return Study(
        **arguments
        | {"n": 12, "k1": 2, "k2": 5, "loader": {"batch_size": 6}, "every_n_epochs": 1}
        | changes
    )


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
