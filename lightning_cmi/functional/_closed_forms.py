"""Bounds that are a formula in a few numbers: an amount of information, or a Lipschitz constant and a schedule.

Theorems and equations are numbered as in Haghifam et al. 2020, "Sharpened generalization bounds based on conditional
mutual information and an application to noisy, iterative algorithms". Information is in nats. Arguments broadcast,
and results are float64.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_cmi._base.tensors import off_mps

Numbers = Tensor | float | Sequence[float]


def iomi_bound(information: Numbers, n: Numbers) -> Tensor:
    """Bound the expected gap by √(I / 2n), for a loss in [0, 1] (Haghifam et al. 2020, Theorem 1.1).

    Args:
        information: I(W; S), the mutual information in nats between the output and the training set, or more.
        n: The number of training examples.

    >>> iomi_bound(2.0, 100)
    tensor(0.1000, dtype=torch.float64)
    """
    return (_in_range("information", information) / (2 * _count("n", n))).sqrt()


def cmi_bound(information: Numbers, n: Numbers) -> Tensor:
    """Bound the expected gap by √(2I / n), for a loss in [0, 1] (Haghifam et al. 2020, Theorem 1.3).

    Args:
        information: The CMI in nats, I(W; U | supersample), for any number k ≥ 2 of candidates per example, or more.
        n: The number of training examples.

    >>> cmi_bound(2.0, 100)
    tensor(0.2000, dtype=torch.float64)
    """
    return (2 * _in_range("information", information) / _count("n", n)).sqrt()


def cmi_k_bound(information: Numbers, n: Numbers, k: Numbers) -> Tensor:
    """Bound the expected gap by the CMI with k > 2 candidates, for a loss in [0, 1] (Haghifam et al. 2020, B.1).

    The bound is the minimum over x > 0 of I/(nx) + c (eˣ - x - 1)/x, with c = (k³ + 7k² - 8k - 16) / (4k³ - 8k²).
    The theorem gives the minimiser through Lambert's W, whose argument rounds to the branch point when I/n is small.
    The minimum also equals c·y, where (1 + y) ln(1 + y) - y = I/(nc), and that form stays accurate down to I = 0.

    Args:
        information: The CMI in nats with ``k`` candidates per example, or more. The CMI for a smaller k is too small.
        n: The number of training examples.
        k: At least 3. With ``math.inf`` this is eq. 20, and ``information`` is I(W; S).

    >>> cmi_k_bound(2.0, 100, k=[3, 10, math.inf])
    tensor([0.2423, 0.1481, 0.1065], dtype=torch.float64)
    """
    k = _float64("k", k)
    _require(
        (k >= 3) & (k == k.floor()),
        k,
        "k must be a whole number of at least 3 (use cmi_bound for k = 2)",
    )
    variance = (1 + (7 - (8 + 16 / k) / k) / k) / (4 - 8 / k)
    return variance * _inverse_bennett(
        _in_range("information", information) / (_count("n", n) * variance)
    )


def fano_error(information: Numbers, n: Numbers, k: Numbers = 2) -> Tensor:
    """Bound from below the chance of failing to pick the whole training set out of the supersample.

    Any test that sees the output and the supersample gets at least one of the n choices wrong with probability at
    least max(0, 1 - (I + ln 2) / (n ln k)) (Haghifam et al. 2020, appendix A). This is not an error rate per example.

    Args:
        information: The CMI in nats with ``k`` candidates per example, or more.
        n: The number of training examples.
        k: The number of candidates per example.

    >>> fano_error(2.0, 100, 2)
    tensor(0.9611, dtype=torch.float64)
    """
    entropy = _count("n", n) * _count("k", k, least=2).log()
    return (1 - (_in_range("information", information) + math.log(2)) / entropy).clamp(min=0)


def lipschitz_cmi_bound(
    lipschitz: Numbers,
    n: Numbers,
    *,
    lr: Numbers,
    beta: Numbers,
    steps: int | None = None,
    squared_error: Numbers = 0.25,
) -> Tensor:
    """Bound the expected gap of full-batch Langevin dynamics by (√2 L/n) √(Σ βη e) (Haghifam et al. 2020, eq. 17).

    The gap is that of a loss in [0, 1]. The bound does not hold for minibatches.

    Args:
        lipschitz: L, a bound on the norm of every example's gradient of the training loss, at all weights.
        n: The number of training examples.
        lr: η, as one number or one per step.
        beta: β, likewise.
        steps: The number of steps. Needed when no argument has one value per step.
        squared_error: e, the expected θ(-llr)² of the membership test *before* each step, as one number or one per
            step. The default is no test (θ = ½), which is always valid. Averaging e over pairs moves eq. 17's outer
            mean inside the root, which can only raise the bound.

    >>> lipschitz_cmi_bound(1.0, 1000, lr=0.1, beta=100, steps=1000)
    tensor(0.0707, dtype=torch.float64)
    """
    squared_error = _in_range("squared_error", squared_error, most=1)
    return math.sqrt(2) * _path_length(lipschitz, steps, lr, beta, squared_error) / _count("n", n)


def lipschitz_li_bound(
    lipschitz: Numbers, n: Numbers, *, lr: Numbers, beta: Numbers, steps: int | None = None
) -> Tensor:
    """Bound the expected gap of full-batch Langevin dynamics by (√2 L/n) √(Σ βη).

    The result of Li et al. 2020, as eq. 18 of Haghifam et al. 2020 states it. The assumptions and arguments are those
    of :func:`lipschitz_cmi_bound`.

    >>> lipschitz_li_bound(1.0, 1000, lr=0.1, beta=100, steps=1000)
    tensor(0.1414, dtype=torch.float64)
    """
    return math.sqrt(2) * _path_length(lipschitz, steps, lr, beta) / _count("n", n)


def lipschitz_negrea_bound(
    lipschitz: Numbers, n: Numbers, *, lr: Numbers, beta: Numbers, steps: int | None = None
) -> Tensor:
    """Bound the expected gap of full-batch Langevin dynamics by L √(Σ βη) / (2(n - 1)), for n ≥ 2.

    The result of Negrea et al. 2019, as eq. 19 of Haghifam et al. 2020 states it. The assumptions and arguments are
    those of :func:`lipschitz_cmi_bound`.

    >>> lipschitz_negrea_bound(1.0, 1000, lr=0.1, beta=100, steps=1000)
    tensor(0.0501, dtype=torch.float64)
    """
    return _path_length(lipschitz, steps, lr, beta) / (2 * (_count("n", n, least=2) - 1))


def _inverse_bennett(a: Tensor) -> Tensor:
    """Solve (1 + y) ln(1 + y) - y = a for y ≥ 0."""
    # Near 0 the equation cancels, so use the solution's series in s = √(2a). Both ways are good to 1e-13 at the switch.
    switch, overflow = 2e-4, 1e300
    s = (2 * a.clamp(max=switch)).sqrt()
    series = s * (
        1 + s * (1 / 6 + s * (-1 / 72 + s * (1 / 270 + s * (-23 / 17280 + s * 19 / 34020))))
    )

    # The left side is convex and Bernstein's inequality gives a start above the root, so Newton's steps descend to it.
    target = a.clamp(switch, overflow)
    y = (2 * target).sqrt() + 2 * target / 3
    for _ in range(8):
        y = (target + y) / y.log1p() - 1
    return torch.where(a < switch, series, y).masked_fill(a > overflow, math.inf)


def _path_length(
    lipschitz: Numbers, steps: int | None, lr: Numbers, beta: Numbers, *discount: Tensor
) -> Tensor:
    """L √(Σ βη), summed over steps, with each term times its discount if there is one."""
    factors = [_in_range("lr", lr, finite=True), _in_range("beta", beta, finite=True), *discount]
    shapes = {tuple(factor.shape) for factor in factors if factor.ndim}
    if steps is not None:
        shapes.add((int(_count("steps", steps, least=0)),))
    if not shapes:
        raise ValueError(
            "The number of steps is unknown: pass steps=, or give lr or beta one value per step."
        )
    shape, *others = shapes
    if others or len(shape) > 1:
        raise ValueError(
            "Each schedule must be one number or a flat list with one value per step, and agree with steps=; "
            f"got the shapes {sorted(shapes)}."
        )
    terms = math.prod(factors[1:], start=factors[0])
    total = terms.sum() if terms.ndim else terms * shape[0]
    return _in_range("lipschitz", lipschitz, finite=True) * total.sqrt()


def _in_range(name: str, value: Numbers, *, most: float = math.inf, finite: bool = False) -> Tensor:
    value = _float64(name, value)
    _require((value >= 0) & (value <= most), value, f"{name} must lie between 0 and {most}")
    if finite:
        _require(value.isfinite(), value, f"{name} must be finite")
    return value


def _count(name: str, value: Numbers, *, least: int = 1) -> Tensor:
    value = _float64(name, value)
    _require(
        (value >= least) & (value % 1 == 0),
        value,
        f"{name} must be a whole number of at least {least}",
    )
    return value


def _float64(name: str, value: Numbers) -> Tensor:
    try:
        return torch.as_tensor(off_mps(value), dtype=torch.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a number, a list of numbers or a tensor; got {value!r:.60}."
        ) from error


def _require(valid: Tensor, value: Tensor, rule: str) -> None:
    if not valid.all():
        raise ValueError(f"{rule}; got {value[~valid][0].item()}.")
