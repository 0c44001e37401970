"""Several processes, with gloo on loopback."""

from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, LangevinDynamics
from lightning_cmi._callbacks.closing import beats_constant
from tests.helpers import ddp_cases
from tests.helpers.own_metrics import Divergence
from tests.helpers.processes import in_two_processes
from tests.helpers.setups import QUIET, cross_entropies, mlp, vectors


def test_two_processes(tmp_path):
    passed = in_two_processes(partial(ddp_cases.run_all, tmp_path), tmp_path)
    assert len(passed[0]) == len(ddp_cases.CASES) + 7


class Picklable(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.train_set, self.held_out = mlp().double(), vectors(40), vectors(8)

    def training_step(self, batch):
        return cross_entropies(self.net, batch).mean()

    def configure_optimizers(self):
        return LangevinDynamics(self.parameters(), 0.1, beta=300, seed=0)


@pytest.mark.filterwarnings("ignore:.*ddp_spawn")
def test_ddp_spawn_brings_the_sums_home(forkserver):
    """In full batch, two processes train as one does, so the sums must agree with one process's."""
    results = []
    for options in ({}, {"strategy": "ddp_spawn", "devices": 2}):
        module, callback = (
            Picklable(),
            CMIBound(num_pairs=8, seed=0, metrics={"mine": Divergence(8)}),
        )
        trainer = pl.Trainer(
            **QUIET, **options, callbacks=[callback], max_epochs=3, precision="64-true"
        )
        trainer.fit(module, DataLoader(module.train_set, 40), DataLoader(module.held_out))
        assert trainer.callback_metrics["bound/tv"] == pytest.approx(callback.compute()["bound/tv"])
        assert beats_constant(trainer) is False  # the labels are random
        results.append([callback.compute(), callback.state_dict()["history"]])
    torch.testing.assert_close(*results)
    # The sums and the weights have both come home, so a second fit continues.
    trainer = pl.Trainer(**QUIET, callbacks=[callback], max_epochs=1, precision="64-true")
    trainer.fit(module, DataLoader(module.train_set, 40), DataLoader(module.held_out))
    assert callback.state_dict()["run"]["updates"] == 4
