"""The leave-one-out bound on the test error, and the control variate that lowers its variance.

The metrics of the ``LeaveOneOutBound`` callback call these functions. Unless stated otherwise, each
tensor has the shape (members,). The symbols are:

- L = e^-llr, the density of the trajectory without a member over that with it. L overflows, so the
  code works with ln L.
- c = 10, the cap on L.
- δ, a step's shift: how far it would have moved without the member, in units of the noise.
- R, the ``variance`` that ln L has gathered so far, which is the sum of ‖δ‖² over the steps.
- V(L, R) = E min(L e^X, c), with X normal of mean -R/2 and variance R. It forecasts the capped L.
- H, what one step adds to the control variate. Its mean is 0.
"""

import math

import torch
from torch import Tensor

from lightning_cmi.functional._intervals import standard_error
from lightning_cmi.functional._special import log_ndtr
from lightning_cmi.functional._sums import llr_increment

#: ln c. Capping L can only raise the bound, and keeps a rare large L from ruling the estimate.
_LOG_CAP = math.log(10)
#: Keeps a division by √R finite at R = 0, in float32 too.
_MIN_VARIANCE = 1e-30
#: The share of the control variate's squared steps that counts as variance. It is empirical.
_SHARED_NOISE_SHARE = 0.25


def member_risks(llr: Tensor, loss: Tensor, control: Tensor | float = 0.0) -> Tensor:
    """Return each member's estimate of the bound: 1 - min(L, c)(1 - loss) + Σ H."""
    capped_ratio = (-llr).clamp_max(_LOG_CAP).exp()
    return 1 - capped_ratio * (1 - loss) + control


def leave_one_out_bound(llr: Tensor, loss: Tensor, control: Tensor | float = 0.0) -> Tensor:
    r"""Estimate the leave-one-out bound on the expected test error, ``risk/bound``.

    A training example (a *member*) would be a test example for the run that left it out. The
    likelihood ratio :math:`e^{-\mathrm{llr}}` reweights the real run into that run, so nothing is
    trained again. For :math:`m` members, the estimate is

    .. math::

        \frac{1}{m} \sum_{i=1}^{m} \left(
        1 - \min(e^{-\mathrm{llr}_i}, 10) \, (1 - \ell_i) + C_i \right)

    Here :math:`\ell_i` is the member's ``loss``, and :math:`C_i` its ``control``. The cap of 10
    keeps a rare large ratio from ruling the estimate, and can only raise the bound.

    Args:
        llr: Each member's sum of :func:`llr_increment` over the steps, of shape (..., members). The
            shift compares a step with the same step without that member.
        loss: Each member's loss at the current weights, in [0, 1] and of shape (..., members).
        control: Each member's sum of :func:`control_increment`, of shape (..., members). It lowers
            the variance of the estimate, and leaves its expectation as it is.

    Returns:
        An estimate of a bound, of shape (...). Its expectation is at least the expected test error
        of the same training with one example fewer.

    Example:
        Both members are classified correctly, but the run reveals something of the second:

        >>> import torch
        >>> from lightning_cmi.functional import leave_one_out_bound
        >>> leave_one_out_bound(llr=torch.tensor([0.0, 0.7]), loss=torch.zeros(2))
        tensor(0.2517)
    """
    return member_risks(llr, loss, control).mean(-1)


def control_increment(
    squared_shift: Tensor, noise_product: Tensor, llr: Tensor, variance: Tensor
) -> Tensor:
    r"""Compute what one training step adds to the ``control`` of the leave-one-out bound.

    All followed training examples (the *members*) share each step's noise, so their mean stays
    noisy however many they are. The control variate has the mean 0, and cancels much of that noise.
    It is the change in a forecast :math:`V` of the capped likelihood ratio:

    .. math:: H = V(L', v) - V(L, v + \|\delta\|^2)

    .. math:: V(L, v) = \mathbb{E} \, \min(L e^X, 10), \qquad X \;\sim\; \mathcal{N}({-v/2}, v)

    :math:`L` and :math:`L'` are :math:`e^{-\mathrm{llr}}` before and after the step, and :math:`v`
    is ``variance`` plus :math:`\|\delta\|^2`. The shift :math:`\delta` and the noise
    :math:`\varepsilon` are those of :func:`llr_increment`. This form is for a test that knows which
    examples each batch held, so not for ``hide_batches=True``.

    Args:
        squared_shift: :math:`\|\delta\|^2` for each member, of shape (members,).
        noise_product: :math:`\langle \varepsilon, \delta \rangle` for each member, of
            shape (members,).
        llr: The log-likelihood ratio **before** the step, of shape (members,).
        variance: The sum of ``squared_shift`` over the **earlier** steps, of shape (members,).

    Returns:
        The increment :math:`H`, of shape (members,). Add it up over all steps, and pass the sum to
        :func:`leave_one_out_bound`.

    Example:
        >>> import torch
        >>> from lightning_cmi.functional import control_increment
        >>> zero = torch.tensor(0.0)
        >>> control_increment(torch.tensor(0.01), torch.tensor(0.1), llr=zero, variance=zero)
        tensor(0.0997)
    """
    variance_after = variance + squared_shift
    log_ratio_after = -llr - llr_increment(squared_shift, noise_product)
    forecast_after = _capped_mean(log_ratio_after, variance_after)
    forecast_before = _capped_mean(-llr, variance_after + squared_shift)
    return forecast_after - forecast_before


def hidden_control_increment(increment: Tensor, llr: Tensor, variance: Tensor) -> Tensor:
    """Compute H for a step with hidden batches: the slope of V in L, times the change in L.

    The step adds ``increment`` to ``llr``, which is given as it was before the step.
    """
    # The uncapped part of V is L times that slope, and the other factor is L's relative change.
    return _uncapped_part(-llr, variance) * (-increment).expm1()


def risk_variances(risks: Tensor, squared_control: Tensor) -> Tensor:
    """Return the two parts of the variance of one run's estimate.

    Args:
        risks: (members,). The result of ``member_risks``.
        squared_control: A scalar. The sum over the steps of the squared mean of H over members.

    Returns:
        (2,): the variance from the choice of members, and that from the noise which they share.
    """
    return torch.stack([standard_error(risks).square(), squared_control * _SHARED_NOISE_SHARE])


def membership_advantage(llr: Tensor) -> Tensor:
    """Return max(1 - L, 0).

    Its mean is the total variation between the runs with and without a member.
    """
    return -(-llr.clamp_min(0)).expm1()


def _capped_mean(log_ratio: Tensor, variance: Tensor) -> Tensor:
    """Return V(L, R), from ln L and R. At R = 0 it is min(L, c)."""
    chance_of_cap = torch.special.ndtr(_standardised(log_ratio - _LOG_CAP, variance))
    return _uncapped_part(log_ratio, variance) + math.exp(_LOG_CAP) * chance_of_cap


def _uncapped_part(log_ratio: Tensor, variance: Tensor) -> Tensor:
    """Return the part of V(L, R) that comes from the outcomes with L e^X below the cap."""
    return (log_ratio + log_ndtr(_standardised(_LOG_CAP - log_ratio, variance))).exp()


def _standardised(distance: Tensor, variance: Tensor) -> Tensor:
    """Return (distance - R/2) / √R, the argument of Φ in both parts of V."""
    return (distance - variance / 2) / variance.clamp_min(_MIN_VARIANCE).sqrt()
