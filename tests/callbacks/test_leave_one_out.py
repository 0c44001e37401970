"""LeaveOneOutBound against its literal oracle, which sees only the iterates."""

import importlib
import sys
from dataclasses import replace

import pytest
from torch import nn

from lightning_cmi import CMIBound, LeaveOneOutBound, PoissonSampler
from tests.helpers import checks
from tests.helpers.data import DATA
from tests.helpers.leave_one_out import bounded_loss, check, compare, watcher
from tests.helpers.losses import LOSSES, l2
from tests.helpers.models import MODELS
from tests.helpers.recording import record
from tests.helpers.setups import QUIET, Setup, fit, mlp
from tests.helpers.trainers import FULL_BATCH, HIDDEN, TRAINERS
from tests.lightning import test_namespaces as namespaces
from tests.measure import test_device as device
from tests.measure.test_device import as_on_an_accelerator  # noqa: F401

DROPOUT = Setup(lambda: mlp(nn.Dropout(0.3)))
SINGLES = Setup(size=4, loader=lambda data: {"batch_size": 3, "shuffle": True})


def by(engine, setup):
    return replace(setup, callback={"engine": engine}, engine=engine)


def named(cases, *names):
    return {name: cases[name] for name in names}


CASES = {
    "mean": Setup(),
    "mean, per example": by("per_example", Setup()),
    "mean, replayed": by("replay", Setup()),
    "dropout": DROPOUT,
    "dropout, replayed": by("replay", DROPOUT),
    "a micro-batch left empty": SINGLES,
    "left empty, accumulated": replace(SINGLES, trainer={"accumulate_grad_batches": 2}),
    "left empty, with a penalty": replace(SINGLES, penalty=l2),
    "left empty, with a penalty, replayed": by("replay", replace(SINGLES, penalty=l2)),
    "hidden at rate 1": replace(
        HIDDEN, size=8, loader=lambda data: {"batch_sampler": PoissonSampler(8, 1)}
    ),
    **named(MODELS, "conv", "tied", "gru with dropout"),
    **named(DATA, "with replacement", "with replacement, accumulated"),
    **named(LOSSES, "sum", "penalty", "penalty and accumulation", "contrastive", "side effects"),
    **named(LOSSES, "class-weighted mean", "mean over tokens"),
    **named(
        TRAINERS,
        "accumulation with a short last window",
        "clipping by norm",
        "clipping by value",
        "groups",
    ),
    **named(TRAINERS, "noisy Adam", "noisy Adam with clipping", "float32"),
    **{name: setup for name, setup in TRAINERS.items() if name.startswith("hidden")},
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_exact_and_only_watches(name):
    check(CASES[name])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("setup", [DROPOUT, HIDDEN], ids=["known", "hidden"])
def test_it_shares_a_trainer_with_cmi_bound(setup, order):
    pairs = CMIBound(num_pairs=3, seed=2, **setup.callback)
    checks.compare(setup, pairs, check(setup, [watcher(setup), pairs][::order]))


def test_one_callback_may_hide_the_batches_and_the_other_not():
    pairs = CMIBound(num_pairs=3, seed=2)
    checks.compare(replace(HIDDEN, callback={}), pairs, check(HIDDEN, [pairs, watcher(HIDDEN)]))


def test_a_second_fit_continues():
    check(Setup(), fits=2)


@pytest.mark.parametrize(
    "setup", [FULL_BATCH, replace(HIDDEN, net=FULL_BATCH.net)], ids=["known", "hidden"]
)
def test_a_checkpoint_continues(setup, tmp_path):
    path, first, resumed = tmp_path / "saved.ckpt", watcher(setup), watcher(setup, seed=None)
    recording, _ = record(setup, max_epochs=2)
    fit(setup, first, max_epochs=2).save_checkpoint(path)
    record(setup, recording, ckpt_path=path, max_epochs=4)
    fit(setup, resumed, ckpt_path=path, max_epochs=4)
    compare(setup, resumed, recording)
    assert resumed.state_dict()["run"]["updates"] == 2 * first.state_dict()["run"]["updates"]


@pytest.mark.parametrize("name", ["mlp", "hidden"])
def test_it_reads_nothing_from_the_device_between_logging_steps(name, as_on_an_accelerator):  # noqa: F811
    setup, plain, watched = device.CASES[name], device.Reads(), device.Reads()
    device.run(setup, None, plain.counting)
    device.run(setup, callback := watcher(setup, num_members=120), watched.counting)
    assert +watched.counts == +plain.counts and callback.compute()["risk/tv"] > 0


def halved_loss(module, batch):
    return bounded_loss(module, batch) / 2


@namespaces.each
def test_lightning_cli_gives_what_python_gives(pl, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    arguments = f"{{num_members: 5, loss: {__name__}.halved_loss}}"
    callback = f"{{class_path: lightning_cmi.LeaveOneOutBound, init_args: {arguments}}}"
    config = tmp_path / "config.yaml"
    config.write_text(f"seed_everything: 0\ntrainer: {{max_epochs: 4, callbacks: [{callback}]}}")
    cli = importlib.import_module(f"{pl.__name__}.cli").LightningCLI(
        namespaces.module_class(pl),
        args=["fit", f"--config={config}"],
        trainer_defaults=QUIET,
        save_config_callback=None,
    )
    expected = namespaces.fit(
        pl, [LeaveOneOutBound(num_members=5, loss=halved_loss)]
    ).callback_metrics
    assert 0 < expected["risk/train"] < 0.5
    namespaces.assert_same(cli.trainer.callback_metrics, expected)
