"""Checks the numbers that users hand to the closed forms, and converts them to float64.

Each error names the argument at fault.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import off_mps

Numbers = Tensor | float | Sequence[float]


def in_range(name: str, value: Numbers, *, most: float = math.inf, finite: bool = False) -> Tensor:
    """Return the argument ``name`` in float64, checked to lie between 0 and ``most``."""
    value = as_float64(name, value)
    require((value >= 0) & (value <= most), value, f"{name} must lie between 0 and {most}")
    if finite:
        require(value.isfinite(), value, f"{name} must be finite")
    return value


def whole_number(name: str, value: Numbers, *, least: int = 1) -> Tensor:
    """Return the argument ``name`` in float64, checked to be whole and at least ``least``."""
    value = as_float64(name, value)
    is_valid = (value >= least) & (value % 1 == 0)
    require(is_valid, value, f"{name} must be a whole number of at least {least}")
    return value


def as_float64(name: str, value: Numbers) -> Tensor:
    """Return the argument ``name`` as a float64 tensor. One on MPS, which has none, is moved."""
    try:
        return torch.as_tensor(off_mps(forward_strided(value)), dtype=torch.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must be a number, a list of numbers or a tensor; got {value!r:.60}."
        ) from error


def forward_strided(value: Any) -> Any:
    """Copy a NumPy view that runs backwards, such as ``x[::-1]``, which torch cannot read."""
    runs_backwards = any(stride < 0 for stride in getattr(value, "strides", ()))
    return value.copy() if runs_backwards else value


def require(is_valid: Tensor, value: Tensor, rule: str) -> None:
    """Raise a ValueError with the ``rule`` and the first entry of ``value`` that breaks it."""
    if not is_valid.all():
        raise ValueError(f"{rule}; got {value[~is_valid][0].item()}.")


def broadcast(**arguments: Tensor) -> list[Tensor]:
    """Return some arguments, in the order given, with one shape and on one device."""
    try:
        tensors = torch.broadcast_tensors(*arguments.values())
    except RuntimeError:
        shapes = ", ".join(f"{name} {tuple(value.shape)}" for name, value in arguments.items())
        raise ValueError(
            f"The shapes do not broadcast: {shapes}. Each axis, counted from the last, must have "
            "one length in all of them, or the length 1."
        ) from None
    # A Python number has been put on the CPU, whatever device the other arguments are on.
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
    return [tensor.to(device) for tensor in tensors]
