"""The optimizers under a Trainer."""

import pytest
import pytorch_lightning as pl
import torch

from lightning_cmi import NoisyOptimizer
from tests.helpers.setups import Module, Setup, fit, langevin


def noisy_adam(net):
    return NoisyOptimizer(net.parameters(), torch.optim.Adam, gradient_noise=0.1)


@pytest.mark.parametrize("optimizer", [langevin, noisy_adam])
def test_lightning_runs_the_closure_once_and_the_noise_survives_it(optimizer):
    passes = []

    class Flat(Module):
        def training_step(self, batch):
            passes.append(self.net[0].weight.detach().clone())
            return 0 * self.net(batch[0]).sum()

    trainer = fit(Setup(module=Flat, optimizer=optimizer), None)
    assert len(passes) == trainer.global_step == 6 and torch.stack(passes).diff(dim=0).all()


@pytest.mark.parametrize("optimizer", [langevin, noisy_adam])
def test_the_random_state_does_not_come_back_from_a_checkpoint_as_floats(optimizer, tmp_path):
    """Loading casts an optimizer's per-parameter state to float32, which would round a seed."""

    class Draws(pl.Callback):
        def on_train_start(self, trainer, module):
            self.noise = []
            trainer.optimizers[0].register_observer(lambda update: self.noise.append(update.noise))

    setup, whole, resumed = (
        Setup(optimizer=optimizer, trainer={"precision": "32-true"}),
        Draws(),
        Draws(),
    )
    fit(setup, whole, max_epochs=2)
    fit(setup, None, max_epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    fit(setup, resumed, seed=7, ckpt_path=tmp_path / "saved.ckpt", max_epochs=2)
    torch.testing.assert_close(resumed.noise, whole.noise[3:], rtol=0, atol=0)
