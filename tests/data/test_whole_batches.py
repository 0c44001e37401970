"""Datasets whose ``__getitems__`` works on the whole batch: exact for padding, else refused."""

from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from lightning_cmi import CMIBound, LeaveOneOutBound, UnsupportedSetupError
from lightning_cmi._data.examples import Source
from lightning_cmi._data.padding import find_padding, padded
from tests.helpers import checks, leave_one_out
from tests.helpers.data import as_is, masked_pooling, pad, sequences
from tests.helpers.recording import footprint, record
from tests.helpers.setups import Setup, fit, vectors
from tests.helpers.trainers import HIDDEN


class Transformed:
    """Applies a function to each whole batch, as a Hugging Face dataset's transform does."""

    def __init__(self, data, transform, *, stacked=False):
        self.data, self.transform, self.stacked = data, transform, stacked

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return next(zip(*self.transform([self.data[index]]), strict=True))

    def __getitems__(self, indices):
        batch = tuple(self.transform([self.data[index] for index in indices]))
        return batch if self.stacked else list(zip(*batch, strict=True))


def transformed(transform, data=vectors, **options):
    return lambda count: Transformed(data(count), transform, **options)


def on_inputs(function):
    def transform(examples):
        inputs, labels = default_collate(examples)
        return function(inputs), labels

    return transform


def pad_left(examples):
    inputs, labels = pad([(x.flip(0), y) for x, y in examples])
    return inputs.flip(1), labels


def pad_to_fours(examples):
    inputs, labels = pad(examples)
    return F.pad(inputs, (0, 0, 0, -inputs.shape[1] % 4), value=0), labels


def pad_with_ones(examples):
    inputs, labels = zip(*examples, strict=True)
    return pad_sequence(inputs, batch_first=True, padding_value=1), torch.stack(labels)


UNMASKED = Setup(
    data=sequences, loss=lambda net, batch: F.cross_entropy(net(batch[0]).mean(1), batch[1])
)
UNMASKED = replace(UNMASKED, baselines=False)
MASKED = Setup(data=sequences, collate=pad, losses=masked_pooling)
#: Each is the set-up that pads in its ``collate_fn``, which the oracle goes through.
PADDED = {
    "masked": MASKED,
    "padding that reaches the loss": replace(UNMASKED, collate=pad_with_ones),
    "to a multiple": replace(UNMASKED, collate=pad_to_fours),
    "on the left": replace(
        MASKED, collate=pad_left, losses=lambda net, x: masked_pooling(net, (x[0][:, -2:], x[1]))
    ),
    "in workers": replace(
        MASKED, loader=lambda data: {"batch_size": 5, "num_workers": 1}, trainer={"max_epochs": 1}
    ),
    "hidden": replace(
        HIDDEN, data=sequences, collate=pad, losses=masked_pooling, trainer={"max_epochs": 1}
    ),
}


def moved_into_the_dataset(setup, *, stacked=False):
    def data(count):
        return Subset(Transformed(setup.data(count), setup.collate, stacked=stacked), range(count))

    return replace(setup, data=data, collate=as_is if stacked else None)


@pytest.mark.parametrize(
    ("name", "stacked"), [*((name, False) for name in PADDED), ("to a multiple", True)]
)
def test_padding_is_exact_and_training_untouched(name, stacked):
    setup = PADDED[name]
    callback = CMIBound(num_pairs=4, seed=1, **setup.callback)
    recording, expected = record(setup)
    trainer = fit(moved_into_the_dataset(setup, stacked=stacked), callback)
    torch.testing.assert_close(footprint(trainer), expected, rtol=0, atol=0)
    assert checks.compare(replace(setup, baselines=None), callback, recording) > 0


def test_members_are_left_out_of_padded_batches_and_evaluated_in_them(monkeypatch):
    def first_position(module, batch):
        return module.net(batch[0][:, 0]).mean(1).sigmoid()

    monkeypatch.setattr(leave_one_out, "bounded_loss", first_position)
    setup = PADDED["padding that reaches the loss"]
    fit(moved_into_the_dataset(setup), callback := leave_one_out.watcher(setup, num_members=12))
    leave_one_out.compare(setup, callback, record(setup)[0])


def test_twins_from_a_dataset_that_does_not_pad_are_padded_as_training_examples_are():
    setup = PADDED["padding that reaches the loss"]
    twins = setup.build()[2]
    fit(moved_into_the_dataset(setup), callback := CMIBound(twins, num_pairs=4, seed=1))
    assert checks.compare(setup, callback, record(setup)[0]) > 0


def test_a_longer_twin_is_refused_if_no_training_example_has_been_padded():
    def even(count):
        return [(torch.randn(3, 4), y) for y in torch.randint(3, (count,))]

    setup = replace(MASKED, data=even)
    with pytest.raises(UnsupportedSetupError, match="Pad in the `collate_fn`"):
        fit(moved_into_the_dataset(setup), CMIBound(sequences(8)))
    fit(setup, callback := CMIBound(sequences(8)))
    assert callback.compute()["bound/tv"] > 0


def test_lists_and_arrays_are_padded_each_in_its_own_way():
    alone = [
        {"ids": [5, 6], "labels": np.array([1]), "text": "a"},
        {"ids": [7], "labels": np.array([2, 3]), "text": "b"},
    ]
    rows = [{**alone[0], "labels": np.array([1, -100])}, {**alone[1], "ids": [9, 7]}]
    longer = {"ids": [1, 2, 3], "labels": np.array([1, 1, 1]), "text": "c"}
    first, _ = padded([alone[1], longer], find_padding(alone, rows))
    assert (first["ids"], first["labels"].tolist(), first["text"]) == ([9, 9, 7], [2, 3, -100], "b")
    assert alone[1]["ids"] == [7]


def noisy(inputs):
    return inputs + 0.1 * torch.randn_like(inputs)


def mixed(inputs):
    return 0.7 * inputs + 0.3 * inputs.roll(1, 0)


JOINT = {
    "mixing": mixed,
    "weak mixing": lambda x: x + 1e-3 * x.flip(0),
    "normalising": lambda x: x / x.abs().max(),
    "the batch's size": lambda x: x / len(x),
    "mixing beside augmentation": lambda x: noisy(mixed(x)),
    "mixing at random": lambda x: 0.7 * x + 0.3 * x[torch.randperm(len(x))],
    "one draw for all": lambda x: x * torch.rand(()),
}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", JOINT)
def test_joint_work_is_refused_before_the_first_update(name, stacked):
    setup = Setup(
        data=transformed(on_inputs(JOINT[name]), stacked=stacked),
        collate=as_is if stacked else None,
    )
    checks.assert_refused("`Transformed.__getitems__`.*`collate_fn`", setup)


def test_the_same_mixing_in_the_collate_fn_is_exact():
    checks.check(Setup(collate=on_inputs(mixed), engine="replay", baselines=False))


def test_twins_and_evaluated_members_are_checked_too():
    other = transformed(on_inputs(mixed))
    for callback in (
        CMIBound(other(8), num_pairs=1),
        LeaveOneOutBound(eval_dataset=other(12), loss=leave_one_out.bounded_loss),
    ):
        checks.assert_refused(
            "`Transformed.__getitems__`.*`collate_fn`", Setup(), callback=callback
        )


@pytest.mark.parametrize("workers", [0, 1])
def test_mixing_that_sets_in_late_is_refused_before_its_update(workers):
    def switch(trainer, _):
        trainer.train_dataloader.dataset.transform = on_inputs(mixed)

    setup = Setup(
        data=transformed(default_collate),
        loader=lambda data: {"batch_size": 4, "num_workers": workers},
    )
    callback = leave_one_out.watcher(setup, num_members=12)
    with pytest.raises(UnsupportedSetupError, match="`collate_fn`"):
        fit(setup, callback, callbacks=[pl.callbacks.LambdaCallback(on_train_epoch_end=switch)])
    assert callback.state_dict()["run"]["updates"] == 3


def test_mixing_in_one_batch_alone_is_refused():
    def in_the_last_batch(inputs):
        return noisy(mixed(inputs) if len(inputs) == 3 else inputs)

    setup = Setup(data=transformed(on_inputs(in_the_last_batch)), size=13)
    with pytest.raises(UnsupportedSetupError, match="depend on the others"):
        fit(setup, CMIBound(num_pairs=8, seed=0))


class OwnNoise:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, examples):
        inputs, labels = default_collate(examples)
        return inputs + torch.from_numpy(self.generator.normal(size=inputs.shape)).float(), labels


AUGMENTED = {
    "all rows at once": transformed(on_inputs(noisy)),
    "a flip for each row": transformed(
        on_inputs(lambda x: x.where(torch.rand(len(x), 1) < 0.5, -x))
    ),
    "its own generator": lambda count: Transformed(vectors(count), OwnNoise()),
    "one by one, then padded": transformed(
        lambda examples: pad([(noisy(x), y) for x, y in examples]), sequences
    ),
}


@pytest.mark.parametrize("name", AUGMENTED)
def test_augmentation_of_each_row_passes_and_training_is_untouched(name):
    setup = Setup(data=AUGMENTED[name], losses=masked_pooling if "padded" in name else Setup.losses)
    trainer = fit(setup, callback := CMIBound(num_pairs=4, seed=0), max_epochs=1)
    torch.testing.assert_close(
        footprint(trainer), footprint(fit(setup, None, max_epochs=1)), rtol=0, atol=0
    )
    assert callback.compute()["bound/tv"] > 0


def test_a_concat_dataset_fetches_one_by_one_as_its_loader_does():
    data = ConcatDataset([transformed(on_inputs(lambda x: x / x.abs().max()))(4) for _ in range(2)])
    drawn = Source(data, range(8)).draw(range(8), seed=0)
    torch.testing.assert_close(default_collate(drawn), next(iter(DataLoader(data, 8))))
