"""Closed forms that take finer information than I(W; S) or the CMI, and so can be far lower.

Users call these functions directly. Information is in nats. Arguments broadcast, and results are
float64. ``exact_information`` gives the inputs of all but chaining, for a small finite learner.

Theorems are numbered as in Wang's 2023 tutorial, "Information-theoretic analysis for generalization
of learning algorithms". It gives most of them as orders. ``docs/results.md`` derives the constants.
"""

import math

import torch
from torch import Tensor
from torch.special import xlog1py

from lightning_cmi.functional._bisection import bisect
from lightning_cmi.functional._inputs import Numbers, broadcast, in_range, whole_number

#: A floor for divisors, so that a term whose weight is 0 comes out as 0 and not as NaN.
_MIN_DIVISOR = 1e-300


def chaining_bound(information: Numbers, squared_distance: Numbers, n: Numbers) -> Tensor:
    r"""Bound the expected gap by a chain of ever finer copies of the trained model.

    Chaining can give a finite bound where the information :math:`I(W; S)` between the output and
    the training set is infinite, as for an algorithm without noise. The copies
    :math:`W_0, W_1, \ldots` of the output :math:`W` grow ever finer. :math:`W_0` is a constant, and
    each copy is made from the next one without the data, for example by rounding or by adding
    noise. Following Wang (2023), eq. 1,

    .. math:: \text{expected gap} \le \sum_{k \ge 1} \sqrt{\frac{2 \rho_k^2 \, I(W_k; S)}{n}}

    This bounds the gap of the **last copy that you pass**, so pass levels until the sum has
    settled. The loss need not be bounded.

    Args:
        information: :math:`I(W_k; S)` in nats for each level from :math:`k = 1` on, of
            shape (..., levels).
        squared_distance: :math:`\rho_k^2` for each level, of shape (..., levels). It is the
            expected subgaussian variance proxy of the difference between a new example's losses at
            :math:`W_k` and at :math:`W_{k-1}`.
        n: The number of training examples. To pass several, give them the shape (..., 1).

    Returns:
        The bound, in float64 and of shape (...). It is infinite if any level's information is, even
        where that level's distance is 0.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        The mean of n = 10 normal values of variance 1 has a gap of 0.2 in the squared loss. Each
        noisy copy halves the part of the mean's variance that is still unexplained:

        >>> import torch
        >>> from lightning_cmi.functional import chaining_bound
        >>> k = torch.arange(1, 101, dtype=torch.float64)
        >>> chaining_bound(k * torch.log(torch.tensor(2.0)) / 2, 4 * 0.5**k / 10, n=10)
        tensor(0.6902, dtype=torch.float64)
    """
    n = whole_number("n", n)
    _check_one_per_bound("the levels of one chain", n=n)
    information, squared_distance, n = _with_last_axis(
        information=in_range("information", information),
        squared_distance=in_range("squared_distance", squared_distance, finite=True),
        n=n,
    )
    return (2 * _product(squared_distance, information) / n).sqrt().sum(-1)


@torch.no_grad()  # the gradient of a bisection is not that of its root
def leave_one_out_cmi_bound(information: Numbers, n: Numbers, train_loss: Numbers) -> Tensor:
    r"""Bound the expected **risk**, such as the test error, by the leave-one-out CMI.

    Draw :math:`n + 1` examples, leave one out at random, and train on the others. :math:`I` is the
    information between the losses on all :math:`n + 1` examples and the index of the one that was
    left out. For a loss in [0, 1], the bound is the largest :math:`r` between the expected training
    loss :math:`L_n` and 1 with

    .. math:: \mathrm{kl} \left( r \,\|\, \frac{r + n L_n}{n + 1} \right) \le I

    Here kl is the divergence between two coin flips. At :math:`L_n = 0` the result lies above
    :math:`I / \ln(n + 1)`, which for the 0-1 loss is a bound too (Haghifam et al. 2022,
    "Understanding generalization via leave-one-out conditional mutual information").

    This function is not :func:`leave_one_out_bound`, which a training run estimates.

    Args:
        information: :math:`I` in nats, or an upper bound on it, such as the same information given
            the examples.
        n: The number of training examples.
        train_loss: :math:`L_n`, in [0, 1].

    Returns:
        One bound for each element of the broadcast arguments, in float64. It has no gradient.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        >>> from lightning_cmi.functional import leave_one_out_cmi_bound
        >>> leave_one_out_cmi_bound(0.1, n=99, train_loss=0.05)
        tensor(0.1753, dtype=torch.float64)
    """
    information, n, train_loss = broadcast(
        information=in_range("information", information),
        n=whole_number("n", n),
        train_loss=in_range("train_loss", train_loss, most=1),
    )

    def excess(risk: Tensor) -> Tensor:
        """Return the kl less I, through log1p, which keeps its digits for r near Lₙ."""
        mean_loss = (risk + n * train_loss) / (n + 1)  # over all n + 1 examples
        distance = (risk - train_loss) * n / (n + 1)  # from that to the risk
        first = xlog1py(risk, distance / mean_loss.clamp(min=_MIN_DIVISOR))
        second = xlog1py(1 - risk, -distance / (1 - mean_loss).clamp(min=_MIN_DIVISOR))
        return first + second - information

    risk = bisect(excess, low=train_loss, high=torch.ones_like(train_loss))
    return torch.where(information > 0, risk, train_loss)


def stability_cmi_bound(information: Numbers, squared_change: Numbers) -> Tensor:
    r"""Bound the expected gap by an algorithm's stability and its information together.

    This is Theorem 5 of Wang (2023). For the place :math:`i` in the training set, draw two
    candidates. Train :math:`W` with the first and :math:`W'` with the second, and with the same
    examples elsewhere. A fair coin :math:`U` picks one candidate :math:`Z`, and :math:`\Delta_i` is
    the difference between the losses of :math:`W` and :math:`W'` on it. With
    :math:`I_i = I(Z; U \mid W, W')`,

    .. math::

        \text{expected gap} \le \frac{1}{n} \sum_{i=1}^{n} \sqrt{2 \, \mathbb{E}[\Delta_i^2] \, I_i}

    A stable algorithm has a small :math:`\Delta_i`, so the bound falls with :math:`n` even where
    the information does not. The loss need not be bounded.

    Args:
        information: :math:`I_i` in nats, or an upper bound on it, of shape (..., examples). The
            true value is never above :math:`\ln\,2`. One number will do if all places are alike.
        squared_change: :math:`\mathbb{E}[\Delta_i^2]`, of shape (..., examples).

    Returns:
        The bound, in float64 and of shape (...).

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        An algorithm whose losses move by at most 0.01, about which nothing else is known:

        >>> from lightning_cmi.functional import stability_cmi_bound
        >>> stability_cmi_bound(0.6932, 0.01**2)
        tensor(0.0118, dtype=torch.float64)
    """
    information, squared_change = _with_last_axis(
        information=in_range("information", information),
        squared_change=in_range("squared_change", squared_change, finite=True),
    )
    at_most_one_bit = information.masked_fill(information.isinf(), math.log(2))  # of a fair coin
    return (2 * squared_change * at_most_one_bit).sqrt().mean(-1)


def domain_adaptation_bound(
    information: Numbers, domain_kl: Numbers, subgaussian: Numbers = 0.5
) -> Tensor:
    r"""Bound the expected gap when the test data comes from another distribution.

    This is Theorem 9 of Wang (2023). The output :math:`W` is trained on :math:`n` examples
    :math:`Z_i` of a *source* distribution, and tested on a *target* distribution. The gap is the
    risk on the target, less the training loss on the source:

    .. math::

        \text{expected gap} \le \frac{1}{n} \sum_{i=1}^{n}
        \sqrt{2 R^2 \left( I(W; Z_i) + \mathrm{KL}(\text{source} \,\|\, \text{target}) \right)}

    At the same information, this is never above the sum of two roots that Wang gives. With
    ``domain_kl=0`` it is the individual-sample bound on the usual gap.

    Args:
        information: :math:`I(W; Z_i)` in nats for each labelled source example, of
            shape (..., examples). It may be an upper bound, such as the same information given the
            unlabelled target data that training uses. One number will do if all examples are alike.
        domain_kl: The KL divergence of the source from the target, for one example with its label.
            It may be infinite. To pass several, give them the shape (..., 1).
        subgaussian: :math:`R`. At any output, the loss of a target example must be
            :math:`R`-subgaussian. The default holds for a loss in [0, 1]. To pass several, give
            them the shape (..., 1).

    Returns:
        The bound, in float64 and of shape (...).

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        >>> from lightning_cmi.functional import domain_adaptation_bound
        >>> domain_adaptation_bound([0.1, 0.1], domain_kl=0.08)
        tensor(0.3000, dtype=torch.float64)
    """
    domain_kl = in_range("domain_kl", domain_kl)
    subgaussian = in_range("subgaussian", subgaussian, finite=True)
    _check_one_per_bound("the training examples", domain_kl=domain_kl, subgaussian=subgaussian)
    information, domain_kl, subgaussian = _with_last_axis(
        information=in_range("information", information),
        domain_kl=domain_kl,
        subgaussian=subgaussian,
    )
    return (2 * _product(subgaussian.square(), information + domain_kl)).sqrt().mean(-1)


def _check_one_per_bound(last_axis: str, **settings: Tensor) -> None:
    """Refuse a flat list of settings, whose bounds would silently be reduced to one number."""
    for name, value in settings.items():
        if value.ndim and value.shape[-1] != 1:
            raise ValueError(
                f"{name} has the shape {tuple(value.shape)}, but the last axis runs over "
                f"{last_axis}. For several values, give it the shape (..., 1), as by "
                f"{name}[:, None]."
            )


def _with_last_axis(**arguments: Tensor) -> list[Tensor]:
    """Broadcast some arguments to a shape that has a last axis to reduce. A number is one entry."""
    for name, value in arguments.items():
        if value.shape[-1:] == (0,):
            raise ValueError(f"{name} is empty. Its last axis needs at least one entry.")
    return [torch.atleast_1d(value) for value in broadcast(**arguments)]


def _product(variance: Tensor, information: Tensor) -> Tensor:
    """Their product, in which 0 · ∞ is ∞.

    A learner that memorises real numbers errs on every new example, so that loss has no variance.
    Yet its gap is 1.
    """
    return (variance * information).masked_fill(information.isinf(), math.inf)
