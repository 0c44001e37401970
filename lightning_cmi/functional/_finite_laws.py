"""Probabilities and information of finite laws, for ``exact_information``. All are float64."""

import torch
from torch import Tensor

#: Probabilities are raised to this floor, so that a zero has a finite logarithm. For any other
#: probability the change is far below rounding.
_MIN_PROBABILITY = 1e-300
#: A joint law is read so many columns at a time, since a divergence makes several copies of it.
_COLUMNS_AT_ONCE = 2**14


def independent_draws(law: Tensor, n: int) -> Tensor:
    """Return the flat joint law, (outcomesⁿ,), of n independent draws from ``law``, (outcomes,)."""
    joint = law.new_ones(1)
    for _ in range(n):
        joint = joint.outer(law).flatten()
    return joint


def kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    """Return KL(p ‖ q) over the last axis of ``p``, against ``q``, which broadcasts.

    It is summed as Σ p ln(p/q) - p + q, which keeps its digits when p is close to q.
    """
    p = p.clamp(min=_MIN_PROBABILITY)
    q = q.clamp(min=_MIN_PROBABILITY)
    difference = p - q
    is_close = difference.abs() < q / 2  # where log1p is the more accurate
    log_ratio = torch.where(is_close, (difference / q).log1p_(), (p / q).log_())
    return (p * log_ratio - difference).sum(-1).clamp(min=0)


def mutual_information(joint: Tensor) -> Tensor:
    """Return the information between the two axes of a ``joint`` law, in nats."""
    row_law = joint.sum(1)
    information = joint.new_zeros(())
    for columns in joint.split(_COLUMNS_AT_ONCE, dim=1):
        if_independent = row_law.outer(columns.sum(0))
        information += kl_divergence(columns, if_independent).sum()
    return information
