"""Chaining, leave-one-out CMI, stability and domain adaptation, and their exact inputs."""

import itertools
import math
from collections import defaultdict

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import rel_entr

from lightning_cmi.functional import (
    chaining_bound,
    cmi_bound,
    cmi_k_bound,
    domain_adaptation_bound,
    exact_information,
    fano_error,
    iomi_bound,
    leave_one_out_cmi_bound,
    lipschitz_li_bound,
    stability_cmi_bound,
)
from tests.helpers.finite import information, random_problem, worst_loss

ROUNDING = 1e-13
ROOT_OF_ROUNDING = 1e-7  # The bounds take the root of an information that may be 0 up to rounding.


@pytest.mark.parametrize(("ratio", "times_the_gap"), [(0.5, 3.450976), (0.25, 2.747500)])
def test_chaining_on_the_gaussian_mean(ratio, times_the_gap):
    variance, n, k = 1.7, np.array([[3], [50]]), np.arange(1, 201)
    squared_distance = 4 * variance**2 * (1 - ratio) * ratio ** (k - 1) / n
    bound = chaining_bound(k / 2 * math.log(1 / ratio), squared_distance, n)
    np.testing.assert_allclose(bound.numpy() / (2 * variance / n[:, 0]), times_the_gap, atol=1e-6)


def test_known_answers():
    found = leave_one_out_cmi_bound([0.325083, 0.1], [9, 99], [0, 0.05])
    assert found.tolist() == pytest.approx([0.216865, 0.175291], abs=1e-6)
    assert domain_adaptation_bound(0.102138, 0.082283).item() == pytest.approx(0.303662, abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_leave_one_out_matches_a_root_finder(seed):
    rng = np.random.default_rng(seed)
    nats, n, train_loss = 10 ** rng.uniform(-8, 0), 10 ** rng.integers(7), rng.random() * (seed % 2)

    def excess(risk):
        mean = (risk + n * train_loss) / (n + 1)
        return rel_entr(risk, mean) + rel_entr(1 - risk, 1 - mean) - nats

    expected = brentq(excess, train_loss, 1, xtol=1e-15) if excess(1) > 0 else 1
    assert leave_one_out_cmi_bound(nats, n, train_loss).item() == pytest.approx(expected, abs=1e-10)


def test_the_edges():
    found = leave_one_out_cmi_bound([0, 0, math.inf, 0.1, math.log(10)], 9, [0, 0.3, 0.3, 1, 0])
    assert found.tolist() == pytest.approx([0, 0.3, 1, 1, 1], abs=1e-12)
    assert chaining_bound([2, 7], [1, 0], 4) == 1
    assert stability_cmi_bound(math.inf, 0) == 0
    assert domain_adaptation_bound(0, math.inf) == math.inf


def test_a_constant_loss_on_new_examples_does_not_excuse_infinite_information():
    # Memorising real numbers has the loss 1 on new examples, and 0 on the training set.
    assert chaining_bound(math.inf, squared_distance=0, n=10) == math.inf
    assert domain_adaptation_bound(math.inf, domain_kl=0, subgaussian=0) == math.inf
    # A constant output may be always wrong on the target, and always right on a disjoint source.
    assert domain_adaptation_bound(0, domain_kl=math.inf, subgaussian=0) == math.inf


def test_leave_one_out_offers_no_gradient_of_its_bisection():
    train_loss = torch.tensor(0.05, requires_grad=True)
    assert not leave_one_out_cmi_bound(0.1, 99, train_loss).requires_grad


@pytest.mark.parametrize("seed", range(12))
def test_a_learner_that_always_errs_can_be_passed_on(seed):
    distribution, learner, loss = random_problem(seed, examples=3, n=2, outputs=3)
    exact = exact_information(distribution, learner, np.ones_like(loss))
    risk = leave_one_out_cmi_bound(exact["leave_one_out_information"], 2, exact["train_loss"])
    assert risk.item() == pytest.approx(1)


def test_reversed_arrays_are_read():
    assert chaining_bound(np.array([8.0, 2.0])[::-1], [1, 0], n=4) == 1
    exact = exact_information([0.5, 0.5], np.eye(2), np.eye(2)[::-1])
    assert exact["gap"] == 0.5


def test_the_individual_information_of_many_outputs():
    distribution, learner, loss = random_problem(0, examples=2, n=1, outputs=40_000)
    found = exact_information(distribution, learner, loss)["individual_information"]
    assert found.item() == pytest.approx(information(distribution[:, None] * learner), rel=1e-10)


def test_the_last_axis_is_reduced():
    nats = torch.tensor([[0.02, 0.08], [0.18, 0.18], [0, 0.5]], dtype=torch.float64)
    roots = [0.3, 0.6, 0.5]  # each row's mean of √(2I)
    assert stability_cmi_bound(nats, 4).tolist() == pytest.approx([2 * root for root in roots])
    assert domain_adaptation_bound(nats, 0, subgaussian=1).tolist() == pytest.approx(roots)
    assert chaining_bound(nats, 1, n=4).tolist() == pytest.approx(roots)


def conditional_information(law):
    """I(A; B | C), from a dictionary of probabilities by (a, b, c)."""
    margins = [defaultdict(float) for _ in range(3)]
    for (a, b, c), probability in law.items():
        for margin, key in zip(margins, [(a, c), (b, c), c], strict=True):
            margin[key] += probability
    with_a, with_b, alone = margins
    return sum(
        p * math.log(p * alone[c] / with_a[a, c] / with_b[b, c])
        for (a, b, c), p in law.items()
        if p > 1e-100
    )


def literal_terms(distribution, learner, loss):
    """Play out each game for every draw of n + 1 examples, and every output."""
    n, outputs = learner.ndim - 1, range(learner.shape[-1])
    left_out, individual = defaultdict(float), np.zeros((n, *loss.shape))
    stability, squared_change = [defaultdict(float) for _ in range(n)], np.zeros(n)
    for drawn in itertools.product(range(len(distribution)), repeat=n + 1):
        weight = distribution[list(drawn)].prod()
        for place, w in itertools.product(range(n + 1), outputs):
            trained_on = drawn[:place] + drawn[place + 1 :]
            losses = tuple(loss[list(drawn), w])
            left_out[losses, place, None] += weight * learner[trained_on][w] / (n + 1)
        first, spare = drawn[:-1], drawn[-1]
        for place in range(n):
            individual[place, first[place]] += weight * learner[first]
            second = (*first[:place], spare, *first[place + 1 :])
            for w, v, coin in itertools.product(outputs, outputs, (0, 1)):
                probability = weight * learner[first][w] * learner[second][v] / 2
                picked = (first[place], spare)[coin]
                stability[place][picked, coin, (w, v)] += probability
                squared_change[place] += probability * (loss[picked, w] - loss[picked, v]) ** 2
    return {
        "train_loss": (individual * loss).sum() / n,
        "risk": distribution @ loss @ individual[0].sum(0),
        "individual_information": [information(joint) for joint in individual],
        "leave_one_out_information": conditional_information(left_out),
        "stability_information": [conditional_information(law) for law in stability],
        "squared_change": squared_change,
    }


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("examples", "n", "outputs"), [(4, 1, 3), (3, 2, 4), (2, 4, 3)])
def test_the_exact_inputs_match_their_definitions(seed, examples, n, outputs):
    distribution, learner, loss = random_problem(seed, examples, n, outputs)
    loss = (3 * loss).round() / 3  # so that different examples share a loss
    result = exact_information(distribution, learner, loss)
    for key, expected in literal_terms(distribution, learner, loss).items():
        np.testing.assert_allclose(result[key], expected, rtol=0, atol=ROUNDING, err_msg=key)


@pytest.mark.parametrize("seed", range(80))
def test_each_bound_holds_on_random_learners(seed):
    examples, n = [(2, 1), (2, 2), (2, 5), (3, 3), (4, 2)][seed % 5]
    source, learner, loss = random_problem(seed, examples, n, outputs=2 + seed % 3)
    if seed < 40:
        loss = worst_loss(source, learner)
    exact = exact_information(source, learner, loss)

    risk = leave_one_out_cmi_bound(exact["leave_one_out_information"], n, exact["train_loss"])
    assert exact["risk"] <= risk + ROOT_OF_ROUNDING
    gap = stability_cmi_bound(exact["stability_information"], exact["squared_change"])
    assert exact["gap"].abs() <= gap + ROOT_OF_ROUNDING
    assert (exact["stability_information"] <= math.log(2) + ROUNDING).all()

    target = np.random.default_rng(seed).dirichlet(20 * source)
    output_law = learner
    for _ in range(n):
        output_law = np.tensordot(source, output_law, 1)
    shifted_gap = target @ loss @ output_law - exact["train_loss"]
    nats, domain_kl = exact["individual_information"], rel_entr(source, target).sum()
    bound = domain_adaptation_bound(nats, domain_kl)
    assert shifted_gap.abs() <= bound + ROOT_OF_ROUNDING
    assert bound <= (nats / 2).sqrt().mean() + math.sqrt(domain_kl / 2) + ROUNDING
    unshifted = domain_adaptation_bound(nats, 0)
    assert exact["gap"] - ROOT_OF_ROUNDING <= unshifted
    assert unshifted <= iomi_bound(exact["iomi"], n) + ROOT_OF_ROUNDING


@pytest.mark.parametrize(("d", "n"), [(2, 1), (2, 5), (3, 3), (4, 2)])
def test_stability_on_one_hot_vectors(d, n):
    means = np.eye(d)[np.indices((d,) * n)].mean(0).reshape(-1, d)
    outputs, output_of = np.unique(means.round(12), axis=0, return_inverse=True)
    learner = np.eye(len(outputs))[output_of].reshape(*(d,) * n, -1)
    exact = exact_information(np.full(d, 1 / d), learner, 1 - outputs.T)
    np.testing.assert_allclose(exact["gap"], (1 - 1 / d) / n)
    np.testing.assert_allclose(exact["squared_change"], (1 - 1 / d) / n**2)
    np.testing.assert_allclose(exact["stability_information"], (1 - 1 / d) * math.log(2))
    bound = stability_cmi_bound(exact["stability_information"], exact["squared_change"])
    np.testing.assert_allclose(bound / exact["gap"], math.sqrt(2 * math.log(2)))


@pytest.mark.parametrize("n", [1, 2, 4])
def test_without_training_errors_the_leave_one_out_information_gives_the_risk(n):
    # The output is the set of examples seen, and it errs on all others.
    seen = np.bitwise_or.reduce(1 << np.indices((3,) * n))
    loss = 1 - (np.arange(8) >> np.arange(3)[:, None] & 1)
    exact = exact_information([0.2, 0.3, 0.5], np.eye(8)[seen], loss)
    assert exact["train_loss"] == 0 < exact["risk"]
    np.testing.assert_allclose(exact["leave_one_out_information"] / math.log(n + 1), exact["risk"])


def test_many_outputs_lose_only_the_stability_terms():
    learner, loss = torch.full((2, 4000), 1 / 4000), torch.zeros(2, 4000)
    few = exact_information([0.5, 0.5], torch.eye(2), torch.eye(2))
    many = exact_information([0.5, 0.5], learner, loss)
    assert few.keys() - many.keys() == {"stability_information", "squared_change"}


TWO, THREE = [1, 2], [3, 4, 5]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (chaining_bound, ([1, -1], 1, 5), "information must lie between 0"),
        (chaining_bound, (1, math.nan, 5), "squared_distance must lie"),
        (chaining_bound, (1, 1, 0), "n must be a whole number"),
        (chaining_bound, (TWO, TWO, TWO), r"give it the shape \(..., 1\)"),
        (chaining_bound, (TWO, THREE, 5), r"information \(2,\), squared_distance \(3,\)"),
        (chaining_bound, ([], [], 5), "information is empty"),
        (leave_one_out_cmi_bound, (-1, 5, 0), "information must lie"),
        (leave_one_out_cmi_bound, (1, 2.5, 0), "n must be a whole number"),
        (leave_one_out_cmi_bound, (1, 5, 4.3), "train_loss must lie between 0 and 1"),
        (leave_one_out_cmi_bound, (TWO, THREE, 0), r"information \(2,\), n \(3,\)"),
        (stability_cmi_bound, (-1, 1), "information must lie"),
        (stability_cmi_bound, (0.5, -1), "squared_change must lie"),
        (stability_cmi_bound, (TWO, THREE), r"squared_change \(3,\)"),
        (domain_adaptation_bound, (-1, 1), "information must lie"),
        (domain_adaptation_bound, (1, -1), "domain_kl must lie"),
        (domain_adaptation_bound, (1, 1, math.inf), "subgaussian must be finite"),
        (domain_adaptation_bound, ([[1], [2]], [[3], [4], [5]]), r"domain_kl \(3, 1\)"),
        (domain_adaptation_bound, (1, THREE), r"domain_kl has the shape \(3,\)"),
        (domain_adaptation_bound, (TWO, 1, TWO), r"subgaussian has the shape \(2,\)"),
        (iomi_bound, (TWO, THREE), r"information \(2,\), n \(3,\)"),
        (cmi_bound, (TWO, THREE), r"information \(2,\), n \(3,\)"),
        (cmi_k_bound, (TWO, 5, THREE), r"k \(3,\)"),
        (fano_error, (TWO, 5, THREE), r"k \(3,\)"),
        (lambda *x: lipschitz_li_bound(*x, lr=[1], beta=1), (TWO, THREE), r"lipschitz \(2,\)"),
    ],
)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
