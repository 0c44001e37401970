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
    """Bound the expected gap by Σ_k √(2 ρ_k² I_k / n), a sum over a chain of copies of the output.

    The copies W_0, W_1, ... of the output W grow ever finer. W_0 is a constant, and each is made
    from the next without the data, as by rounding or by adding noise. The bound can be finite where
    I(W; S) is not. It bounds the gap of the **last copy that you pass**, so pass levels until the
    sum has settled. The loss need not be bounded.

    Args:
        information: Shape (..., levels). I_k = I(W_k; S), the information in nats between a copy
            and the training set, from k = 1 on.
        squared_distance: Shape (..., levels). ρ_k², the expected subgaussian variance proxy of the
            difference between a new example's losses at W_k and at W_(k-1).
        n: The number of training examples. Several need the shape (..., 1).

    Returns:
        Shape (...). It is infinite if any I_k is, even where ρ_k² is 0.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        The mean of n = 10 normal values of variance 1 has a gap of 0.2 in the squared loss. Each
        noisy copy halves the part of the mean's variance that is still unexplained:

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
    """Bound the expected **risk** by the leave-one-out CMI, for a loss in [0, 1].

    Draw n + 1 examples, leave one out at random, and train on the others. With Lₙ the expected
    training loss, the bound is the largest r in [Lₙ, 1] with kl(r ‖ (r + nLₙ)/(n + 1)) ≤ I, where
    kl is the divergence between two coin flips. At Lₙ = 0 it lies above I / ln(n + 1), which for
    the 0-1 loss is a bound too (Haghifam et al. 2022, "Understanding generalization via
    leave-one-out conditional mutual information").

    This is not :func:`leave_one_out_bound`, which a training run estimates.

    Args:
        information: I, between the losses on all n + 1 examples and the index of the one that was
            left out, in nats. Or an upper bound on it, such as the same given the examples.
        n: The number of training examples.
        train_loss: Lₙ.

    Returns:
        One bound for each element. Nothing is reduced, and it has no gradient.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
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
    """Bound the expected gap by the mean over training examples of √(2 E[Δ²] I) (Theorem 5).

    For one place in the training set, draw two candidates. Train W with the first and W' with the
    second, and the same examples elsewhere. A fair coin U picks one candidate, and Δ is the
    difference between the losses of W and W' on it. A stable algorithm has a small Δ, so the bound
    falls with n even where the information does not. The loss need not be bounded.

    Args:
        information: Shape (..., examples). I(the picked candidate; U | W, W') in nats, or an upper
            bound on it. It is never above ln 2. One number will do if all places are alike.
        squared_change: Shape (..., examples). E[Δ²].

    Returns:
        Shape (...).

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        An algorithm whose losses move by at most 0.01, about which nothing else is known:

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
    """Bound the expected risk on a target domain, less the training loss on the source (Theorem 9).

    The bound is the mean over the source's training examples of √(2R² (I + KL)). At the same I, it
    is never above the tutorial's sum of two roots. With KL = 0 it is the individual-sample bound on
    the usual gap.

    Args:
        information: Shape (..., examples). I(W; Z_i) in nats, between the output and one labelled
            source example. Or an upper bound on it, such as the same given the unlabelled target
            data that training uses. One number will do if all examples are alike.
        domain_kl: KL(source ‖ target), of one example with its label. Several need the shape
            (..., 1). It may be infinite.
        subgaussian: R. At any output, the loss of a target example must be R-subgaussian. The
            default holds for a loss in [0, 1]. Several need the shape (..., 1).

    Returns:
        Shape (...).

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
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
