"""Inverts a rising function for a whole tensor at once, as the bounds through kl need."""

from collections.abc import Callable

import torch
from torch import Tensor

#: Enough to narrow an interval of length 1 to below the precision of float64.
_NUM_BISECTIONS = 60


def bisect(rising: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    """Bisect, element by element, to where a rising function passes 0, or else to ``high``."""
    for _ in range(_NUM_BISECTIONS):
        middle = (low + high) / 2
        is_above = rising(middle) > 0
        low = torch.where(is_above, low, middle)
        high = torch.where(is_above, middle, high)
    return high
