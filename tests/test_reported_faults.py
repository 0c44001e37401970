"""Faults that have been reported against SGLD optimizers, per-example gradient libraries and Lightning callbacks.

These are tested elsewhere:

- test_optimizers.py: noise scaled by the variance; reported noise that is not the applied one; a closure that runs
  twice; a scheduled lr that is accounted but not applied; tied and frozen weights in the optimizer; bad settings.
- test_models.py: tied and frozen weights in the engines.
- test_data.py: an empty batch; prefetching that shifts the recorded indices.
- test_trainer.py: a short last accumulation window; a scheduled lr that is applied but not accounted.
- test_checkpoints.py: an object in our state that stops the user's checkpoint from loading.
- test_refusals.py and test_assumptions.py: another optimizer, missing or trained twins, and divergence.
"""

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, LangevinDynamics, NoisyOptimizer, UnsupportedSetupError
from lightning_cmi.metrics import Li
from tests.oracle import check
from tests.setups import Module, Setup, fit, langevin
from tests.test_refusals import assert_refused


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


def test_logging_does_not_reset_the_callbacks_sums_at_the_end_of_an_epoch():
    class LogsTheBound(Module):
        def on_train_epoch_end(self):
            self.log("copy", callback.compute()["bound/li"])
            seen.append(self.trainer.callback_metrics["bound/li"].item())

    seen, callback, plain = [], CMIBound(num_pairs=4, seed=1), check(Setup(trainer={"max_epochs": 4}))
    fit(Setup(module=LogsTheBound), callback, max_epochs=4)
    assert seen == sorted(set(seen)) and len(seen) == 4 and seen[-1] == plain.compute()["bound/li"]


def test_a_metric_in_a_module_runs_on_across_epochs_and_checkpoints(tmp_path):
    class OwnMetric(Module):
        def __init__(self, setup):
            super().__init__(setup)
            self.li = Li(1)

        def on_train_batch_end(self, *_):
            self.li.update(torch.ones(1))
            self.log("li", self.li.compute())

    fit(Setup(module=OwnMetric), None).save_checkpoint(tmp_path / "saved.ckpt")
    trainer = fit(Setup(module=OwnMetric), None, ckpt_path=tmp_path / "saved.ckpt", max_epochs=3)
    assert trainer.callback_metrics["li"] == 2 * 9**0.5


@pytest.mark.parametrize("optimizer", [langevin, noisy_adam])
def test_the_random_state_does_not_come_back_from_a_checkpoint_as_floats(optimizer, tmp_path):
    """Loading casts an optimizer's per-parameter state to float32, which would round a seed."""

    class Draws(pl.Callback):
        def on_train_start(self, trainer, module):
            self.noise = []
            trainer.optimizers[0].register_observer(lambda update: self.noise.append(update.noise))

    setup, whole, resumed = Setup(optimizer=optimizer, trainer={"precision": "32-true"}), Draws(), Draws()
    fit(setup, whole, max_epochs=2)
    fit(setup, None, max_epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    fit(setup, resumed, seed=7, ckpt_path=tmp_path / "saved.ckpt", max_epochs=2)
    torch.testing.assert_close(resumed.noise, whole.noise[3:], rtol=0, atol=0)


def test_a_schedule_that_starts_without_noise_is_refused_before_the_first_update():
    assert_refused("zero noise", Setup(optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, noise_std=float)))


def test_a_schedule_that_runs_out_of_noise_stops_the_fit_and_loses_nothing():
    def fading(net):
        return LangevinDynamics(net.parameters(), 0.1, noise_std=lambda step: 0.1 * (step < 4))

    setup, stopped, shorter = Setup(optimizer=fading), CMIBound(), CMIBound()
    module, train, held_out = setup.build()
    with pytest.raises(UnsupportedSetupError, match="at step 4, which means zero noise"):
        setup.make_trainer([stopped]).fit(module, setup.make_loader(train), DataLoader(held_out, 4))
    expected = fit(setup, shorter, max_steps=4).lightning_module.state_dict()
    torch.testing.assert_close((module.state_dict(), stopped.compute()), (expected, shorter.compute()), rtol=0, atol=0)
