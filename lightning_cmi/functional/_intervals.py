"""A 95% interval for the mean of skewed values that are not negative."""

import math

import torch
from torch import Tensor


def mean_interval(values: Tensor, ceiling: float = math.inf) -> Tensor:
    """Return (low, high) within [0, ceiling]."""
    mean, error = values.mean(), values.std() / math.sqrt(len(values))
    return torch.stack([mean - 1.96 * error, mean + 1.96 * error]).clamp(0, ceiling)
