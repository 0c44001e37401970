import math

import mpmath
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.stats import binom, norm

from lightning_cmi.functional._closed_forms import (
    cmi_bound,
    cmi_k_bound,
    fano_error,
    iomi_bound,
    lipschitz_cmi_bound,
    lipschitz_li_bound,
    lipschitz_negrea_bound,
)

LIPSCHITZ_BOUNDS = [lipschitz_cmi_bound, lipschitz_li_bound, lipschitz_negrea_bound]


def theorem_b1_as_printed(information, n, k):
    # The Lambert W form loses as many digits as the information has leading zeros.
    with mpmath.workdps(50 + max(0, -int(math.log10(information)))):
        information, k = mpmath.mpf(information), mpmath.mpf(k)
        c = (
            (k**3 + 7 * k**2 - 8 * k - 16) / (4 * (k**3 - 2 * k**2))
            if k < math.inf
            else mpmath.mpf(1) / 4
        )
        best = n * mpmath.lambertw((information / (n * c) - 1) / mpmath.e).real + n
        return float(information / best + (mpmath.exp(best / n) - best / n - 1) / (best / n) * c)


def test_square_root_bounds_and_fano_by_hand():
    assert iomi_bound(9, 50).item() == pytest.approx(0.3, rel=1e-15)
    assert cmi_bound(9, 50).item() == pytest.approx(0.6, rel=1e-15)
    assert fano_error(3 * math.log(2), 8, 4).item() == pytest.approx(0.75, rel=1e-15)
    assert fano_error(0, 10).item() == pytest.approx(0.9, rel=1e-15)
    assert fano_error(10 * math.log(2), 10, 2) == 0


@pytest.mark.parametrize(("n", "k"), [(1, 3), (50, 4), (20_000, 100), (1, math.inf)])
def test_theorem_b1_matches_lambert_w_in_high_precision(n, k):
    around_the_switch = (torch.linspace(1e-5, 4e-4, 25, dtype=torch.float64) * n).tolist()
    information = [
        1e-100,
        *(10.0**power for power in range(-20, 8)),
        *around_the_switch,
        1e100,
        1e290,
    ]
    expected = torch.tensor(
        [theorem_b1_as_printed(value, n, k) for value in information], dtype=torch.float64
    )
    torch.testing.assert_close(cmi_k_bound(information, n, k), expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize(("information", "n", "k"), [(0.01, 10, 3), (1, 100, 7), (40, 20, 50)])
def test_theorem_b1_is_the_minimum_of_eq_37(information, n, k):
    c = (k**3 + 7 * k**2 - 8 * k - 16) / (4 * (k**3 - 2 * k**2))
    best = minimize_scalar(
        lambda x: information / (n * x) + c * (math.expm1(x) - x) / x, bounds=(1e-6, 10)
    )
    assert cmi_k_bound(information, n, k).item() == pytest.approx(best.fun, rel=1e-7)


def test_no_information_gives_zero_and_infinite_information_gives_infinity():
    for bound in (
        iomi_bound([0, math.inf], 5),
        cmi_bound([0, math.inf], 5),
        cmi_k_bound([0, math.inf], 5, 3),
    ):
        assert bound.tolist() == [0, math.inf]
    assert fano_error(math.inf, 5, 2) == 0


def test_theorem_b1_meets_theorem_1_1_only_as_n_grows():
    n = [10**power for power in range(13)]
    ratio = cmi_k_bound(1, n, math.inf) / iomi_bound(1, n)
    assert (ratio > 1).all() and (ratio.diff() < 0).all()
    assert ratio[-1].item() == pytest.approx(1, abs=1e-6)


def test_theorem_b1_improves_on_theorem_1_3_only_from_five_candidates():
    information = torch.logspace(-8, 2, 30)
    for k in (3, 4):
        assert (cmi_k_bound(information, 100, k) > cmi_bound(information, 100)).all()
    assert cmi_k_bound(1, 100, 5) < cmi_bound(1, 100)


def test_theorem_b1_has_the_right_gradient_on_both_sides_of_the_switch():
    information = torch.tensor([1e-5, 1e-3, 1.0, 50.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda value: cmi_k_bound(value, 10, 5), information, eps=1e-8)


def test_arguments_broadcast_and_low_precision_is_widened():
    information, n = (
        torch.tensor([[0.5], [2.0]], dtype=torch.bfloat16),
        torch.tensor([10, 1001, 100_003]),
    )
    for function, rest in [
        (iomi_bound, ()),
        (cmi_bound, ()),
        (cmi_k_bound, (5,)),
        (fano_error, (5,)),
    ]:
        expected = torch.stack(
            [function(value, size, *rest) for value in (0.5, 2.0) for size in n.tolist()]
        )
        assert expected.dtype == torch.float64
        torch.testing.assert_close(
            function(information, n, *rest), expected.view(2, 3), rtol=1e-14, atol=0
        )


def test_lipschitz_bounds_by_hand():
    schedule = {"lr": [0.5, 0.25, 0.1], "beta": [10, 40, 100]}  # Σ βη = 5 + 10 + 10
    assert lipschitz_li_bound(3, 11, **schedule).item() == pytest.approx(math.sqrt(2) * 15 / 11)
    assert lipschitz_cmi_bound(3, 11, **schedule).item() == pytest.approx(math.sqrt(2) * 15 / 22)
    assert lipschitz_negrea_bound(3, 11, **schedule).item() == pytest.approx(15 / 20)
    discounted = lipschitz_cmi_bound(3, 11, **schedule, squared_error=[0.25, 0.075, 0])
    assert discounted.item() == pytest.approx(6 / 11)


@pytest.mark.parametrize("bound", LIPSCHITZ_BOUNDS)
def test_a_constant_schedule_can_be_given_in_any_form(bound):
    expected = bound(2, 30, lr=[0.1] * 7, beta=[50] * 7).item()
    assert bound(2, 30, lr=0.1, beta=50, steps=7).item() == pytest.approx(expected)
    assert bound(2, 30, lr=[0.1] * 7, beta=50).item() == pytest.approx(expected)
    assert bound(2, 30, lr=0.1, beta=torch.full((7,), 50), steps=7).item() == pytest.approx(
        expected
    )
    assert bound(2, 30, lr=0.1, beta=50, steps=0) == 0


@pytest.mark.parametrize("n", [2, 5, 100])
@pytest.mark.parametrize("beta", [1e-3, 1, 100])
def test_lipschitz_bounds_cover_a_gap_known_exactly(n, beta):
    # With z = ±1, the training loss -wz (L = 1) and a start at w = 0, the last w is normal.
    # The gap is that of the 0-1 loss of sign(w).
    lr, steps = 0.1, 4
    heads = torch.arange(n + 1).numpy()
    mean = 2 * heads / n - 1
    positive = norm.cdf(steps * lr * mean / math.sqrt(steps * 2 * lr / beta))
    gap = (binom.pmf(heads, n, 0.5) * mean * (positive - 0.5)).sum()
    if beta < 1:
        assert gap == pytest.approx(0.282 * math.sqrt(steps * beta * lr) / n, rel=1e-3)
    for bound in LIPSCHITZ_BOUNDS:
        assert bound(1, n, lr=lr, beta=beta, steps=steps) >= gap


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: iomi_bound(-0.1, 10), "information must lie between 0 and inf; got -0.1"),
        (lambda: cmi_bound([1, math.nan], 10), "information .* got nan"),
        (lambda: cmi_bound(100, 2.5), "n must be a whole number of at least 1; got 2.5"),
        (lambda: cmi_bound(1, 0), "n must be a whole number"),
        (lambda: cmi_bound(1, math.inf), "n must be a whole number"),
        (lambda: cmi_k_bound(1, 10, 2), "use cmi_bound for k = 2"),
        (lambda: cmi_k_bound(1, 10, 3.5), "k must be a whole number"),
        (lambda: fano_error(1, 10, 1), "k must be a whole number of at least 2"),
        (lambda: lipschitz_li_bound(1, 10, lr=0.1, beta=10), "pass steps="),
        (lambda: lipschitz_li_bound(1, 10, lr=[0.1], beta=[10, 10]), "one value per step"),
        (lambda: lipschitz_li_bound(1, 10, lr=[0.1, 0.1], beta=10, steps=3), "agree with steps="),
        (lambda: lipschitz_li_bound(1, 10, lr=[[0.1], [0.1]], beta=10), "flat list"),
        (lambda: lipschitz_li_bound(1, 10, lr=-0.1, beta=10, steps=3), "lr must lie between"),
        (lambda: lipschitz_li_bound(1, 10, lr=0, beta=math.inf, steps=3), "beta must be finite"),
        (
            lambda: lipschitz_li_bound(-1, 10, lr=0.1, beta=10, steps=3),
            "lipschitz must lie between",
        ),
        (
            lambda: lipschitz_negrea_bound(1, 1, lr=0.1, beta=10, steps=3),
            "n must be a whole number of at least 2",
        ),
        (
            lambda: lipschitz_cmi_bound(1, 10, lr=0.1, beta=10, steps=3, squared_error=2),
            "between 0 and 1",
        ),
    ],
)
def test_bad_values_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("beta", ["1e4", None, lambda step: 1e4])
def test_what_is_not_a_number_is_named(beta):
    with pytest.raises(TypeError, match="beta must be a number, a list of numbers or a tensor"):
        lipschitz_li_bound(1, 10, lr=0.1, beta=beta, steps=3)
