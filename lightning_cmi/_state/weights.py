"""Notices that parameters have moved outside the optimizer, where they get no noise.

This is the one way in which that is noticed: for the real training step, for side passes, and for
parameters that no optimizer holds.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor


class WeightWatch:
    """Remembers some parameters as they are now.

    Torch counts the writes to a tensor, and reading that count is free. But a write through
    ``.data``, as moving averages make, is not counted. So the norms of the ``by_value`` parameters
    are kept too, which costs a pass over them.
    """

    def __init__(self, params: Sequence[Tensor], by_value: Sequence[Tensor] = ()) -> None:
        self._params = params
        self._versions = [param._version for param in params]
        self._by_value = [param for param in by_value if param.is_floating_point()]
        self._norms = _norms(self._by_value)

    def written(self) -> list[Tensor]:
        """The parameters that torch has counted a write to. The host knows that."""
        now = (param._version for param in self._params)
        return [
            p for p, old, new in zip(self._params, self._versions, now, strict=True) if old != new
        ]

    def changes(self) -> "Changes":
        """Which of the ``by_value`` parameters have another norm now. This does not wait."""
        # Not `!=`: a parameter that has diverged to NaN has not moved by itself.
        return Changes(self._by_value, (_norms(self._by_value) - self._norms).abs() > 0)


class Changes:
    """Some parameters, and on the device a flag for each that says whether it has moved."""

    def __init__(self, params: Sequence[Tensor], flags: Tensor) -> None:
        self.params = params
        self.flags = flags

    def moved(self) -> list[Tensor]:
        """Wait for the device, and return those that have moved."""
        return list(compress(self.params, self.flags.tolist())) if self.params else []


class ChangeLog:
    """Adds up changes over a whole fit, without waiting and in constant memory."""

    def __init__(self) -> None:
        self._by_params: dict[tuple[int, ...], Changes] = {}

    def add(self, changes: Changes) -> None:
        """Keep these flags, joined with earlier ones for the same parameters."""
        if not changes.params:
            return
        key = tuple(map(id, changes.params))
        if earlier := self._by_params.get(key):
            changes = Changes(changes.params, changes.flags | earlier.flags)
        self._by_params[key] = changes

    def moved(self) -> list[Tensor]:
        """Wait for the device, and return every parameter that has moved."""
        return [param for changes in self._by_params.values() for param in changes.moved()]


def _norms(params: Sequence[Tensor]) -> Tensor:
    """(parameters,). In half precision a norm would not show a small change."""
    if not params:
        return torch.empty(0)
    values = [param.detach() for param in params]
    is_half = any(value.dtype.itemsize < 4 for value in values)
    has_double = any(value.dtype == torch.float64 for value in values)
    dtype = (torch.float64 if has_double else torch.float32) if is_half else None
    return torch.stack(torch._foreach_norm(values, dtype=dtype))
