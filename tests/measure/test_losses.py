"""Losses and training steps: exact, on the expected engine, and with training untouched."""

from dataclasses import replace

import pytest
from torch import nn

from tests.helpers.checks import check
from tests.helpers.losses import LOSSES, rare_class, weighted_mean
from tests.helpers.setups import Setup, mlp

pytestmark = pytest.mark.exactness


@pytest.mark.parametrize("name", LOSSES)
def test_loss_is_exact_and_untouched(name):
    check(LOSSES[name])


@pytest.mark.parametrize("seed", range(10))
def test_rare_weighted_class_under_dropout(seed):
    """The first steps often look separable here, so only a check at every step gets this right."""
    setup = Setup(
        lambda: mlp(nn.Dropout(0.3)), rare_class, loss=weighted_mean, size=40 + seed, baselines=None
    )
    check(
        replace(
            setup,
            callback={"seed": seed, "num_pairs": 8},
            loader=lambda data: {"batch_size": 3, "shuffle": True},
        )
    )
