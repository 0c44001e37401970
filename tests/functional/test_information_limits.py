"""The limits on information from a VC dimension, and from the SDE that stands for SGD."""

import math

import numpy as np
import pytest
import torch
from scipy.special import gammaln, logsumexp, rel_entr
from scipy.stats import norm

from lightning_cmi.functional import (
    cmi_bound,
    exact_information,
    sde_information,
    vc_information,
)


def test_known_answers():
    dimension, n = [1, 3, 785], [16, 1000, 60_000]
    found = cmi_bound(vc_information(dimension, n), n)
    assert found.tolist() == pytest.approx([0.661108, 0.204992, 0.396921], abs=1e-6)
    assert sde_information([0.1] * 10, [[[0.4]]] * 10).item() == pytest.approx(1.115718, abs=1e-6)


@pytest.mark.parametrize("n", [1, 2, 7, 300, 6000, 10**9, 10**15])
@pytest.mark.parametrize("dimension", [0, 1, 2, 7, 13, 14, 290, 300, 700])
def test_vc_matches_whole_numbers(dimension, n):
    expected = math.log(sum(math.comb(2 * n, j) for j in range(dimension + 1)))
    assert vc_information(dimension, n).item() == pytest.approx(expected, rel=1e-12, abs=1e-12)


def test_vc_at_sizes_that_no_sum_could_reach():
    n, j = 10**9, np.arange(10**6 + 1)
    expected = logsumexp(gammaln(2 * n + 1) - gammaln(j + 1) - gammaln(2 * n - j + 1))
    assert vc_information(10**6, n).item() == pytest.approx(expected, rel=1e-11)
    # Half of all 2²ⁿ subsets have at most n members, and a little more. All have at most 2n.
    short_of_all = 2 * n * math.log(2) - vc_information([n, 2 * n, 10**30], n)
    assert short_of_all.tolist() == pytest.approx([math.log(2), 0, 0], abs=1e-4)


@pytest.mark.parametrize("seed", range(6))
def test_vc_bounds_the_gap_of_the_best_fitting_threshold(seed):
    n = 5
    inputs, labels = np.divmod(np.arange(4), 2)
    loss = ((inputs[:, None] >= np.arange(3)) != labels[:, None]).astype(float)
    learner = np.eye(3)[loss[np.indices((4,) * n)].sum(0).argmin(-1)]
    exact = exact_information(np.random.default_rng(seed).dirichlet(np.ones(4)), learner, loss)
    assert exact["cmi"] <= vc_information(1, n)
    assert 0 < exact["gap"] <= cmi_bound(vc_information(1, n), n) < 1


def covariances(seed, steps, d, examples):
    gradients = np.random.default_rng(seed).normal(size=(steps, examples, d))
    centred = gradients - gradients.mean(1, keepdims=True)
    return centred.transpose(0, 2, 1) @ centred / examples


@pytest.mark.parametrize("seed", range(5))
def test_sde_matches_the_formula_with_a_batch_of_runs(seed):
    matrices, dispersion = covariances(seed, 4, 3, 9), np.random.default_rng(seed).random((2, 4))
    expected = [
        sum(
            3 * math.log((v + np.trace(c)) / 3) - math.log(np.linalg.det(c))
            for v, c in zip(run, matrices, strict=True)
        )
        / 2
        for run in dispersion
    ]
    np.testing.assert_allclose(sde_information(dispersion, matrices), expected, rtol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_sde_is_at_least_the_information_of_a_gaussian_step(seed):
    # The full-batch gradient is normal with the covariance `signal`, and the noise is added to it.
    signal, noise = covariances(seed, 2, 3, 9)
    exact = (np.linalg.slogdet(signal + noise)[1] - np.linalg.slogdet(noise)[1]) / 2
    assert sde_information(np.trace(signal), noise[None]) >= exact
    isotropic = sde_information(3 * 0.5, 2 * torch.eye(3)[None])
    assert isotropic.item() == pytest.approx(3 / 2 * math.log(1 + 0.5 / 2))


def test_runs_must_be_pooled_if_the_noise_depends_on_the_data():
    # The gradient is always 0, and a fair coin in the training set sets its noise's variance.
    variances, x = np.array([1.0, 100.0]), np.linspace(-80, 80, 16_001)
    densities = norm.pdf(x, scale=np.sqrt(variances)[:, None])
    exact = rel_entr(densities, densities.mean(0)).mean(0).sum() * (x[1] - x[0])
    covariance = variances.reshape(2, 1, 1, 1)
    pooled = sde_information(0, covariance, pool_runs=True)
    assert sde_information(0, covariance).mean() < 1e-12 < 0.4 < exact < pooled
    assert pooled.item() == pytest.approx(math.log(50.5 / 10) / 2)
    with pytest.raises(ValueError, match=r"With pool_runs, covariance must have the shape \(runs"):
        sde_information([1, 1], covariance[:, 0], pool_runs=True)
    with pytest.raises(ValueError, match="at least 2 runs"):
        sde_information(0, covariance[:1], pool_runs=True)
    assert sde_information(0, covariance[::-1], pool_runs=True) == pooled


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("seed", range(10))
def test_sde_is_infinite_with_no_more_examples_than_parameters(seed, dtype):
    d = 2 + 3 * seed
    assert sde_information(1, torch.tensor(covariances(seed, 1, d, d), dtype=dtype)) == math.inf
    assert sde_information(1, torch.tensor(covariances(seed, 1, d, 3 * d), dtype=dtype)) < math.inf


def test_sde_tells_a_small_variance_from_none():
    found = sde_information(1, [[[1, 0], [0, 1e-30]]])
    assert found.item() == pytest.approx(15 * math.log(10))
    assert sde_information(0, [[[1, 0], [0, 0]]]) == math.inf
    assert sde_information(0, [[[0]]]) == math.inf


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (vc_information, (-1, 5), "dimension must be a whole number"),
        (vc_information, (1.5, 5), "dimension must be a whole number"),
        (vc_information, (1, math.inf), "n must be a whole number"),
        (vc_information, ([1, 2], [3, 4, 5]), r"dimension \(2,\), n \(3,\)"),
        (sde_information, (-1, [[[1]]]), "dispersion must lie"),
        (sde_information, ([1, 2], torch.ones(3, 1, 1)), r"dispersion \(2,\), covariance \(3,\)"),
        (sde_information, (1, [1, 1]), r"covariance must have the shape \(steps, d, d\)"),
        (sde_information, (1, torch.ones(3, 1)), "covariance must have the shape"),
        (sde_information, (1, [[[math.nan]]]), "covariance must be finite"),
        (sde_information, (1, [[[-1]]]), "covariance must have no negative variance"),
        (sde_information, (1, [[[1, 0.5], [0, 1]]]), "covariance must be symmetric"),
        (sde_information, (1, [[[1e-9, 2e-9], [2e-9, 1e-9]]]), "covariance must be positive semi"),
        (sde_information, (1, [[[0, 1], [1, 0]]]), "covariance must be positive semi"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
