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
    r"""Bound the expected gap by the information between the trained model and its training set.

    This is Theorem 1.1 of Haghifam et al. (2020), for a loss in [0, 1]. The input-output mutual
    information (IOMI) :math:`I(W; S)` is that between the algorithm's output :math:`W` and its
    training set :math:`S`:

    .. math:: \text{expected gap} \le \sqrt{\frac{I(W; S)}{2n}}

    Args:
        information: :math:`I(W; S)` in nats, or an upper bound on it.
        n: The number of training examples.

    Returns:
        The bound, in float64 and in the shape that the arguments broadcast to.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        >>> from lightning_cmi.functional import iomi_bound
        >>> iomi_bound(information=2.0, n=100)
        tensor(0.1000, dtype=torch.float64)
    """
    information, n = broadcast(
        information=in_range("information", information), n=whole_number("n", n)
    )
    return (information / (2 * n)).sqrt()


def cmi_bound(information: Numbers, n: Numbers) -> Tensor:
    r"""Bound the expected gap by the conditional mutual information (CMI).

    This is Theorem 1.3 of Haghifam et al. (2020), for a loss in [0, 1]. Draw a *supersample*
    :math:`\tilde{Z}` with :math:`k \ge 2` candidates for each of the :math:`n` places in the
    training set. A random :math:`U` picks one candidate per place to train on. The CMI is what the
    algorithm's output :math:`W` reveals of :math:`U` to someone who knows all the candidates:

    .. math:: \text{expected gap} \le \sqrt{\frac{2 \, I(W; U \mid \tilde{Z})}{n}}

    Args:
        information: The CMI in nats, for any :math:`k`, or an upper bound on it.
        n: The number of training examples.

    Returns:
        The bound, in float64 and in the shape that the arguments broadcast to.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        >>> from lightning_cmi.functional import cmi_bound
        >>> cmi_bound(information=2.0, n=100)
        tensor(0.2000, dtype=torch.float64)
    """
    information, n = broadcast(
        information=in_range("information", information), n=whole_number("n", n)
    )
    return (2 * information / n).sqrt()


def cmi_k_bound(information: Numbers, n: Numbers, k: Numbers) -> Tensor:
    r"""Bound the expected gap by the CMI with many candidates, for a better constant.

    This is Theorem B.1 of Haghifam et al. (2020), for a loss in [0, 1]. :math:`I` is the
    conditional mutual information of :func:`cmi_bound`, with :math:`k \ge 3` candidates for each
    training example. At :math:`k = 3` or 4, :func:`cmi_bound` is lower.

    .. math::

        \text{expected gap} \le \min_{x > 0}
        \left( \frac{I}{n x} + c \, \frac{e^x - x - 1}{x} \right),
        \qquad c = \frac{k^3 + 7 k^2 - 8 k - 16}{4 k^3 - 8 k^2}

    The theorem gives the minimiser through Lambert's W, whose argument rounds to the branch point
    when :math:`I / n` is small. The minimum also equals :math:`c y`, where
    :math:`(1 + y) \, \ln(1 + y) - y = I / (n c)`. This function uses that form, which stays
    accurate down to :math:`I = 0`.

    Args:
        information: The CMI in nats with ``k`` candidates per example, or an upper bound on it. The
            CMI for fewer candidates is too small to use here.
        n: The number of training examples.
        k: The number of candidates per example, at least 3. With ``math.inf`` the bound is the
            paper's eq. 20, and ``information`` is the :math:`I(W; S)` of :func:`iomi_bound`.

    Returns:
        The bound, in float64 and in the shape that the arguments broadcast to.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        >>> import math
        >>> from lightning_cmi.functional import cmi_k_bound
        >>> cmi_k_bound(information=2.0, n=100, k=[3, 10, math.inf])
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
    r"""Bound from below the chance that an attacker fails to recover the whole training set.

    The attacker sees the algorithm's output, and :math:`k` candidates for each of the :math:`n`
    training examples. :math:`I` is the conditional mutual information of :func:`cmi_bound`. By
    Fano's inequality (Haghifam et al. 2020, appendix A),

    .. math::

        P(\text{at least one wrong}) \ge
        \max \left( 0, 1 - \frac{I + \ln\,2}{n \, \ln\,k} \right)

    This is **not an error rate per example**: the attacker may still be right about most of them.

    Args:
        information: The CMI in nats with ``k`` candidates per example, or an upper bound on it.
        n: The number of training examples.
        k: The number of candidates per example, at least 2.

    Returns:
        A lower bound on that probability, in float64 and in the shape that the arguments broadcast
        to.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        >>> from lightning_cmi.functional import fano_error
        >>> fano_error(information=2.0, n=100)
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
    r"""Bound the expected gap of full-batch Langevin dynamics, from a limit on the gradients.

    This is eq. 17 of Haghifam et al. (2020). It needs no training run, only the schedule. It holds
    for **full batches only**, and for the gap in a loss in [0, 1]:

    .. math:: \text{expected gap} \le \frac{\sqrt{2} \, L}{n} \sqrt{\sum_t \beta_t \eta_t e_t}

    The sum runs over the steps :math:`t`.

    Args:
        lipschitz: :math:`L`, a limit on the norm of every example's gradient of the training loss,
            at all weights.
        n: The number of training examples.
        lr: The learning rate :math:`\eta`, as one number or one per step.
        beta: The inverse temperature :math:`\beta` of :class:`~lightning_cmi.LangevinDynamics`, as
            one number or one per step.
        steps: The number of steps. Needed when no argument has one value per step.
        squared_error: :math:`e`, the expected squared error :math:`\theta({-\mathrm{llr}})^2` of
            the test in :func:`kl_increment` *before* each step, as one number or one per step. The
            default is that of no test (:math:`\theta = 1/2`), and is always valid. Averaging
            :math:`e` over pairs moves the outer mean of eq. 17 inside the root, which can only
            raise the bound.

    Returns:
        The bound, in float64 and in the shape that ``lipschitz`` and ``n`` broadcast to.

    Raises:
        ValueError: If an argument is out of its range, or the number of steps is unknown or differs
            between the arguments.

    Example:
        >>> from lightning_cmi.functional import lipschitz_cmi_bound
        >>> lipschitz_cmi_bound(lipschitz=1.0, n=1000, lr=0.1, beta=100, steps=1000)
        tensor(0.0707, dtype=torch.float64)
    """
    squared_error = in_range("squared_error", squared_error, most=1)
    total = _lipschitz_total(lipschitz, steps, lr, beta, squared_error)
    total, n = broadcast(lipschitz=total, n=whole_number("n", n))
    return math.sqrt(2) * total / n


def lipschitz_li_bound(
    lipschitz: Numbers, n: Numbers, *, lr: Numbers, beta: Numbers, steps: int | None = None
) -> Tensor:
    r"""Give the bound of Li et al. (2020) for full-batch Langevin dynamics with limited gradients.

    This is the form of eq. 18 in Haghifam et al. (2020). Like :func:`lipschitz_cmi_bound`, it holds
    for **full batches only**, and for the gap in a loss in [0, 1]:

    .. math:: \text{expected gap} \le \frac{\sqrt{2} \, L}{n} \sqrt{\sum_t \beta_t \eta_t}

    Args:
        lipschitz: :math:`L`, a limit on the norm of every example's gradient of the training loss,
            at all weights.
        n: The number of training examples.
        lr: The learning rate :math:`\eta`, as one number or one per step :math:`t`.
        beta: The inverse temperature :math:`\beta`, as one number or one per step.
        steps: The number of steps. Needed when no argument has one value per step.

    Returns:
        The bound, in float64 and in the shape that ``lipschitz`` and ``n`` broadcast to.

    Raises:
        ValueError: If an argument is out of its range, or the number of steps is unknown or differs
            between the arguments.

    Example:
        >>> from lightning_cmi.functional import lipschitz_li_bound
        >>> lipschitz_li_bound(lipschitz=1.0, n=1000, lr=0.1, beta=100, steps=1000)
        tensor(0.1414, dtype=torch.float64)
    """
    total = _lipschitz_total(lipschitz, steps, lr, beta)
    total, n = broadcast(lipschitz=total, n=whole_number("n", n))
    return math.sqrt(2) * total / n


def lipschitz_negrea_bound(
    lipschitz: Numbers, n: Numbers, *, lr: Numbers, beta: Numbers, steps: int | None = None
) -> Tensor:
    r"""Give the bound of Negrea et al. (2019) for full-batch Langevin with limited gradients.

    This is the form of eq. 19 in Haghifam et al. (2020). Like :func:`lipschitz_cmi_bound`, it holds
    for **full batches only**, and for the gap in a loss in [0, 1]:

    .. math:: \text{expected gap} \le \frac{L}{2 (n - 1)} \sqrt{\sum_t \beta_t \eta_t}

    Args:
        lipschitz: :math:`L`, a limit on the norm of every example's gradient of the training loss,
            at all weights.
        n: The number of training examples, at least 2.
        lr: The learning rate :math:`\eta`, as one number or one per step :math:`t`.
        beta: The inverse temperature :math:`\beta`, as one number or one per step.
        steps: The number of steps. Needed when no argument has one value per step.

    Returns:
        The bound, in float64 and in the shape that ``lipschitz`` and ``n`` broadcast to.

    Raises:
        ValueError: If an argument is out of its range, or the number of steps is unknown or differs
            between the arguments.

    Example:
        >>> from lightning_cmi.functional import lipschitz_negrea_bound
        >>> lipschitz_negrea_bound(lipschitz=1.0, n=1000, lr=0.1, beta=100, steps=1000)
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
