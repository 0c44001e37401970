"""The two noisy optimizers on a small loss, for their tests without Lightning."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_cmi import LangevinDynamics, NoisyOptimizer

assert_close = partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12)
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def langevin(params, level=0.1, **options):
    """A seeded `LangevinDynamics`, whose noise on the weights has the deviation ``level``."""
    return LangevinDynamics(params, **{"lr": 0.1, "noise_std": level, "seed": 0, **options})


def noisy(params, level=0.1, optimizer=optim.AdamW, **options):
    """A seeded `NoisyOptimizer`, whose noise on the gradient has the deviation ``level``."""
    return NoisyOptimizer(
        params, optimizer, **{"lr": 0.1, "gradient_noise": level, "seed": 0, **options}
    )


#: Runs a test with each of the two optimizers, as its argument `make`.
both = pytest.mark.parametrize("make", [langevin, noisy])


def weight(size=6):
    """A float64 parameter of shape (2, size/2), with values from -1 to 1."""
    return nn.Parameter(torch.linspace(-1, 1, size, dtype=torch.float64).view(2, -1))


def observed(optimizer):
    """A list to which the optimizer appends each of its updates from now on."""
    updates = []
    optimizer.register_observer(updates.append)
    return updates


def train(optimizer, steps, scheduler=None):
    """Take steps on the loss Σ w³/3, whose gradient is w², and return all weights, flattened."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum(param.pow(3).sum() / 3 for param in params).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([param.detach().flatten() for param in params])


def unit_noise(steps, size=6):
    """The noise ε of seed 0, of shape (steps, size).

    It is read from the weights alone: with lr = 0 and σ = 1, a step moves them by ε.
    """
    optimizer = langevin([weight(size)], 1.0, lr=0.0)
    start = train(optimizer, 0)
    iterates = [train(optimizer, 1) for _ in range(steps)]
    return torch.stack([start, *iterates]).diff(dim=0)
