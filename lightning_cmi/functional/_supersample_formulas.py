"""Turns the estimated information and the training loss into the supersample bounds.

This is the last stage of ``supersample_bounds``, whose docstring defines each bound. Its metric and
the studies call it too. Lₙ is the mean training loss, and I is a mean information over pairs, in
nats. Unless stated otherwise, each tensor is (k1,), with one value for each supersample.
"""

import math

import torch
from torch import Tensor

from lightning_cmi.functional._bisection import bisect
from lightning_cmi.functional._supersample_checks import is_binary

#: A floor for divisors, so that a term whose weight is 0 comes out as 0 and not as NaN.
_MIN_DIVISOR = 1e-300
#: The upper end for t = 2C₂ in ``weighted``. It stays just below ln 2, where C₁ is infinite.
_MAX_T = math.log(2) - 1e-14
#: For each bound that needs λ, the second moment m of the training loss that it uses.
_SECOND_MOMENTS = {"variance": "squared_run_loss", "sharpness": "squared_example_loss"}


def bounds_by_supersample(
    means: dict[str, Tensor], levels: Tensor, lam: float | None
) -> dict[str, Tensor]:
    """Compute one value of each bound for each supersample. The mean of the values is the bound.

    Args:
        means: The results of ``information_sums`` and ``loss_sums``, divided by the number of
            pairs, and ``squared_run_loss``, the mean over runs of the squared training loss.
        levels: (levels,). The values that the loss takes.
        lam: λ, or None to leave out the variance and sharpness bounds.
    """
    train_loss = means["train_loss"]
    single_information = means["single_information"]
    bounds: dict[str, Tensor] = {
        name: means[name] for name in ("f_cmi", "e_cmi", "ld_cmi") if name in means
    }
    bounds["ld_cmi_second_moment"] = means["ld_cmi_second_moment"]
    bounds["ld_cmi_pooled"] = _pseudo_values(means["ld_cmi_pooled"])
    bounds["single_loss"] = means["single_loss"]
    bounds["binary_kl"] = binary_kl(train_loss, means["joint_information"])
    bounds["weighted"] = weighted(train_loss, single_information)
    bounds["weighted_closed_form"] = (
        4 * single_information + 4 * (train_loss * single_information).sqrt()
    )
    if is_binary(levels) and not train_loss.any():
        bounds["interpolating"] = _pseudo_values(means["interpolating"])
    if lam is not None:
        for name, moment_name in _SECOND_MOMENTS.items():
            moment = means[moment_name]
            # The constraint makes C₁ that of `weighted` divided by λ². So the bound is `weighted`,
            # with (Lₙ - (1 - λ²)m)/λ² in place of Lₙ.
            effective_loss = (train_loss - moment).clamp(min=0) / lam**2 + moment
            bounds[name] = weighted(effective_loss, single_information)
    return bounds


def binary_kl(train_loss: Tensor, information: Tensor) -> Tensor:
    """Return r - Lₙ, for the largest risk r ≤ 1 with kl(Lₙ ‖ (Lₙ + r)/2) ≤ I."""
    complement = 1 - train_loss

    def excess(risk: Tensor) -> Tensor:
        """Return kl(Lₙ ‖ (Lₙ + r)/2) - I, through log1p, which keeps its digits for r near Lₙ."""
        half_gap = (risk - train_loss) / 2
        first = torch.special.xlog1py(train_loss, half_gap / train_loss.clamp(min=_MIN_DIVISOR))
        second = torch.special.xlog1py(complement, -half_gap / complement.clamp(min=_MIN_DIVISOR))
        return -first - second - information

    risk = bisect(excess, low=train_loss, high=torch.ones_like(train_loss))
    return torch.where(information > 0, risk - train_loss, 0)


def weighted(train_loss: Tensor, information: Tensor) -> Tensor:
    """Return the minimum of C₁Lₙ + I/C₂ over 0 < C₂ < (ln 2)/2.

    With t = 2C₂, the weight of the loss is C₁ = -ln(2 - eᵗ)/t - 1.
    """

    def log_term(t: Tensor) -> Tensor:
        """Return ln(2 - eᵗ), in a form that keeps its digits for a small t."""
        return (-t.expm1()).log1p()

    def slope(t: Tensor) -> Tensor:
        """Return the objective's derivative in t, times t². It rises from -2I."""
        return train_loss * (t * t.exp() / (1 - t.expm1()) + log_term(t)) - 2 * information

    best_t = bisect(
        slope, low=torch.zeros_like(train_loss), high=torch.full_like(train_loss, _MAX_T)
    )
    loss_weight = -log_term(best_t) / best_t - 1
    minimum = train_loss * loss_weight + 2 * information / best_t
    return torch.where(information > 0, minimum, 0)


def _pseudo_values(pooled: Tensor) -> Tensor:
    """Turn an estimate that pools all supersamples into one value for each of them.

    The mean of the values is the pooled estimate, and their standard error is the jackknife's.

    Args:
        pooled: (1 + k1,). The estimate from all supersamples, and then with each one left out.
    """
    estimate = pooled[:1]
    with_one_left_out = pooled[1:]
    k1 = len(with_one_left_out)
    if k1 == 1:
        return estimate
    return estimate + (k1 - 1) * (with_one_left_out.mean() - with_one_left_out)
