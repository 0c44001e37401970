"""The callbacks under `pytorch_lightning` and `lightning.pytorch`, also with LightningCLI."""

import importlib
import sys
from collections.abc import Callable, Iterable

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_cmi import (
    AssumptionWarning,
    CMIBound,
    GradientDispersion,
    LangevinDynamics,
    NoisyOptimizer,
)
from lightning_cmi.schedules import StepDecay
from tests.helpers.setups import QUIET, cross_entropies, langevin, mlp, vectors

NAMESPACES = [pytorch_lightning, lightning.pytorch]
each = pytest.mark.parametrize("pl", NAMESPACES, ids=lambda pl: pl.__name__)


def module_class(pl):
    class Module(pl.LightningModule):
        def __init__(self, optimizer: Callable[[Iterable], Optimizer] | None = None):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.train_set, self.held_out, self.optimizer = (
                mlp(),
                vectors(12),
                vectors(8),
                optimizer,
            )

        def training_step(self, batch):
            loss = cross_entropies(self.net, batch).mean()
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", cross_entropies(self.net, batch).mean())

        def train_dataloader(self):
            return DataLoader(self.train_set, 12)

        def val_dataloader(self):
            return DataLoader(self.held_out, 8)

        def configure_optimizers(self):
            return self.optimizer(self.parameters()) if self.optimizer else langevin(self)

    return Module


def fit(pl, callbacks, optimizer=None, ckpt_path=None, **options):
    trainer = pl.Trainer(**{**QUIET, "max_epochs": 4, **options}, callbacks=callbacks)
    trainer.fit(module_class(pl)(optimizer), ckpt_path=ckpt_path)
    return trainer


def assert_same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


@pytest.mark.parametrize("make", [CMIBound, GradientDispersion])
def test_a_run_begun_in_one_namespace_continues_in_the_other(make, tmp_path):
    expected = fit(pytorch_lightning, [make()]).callback_metrics
    assert any(key.startswith("bound/") for key in expected)
    for first, second in (NAMESPACES, NAMESPACES[::-1]):
        fit(first, [make()], max_epochs=2).save_checkpoint(tmp_path / "saved.ckpt")
        assert_same(
            fit(second, [make()], ckpt_path=tmp_path / "saved.ckpt").callback_metrics, expected
        )


@each
def test_loggers_and_other_callbacks_are_recognised(pl, tmp_path):
    logger = pl.loggers.TensorBoardLogger(tmp_path)
    with pytest.warns(AssumptionWarning, match="val_loss"):
        fit(pl, [CMIBound(), pl.callbacks.EarlyStopping("val_loss", patience=9)], logger=logger)
    tags = EventAccumulator(logger.log_dir).Reload().Tags()
    assert "bound/tv" in tags["scalars"] and tags["histograms"] == ["exposure"]


CALLBACKS = """
seed_everything: 0
trainer:
  max_epochs: 4
  callbacks:
    - class_path: lightning_cmi.CMIBound
      init_args: {num_pairs: 5, decision: erf}
    - class_path: lightning_cmi.GradientDispersion
"""
SCHEDULE = (
    "{class_path: lightning_cmi.schedules.StepDecay, "
    "init_args: {start: 1e2, factor: 2, every: 2e0}}"
)
ADAM = "{optimizer: torch.optim.AdamW, gradient_noise: 1e-1, lr: 3e-2, betas: [0.5, 0.6]}"


def cooling(params):
    return LangevinDynamics(params, 0.1, beta=StepDecay(100, 2, every=2))


def adam(params):
    return NoisyOptimizer(
        params, torch.optim.AdamW, gradient_noise=0.1, lr=0.03, betas=(0.5, 0.6), weight_decay=2
    )


@each
@pytest.mark.filterwarnings("ignore:.*will be overridden by")
@pytest.mark.parametrize("key", ["optimizer", "model.optimizer"])
@pytest.mark.parametrize(
    ("text", "optimizer"),
    [
        (
            "{class_path: lightning_cmi.LangevinDynamics, "
            f"init_args: {{lr: 1e-1, beta: {SCHEDULE}}}}}",
            cooling,
        ),
        (
            "{class_path: lightning_cmi.NoisyOptimizer, "
            f"init_args: {ADAM}, dict_kwargs: {{weight_decay: 2}}}}",
            adam,
        ),
    ],
    ids=["langevin", "noisy"],
)
def test_lightning_cli_gives_what_python_gives(pl, key, text, optimizer, tmp_path, monkeypatch):
    """The CLI builds a top-level optimizer differently from one that is a module's argument."""
    monkeypatch.setattr(sys, "argv", ["main.py"])
    config = tmp_path / "config.yaml"
    config.write_text(
        CALLBACKS + (f"{key}: {text}" if key == "optimizer" else f"model:\n  optimizer: {text}")
    )
    cli = importlib.import_module(f"{pl.__name__}.cli").LightningCLI(
        module_class(pl),
        args=["fit", f"--config={config}"],
        trainer_defaults=QUIET,
        save_config_callback=None,
    )
    expected = fit(pl, [CMIBound(num_pairs=5, decision="erf"), GradientDispersion()], optimizer)
    assert_same(cli.trainer.callback_metrics, expected.callback_metrics)
    assert_same(cli.model.state_dict(), expected.lightning_module.state_dict())
