"""The closing table's advice, followed, and the logs beside the user's own."""

import csv
import re
from collections import Counter
from functools import partial

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.loggers.logger import DummyLogger

from lightning_cmi import (
    CMIBound,
    GradientDispersion,
    LangevinDynamics,
    LeaveOneOutBound,
    PoissonSampler,
    RiskCertificate,
    pool_runs,
)
from tests.helpers.leave_one_out import bounded_loss
from tests.helpers.setups import Module, Setup, fit, learnable


def shuffled(data):
    return {"batch_size": 32, "shuffle": True}


def poisson(data):
    return {"batch_sampler": PoissonSampler(len(data), 0.5)}


def train(said, beta, loader=shuffled, make=None, **options):
    """The values of a short training that learns, and its table as one line."""
    torch.manual_seed(1)
    callback = (make or CMIBound)(learnable(64))
    setup = Setup(
        data=learnable,
        size=64,
        loader=loader,
        optimizer=lambda net: LangevinDynamics(net.parameters(), 1.0, beta=beta),
    )
    fit(setup, callback, limit_val_batches=0, **{"max_epochs": 2} | options)
    assert max(map(len, said[-1].splitlines())) <= 100
    return callback.compute(), " ".join(said[-1].split())


def test_the_advised_noise_brings_the_headline_to_about_a_half_and_then_advice_ends(said):
    _, table = train(said, 1e9)
    assert "bound/tv total variation 1 none vacuous" in table and "`bound/tv` is vacuous" in table
    factor, advised = map(
        float, re.search(r"try (\S+) times the noise \(`beta=(.+?)`\)", table).groups()
    )
    assert advised == pytest.approx(1e9 / factor**2, rel=0.01)
    values, table = train(said, advised)
    assert 0.3 < values["bound/tv"] < 0.6 and values["bound/li"] > 1
    assert re.search(r"baseline \S+ none vacuous", table) and "Next" not in table


def test_the_advised_noise_for_the_bound_on_the_error(said):
    def make(_):
        return LeaveOneOutBound(loss=bounded_loss)

    values, table = train(said, 1e9, make=make)
    assert values["risk/bound"] > 0.99 and "`risk/bound` is vacuous" in table
    advised = float(re.search("`beta=(.+?)`", table)[1])
    assert 0.05 < train(said, advised, make=make)[0]["risk/tv"] < 0.3


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0)])
def test_several_callbacks_give_one_next_step_which_is_the_most_pressing(said, order):
    kinds = [partial(CMIBound, learnable(64)), LeaveOneOutBound, RiskCertificate]
    callbacks = [kinds[number](**{"loss": bounded_loss} if number else {}) for number in order]
    _, table = train(said, 1e9, make=lambda twins: callbacks[0], callbacks=callbacks[1:])
    text = "\n".join(said)
    assert text.count("Next:") == text.count("times the noise") == 1 and "Next:" in table
    assert ("certificate's budget" if 2 in order else "`risk/bound` is vacuous") in table


@pytest.mark.parametrize(
    ("loader", "make", "ending"),
    [
        (shuffled, CMIBound, "with one `PoissonSampler` batch an update."),
        (poisson, CMIBound, "would help too: pass `hide_batches=True`."),
        (poisson, partial(CMIBound, hide_batches=True), "or use `find_noise`."),
        (lambda data: {"batch_size": 64}, CMIBound, "or use `find_noise`."),
        (shuffled, partial(CMIBound, num_pairs=32, engine="replay"), "or use `find_noise`."),
    ],
)
def test_hiding_the_batches_is_advised_only_where_it_would_apply(said, loader, make, ending):
    _, table = train(said, 1e10, loader, make, max_epochs=2 if loader is shuffled else 4)
    assert table.endswith(ending)


@pytest.mark.parametrize(
    ("loader", "helps"),
    [
        (lambda data: {"batch_size": 40}, True),
        (lambda data: {"batch_sampler": PoissonSampler(64, 0.7)}, False),
    ],
)
def test_a_subset_is_advised_only_where_the_same_examples_are_always_left_out(said, loader, helps):
    table = train(said, 10, loader, max_steps=1)[1]
    assert "never trained on" in table and ("`Subset`" in table) == helps and "vacuous" not in table


def test_only_what_would_give_more_members_is_advised(said):
    fit(Setup(), CMIBound())
    assert "Next: hold out more twins." in said[-1]
    fit(Setup(), CMIBound(num_pairs=7), max_steps=1)
    assert "Next: train longer, or raise `num_pairs`." in said[-1]


@pytest.mark.parametrize("noisy", [True, False])
def test_csv_rows_join_with_the_users_on_epoch_and_step(tmp_path, noisy):
    class Logging(Module):
        def validation_step(self, batch):
            self.log("own", 1.0)

    setup = Setup(
        module=Logging,
        **{} if noisy else {"optimizer": lambda net: torch.optim.SGD(net.parameters(), 0.1)},
    )
    callback = CMIBound() if noisy else GradientDispersion(num_probes=1)
    fit(setup, callback, logger=CSVLogger(tmp_path, "", ""))
    with open(tmp_path / "metrics.csv") as file:
        found = Counter(
            (row["epoch"], row["step"], key)
            for row in csv.DictReader(file)
            for key in row
            if row[key]
        )
    assert {(epoch, step) for epoch, step, _ in found} == {
        (str(step // 3), str(step)) for step in range(6)
    }
    assert {found["1", "5", key] for key in ["own", *callback.compute()]} == {1}


class Remote(DummyLogger):
    """Like the loggers of tracking services, it has a name and an id for the run, and no folder."""

    name, version = "project", "abc"


@pytest.mark.parametrize("local", [True, False])
def test_a_first_logger_without_a_folder(tmp_path, local):
    loggers = [Remote(), *[CSVLogger(tmp_path, "", "local")] * local]
    fit(Setup(), callback := CMIBound(), logger=loggers, default_root_dir=tmp_path)
    assert pool_runs([tmp_path / ("local" if local else "project/abc")]) == pool_runs([callback])
