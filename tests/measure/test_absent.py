"""The cheap evidence of absent examples, for a parameter without dimensions."""

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import LangevinDynamics, LeaveOneOutBound, PoissonSampler
from tests.helpers.setups import QUIET


class Scaled(pl.LightningModule):
    def __init__(self, shape):
        super().__init__()
        self.layer = nn.Linear(4, 2)
        self.scale = nn.Parameter(torch.ones(shape))

    def forward(self, inputs):
        return self.layer(inputs) * self.scale

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), lr=0.1, beta=1e3)


def test_a_scalar_parameter_gives_what_a_vector_of_one_gives():
    def llr(shape):
        pl.seed_everything(0, verbose=False)
        inputs = torch.randn(64, 4)
        data = TensorDataset(inputs, (inputs[:, 0] > 0).long())
        bound = LeaveOneOutBound(num_members=8, hide_batches=True)
        trainer = pl.Trainer(**QUIET, max_steps=1, callbacks=[bound])
        trainer.fit(Scaled(shape), DataLoader(data, batch_sampler=PoissonSampler(64, 0.5)))
        return bound.members()["llr"].tolist()

    assert llr(()) == pytest.approx(llr((1,)), rel=1e-5)
