"""The two optimizers on a small loss, without Lightning."""

from functools import partial

import pytest
import torch
from torch import nn, optim

from lightning_cmi import LangevinDynamics, NoisyOptimizer

assert_close = partial(torch.testing.assert_close, rtol=1e-12, atol=1e-12)
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def langevin(params, level=0.1, **options):
    return LangevinDynamics(params, **{"lr": 0.1, "noise_std": level, "seed": 0, **options})


def noisy(params, level=0.1, optimizer=optim.AdamW, **options):
    return NoisyOptimizer(
        params, optimizer, **{"lr": 0.1, "gradient_noise": level, "seed": 0, **options}
    )


both = pytest.mark.parametrize("make", [langevin, noisy])


def weight(size=6):
    return nn.Parameter(torch.linspace(-1, 1, size, dtype=torch.float64).view(2, -1))


def observed(optimizer):
    updates = []
    optimizer.register_observer(updates.append)
    return updates


def train(optimizer, steps, scheduler=None):
    """Steps on the loss sum(w³)/3, whose gradient is w². Returns the last weights."""
    params = [p for group in optimizer.param_groups for p in group["params"]]
    for _ in range(steps):
        optimizer.zero_grad()
        sum(p.pow(3).sum() / 3 for p in params).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return torch.cat([p.detach().flatten() for p in params])


def unit_noise(steps, size=6):
    """The draws of seed 0, read from the weights alone: with lr 0 and σ = 1 a step moves them by ε."""
    w = weight(size)
    optimizer = langevin([w], 1.0, lr=0.0)
    return torch.stack([train(optimizer, min(step, 1)) for step in range(steps + 1)]).diff(dim=0)
