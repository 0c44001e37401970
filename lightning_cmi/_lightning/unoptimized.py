"""Parameters that require a gradient, but are in no optimizer.

They get no noise, so they must never move. The pipeline tells this module of every update, and a
report asks it whether one has.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_cmi._state.weights import ChangeLog, WeightWatch

_MAX_NAMES = 5  # of parameters, in the message


def optimized(optimizer: Any) -> list[Tensor]:
    """The parameters of all its groups."""
    return [param for group in optimizer.param_groups for param in group["params"]]


class Unoptimized:
    """Watches each of them, from its first sighting until it joins the optimizer or is frozen."""

    def __init__(self, module: torch.nn.Module, optimizer: Any) -> None:
        self._module = module
        self._optimizer = optimizer
        self._changes = ChangeLog()
        self._watch_from_now()

    def before_update(self, left_out: int) -> None:
        """Note how many trainable parameters the update leaves out, without waiting."""
        if left_out != self._count:
            self._changes.add(self._watch.changes())
            self._watch_from_now()

    def problem(self) -> str | None:
        """Wait for the device, and say if one has moved."""
        moved = {*self._changes.moved(), *self._watch.changes().moved()}
        if not moved:
            return None
        names = [f"`{name}`" for name, param in self._module.named_parameters() if param in moved]
        return (
            "These parameters move, but are not in the optimizer and get no noise: "
            f"{', '.join(names[:_MAX_NAMES])}. Add them to the optimizer."
        )

    def _watch_from_now(self) -> None:
        known = set(optimized(self._optimizer))
        outside = [p for p in self._module.parameters() if p.requires_grad and p not in known]
        self._watch = WeightWatch((), by_value=outside)
        self._count = len(outside)
