"""Loaders and batches: exact against the literal oracle, with training untouched."""

import queue
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

from lightning_cmi import CMIBound
from tests.helpers.checks import check, compare
from tests.helpers.data import DATA, Augmented
from tests.helpers.recording import record
from tests.helpers.setups import Setup


@pytest.mark.exactness
@pytest.mark.parametrize("name", DATA)
def test_data_is_exact_and_untouched(name):
    check(DATA[name])


def test_members_come_from_the_samplers_subset():
    callback = check(replace(DATA["subset sampler"], callback={"num_pairs": 100}))
    assert sorted(callback.pairs()["member"].tolist()) == [1, 3, 4, 6, 7, 9, 10]


def test_empty_batch_takes_a_noisy_step():
    def collate(examples):
        return (
            default_collate(examples)
            if examples
            else [torch.zeros(0, 4), torch.zeros(0, dtype=torch.long)]
        )

    batches = [[], [0, 1, 2, 3], [], [4, 5, 6, 7, 8, 9, 10, 11]]
    check(Setup(collate=collate, reduce=torch.sum, loader=lambda data: {"batch_sampler": batches}))


@pytest.mark.parametrize("reload", [0, 1])
def test_data_module_with_reloaded_loaders(reload):
    setup = Setup(trainer={"reload_dataloaders_every_n_epochs": reload, "max_epochs": 3})
    recording, _ = record(setup)
    module, train, held_out = setup.build()

    class Data(pl.LightningDataModule):
        def train_dataloader(self):
            return setup.make_loader(train)

        def val_dataloader(self):
            return DataLoader(held_out, 4)

    callback = CMIBound(num_pairs=4)
    setup.make_trainer([callback]).fit(module, Data())
    assert compare(setup, callback, recording) > 0


def test_another_iterator_over_the_training_loader_shifts_nothing():
    class Peek(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    check(Setup(trainer={"callbacks": lambda: [Peek()]}))


def test_the_members_own_augmentation_counts_and_twins_are_drawn_afresh():
    """With loss -w·draw and lr/σ = 1, a step's shift is the twin's draw less the member's."""
    seen = queue.SimpleQueue()  # which no side pass restores

    def losses(net, batch):
        seen.put(batch[2].tolist())
        return -net(batch[2][:, None])[:, 0]

    setup = Setup(
        lambda: nn.Linear(1, 1, bias=False),
        Augmented,
        losses,
        torch.sum,
        size=1,
        trainer={"max_epochs": 30},
    )
    recording, _ = record(setup)
    real = [step.batches[0].examples[0][2] for step in recording.steps]
    module, train, held_out = setup.build()
    callback = CMIBound(held_out)
    setup.make_trainer([callback]).fit(module, setup.make_loader(train))
    assert float(callback.state_dict()["sums"]["li"]) == pytest.approx(
        sum(15 * draw**2 / 2 for draw in real)
    )
    assert len({draw for _ in range(seen.qsize()) for draw in seen.get()} - set(real)) == 30
