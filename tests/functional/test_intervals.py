import math

import numpy as np
import pytest
import torch
from scipy import stats

from lightning_cmi.functional._intervals import mean_interval, miscalibration, shared_noise_factor
from lightning_cmi.metrics import TotalVariation

DRAWS = {
    "exponential": (lambda rng, shape: rng.exponential(size=shape), 1.0, math.inf),
    "lognormal": (
        lambda rng, shape: rng.lognormal(sigma=1.5, size=shape),
        math.exp(1.5**2 / 2),
        math.inf,
    ),
    "mostly zero": (
        lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.1),
        0.1,
        math.inf,
    ),
    "near the ceiling": (lambda rng, shape: rng.beta(2, 0.1, size=shape), 2 / 2.1, 1.0),
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("count", [64, 256])
def test_coverage_of_a_known_mean(name, count):
    draw, mean, ceiling = DRAWS[name]
    samples = torch.tensor(draw(np.random.default_rng(0), (500, count)))
    low, high = torch.stack([mean_interval(sample, ceiling) for sample in samples]).T
    assert ((low <= mean) & (mean <= high)).double().mean() >= 0.92


@pytest.mark.parametrize("name", DRAWS)
def test_matches_simulated_dirichlet_weights(name):
    draw, _, ceiling = DRAWS[name]
    rng = np.random.default_rng(1)
    values, weights = draw(rng, 100), rng.dirichlet(np.ones(101), 20_000)
    low = np.quantile(weights @ np.append(values, 0), 0.025)
    high = np.quantile(weights @ np.append(values, min(2 * values.max(), ceiling)), 0.975)
    assert mean_interval(torch.tensor(values), ceiling).tolist() == pytest.approx(
        [low, high], abs=0.03 * (high - low)
    )


@pytest.mark.parametrize("ones", [0, 1, 10, 128, 255, 256])
def test_zeros_and_ones_give_clopper_pearson(ones):
    exact = stats.binomtest(ones, 256).proportion_ci()
    found = mean_interval((torch.arange(256) < ones).double(), 1.0)
    assert found.tolist() == pytest.approx(list(exact), abs=0.02 * (exact.high - exact.low))


def test_miscalibration_is_standard_normal_for_independent_pairs():
    runs = torch.tensor(np.random.default_rng(0).normal(0.5, 1, (400, 256)))
    assert stats.kstest([miscalibration(llr) for llr in runs], "norm").pvalue > 0.01


@pytest.mark.parametrize("dimensions", [3, 30])
def test_the_shared_noise_is_measured(dimensions):
    """Constant shifts of total length 1, in few dimensions. A run's pairs share the noise."""
    rng, truth, found = np.random.default_rng(0), 2 * stats.norm.cdf(0.5) - 1, []
    for _ in range(150):
        shifts, metric = torch.tensor(rng.normal(size=(256, dimensions))), TotalVariation(256)
        shifts /= shifts.norm(dim=1, keepdim=True) * math.sqrt(10)
        for noise in torch.tensor(rng.normal(size=(10, dimensions))):
            metric.update(shifts.square().sum(1), shifts @ noise)
        found.append([metric.interval(), mean_interval((metric.llr / 2).tanh().abs(), 1.0)])
    measured, independent = (torch.stack(ends).T for ends in zip(*found, strict=True))
    covered = [
        ((low <= truth) & (truth <= high)).double().mean() for low, high in (measured, independent)
    ]
    assert covered[0] >= 0.9 and covered[1] < 0.75
    assert (measured[1] - measured[0]).median() < 1.5 * 2 * 1.96 * independent.mean(
        0
    ).std()  # and not by being wide


@pytest.mark.parametrize("llr", [0.0, 30.0, 1e6])
def test_a_test_that_knows_nothing_or_everything_widens_nothing(llr):
    assert shared_noise_factor(torch.zeros(1, 2), torch.full((50,), llr)) == pytest.approx(1)


def test_many_values_give_the_normal_interval():
    values = torch.rand(100_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    reach = (mean_interval(values) - values.mean()) / (values.std() / 100_000**0.5)
    assert reach.tolist() == pytest.approx([-1.96, 1.96], abs=0.03)


@pytest.mark.parametrize("count", [2, 3, 50])
def test_holds_the_mean_and_stays_in_range(count):
    for values in torch.rand(100, count, generator=torch.Generator().manual_seed(0)) ** 8:
        low, high = mean_interval(values, 1.0)
        assert 0 <= low < values.mean() < high <= 1


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_follows_the_scale(scale):
    values = torch.tensor([0.1, 0.5, 3.0], dtype=torch.float64)
    torch.testing.assert_close(mean_interval(values * scale) / scale, mean_interval(values))


def test_degenerate_samples():
    assert mean_interval(torch.tensor([0.3]), 1.0).tolist() == [0, 1]
    assert mean_interval(torch.tensor([0.3])).tolist() == [0, math.inf]
    assert mean_interval(torch.zeros(9)).tolist() == [0, 0]
    assert mean_interval(torch.full((100,), 2.0)).tolist() == pytest.approx(
        [1.928, 2.072], abs=0.002
    )


@pytest.mark.parametrize("values", [[math.nan], [1.0, math.nan], [1.0, math.inf]])
def test_what_is_not_finite_gives_nan(values):
    assert mean_interval(torch.tensor(values)).isnan().all()


def test_is_deterministic_and_draws_nothing():
    values = torch.rand(20)
    before = torch.get_rng_state()
    assert torch.equal(mean_interval(values), mean_interval(values))
    assert torch.equal(torch.get_rng_state(), before)
    assert mean_interval(values).dtype == values.dtype
