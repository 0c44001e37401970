"""Forked random streams leave no trace."""

import random

import numpy as np
import pytest

from lightning_cmi._state.randomness import Streams


@pytest.mark.parametrize("seed", range(5))
def test_numpys_global_stream_is_put_back_whatever_was_drawn(seed):
    """A normal draw leaves a spare one, which the next takes without moving the generator."""
    draws, dice = [lambda: None, np.random.rand, np.random.randn], random.Random(seed)
    plan, found = [dice.choices(draws, k=2) for _ in range(200)], []
    for forks in (False, True):
        np.random.seed(seed)
        found.append([])
        for real, side in plan:
            found[-1].append(real())
            if forks:
                with Streams().forked():
                    side()
    assert found[0] == found[1]
