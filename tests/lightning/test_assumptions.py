"""Broken conditions give one warning, and divergence gives NaN."""

import math
import warnings

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.tuner import Tuner
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader

from lightning_cmi import AssumptionWarning, CMIBound, LangevinDynamics
from tests.helpers.setups import Module, Setup, fit, langevin, vectors


class Validates(Module):
    lr = 0.1

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.case.total_loss(self.net, batch))


def caught(run):
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        run()
    ours = [r for r in records if r.category is AssumptionWarning or "diverged" in str(r.message)]
    return [str(record.message) for record in ours]


def plateau(net):
    optimizer = langevin(net)
    return {
        "optimizer": optimizer,
        "lr_scheduler": {"scheduler": ReduceLROnPlateau(optimizer), "monitor": "val_loss"},
    }


@pytest.mark.parametrize(
    ("key", "third_split", "warns"),
    [
        ("val_loss", False, True),
        ("val_loss", True, False),
        ("train_loss", True, True),
        ("bound/tv", True, True),
    ],
)
def test_early_stopping(key, third_split, warns):
    callback = CMIBound(vectors(6) if third_split else None)
    messages = caught(
        lambda: fit(Setup(module=Validates), callback, callbacks=[EarlyStopping(key)], max_epochs=3)
    )
    assert [f"EarlyStopping watches `{key}`" in message for message in messages] == [True] * warns


def test_plateau_schedule():
    (message,) = caught(lambda: fit(Setup(module=Validates, optimizer=plateau), CMIBound()))
    assert "ReduceLROnPlateau" in message and "third split" in message


def test_lr_find(tmp_path):
    setup, callback = Setup(module=Validates, trainer={"default_root_dir": tmp_path}), CMIBound()
    module, train, held_out = setup.build()
    trainer, loaders = (
        setup.make_trainer([callback]),
        (setup.make_loader(train), DataLoader(held_out)),
    )
    Tuner(trainer).lr_find(module, *loaders, num_training=4, update_attr=False)
    (message,) = caught(lambda: trainer.fit(module, *loaders))
    assert "lr_find" in message
    assert callback.state_dict()["run"]["updates"] == trainer.global_step


def test_a_new_callback_on_trained_weights():
    setup = Setup()
    module, train, held_out = setup.build()
    setup.make_trainer([CMIBound(held_out)]).fit(module, setup.make_loader(train))
    (message,) = caught(
        lambda: setup.make_trainer([CMIBound(held_out)]).fit(module, setup.make_loader(train))
    )
    assert "earlier fit" in message
    module, callback = setup.build(seed=1)[0], CMIBound(held_out)
    for _ in range(2):  # the remedy
        assert not caught(
            lambda: setup.make_trainer([callback]).fit(module, setup.make_loader(train))
        )


@pytest.mark.parametrize("engine", ["auto", "replay"])
def test_divergence_gives_nan_and_one_warning(engine):
    setup = Setup(
        lambda: torch.nn.Linear(4, 1),
        losses=lambda net, batch: net(batch[0])[:, 0] ** 2,
        optimizer=lambda net: LangevinDynamics(net.parameters(), 1e4, noise_std=0.1),
        trainer={"precision": "32-true", "max_epochs": 8},
    )
    callback, trainers = CMIBound(engine=engine), []
    (message,) = caught(lambda: trainers.append(fit(setup, callback)))
    assert "diverged" in message
    for values in (callback.compute(), trainers[0].callback_metrics):
        bounds = [
            float(value) for key, value in values.items() if key.startswith(("bound", "pathwise"))
        ]
        assert len(bounds) >= 8 and all(map(math.isnan, bounds))


def test_divergence_after_the_last_member_leaves_no_stale_value():
    class Ruins(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 6:
                module.net[0].bias.data.fill_(math.inf)

    setup, callback = Setup(), CMIBound()
    module, train, held_out = setup.build()
    trainer = setup.make_trainer([Ruins(), callback])
    assert (
        len(caught(lambda: trainer.fit(module, setup.make_loader(train), DataLoader(held_out))))
        == 1
    )
    assert trainer.callback_metrics["bound/tv"].isnan() and callback.pairs()["kl"].isnan().all()
