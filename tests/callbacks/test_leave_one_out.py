"""LeaveOneOutBound against its literal oracle, which sees only the iterates."""

from dataclasses import replace

import pytest
from torch import nn

from lightning_cmi import CMIBound, PoissonSampler
from tests.helpers import checks
from tests.helpers.data import DATA
from tests.helpers.leave_one_out import check, compare, watcher
from tests.helpers.losses import LOSSES, l2
from tests.helpers.models import MODELS
from tests.helpers.recording import record
from tests.helpers.setups import Setup, fit, mlp
from tests.helpers.trainers import FULL_BATCH, HIDDEN, TRAINERS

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
    "hidden at rate 1": replace(HIDDEN, size=8, loader=lambda data: {"batch_sampler": PoissonSampler(8, 1)}),
    **named(MODELS, "conv"),
    **named(DATA, "with replacement", "with replacement, accumulated"),
    **named(LOSSES, "sum", "penalty", "penalty and accumulation", "contrastive", "side effects"),
    **named(LOSSES, "class-weighted mean", "mean over tokens"),
    **named(TRAINERS, "accumulation with a short last window", "clipping by norm", "clipping by value", "groups"),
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


@pytest.mark.parametrize("setup", [FULL_BATCH, replace(HIDDEN, net=FULL_BATCH.net)], ids=["known", "hidden"])
def test_a_checkpoint_continues(setup, tmp_path):
    path, first, resumed = tmp_path / "saved.ckpt", watcher(setup), watcher(setup, seed=None)
    recording, _ = record(setup, max_epochs=2)
    fit(setup, first, max_epochs=2).save_checkpoint(path)
    record(setup, recording, ckpt_path=path, max_epochs=4)
    fit(setup, resumed, ckpt_path=path, max_epochs=4)
    compare(setup, resumed, recording)
    assert resumed.state_dict()["run"]["updates"] == 2 * first.state_dict()["run"]["updates"]
