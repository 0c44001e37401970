"""Members and twins must be augmented alike, however few examples the augmentation touches."""

import copy
import random
from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from lightning_cmi import CMIBound, GradientDispersion, UnsupportedSetupError
from lightning_cmi._data.augmentation import AugmentationCheck
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.transforms import WithTrainingTransforms
from tests.helpers.checks import assert_refused, check
from tests.helpers.data import Jittered
from tests.helpers.recording import footprint
from tests.helpers.setups import Setup, fit, vectors

PARTS = {
    "later examples": lambda index, label: index >= 24,
    "one class": lambda index, label: index >= 16 and label == 2,
    "rarely": lambda index, label: index >= 16 and random.random() < 0.05,
}
ONE_SIDED = "but the twins are not"


def start(train, held_out, seed):
    samples = (
        Sample.choose(Source(x, range(len(x))), 32, seed, role)
        for x, role in ((train, "a"), (held_out, "b"))
    )
    return AugmentationCheck(*samples).start()


@pytest.mark.parametrize("part", PARTS)
def test_partial_augmentation_is_refused_on_one_side_only(part):
    torch.manual_seed(0)
    one, other, plain = Jittered(64, PARTS[part]), Jittered(64, PARTS[part]), vectors(64)
    assert ONE_SIDED in start(one, plain, 0)
    assert "but training examples are not" in start(plain, one, 0)
    assert [start(one, other, seed) for seed in range(10)] == [None] * 10


def test_examples_with_slots():
    class Example:
        __slots__ = ("x",)

    class Objects(Jittered):
        def __getitem__(self, index):
            (example := Example()).x = super().__getitem__(index)[0]
            return example

    assert ONE_SIDED in start(Objects(32), Objects(32, lambda *_: False), 0)


def test_augmentation_that_only_training_shows_is_refused_when_a_member_occurs():
    setup = Setup(data=lambda count: Jittered(count, lambda *_: get_worker_info() is not None))
    assert_refused(
        ONE_SIDED, replace(setup, loader=lambda data: {"batch_size": 12, "num_workers": 1})
    )


def test_augmentation_that_starts_within_an_epoch_spoils_the_sums():
    class Starts(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.train_dataloader.dataset.when = lambda *_: True

    setup, callback = Setup(data=lambda count: Jittered(count, lambda *_: False)), CMIBound()
    with pytest.raises(UnsupportedSetupError, match=ONE_SIDED):
        fit(setup, callback, callbacks=[Starts()], max_epochs=1)
    with pytest.raises(UnsupportedSetupError, match=ONE_SIDED):
        callback.compute()


@pytest.mark.parametrize(
    ("before", "message"), [(False, ONE_SIDED), (True, "but training examples are not")]
)
def test_augmentation_that_is_switched_between_epochs(before, message):
    class Switch(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.train_dataloader.dataset.when = lambda *_: not before

    with pytest.raises(UnsupportedSetupError, match=message):
        fit(
            Setup(data=lambda count: Jittered(count, lambda *_: before)),
            CMIBound(),
            callbacks=[Switch()],
        )


def test_a_workers_rounding_is_no_augmentation():
    def rounding():
        return 1e-7 * (get_worker_info() is not None)

    loader = {"batch_size": 12, "num_workers": 1, "persistent_workers": True}
    check(
        Setup(
            data=lambda count: Jittered(count, noise=rounding),
            loader=lambda data: loader,
            tolerance=1e-4,
        )
    )


class Images(Dataset):
    def __init__(self, count, transform=None, flips=False):
        self.data, self.transform, self.flips = vectors(count), transform, flips

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        x = x.flip(0) if self.flips and random.random() < 0.5 else x
        return (self.transform(x) if self.transform else x), y


def shake(x):
    return x + torch.randn(4)


@pytest.mark.parametrize("make", [CMIBound, GradientDispersion])
def test_twins_borrow_the_training_transform(make, said):
    """The values are those of twins that were given it by hand."""
    setup, found = Setup(data=lambda count: Images(count, shake)), []
    for by_hand in (True, False):
        module, train, held_out = setup.build()
        plain = copy.copy(held_out)
        plain.transform, callback = (
            None,
            make(Subset(held_out, range(2, 8)) if by_hand else None, seed=0),
        )
        trainer = setup.make_trainer([callback])
        trainer.fit(
            module,
            setup.make_loader(train),
            DataLoader(Subset(Subset(plain, range(1, 8)), range(1, 7)), 4),
        )
        found.append((footprint(trainer), callback.compute()))
        assert any("training set's `transform`" in message for message in said) != by_hand
        assert plain.transform is None
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_the_borrowed_transform_follows_the_training_sets():
    train, held_out = Images(4, shake), Images(4)
    twins, train.transform = WithTrainingTransforms(held_out, Subset(train, [0])), torch.neg
    assert torch.equal(twins[1][0], -held_out[1][0])


def test_a_transform_is_not_borrowed_if_it_is_only_part_of_the_augmentation():
    assert_refused(
        ONE_SIDED, Setup(data=Images), train=DataLoader(Images(12, shake, flips=True), 4)
    )


def test_borrowing_does_not_hide_that_twins_are_training_examples():
    train = Images(12, shake)
    plain = copy.copy(train)
    plain.transform = None
    assert_refused("exact copy", Setup(), train=DataLoader(train, 4), val=DataLoader(plain, 4))


class OwnGenerator:
    def __init__(self, make):
        self.make, self.generator = make, None

    def __call__(self, x):
        self.generator = self.generator or self.make(3)
        return x + self.generator.random()


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random])
def test_a_transform_that_makes_its_generator_on_first_use(make):
    setup = Setup(data=lambda count: Images(count, OwnGenerator(make)))
    torch.testing.assert_close(
        footprint(fit(setup, CMIBound())), footprint(fit(setup, None)), rtol=0, atol=0
    )
    source = Source(setup.data(4), range(4))
    one, again, other = (source.draw([0], seed)[0][0] for seed in (0, 0, 1))
    assert torch.equal(one, again) and not torch.equal(one, other)
    assert source.dataset.transform.generator is None
