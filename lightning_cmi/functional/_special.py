"""Special functions for which torch has no kernel on MPS. Every other device takes torch's own."""

import math

import torch
from torch import Tensor

#: Below this, Φ(z) = (1 + erf(z/√2))/2 loses digits in float32, and the integral for the tail takes over.
_TAIL_START = -1.5
#: The midpoint rule for that integral. From ``_TAIL_START`` on, its error is below float32's rounding.
_STEP, _NUM_POINTS = 0.4, 16


def erfc(x: Tensor) -> Tensor:
    """1 - erf(x). MPS lacks it in older releases of torch."""
    return 1 - torch.erf(x) if x.is_mps else torch.erfc(x)


def log_ndtr(z: Tensor) -> Tensor:
    """ln Φ(z), where Φ is the standard normal distribution function. It stays finite where Φ underflows.

    For z < 0, Φ(z) = e^(-z²/2) / (π |z|) · ∫ e^(-t²/2) / (1 + (t/z)²) dt, over t from 0 to ∞.
    """
    if not z.is_mps:
        return torch.special.log_ndtr(z)
    distance = -z.clamp_max(_TAIL_START)
    points = (torch.arange(_NUM_POINTS, dtype=z.dtype, device=z.device) + 0.5) * _STEP
    heights = (-points.square() / 2).exp() / (
        1 + (points / distance[..., None]).square()
    )  # (*z.shape, points)
    tail = (heights.sum(-1) * _STEP / math.pi).log() - distance.log() - distance.square() / 2
    return torch.where(z < _TAIL_START, tail, torch.special.ndtr(z.clamp_min(_TAIL_START)).log())
