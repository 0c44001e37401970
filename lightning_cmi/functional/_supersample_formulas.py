"""The supersample bounds as functions of the information and the training loss."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_cmi.functional._supersample_checks import is_binary


def bounds_by_supersample(
    means: dict[str, Tensor], levels: Tensor, lam: float | None
) -> dict[str, Tensor]:
    """Turn means over pairs into one value of each bound per supersample; their mean is the bound."""
    train, single = means["train_loss"], means["single_information"]
    bounds: dict[str, Tensor] = {
        name: means[name] for name in ("f_cmi", "e_cmi", "ld_cmi") if name in means
    }
    bounds["ld_cmi_pooled"] = _pseudo_values(means["ld_cmi_pooled"])
    bounds["single_loss"] = means["single_loss"]
    bounds["binary_kl"] = binary_kl(train, means["joint_information"])
    bounds["weighted"] = weighted(train, single)
    bounds["weighted_closed_form"] = 4 * single + 4 * (train * single).sqrt()
    if is_binary(levels) and not train.any():
        bounds["interpolating"] = _pseudo_values(means["interpolating"])
    if lam is not None:
        # The constraint makes C₁ that of `weighted` divided by λ².
        for name, moment in (
            ("variance", "squared_run_loss"),
            ("sharpness", "squared_example_loss"),
        ):
            bounds[name] = weighted(
                (train - means[moment]).clamp(min=0) / lam**2 + means[moment], single
            )
    return bounds


def binary_kl(train: Tensor, information: Tensor) -> Tensor:
    """(The largest r ≤ 1 with kl(Lₙ ‖ (Lₙ + r)/2) ≤ I) - Lₙ."""

    def excess(risk: Tensor) -> Tensor:
        shift = (risk - train) / 2
        divergence = -torch.special.xlog1py(train, shift / train.clamp(min=1e-300))
        return (
            divergence
            - torch.special.xlog1py(1 - train, -shift / (1 - train).clamp(min=1e-300))
            - information
        )

    return torch.where(information > 0, _root(excess, train, torch.ones_like(train)) - train, 0)


def weighted(train: Tensor, information: Tensor) -> Tensor:
    """The minimum of C₁Lₙ + I/C₂ over 0 < C₂ < (ln 2)/2, with C₁ = -ln(2 - e^(2C₂))/(2C₂) - 1."""

    def slope(t: Tensor) -> Tensor:
        """The objective's derivative at t = 2C₂, times t². It rises from -2I."""
        return train * (t * t.exp() / (1 - t.expm1()) + (-t.expm1()).log1p()) - 2 * information

    t = _root(slope, torch.zeros_like(train), torch.full_like(train, math.log(2) - 1e-14))
    return torch.where(
        information > 0, train * (-(-t.expm1()).log1p() / t - 1) + 2 * information / t, 0
    )


def _root(rising: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Bisect to where a rising function passes 0, or to ``high`` if it never does."""
    for _ in range(60):
        middle = (low + high) / 2
        above = rising(middle) > 0
        low, high = torch.where(above, low, middle), torch.where(above, middle, high)
    return high


def _pseudo_values(pooled: Tensor) -> Tensor:
    """Values whose mean is ``pooled[0]`` and whose standard error is the jackknife's, from the rest of ``pooled``."""
    estimate, left_out = pooled[:1], pooled[1:]
    return (
        estimate
        if len(left_out) == 1
        else estimate + (len(left_out) - 1) * (left_out.mean() - left_out)
    )
