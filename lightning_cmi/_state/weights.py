"""Notices that parameters have moved outside the optimizer, where they get no noise.

This is the one way in which that is noticed: for the real training step, for side passes, and for
parameters that no optimizer holds.
"""

import math
from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

#: The most values of a frozen parameter that are watched. A moving average changes them all.
_SAMPLE_SIZE = 256


class WeightWatch:
    """Remembers some parameters as they are now.

    Torch counts the writes to a tensor, and reading that count is free. But a write through
    ``.data``, as moving averages make, is not counted. So some norms are kept too.

    Args:
        params: Those whose count is kept.
        by_value: Those whose norm is kept, which costs a pass over them.
        by_sample: Those of which the norm of a few values is kept, whatever their size.
    """

    def __init__(
        self,
        params: Sequence[Tensor],
        by_value: Sequence[Tensor] = (),
        by_sample: Sequence[Tensor] = (),
    ) -> None:
        self._params = params
        self._versions = [param._version for param in params]
        self._by_value = [param for param in by_value if param.is_floating_point()]
        self._by_sample = [param for param in by_sample if param.is_floating_point()]
        self._norms = self._current_norms()

    def written(self) -> list[Tensor]:
        """The parameters that torch has counted a write to. The host knows that."""
        now = (param._version for param in self._params)
        return [
            p for p, old, new in zip(self._params, self._versions, now, strict=True) if old != new
        ]

    def changes(self) -> "Changes":
        """Which of the parameters have another norm now. This does not wait."""
        # Not `!=`: a parameter that has diverged to NaN has not moved by itself.
        has_moved = (self._current_norms() - self._norms).abs() > 0
        return Changes([*self._by_value, *self._by_sample], has_moved)

    def _current_norms(self) -> Tensor:
        whole = [param.detach() for param in self._by_value]
        return _norms([*whole, *map(_sample, self._by_sample)])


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


def current_norms(params: Sequence[Tensor]) -> list[float]:
    """Each trained parameter's norm, and that of a few values of each frozen one. This waits."""
    floats = [param for param in params if param.is_floating_point()]
    return _norms([p.detach() if p.requires_grad else _sample(p) for p in floats]).tolist()


def _sample(param: Tensor) -> Tensor:
    """A view of some values from all over a parameter, or of all if it has few."""
    values = param.detach()
    if values.numel() <= _SAMPLE_SIZE or values.layout != torch.strided:
        return values
    if not values.is_contiguous():  # in the order of its memory, flattening it copies nothing
        values = values.permute(sorted(range(values.ndim), key=values.stride, reverse=True))
    step = math.ceil(values.numel() / _SAMPLE_SIZE)
    while math.gcd(step, values.numel()) > 1:  # such a step would keep to a few columns
        step += 1
    return values.flatten()[::step]


def _norms(values: list[Tensor]) -> Tensor:
    """(tensors,). In half precision a norm would not show a small change."""
    if not values:
        return torch.empty(0)
    is_half = any(value.dtype.itemsize < 4 for value in values)
    has_double = any(value.dtype == torch.float64 for value in values)
    dtype = (torch.float64 if has_double else torch.float32) if is_half else None
    return torch.stack(torch._foreach_norm(values, dtype=dtype))
