"""Bounds that are a formula in a few numbers, and so need no training run.

The numbers are an amount of information, or a Lipschitz constant and a schedule. Users call these
functions directly. Information is in nats. Arguments broadcast, and results are float64.

Theorems and equations are numbered as in Haghifam et al. 2020, "Sharpened generalization bounds
based on conditional mutual information and an application to noisy, iterative algorithms".
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_cmi.functional._inputs import (
    Numbers,
    as_float64,
    broadcast,
    in_range,
    require,
    whole_number,
)

#: ``_inverse_bennett`` uses a series below this argument, and Newton's method from it on. Both are
#: good to 1e-13 here.
_SERIES_LIMIT = 2e-4
#: Above this argument Newton's method could overflow, and the result is taken to be infinite.
_OVERFLOW_LIMIT = 1e300
#: Enough to reach the precision of float64 at any argument between those two.
_NEWTON_STEPS = 8


def iomi_bound(information: Numbers, n: Numbers) -> Tensor:
    """Bound the expected gap by √(I / 2n), for a loss in [0, 1].

    This is Theorem 1.1 of Haghifam et al. 2020.

    Args:
        information: I(W; S), the mutual information in nats between the output and the training
            set, or an upper bound on it.
        n: The number of training examples.

    Example:
        >>> iomi_bound(2.0, 100)
        tensor(0.1000, dtype=torch.float64)
    """
    information, n = broadcast(
        information=in_range("information", information), n=whole_number("n", n)
    )
    return (information / (2 * n)).sqrt()


def cmi_bound(information: Numbers, n: Numbers) -> Tensor:
    """Bound the expected gap by √(2I / n), for a loss in [0, 1].

    This is Theorem 1.3 of Haghifam et al. 2020.

    Args:
        information: The CMI in nats, I(W; U | supersample), or an upper bound on it. It may be
            that for any number k ≥ 2 of candidates per example.
        n: The number of training examples.

    Example:
        >>> cmi_bound(2.0, 100)
        tensor(0.2000, dtype=torch.float64)
    """
    information, n = broadcast(
        information=in_range("information", information), n=whole_number("n", n)
    )
    return (2 * information / n).sqrt()


def cmi_k_bound(information: Numbers, n: Numbers, k: Numbers) -> Tensor:
    """Bound the expected gap by the CMI with k > 2 candidates, for a loss in [0, 1].

    This is Theorem B.1 of Haghifam et al. 2020. The bound is the minimum over x > 0 of
    I/(nx) + c (eˣ - x - 1)/x, with c = (k³ + 7k² - 8k - 16) / (4k³ - 8k²).

    The theorem gives the minimiser through Lambert's W, whose argument rounds to the branch point
    when I/n is small. The minimum also equals c·y, where (1 + y) ln(1 + y) - y = I/(nc). This
    function uses that form, which stays accurate down to I = 0.

    Args:
        information: The CMI in nats with ``k`` candidates per example, or an upper bound on it. The
            CMI for a smaller k is too small.
        n: The number of training examples.
        k: At least 3. With ``math.inf`` this is eq. 20, and ``information`` is I(W; S).

    Example:
        >>> cmi_k_bound(2.0, 100, k=[3, 10, math.inf])
        tensor([0.2423, 0.1481, 0.1065], dtype=torch.float64)
    """
    k = as_float64("k", k)
    is_valid = (k >= 3) & (k == k.floor())
    require(is_valid, k, "k must be a whole number of at least 3 (use cmi_bound for k = 2)")
    information, n, k = broadcast(
        information=in_range("information", information), n=whole_number("n", n), k=k
    )
    # This is c, with k³ divided out so that it holds at k = ∞ too.
    variance = (1 + (7 - (8 + 16 / k) / k) / k) / (4 - 8 / k)
    return variance * _inverse_bennett(information / (n * variance))


def fano_error(information: Numbers, n: Numbers, k: Numbers = 2) -> Tensor:
    """Bound from below the chance of failing to pick the whole training set out of the supersample.

    Any test that sees the output and the supersample gets at least one of the n choices wrong with
    probability at least max(0, 1 - (I + ln 2) / (n ln k)) (Haghifam et al. 2020, appendix A). This
    is not an error rate per example.

    Args:
        information: The CMI in nats with ``k`` candidates per example, or an upper bound on it.
        n: The number of training examples.
        k: The number of candidates per example.

    Example:
        >>> fano_error(2.0, 100, 2)
        tensor(0.9611, dtype=torch.float64)
    """
    information, n, k = broadcast(
        information=in_range("information", information),
        n=whole_number("n", n),
        k=whole_number("k", k, least=2),
    )
    entropy = n * k.log()
    return (1 - (information + math.log(2)) / entropy).clamp(min=0)


def lipschitz_cmi_bound(
    lipschitz: Numbers,
    n: Numbers,
    *,
    lr: Numbers,
    beta: Numbers,
    steps: int | None = None,
    squared_error: Numbers = 0.25,
) -> Tensor:
    """Bound the expected gap of full-batch Langevin dynamics by (√2 L/n) √(Σ βη e).

    This is eq. 17 of Haghifam et al. 2020. The gap is that of a loss in [0, 1]. The bound does not
    hold for minibatches.

    Args:
        lipschitz: L, a bound on the norm of every example's gradient of the training loss, at all
            weights.
        n: The number of training examples.
        lr: η, as one number or one per step.
        beta: β, as one number or one per step.
        steps: The number of steps. Needed when no argument has one value per step.
        squared_error: e, the expected θ(-llr)² of the membership test *before* each step, as one
            number or one per step. The default is no test (θ = ½), which is always valid.
            Averaging e over pairs moves the outer mean of eq. 17 inside the root, which can only
            raise the bound.

    Example:
        >>> lipschitz_cmi_bound(1.0, 1000, lr=0.1, beta=100, steps=1000)
        tensor(0.0707, dtype=torch.float64)
    """
    squared_error = in_range("squared_error", squared_error, most=1)
    total = _lipschitz_total(lipschitz, steps, lr, beta, squared_error)
    total, n = broadcast(lipschitz=total, n=whole_number("n", n))
    return math.sqrt(2) * total / n


def lipschitz_li_bound(
    lipschitz: Numbers, n: Numbers, *, lr: Numbers, beta: Numbers, steps: int | None = None
) -> Tensor:
    """Bound the expected gap of full-batch Langevin dynamics by (√2 L/n) √(Σ βη).

    This is the result of Li et al. 2020, as eq. 18 of Haghifam et al. 2020 states it. The
    assumptions and arguments are those of :func:`lipschitz_cmi_bound`.

    Example:
        >>> lipschitz_li_bound(1.0, 1000, lr=0.1, beta=100, steps=1000)
        tensor(0.1414, dtype=torch.float64)
    """
    total = _lipschitz_total(lipschitz, steps, lr, beta)
    total, n = broadcast(lipschitz=total, n=whole_number("n", n))
    return math.sqrt(2) * total / n


def lipschitz_negrea_bound(
    lipschitz: Numbers, n: Numbers, *, lr: Numbers, beta: Numbers, steps: int | None = None
) -> Tensor:
    """Bound the expected gap of full-batch Langevin dynamics by L √(Σ βη) / (2(n - 1)), for n ≥ 2.

    This is the result of Negrea et al. 2019, as eq. 19 of Haghifam et al. 2020 states it. The
    assumptions and arguments are those of :func:`lipschitz_cmi_bound`.

    Example:
        >>> lipschitz_negrea_bound(1.0, 1000, lr=0.1, beta=100, steps=1000)
        tensor(0.0501, dtype=torch.float64)
    """
    total = _lipschitz_total(lipschitz, steps, lr, beta)
    total, n = broadcast(lipschitz=total, n=whole_number("n", n, least=2))
    return total / (2 * (n - 1))


def _inverse_bennett(value: Tensor) -> Tensor:
    """Solve (1 + y) ln(1 + y) - y = value for y ≥ 0, element by element."""
    # Near 0 the terms of the equation cancel, so use the solution's series in s = √(2 value).
    s = (2 * value.clamp(max=_SERIES_LIMIT)).sqrt()
    higher_terms = 1 / 270 + s * (-23 / 17280 + s * 19 / 34020)
    series = s * (1 + s * (1 / 6 + s * (-1 / 72 + s * higher_terms)))

    # The left side is convex, and Bernstein's inequality gives a start above the root. So Newton's
    # steps descend to the root.
    target = value.clamp(_SERIES_LIMIT, _OVERFLOW_LIMIT)
    y = (2 * target).sqrt() + 2 * target / 3
    for _ in range(_NEWTON_STEPS):
        y = (target + y) / y.log1p() - 1

    solution = torch.where(value < _SERIES_LIMIT, series, y)
    return solution.masked_fill(value > _OVERFLOW_LIMIT, math.inf)


def _lipschitz_total(
    lipschitz: Numbers,
    steps: int | None,
    lr: Numbers,
    beta: Numbers,
    squared_error: Tensor | None = None,
) -> Tensor:
    """Return L √(Σ βη e), summed over the steps. Without a ``squared_error``, e is 1."""
    schedules = [in_range("lr", lr, finite=True), in_range("beta", beta, finite=True)]
    if squared_error is not None:
        schedules.append(squared_error)
    num_steps = _num_steps(schedules, steps)
    per_step = math.prod(schedules[1:], start=schedules[0])  # (steps,), or () if all are constant
    total = per_step.sum() if per_step.ndim else per_step * num_steps
    return in_range("lipschitz", lipschitz, finite=True) * total.sqrt()


def _num_steps(schedules: Sequence[Tensor], steps: int | None) -> int:
    """Return the number of steps on which ``steps`` and the schedules, (steps,) or (), agree."""
    shapes = {tuple(schedule.shape) for schedule in schedules if schedule.ndim}
    if steps is not None:
        shapes.add((int(whole_number("steps", steps, least=0)),))
    if not shapes:
        raise ValueError(
            "The number of steps is unknown: pass steps=, or give lr or beta one value per step."
        )
    shape, *other_shapes = shapes
    if other_shapes or len(shape) > 1:
        raise ValueError(
            "Each schedule must be one number or a flat list with one value per step, and agree "
            f"with steps=; got the shapes {sorted(shapes)}."
        )
    return shape[0]
