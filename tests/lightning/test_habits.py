"""Things that training code does besides computing a loss."""

import copy
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import BatchSizeFinder, ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import ConcatDataset, DataLoader, Dataset, TensorDataset, default_collate

from lightning_cmi import CMIBound, GradientDispersion, UnsupportedSetupError
from tests.helpers.checks import assert_refused, check
from tests.helpers.recording import footprint, record
from tests.helpers.setups import Module, Setup, cross_entropies, fit, vectors

BOTH = pytest.mark.parametrize("make", [CMIBound, GradientDispersion])


class ZeroesGradients(Module):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        return super().training_step(batch, batch_idx)


class Adversarial(Module):
    def training_step(self, batch, batch_idx):
        inputs = batch[0].clone().requires_grad_()
        self.zero_grad()
        super().training_step([inputs, batch[1]], batch_idx).backward()
        return super().training_step([batch[0] + 0.1 * inputs.grad.sign(), batch[1]], batch_idx)


class KeepsHistory(Module):
    def __init__(self, setup):
        super().__init__(setup)
        self.history = defaultdict(list, {key: [] for key in range(300)})

    def training_step(self, batch, batch_idx):
        self.history[299].append(len(batch[0]))
        return super().training_step(batch, batch_idx)

    def traces(self):
        return self.history[299]


class Anneals(Module):
    temperature = 1.0

    def on_train_batch_start(self, batch, batch_idx):
        self.temperature *= 0.9

    def training_step(self, batch, batch_idx):
        return self.temperature * super().training_step(batch, batch_idx)


@BOTH
@pytest.mark.parametrize("module", [ZeroesGradients, Adversarial, KeepsHistory, Anneals])
def test_training_is_untouched(make, module):
    setup = Setup(module=module)
    expected = record(setup)[1]
    torch.testing.assert_close(footprint(fit(setup, make())), expected, rtol=0, atol=0)


@pytest.mark.parametrize("module", [Adversarial, Anneals])
def test_the_engines_agree(module):
    callbacks = [CMIBound(engine=engine) for engine in ("layerwise", "replay")]
    for callback in callbacks:
        fit(Setup(module=module), callback)
    torch.testing.assert_close(*(callback.pairs() for callback in callbacks))


@BOTH
def test_a_moving_average_that_starts_late_is_refused(make):
    class Averages(Module):
        def __init__(self, setup):
            super().__init__(setup)
            self.average = copy.deepcopy(self.net).requires_grad_(requires_grad=False)

        def training_step(self, batch, batch_idx):
            if self.global_step > 4:
                self.average[0].weight.data.lerp_(self.net[0].weight.data, 0.1)
            return super().training_step(batch, batch_idx)

    with pytest.raises(UnsupportedSetupError, match=r"moving average.*on_train_batch_end"):
        fit(Setup(module=Averages), make(), max_epochs=3)


def test_a_collate_function_that_edits_examples_in_place():
    class Fresh(Dataset):
        def __init__(self, count):
            self.data = vectors(count)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.data[index][0].clone(), self.data[index][1]

    check(
        Setup(
            data=Fresh,
            collate=lambda examples: default_collate([(x.mul_(2), y) for x, y in examples]),
        )
    )


def identities(count):
    return TensorDataset(*vectors(count).tensors, torch.randint(60, (count,)))


@pytest.mark.parametrize("seed", range(4))
def test_examples_that_are_rarely_compared(seed):
    def loss(net, batch):
        outputs, same = net(batch[0]), batch[2][:, None] == batch[2]
        return (
            F.cross_entropy(outputs, batch[1])
            + ((outputs[:, None] - outputs).square().sum(2) * same).mean()
        )

    setup = Setup(data=identities, loss=loss, size=40, engine="replay", baselines=False)
    check(replace(setup, callback={"seed": seed, "num_pairs": 8}))


def test_a_coupling_that_the_checks_can_miss_is_refused_once_it_shows():
    def loss(net, batch):
        losses = cross_entropies(net, batch)
        rows = torch.arange(len(losses)) == 0
        return (losses * (1 + net.coupled * rows * losses.detach().mean())).mean()

    class Late(Module):
        def on_train_epoch_start(self):
            self.net.coupled = float(self.current_epoch > 0)

    with pytest.raises(UnsupportedSetupError, match="earlier steps were measured as if"):
        fit(Setup(module=Late, loss=loss), callback := CMIBound(), max_epochs=4)
    with pytest.raises(UnsupportedSetupError, match="engine='replay'"):
        callback.compute()


def test_repeated_training_examples_are_refused():
    class Repeats(Dataset):
        data = vectors(12)

        def __len__(self):
            return 60

        def __getitem__(self, index):
            return self.data[index % 12]

    coins = TensorDataset(torch.randint(2, (12, 4)).float(), torch.randint(3, (12,)))
    for train in (ConcatDataset([coins] * 3), Repeats()):
        assert_refused(
            "same examples several times.*more epochs", Setup(), train=DataLoader(train, 5)
        )


def test_a_distribution_with_few_values_is_no_repetition():
    values = vectors(6)
    data = [
        TensorDataset(*values[torch.randint(6, (60,), generator=torch.manual_seed(seed))])
        for seed in (0, 1)
    ]
    Setup().make_trainer([callback := CMIBound(data[1])]).fit(
        Setup().build()[0], DataLoader(data[0], 20)
    )
    assert callback.compute()["bound/tv"] > 0


@BOTH
def test_the_step_can_ask_for_the_log_folder(make, tmp_path):
    class Asks(Module):
        def training_step(self, batch, batch_idx):
            assert self.logger.log_dir.startswith(str(tmp_path))
            return super().training_step(batch, batch_idx)

    assert fit(Setup(module=Asks), make(), logger=CSVLogger(tmp_path)).global_step == 6


def test_testing_an_earlier_checkpoint_keeps_the_sums(tmp_path):
    class Tests(Module):
        def test_step(self, batch):
            pass

    callback, saver = CMIBound(), ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    trainer = fit(Setup(module=Tests), callback, callbacks=[saver], enable_checkpointing=True)
    expected = callback.compute()
    trainer.test(
        dataloaders=DataLoader(vectors(4)), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False
    )
    assert callback.compute() == expected


def test_the_batch_size_finder(tmp_path):
    class Finds(Module):
        batch_size, data = 2, (vectors(40), vectors(8))

        def train_dataloader(self):
            return DataLoader(self.data[0], self.batch_size)

        def val_dataloader(self):
            return DataLoader(self.data[1], self.batch_size)

        def validation_step(self, batch):
            pass

    callbacks = [callback := CMIBound(), BatchSizeFinder(max_trials=2)]
    trainer = Setup().make_trainer(callbacks, default_root_dir=tmp_path)
    trainer.fit(Finds(Setup()))
    assert callback.state_dict()["sums"]["occurrences"].tolist() == [2] * 8
