"""What a callback's live metrics give is what the callback logs."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_cmi import CMIBound
from tests.helpers import leave_one_out
from tests.helpers.losses import LOSSES
from tests.helpers.setups import Setup, fit
from tests.helpers.trainers import HIDDEN

GAP_BOUNDS = ["bound/tv", "bound/cmi", "bound/negrea", "bound/li"]


def alike(count):
    """The pairs' shifts point the same way, so they share their noise.

    Only the held-out set has 8 examples.
    """
    return TensorDataset(1 + 0.1 * torch.randn(count, 4), torch.full((count,), int(count == 8)))


def assert_as_logged(callback, keys):
    logged = callback.compute()
    for key in keys:
        ends = torch.stack([logged[key.replace("/", "_low/")], logged[key.replace("/", "_high/")]])
        torch.testing.assert_close(
            callback.metrics[key].interval(), ends, rtol=0, atol=0, equal_nan=True, msg=key
        )


@pytest.mark.parametrize("setup", [Setup(), HIDDEN], ids=["known", "hidden"])
def test_every_interval_is_the_logged_one(setup):
    setup = replace(setup, data=alike)
    pairs, members = CMIBound(seed=0, **setup.callback), leave_one_out.watcher(setup)
    fit(setup, pairs, callbacks=[members])
    assert all(
        reading.widening > 1
        for reading in pairs.metrics.readings()
        if reading.key.name == "bound/li"
    )
    assert_as_logged(members, ["risk/bound"])
    without_sharing = pairs.state_dict()
    for name in without_sharing["sums"]:
        if name.endswith("sharing"):  # as the first release stored it
            without_sharing["sums"][name].zero_()
    (loaded := CMIBound(**setup.callback)).load_state_dict(without_sharing)
    for callback in (pairs, copy.deepcopy(pairs), loaded):
        assert_as_logged(callback, GAP_BOUNDS)


def test_one_sum_that_diverges_takes_every_interval_along():
    fit(Setup(), callback := CMIBound(seed=0))
    callback.metrics["bound/li"].update(torch.full((8,), math.inf))
    assert callback.metrics["bound/tv"].interval().isnan().all()
    assert_as_logged(callback, GAP_BOUNDS)


def test_a_bound_that_is_not_logged_is_no_number():
    fit(LOSSES["contrastive"], callback := CMIBound(seed=0))
    assert_as_logged(callback, ["bound/tv", "bound/cmi"])
    for key in ("bound/li", "bound/negrea"):
        assert key not in callback.compute()
        assert (
            callback.metrics[key].compute().isnan()
            and callback.metrics[key].interval().isnan().all()
        )
