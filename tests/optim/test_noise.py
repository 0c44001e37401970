"""The optimizers' noise: its distribution, its scale and its seeds."""

import math

import numpy as np
import pytest
import torch

from lightning_cmi import LangevinDynamics
from tests.helpers.optimizers import assert_close, both, langevin, train, unit_noise, weight


def test_the_draws_are_independent_standard_normals():
    noise = unit_noise(3, size=40_000)
    assert noise.mean(1).abs().max() < 0.02 and (noise.pow(4).mean(1) - 3).abs().max() < 0.2
    torch.testing.assert_close(noise.cov(), torch.eye(3).double(), rtol=0, atol=0.03)


def test_the_stream_of_a_seed_is_stable():
    """Saved runs continue it, so it must not change between versions."""
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert_close(
        train(langevin([w], 1.0, lr=0.0), 2).tolist(),
        [-0.252868847309673, 1.4104227146731976, 1.7957095535347154],
    )


@pytest.mark.parametrize("lr", [0.02, 0.5])
@pytest.mark.parametrize("beta", [0.25, 1.0, 30.0, 1e4, 1e8])
def test_the_noise_is_scaled_by_the_root_of_the_variance(lr, beta):
    std, expected = math.sqrt(2 * lr / beta), weight().detach().flatten()
    for noise in unit_noise(3):
        expected = expected - lr * (expected**2 + 0.3 * expected) + std * noise
    for level in ({"beta": beta}, {"noise_std": std}):
        assert_close(
            train(LangevinDynamics([weight()], lr, weight_decay=0.3, seed=0, **level), 3), expected
        )


@pytest.mark.parametrize("beta", [0.5, 50.0])
def test_a_quadratic_loss_reaches_its_stationary_variance(beta):
    w = torch.zeros(20_000, requires_grad=True)
    optimizer = LangevinDynamics([w], 0.2, beta=beta, seed=0)
    for _ in range(40):
        w.grad = w.detach().clone()
        optimizer.step()
    assert w.var().item() == pytest.approx(1 / (beta * (1 - 0.2 / 2)), rel=0.04)


@both
def test_seeds(make):
    def run(global_seed, seed):
        torch.manual_seed(global_seed)
        optimizer = make([weight()], seed=seed)
        state, result = torch.get_rng_state(), train(optimizer, 2)
        assert torch.equal(state, torch.get_rng_state())
        return tuple(result.tolist())

    assert run(0, 5) == run(1, np.int64(5)) and run(0, None) == run(0, None)
    assert len({run(0, 5), run(0, 6), run(0, None), run(1, None)}) == 4


@both
def test_a_second_optimizer_replays_neither_the_first_nor_the_global_stream(make):
    w, draws = (
        weight(),
        [torch.randn(6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))],
    )
    for _ in range(2):
        optimizer = make([w], seed=0)
        optimizer.register_observer(lambda update: draws.append(update.noise[0].flatten()))
        train(optimizer, 3)
    assert len(torch.cat(draws).unique()) == 7 * 6
