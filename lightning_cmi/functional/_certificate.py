"""The certificate for the trained model: a bound on its true risk that holds with a set confidence.

The n training examples are dealt into K folds, of n_k examples each. ``llr`` has each fold's
log-likelihood ratio of the run against the run without that fold. R̂ is the mean loss over all n
examples, R the true risk of the same weights, and M the number of models that one may choose from.
With probability at least 1 - α over the data and the run,

    kl(R̂ ‖ R) ≤ B = (Σ_k (llr_k + ln 2√n_k) + K ln(M/α)) / n

B is called the *budget*. ``metrics.Certificate`` keeps the sums, and calls these functions.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.arguments import choices_setting, confidence_setting
from lightning_cmi.functional._bisection import bisect
from lightning_cmi.functional._inputs import Numbers, as_float64, require, whole_number

_EPS = torch.finfo(torch.float64).eps
#: More than the relative rounding error of a few operations in a row.
_ROUNDING = 8 * _EPS
#: Keeps a division by R̂ or by 1 - R̂ finite.
_MIN_DIVISOR = 1e-300


class Constants(NamedTuple):
    """The part of the budget that does not depend on the run, in nats per example.

    Attributes:
        folds: Σ_k ln 2√n_k / n, from Maurer's inequality on each fold.
        confidence: K ln(1/α) / n.
        choices: K ln M / n.
    """

    folds: float
    confidence: float
    choices: float


@torch.no_grad()
def risk_certificate(
    train_loss: Numbers,
    llr: Numbers,
    fold_sizes: Sequence[int] | Tensor,
    *,
    confidence: float = 0.95,
    choices: int = 1,
) -> Tensor:
    r"""Compute the certificate ``certificate/risk``, a limit on the true risk of one trained model.

    The true risk is the model's mean loss on new examples, such as its test error. With probability
    at least ``confidence``, over the data and the run, it is at most the result.

    The :math:`n` training examples are dealt into :math:`K` *folds*, of :math:`n_k` examples each.
    :math:`\mathrm{llr}_k` measures how much the run reveals of fold :math:`k`. The certificate is
    the largest :math:`r` between the training loss :math:`\hat{R}` and 1 with

    .. math::

        \mathrm{kl}(\hat{R} \,\|\, r) \le \frac{1}{n} \left(
        \sum_{k=1}^{K} \left( \mathrm{llr}_k + \ln(2 \sqrt{n_k}) \right)
        + K \, \ln\,\frac{M}{\alpha} \right)

    Here :math:`\mathrm{kl}` is the KL divergence between two coin flips, :math:`M` is ``choices``,
    and :math:`\alpha` is 1 less ``confidence``. If the right side is not positive, the certificate
    is :math:`\hat{R}`. This function cannot check the conditions in :doc:`/meaning`; the callback
    :class:`~lightning_cmi.RiskCertificate` checks those that it can see.

    Args:
        train_loss: :math:`\hat{R}`, the mean loss over all training examples, in [0, 1] and of
            shape (...).
        llr: Each fold's sum of :func:`llr_increment` over the steps, of shape (..., folds). The
            shift compares a step with the same step without that fold.
        fold_sizes: How many examples each fold has, of shape (folds,). There are at least 2 folds.
        confidence: The least probability with which the certificate holds, above 0 and below 1.
        choices: The number of models, fixed beforehand, among which you may then choose in any way:
            settings × seeds × checkpoints. At most 10³⁰⁰.

    Returns:
        The certificate, of shape (...), in float64. Rounding errors only ever raise it. It is NaN
        where the loss or an ``llr`` is NaN.

    Raises:
        ValueError: If an argument is out of its range, or the shapes do not fit.

    Example:
        A model with 2% training error on 60,000 examples, picked from 100 models. With 95%
        confidence, its true error is at most 3.9%:

        >>> from lightning_cmi.functional import risk_certificate
        >>> risk_certificate(0.02, llr=[150.0, 160.0], fold_sizes=[30_000, 30_000], choices=100)
        tensor(0.0386, dtype=torch.float64)
    """
    sizes = checked_fold_sizes(fold_sizes)
    constants = budget_constants(sizes, confidence_setting(confidence), choices_setting(choices))
    llr = as_float64("llr", llr)
    train_loss = checked_loss("train_loss", train_loss).to(llr.device)
    _check_shapes(train_loss, llr, len(sizes))

    n = sum(sizes)
    budget = llr.sum(-1) / n + sum(constants)
    # Each addition may lose a little of its largest operand, and the signs of `llr` may differ.
    magnitude = llr.abs().sum(-1) / n + sum(constants)
    budget = budget + (len(sizes) * _EPS + _ROUNDING) * magnitude
    return _largest_risk(*torch.broadcast_tensors(train_loss, budget))


def even_fold_sizes(n: int, num_folds: int) -> list[int]:
    """The sizes of folds that are as equal as they can be. The first ones take the remainder."""
    size, remainder = divmod(n, num_folds)
    return [size + 1] * remainder + [size] * (num_folds - remainder)


def budget_constants(fold_sizes: Sequence[int], confidence: float, choices: int) -> Constants:
    """The part of the budget that is known before training."""
    n = sum(fold_sizes)
    num_folds = len(fold_sizes)
    return Constants(
        folds=math.fsum(math.log(2 * math.sqrt(size)) for size in fold_sizes) / n,
        confidence=-num_folds * math.log1p(-confidence) / n,
        choices=num_folds * math.log(choices) / n,
    )


def kl_from_below(train_loss: Tensor, risk: Tensor) -> Tensor:
    """Return kl(R̂ ‖ r) for r ≥ R̂, less the most that rounding can have added to it."""
    gap = risk - train_loss
    complement = 1 - train_loss
    # log1p keeps the digits for r near R̂, where the two terms nearly cancel.
    gain = -torch.special.xlog1py(complement, -gap / complement.clamp_min(_MIN_DIVISOR))
    refund = torch.special.xlog1py(train_loss, gap / train_loss.clamp_min(_MIN_DIVISOR))
    return gain * (1 - _ROUNDING) - refund * (1 + _ROUNDING)


def checked_fold_sizes(fold_sizes: Sequence[int] | Tensor) -> list[int]:
    """Return the folds' sizes as plain numbers, checked to be at least two, and none empty."""
    sizes = whole_number("each of fold_sizes", fold_sizes)
    if sizes.ndim != 1 or len(sizes) < 2:
        raise ValueError(
            f"`fold_sizes` is {sizes.tolist()!r:.60}. "
            "Pass a list with the number of examples in each of at least 2 folds."
        )
    return [int(size) for size in sizes.tolist()]


def checked_loss(name: str, loss: Numbers) -> Tensor:
    """Return the argument ``name`` in float64, checked to lie in [0, 1] or be NaN."""
    loss = as_float64(name, loss)
    is_outside = (loss < 0) | (loss > 1)
    require(~is_outside, loss, f"`{name}` must lie in [0, 1], as the 0-1 loss does")
    return loss


def _check_shapes(train_loss: Tensor, llr: Tensor, num_folds: int) -> None:
    """Refuse shapes other than (...) and (..., folds). Either may also serve for a whole batch."""
    if llr.shape[-1:] != (num_folds,):
        raise ValueError(
            f"`llr` has shape {tuple(llr.shape)}, but `fold_sizes` has {num_folds} folds. "
            f"Pass one number per fold, shape (..., {num_folds})."
        )
    try:
        torch.broadcast_shapes(train_loss.shape, llr.shape[:-1])
    except RuntimeError:
        raise ValueError(
            f"`train_loss` has shape {tuple(train_loss.shape)}, and `llr` {tuple(llr.shape)}. "
            f"Pass one mean loss per run, shape {tuple(llr.shape[:-1])}."
        ) from None


def _largest_risk(train_loss: Tensor, budget: Tensor) -> Tensor:
    """Return the largest r in [R̂, 1] with kl(R̂ ‖ r) ≤ ``budget``, rounded up. All are (...)."""
    root = bisect(
        lambda risk: kl_from_below(train_loss, risk) - budget,
        low=train_loss,
        high=torch.ones_like(train_loss),
    )
    # Rounding inside the logarithms acts like a change of r in its last digits.
    risk = (root * (1 + _ROUNDING)).clamp_max(1)
    risk = torch.where(budget > 0, risk, train_loss)
    return torch.where(budget.isnan() | train_loss.isnan(), math.nan, risk)
