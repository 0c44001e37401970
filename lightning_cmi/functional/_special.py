"""Special functions for which torch has no kernel on MPS, the GPU of Apple's machines.

The per-step formulas call these in place of torch's. On every other device they are torch's own.
Both work element by element.
"""

import math

import torch
from torch import Tensor

#: Below this z, Φ(z) = (1 + erf(z/√2))/2 loses digits in float32, so the tail's integral is used.
_TAIL_START = -1.5
#: The midpoint rule for that integral. In the whole tail, its error is below float32's rounding.
_SPACING = 0.4
_NUM_POINTS = 16


def erfc(x: Tensor) -> Tensor:
    """Return 1 - erf(x). MPS lacks this function in older releases of torch."""
    return 1 - torch.erf(x) if x.is_mps else torch.erfc(x)


def log_ndtr(z: Tensor) -> Tensor:
    """Return ln Φ(z), for the standard normal distribution function Φ, even where Φ underflows."""
    if not z.is_mps:
        return torch.special.log_ndtr(z)
    in_tail = _log_tail(-z.clamp_max(_TAIL_START))
    elsewhere = torch.special.ndtr(z.clamp_min(_TAIL_START)).log()
    return torch.where(z < _TAIL_START, in_tail, elsewhere)


def _log_tail(distance: Tensor) -> Tensor:
    """Return ln Φ(-a) for a positive ``distance`` a, of any shape (...).

    Φ(-a) = e^(-a²/2) / (πa) · ∫ e^(-t²/2) / (1 + (t/a)²) dt, over t from 0 to ∞.
    """
    steps = torch.arange(_NUM_POINTS, dtype=distance.dtype, device=distance.device)
    points = (steps + 0.5) * _SPACING  # t, (points,)
    denominators = 1 + (points / distance[..., None]).square()  # (..., points)
    integral = ((-points.square() / 2).exp() / denominators).sum(-1) * _SPACING
    return (integral / math.pi).log() - distance.log() - distance.square() / 2
