"""What cannot be exact is refused, with the cause and the remedy, before the first update."""

import math
from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics, PoissonSampler, UnsupportedSetupError
from tests.helpers.checks import assert_refused
from tests.helpers.data import Augmented
from tests.helpers.losses import contrastive
from tests.helpers.models import MODELS, Net
from tests.helpers.setups import Module, Setup, cross_entropies, fit, langevin, mlp, tokens, vectors
from tests.helpers.trainers import HIDDEN

OUTSIDE = np.random.default_rng(0)


class Manual(Module):
    def __init__(self, setup):
        super().__init__(setup)
        self.automatic_optimization = False


class TwoPasses(Module):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer_closure()
        optimizer.step(closure=optimizer_closure)


class OwnBackward(Module):
    def backward(self, loss):
        (2 * loss).backward()


class EditsGradients(pl.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.net[0].weight.grad.data.mul_(0.5)


class EditsBatches(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        batch[0].mul_(2)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(vectors(8))


class Doubling(DataLoader):
    def __iter__(self):
        return ([2 * x, y] for x, y in super().__iter__())


class HiddenAugmentation(Dataset):
    def __init__(self, count):
        self.data = vectors(count)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0] + OUTSIDE.random(), self.data[index][1]


def reentrant():
    return Net(lambda net, x: checkpoint(net.two, net.one(x), use_reentrant=True), one=nn.Linear(4, 4), two=mlp())


SETUPS = {
    "adds no noise.*LangevinDynamics": Setup(optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1)),
    "Manual optimization": Setup(module=Manual),
    "2 optimizers": Setup(module=Manual, optimizer=lambda net: [langevin(net[0]), langevin(net[2])]),
    "half precision.*bf16-mixed": Setup(trainer={"precision": "bf16-true"}),
    "zero noise": Setup(optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, noise_std=0.0)),
    "is lost when it is added": Setup(
        optimizer=lambda net: LangevinDynamics(net.parameters(), 0.1, noise_std=1e-10), trainer={"precision": "32-true"}
    ),
    "batch_size=None": Setup(loader=lambda data: {"batch_size": None, "sampler": [[0, 1, 2]]}),
    "use_reentrant=False": Setup(reentrant),
    "max_norm": Setup(lambda: nn.Sequential(nn.Embedding(11, 2, max_norm=0.5), nn.Flatten(), nn.Linear(10, 3)), tokens),
    "exactly one `training_step`": Setup(module=TwoPasses),
    "overridden `backward`": Setup(module=OwnBackward),
    "not in a callback": Setup(trainer={"callbacks": lambda: [EditsGradients()]}),
    "callback that edits the batch": Setup(trainer={"callbacks": lambda: [EditsBatches()]}),
    "outside the LightningModule": Setup(losses=lambda net, batch: OUTSIDE.random() * cross_entropies(net, batch)),
    "random source that is not an attribute": Setup(data=HiddenAugmentation),
    "'layerwise'.*BatchNorm.*engine='auto'": Setup(
        lambda: mlp(nn.BatchNorm1d(6, track_running_stats=False)), callback={"engine": "layerwise"}
    ),
    "no layer rule covers `net.1.frequency`": replace(MODELS["custom"], callback={"engine": "layerwise"}),
    "'per_example'.*rest of its batch": Setup(loss=contrastive, callback={"engine": "per_example"}),
    "only for Poisson sampling": Setup(callback={"hide_batches": True}),
    "one draw per update": replace(HIDDEN, trainer={"accumulate_grad_batches": 2}),
    "cannot hide batches.*layerwise": replace(HIDDEN, trainer={"precision": "bf16-mixed"}),
    "from 0 to 14, but the training set has 12": Setup(loader=lambda data: {"batch_sampler": PoissonSampler(15, 0.9)}),
    "needs a separable training step": replace(HIDDEN, loss=contrastive),
    "fails with a twin in the batch": Setup(callback={"twins": vectors(5, (7,))}),
}


@pytest.mark.parametrize("message", SETUPS)
def test_setup_is_refused(message):
    assert_refused(message, SETUPS[message])


@pytest.mark.parametrize(
    ("message", "loader"),
    [
        ("iterable dataset.*map-style", lambda: DataLoader(Stream(), 4)),
        ("several training loaders", lambda: [DataLoader(vectors(8), 4)] * 2),
        ("several training loaders", lambda: {"a": DataLoader(vectors(8), 4), "b": DataLoader(vectors(8), 4)}),
        ("training data is a list", lambda: [vectors(8).tensors]),
        ("not the object which the DataLoader made", lambda: Doubling(vectors(8), 4)),
        ("randomly augmented, but the twins are not.*twins=", lambda: DataLoader(Augmented(8), 4)),
    ],
)
def test_training_loader_is_refused(message, loader):
    assert_refused(message, Setup(), train=loader())


def test_twins_must_exist():
    assert_refused("no held-out data.*twins=", Setup(), val=False)
    assert_refused("no held-out data", Setup(), val=DataLoader(Stream(), 4))
    assert_refused("2 validation loaders", Setup(), val=[DataLoader(vectors(4))] * 2)


def test_twins_must_not_be_training_examples():
    data = vectors(40)
    train = DataLoader(Subset(data, range(20)), 5)
    assert_refused("1 of the held-out examples are training", Setup(), train, DataLoader(Subset(data, range(19, 40))))
    assert_refused("are training examples", Setup(), train, train)
    assert_refused("are training examples", Setup(), train, DataLoader(data, sampler=SubsetRandomSampler([3, 30])))
    copy = TensorDataset(*(tensor[:20].flip(0).clone() for tensor in data.tensors))
    assert_refused("exact copy in the training set", Setup(), train, callback=CMIBound(copy))


def test_disjoint_samplers_on_one_dataset_are_a_valid_split():
    setup, callback, data = Setup(), CMIBound(), vectors(20)
    loaders = [DataLoader(data, 5, sampler=SubsetRandomSampler(part)) for part in (range(12), range(12, 20))]
    setup.make_trainer([callback]).fit(setup.build()[0], *loaders)
    assert callback.pairs()["member"].max() < 12 <= callback.pairs()["twin"].min()


def test_all_problems_are_reported_at_once():
    setup = Setup(module=Manual, optimizer=lambda net: torch.optim.Adam(net[0].parameters()))
    message = assert_refused("Adam", setup, train=DataLoader(Stream(), 4), val=False)
    assert message.count("\n- ") == 4


@pytest.mark.parametrize("name", ["FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy"])
def test_sharded_strategies_are_refused(name):
    trainer = Setup().make_trainer([])
    trainer._accelerator_connector.strategy = object.__new__(getattr(pl.strategies, name))  # most need a GPU to build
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


def test_gradients_that_are_never_zeroed():
    class Hoards(Module):
        def optimizer_zero_grad(self, *_):
            pass

    with pytest.raises(UnsupportedSetupError, match="not zeroed"):
        fit(Setup(module=Hoards), CMIBound(num_pairs=1))


def test_a_reloaded_loader_with_a_new_split():
    class Resplits(Module):
        def train_dataloader(self):
            return DataLoader(vectors(12), 4)

    setup = Setup(module=Resplits, trainer={"reload_dataloaders_every_n_epochs": 1})
    with pytest.raises(UnsupportedSetupError, match="holds other examples"):
        setup.make_trainer([CMIBound(setup.build(seed=1)[2])]).fit(setup.build()[0])


def test_augmentation_that_is_switched_on_later():
    class Switched(HiddenAugmentation):
        strength = 0

        def __getitem__(self, index):
            return self.data[index][0] + self.strength * torch.randn(4), self.data[index][1]

    class Switch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.train_dataloader.dataset.strength = 1

    with pytest.raises(UnsupportedSetupError, match="but the twins are not"):
        fit(Setup(data=Switched), CMIBound(), callbacks=[Switch()])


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
