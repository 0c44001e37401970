"""Langevin dynamics."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lightning_cmi._base.arguments import real_setting
from lightning_cmi._optim.base import NoiseOptimizer, Update
from lightning_cmi._optim.levels import level_at, parse_level


class LangevinDynamics(NoiseOptimizer):
    """Gradient descent with Gaussian noise on the weights: ``W' = W - η (G + weight_decay W) + σ ε``.

    Every trainable parameter gets noise at every step, also where its gradient is None. Frozen ones get none.
    All settings but ``seed`` can be given per parameter group. Under ``torch.distributed`` all ranks draw the
    same noise.

    Args:
        params: Parameters, or parameter groups.
        lr: The step size η. LR schedulers change it as usual.
        beta: The inverse temperature β, so that σ² = 2η/β. A number, or a function of the step count from 0.
        noise_std: σ itself, likewise. Give exactly one of ``beta`` and ``noise_std``.
        weight_decay: The L2 coefficient.
        seed: Together with the starting weights, it fixes the noise. None takes one draw from torch's global
            generator, and so follows ``seed_everything``.

    Example:
        >>> import torch
        >>> weight = torch.zeros(100_000, requires_grad=True)
        >>> LangevinDynamics([weight], lr=0.5, beta=1e4, seed=0).step()
        >>> round(weight.std().item(), 3)
        0.01
    """

    _levels = ("beta", "noise_std")

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        *,
        beta: float | Callable[[int], float] | None = None,
        noise_std: float | Callable[[int], float] | None = None,
        weight_decay: float = 0.0,
        seed: int | None = None,
    ) -> None:
        if beta is not None and noise_std is not None:
            raise ValueError(
                "Both `beta` and `noise_std` are set, but each fixes the other. Give exactly one."
            )
        super().__init__(
            params,
            {"lr": lr, "beta": beta, "noise_std": noise_std, "weight_decay": weight_decay},
            seed,
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. Its own ``beta`` or ``noise_std`` replaces whichever of the two is the default."""
        own = any(param_group.get(name) is not None for name in self._levels)
        for name in self._levels:
            level = (param_group if own else self.defaults).get(name)
            param_group[name] = None if level is None else parse_level(name, level)
        for name in ("lr", "weight_decay"):
            param_group[name] = real_setting(name, param_group.get(name, self.defaults[name]))
        self._gain_and_std(param_group)
        super().add_param_group(param_group)

    def _gain_and_std(self, group: dict[str, Any]) -> tuple[float, float]:
        if (group["beta"] is None) == (group["noise_std"] is None):
            found = (
                "Neither `beta` nor `noise_std` is"
                if group["beta"] is None
                else "Both `beta` and `noise_std` are"
            )
            raise ValueError(f"{found} set. Give exactly one, for example `beta=1e4`.")
        lr = real_setting("lr", group["lr"])
        if group["beta"] is None:
            std = level_at("noise_std", group["noise_std"], self._steps)
            return lr / std, std
        beta = level_at("beta", group["beta"], self._steps)
        return math.sqrt(lr * beta / 2), math.sqrt(2 * lr / beta)

    def _apply(self, update: Update) -> None:
        groups = (group for group in self.param_groups for p in group["params"] if p.requires_grad)
        for p, noise, std, group in zip(
            update.params, update.noise, update.noise_stds, groups, strict=True
        ):
            lr = float(group["lr"])
            if group["weight_decay"]:
                p.mul_(1 - lr * group["weight_decay"])
            if p.grad is not None:
                p.add_(p.grad, alpha=-lr)
            p.add_(noise, alpha=std)
