"""The leave-one-out bound on the test error, and its control variate.

L = e^-llr is the density of the trajectory without a member over that with it. It overflows, so all of this works
with ln L. R is how much variance ln L has gathered so far.
"""

import math

import torch
from torch import Tensor

from lightning_cmi.functional._intervals import standard_error
from lightning_cmi.functional._special import log_ndtr
from lightning_cmi.functional._sums import llr_increment

#: ln c, where c caps L.
_LOG_CAP = math.log(10)


def member_risks(llr: Tensor, loss: Tensor, control: Tensor | float = 0.0) -> Tensor:
    """Each member's estimate of the bound: 1 - min(L, c)(1 - loss) + Σ H."""
    return 1 - (-llr).clamp_max(_LOG_CAP).exp() * (1 - loss) + control


def leave_one_out_bound(llr: Tensor, loss: Tensor, control: Tensor | float = 0.0) -> Tensor:
    """``risk/bound``: the mean of 1 - min(e^-llr, 10)(1 - loss) + control, over the last dimension.

    Its expectation is at least the expected test error of the training with one example fewer. ``loss`` is each
    member's, in [0, 1], at the current weights. ``control`` is the sum of its ``control_increment``.

    >>> leave_one_out_bound(torch.tensor([0.0, math.log(2)]), loss=torch.tensor([0.0, 0.0]))
    tensor(0.2500)
    """
    return member_risks(llr, loss, control).mean(-1)


def control_increment(
    squared_shift: Tensor, noise_product: Tensor, llr: Tensor, variance: Tensor
) -> Tensor:
    """H: what one step with known batches adds to the control variate. Its mean is 0.

    ``llr`` and ``variance``, the sum of ‖δ‖², are as they stood before the step. With R = variance + ‖δ‖² and
    V(L, R) = E min(L e^N(-R/2, R), 10), H = V(L after the step, R) - V(L before it, R + ‖δ‖²).

    >>> control_increment(torch.tensor(0.01), torch.tensor(0.1), llr=torch.tensor(0.0), variance=torch.tensor(0.0))
    tensor(0.0997)
    """
    variance = variance + squared_shift
    after = _capped_mean(-llr - llr_increment(squared_shift, noise_product), variance)
    return after - _capped_mean(-llr, variance + squared_shift)


def hidden_control_increment(increment: Tensor, llr: Tensor, variance: Tensor) -> Tensor:
    """H for a step with hidden batches that adds ``increment`` to ``llr``: the slope of V, times the change in L."""
    return _uncapped_part(-llr, variance) * (-increment).expm1()


def risk_variances(risks: Tensor, squared_control: Tensor) -> Tensor:
    """The two parts of the variance of one run's estimate: from the choice of members, and from their shared noise.

    ``squared_control`` is Q, the sum over steps of the squared mean of H. The share of it that counts is empirical.
    """
    return torch.stack([standard_error(risks).square(), squared_control / 4])


def membership_advantage(llr: Tensor) -> Tensor:
    """(1 - L)₊, whose mean is the total variation between the runs with and without a member."""
    return -(-llr.clamp_min(0)).expm1()


def _capped_mean(log_ratio: Tensor, variance: Tensor) -> Tensor:
    """V(L, R). At R = 0 it is min(L, c)."""
    capped = torch.special.ndtr(_standardised(log_ratio - _LOG_CAP, variance))
    return _uncapped_part(log_ratio, variance) + math.exp(_LOG_CAP) * capped


def _uncapped_part(log_ratio: Tensor, variance: Tensor) -> Tensor:
    return (log_ratio + log_ndtr(_standardised(_LOG_CAP - log_ratio, variance))).exp()


def _standardised(distance: Tensor, variance: Tensor) -> Tensor:
    return (distance - variance / 2) / variance.clamp_min(1e-30).sqrt()
