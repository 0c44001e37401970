"""What cannot be exact is refused before the first update.

``test_remedies.py`` has the table of messages.
"""

import math
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics, UnsupportedSetupError
from tests.helpers.checks import assert_refused
from tests.helpers.losses import contrastive
from tests.helpers.models import MODELS
from tests.helpers.setups import Module, Setup, fit, mlp, vectors

SETUPS = {
    "'layerwise'.*BatchNorm.*engine='auto'": Setup(
        lambda: mlp(nn.BatchNorm1d(6, track_running_stats=False)), callback={"engine": "layerwise"}
    ),
    "no layer rule covers `net.1.frequency`": replace(
        MODELS["custom"], callback={"engine": "layerwise"}
    ),
    "'per_example'.*rest of its batch": Setup(loss=contrastive, callback={"engine": "per_example"}),
}


@pytest.mark.parametrize("message", SETUPS)
def test_setup_is_refused(message):
    assert_refused(message, SETUPS[message])


def test_twins_must_not_be_training_examples():
    data = vectors(40)
    train = DataLoader(Subset(data, range(20)), 5)
    assert_refused(
        "1 of the held-out examples are training",
        Setup(),
        train,
        DataLoader(Subset(data, range(19, 40))),
    )
    assert_refused("are training examples", Setup(), train, train)
    assert_refused(
        "are training examples",
        Setup(),
        train,
        DataLoader(data, sampler=SubsetRandomSampler([3, 30])),
    )
    copy = TensorDataset(*(tensor[:20].flip(0).clone() for tensor in data.tensors))
    assert_refused("exact copy in the training set", Setup(), train, callback=CMIBound(copy))


def test_disjoint_samplers_on_one_dataset_are_a_valid_split():
    setup, callback, data = Setup(), CMIBound(), vectors(20)
    loaders = [
        DataLoader(data, 5, sampler=SubsetRandomSampler(part))
        for part in (range(12), range(12, 20))
    ]
    setup.make_trainer([callback]).fit(setup.build()[0], *loaders)
    assert callback.pairs()["member"].max() < 12 <= callback.pairs()["twin"].min()


@pytest.mark.parametrize("name", ["FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"])
def test_sharded_strategies_are_refused(name):
    trainer = Setup().make_trainer([])
    trainer._accelerator_connector.strategy = object.__new__(
        getattr(pl.strategies, name)
    )  # most need a GPU to build
    with pytest.raises(UnsupportedSetupError, match=f"{name} shards.*ddp"):
        CMIBound().setup(trainer, None, "fit")


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("num_pairs", {"num_pairs": 0}),
        ("num_pairs", {"num_pairs": math.nan}),
        ("bayes, erf", {"decision": "logistic"}),
        ("auto, layerwise", {"engine": "fast"}),
        ("seed", {"seed": 0.5}),
        ("loader.dataset", {"twins": DataLoader(vectors(3))}),
        ("empty", {"twins": vectors(0)}),
        ("engine='auto'", {"engine": "replay", "hide_batches": True}),
    ],
)
def test_bad_arguments(message, options):
    with pytest.raises((ValueError, TypeError), match=message):
        CMIBound(**options)


def test_nothing_to_compute_before_training():
    with pytest.raises(RuntimeError, match="has not seen any training"):
        CMIBound().compute()


def test_a_reloaded_loader_with_a_new_split():
    class Resplits(Module):
        def train_dataloader(self):
            return DataLoader(vectors(12), 4)

    setup = Setup(module=Resplits, trainer={"reload_dataloaders_every_n_epochs": 1})
    with pytest.raises(UnsupportedSetupError, match="holds other examples"):
        setup.make_trainer([CMIBound(setup.build(seed=1)[2])]).fit(setup.build()[0])


def test_a_schedule_that_starts_without_noise_is_refused_before_the_first_update():
    assert_refused(
        "zero noise",
        Setup(optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, noise_std=float)),
    )


def test_a_schedule_that_runs_out_of_noise_stops_the_fit_and_loses_nothing():
    def fading(net):
        return LangevinDynamics(net.parameters(), 0.1, noise_std=lambda step: 0.1 * (step < 4))

    setup, stopped, shorter = Setup(optimizer=fading), CMIBound(), CMIBound()
    module, train, held_out = setup.build()
    with pytest.raises(UnsupportedSetupError, match="at step 4, which means zero noise"):
        setup.make_trainer([stopped]).fit(module, setup.make_loader(train), DataLoader(held_out, 4))
    expected = fit(setup, shorter, max_steps=4).lightning_module.state_dict()
    torch.testing.assert_close(
        (module.state_dict(), stopped.compute()), (expected, shorter.compute()), rtol=0, atol=0
    )
