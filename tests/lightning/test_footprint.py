"""The callback leaves nothing behind, and keeps no more as the run gets longer."""

import gc
import sys

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_cmi import CMIBound, GradientDispersion, RiskCertificate
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Setup, fit


class Census(pl.Callback):
    def __init__(self, *steps):
        self.steps, self.found = steps, []

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.steps:
            gc.collect()
            tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor]
            self.found.append(
                (len(tensors), sum(tensor.numel() for tensor in tensors), sys.getallocatedblocks())
            )


def test_memory_is_flat_over_a_long_run():
    # The same batches in every epoch, so both counts fall on the same batch.
    # A fifth of the steps hold a member.
    setup = Setup(lambda: nn.Linear(4, 3), size=80, loader=lambda data: {"batch_size": 2})
    census, callback = Census(1000, 3000), CMIBound(num_pairs=8, seed=0)
    fit(setup, callback, callbacks=[census], max_epochs=75, limit_val_batches=0)
    early, late = census.found
    assert late[:2] == early[:2]
    assert late[2] - early[2] < 200  # one Python object kept per measured step would be about 400
    assert callback.state_dict()["sums"]["occurrences"].sum() == 8 * 75


def certificate():
    return RiskCertificate(num_folds=2, loss=bounded_loss)


def test_a_certificates_memory_is_flat():
    setup = Setup(lambda: nn.Linear(4, 3), size=80, loader=lambda data: {"batch_size": 8})
    census = Census(100, 900)
    fit(setup, certificate(), callbacks=[census], max_epochs=91, limit_val_batches=0)
    early, late = census.found
    assert late[:2] == early[:2]
    # One Python object kept per step would be 800. Without any, the count wanders by about 200.
    assert late[2] - early[2] < 400


def attributes(trainer, loaders):
    module = trainer.lightning_module
    owners = [
        trainer.strategy,
        trainer.precision_plugin,
        *module.modules(),
        *loaders,
        *module.parameters(),
    ]
    hooks = [
        len(value)
        for layer in module.modules()
        for name, value in vars(layer).items()
        if "hooks" in name
    ]
    return (
        [sorted(vars(owner)) for owner in owners],
        hooks,
        [p._backward_hooks for p in module.parameters()],
    )


@pytest.mark.parametrize("make", [CMIBound, GradientDispersion, certificate])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_patched(make, fails):
    class Stop(pl.Callback):
        def on_before_backward(self, trainer, *_):
            if fails and trainer.global_step == 4:
                raise OverflowError

    found, setup = [], Setup()
    for callbacks in ([Stop()], [make(), Stop()]):
        module, *data = setup.build()
        trainer, loaders = setup.make_trainer(callbacks), [DataLoader(part, 4) for part in data]
        try:
            trainer.fit(module, *loaders)
        except OverflowError:
            assert fails
        found.append(attributes(trainer, loaders))
    assert found[1] == found[0]
