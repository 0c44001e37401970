"""Parameters that require a gradient, but are in no optimizer. They get no noise, so they must never move."""

from typing import Any

import torch
from torch import Tensor


def optimized(optimizer: Any) -> list[Tensor]:
    """The parameters of all its groups."""
    return [p for group in optimizer.param_groups for p in group["params"]]


class Unoptimized:
    """Keeps a copy of each, from when it is first seen until it joins the optimizer or is frozen."""

    def __init__(self, module: torch.nn.Module, optimizer: Any) -> None:
        self._module, self._optimizer = module, optimizer
        self._copies: dict[str, tuple[Tensor, Tensor]] = {}
        self._moved: dict[str, Tensor | bool] = {}
        self._refresh()

    def before_update(self, left_out: int) -> None:
        """The update leaves out this many trainable parameters. This does not wait for the device."""
        if left_out != len(self._copies):
            self._refresh()

    def problem(self) -> str | None:
        """Wait for the device, and say if one has moved."""
        if self._copies:
            self._refresh()
        if not (names := [f"`{name}`" for name, moved in self._moved.items() if moved]):
            return None
        return (
            f"These parameters move, but are not in the optimizer and get no noise: {', '.join(names[:5])}. "
            "Add them to the optimizer."
        )

    def _refresh(self) -> None:
        for name, (param, copy) in self._copies.items():
            self._moved[name] = ~torch.isclose(
                param.detach(), copy, 0, 0, True
            ).all() | self._moved.get(name, False)
        known, copies = set(optimized(self._optimizer)), self._copies
        outside = [
            (name, p)
            for name, p in self._module.named_parameters()
            if p.requires_grad and p not in known
        ]
        self._copies = {name: copies.get(name) or (p, p.detach().clone()) for name, p in outside}
