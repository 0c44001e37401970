"""Langevin dynamics: the public optimizer that adds noise to the weights.

This file has its settings and its update rule. ``base.py`` draws the noise, and shows it to the
callbacks.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from lightning_cmi._base.arguments import real_setting
from lightning_cmi._optim.base import NoiseOptimizer, Update
from lightning_cmi._optim.levels import level_at, parse_level


class LangevinDynamics(NoiseOptimizer):
    r"""Gradient descent that adds Gaussian noise to the weights at every step.

    The callbacks need noise in every update, and need to know the draw. Return this optimizer from
    ``configure_optimizers`` in place of SGD. For momentum or Adam, use :class:`NoisyOptimizer`. One
    step is

    .. math:: W' = W - \eta \, (G + \lambda W) + \sigma \varepsilon

    Here :math:`W` are the weights, :math:`G` is the gradient of your loss after any clipping,
    and :math:`\varepsilon` is a standard normal draw of the same shape. The bounds grow
    with :math:`\eta / \sigma`, the learning rate over the noise's standard deviation. So more noise
    lowers them, but usually costs accuracy.

    Every trainable parameter gets noise at every step, also where its gradient is None. Frozen ones
    get none. All settings but ``seed`` can be given per parameter group. Under
    ``torch.distributed``, all ranks draw the same noise. See :doc:`/optimizers` for more.

    Args:
        params: Parameters, or parameter groups.
        lr: The step size η. LR schedulers change it as usual.
        beta: The inverse temperature β, which sets the noise to σ² = 2η/β. A higher β means less
            noise. It is a number, or a function of the step count, which starts at 0.
        noise_std: The noise's standard deviation σ itself, as a number or a function of the step
            count. Give exactly one of ``beta`` and ``noise_std``.
        weight_decay: The L2 coefficient λ.
        seed: Together with the starting weights, it fixes the noise. None takes one draw from
            torch's global generator, and so follows ``seed_everything``.

    Raises:
        ValueError: If both or neither of ``beta`` and ``noise_std`` are given, or if a setting is
            not a number in its range.
        UnsupportedSetupError: If the noise is zero, or a parameter is listed twice.

    Example:
        In a LightningModule, return ``LangevinDynamics(self.parameters(), lr=0.5, beta=1e4)``.
        Those settings mean a noise of 0.01, as one step without a gradient shows:

        >>> import torch
        >>> from lightning_cmi import LangevinDynamics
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
        defaults = {"lr": lr, "beta": beta, "noise_std": noise_std, "weight_decay": weight_decay}
        super().__init__(params, defaults, seed)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. If it has its own ``beta`` or ``noise_std``, it takes neither default."""
        has_own_level = any(param_group.get(name) is not None for name in self._levels)
        levels = param_group if has_own_level else self.defaults
        for name in self._levels:
            level = levels.get(name)
            param_group[name] = None if level is None else parse_level(name, level)
        for name in ("lr", "weight_decay"):
            param_group[name] = real_setting(name, param_group.get(name, self.defaults[name]))
        self._gain_and_std(param_group)  # raises now, not at the first step, for wrong settings
        super().add_param_group(param_group)

    def _gain_and_std(self, group: dict[str, Any]) -> tuple[float, float]:
        """A group's η/σ and σ at the current step."""
        has_beta = group["beta"] is not None
        has_std = group["noise_std"] is not None
        remedy = "Give exactly one, for example `beta=1e4`."
        if has_beta and has_std:
            raise ValueError(f"Both `beta` and `noise_std` are set. {remedy}")
        if not has_beta and not has_std:
            raise ValueError(f"Neither `beta` nor `noise_std` is set. {remedy}")
        lr = real_setting("lr", group["lr"])
        if has_std:
            std = level_at("noise_std", group["noise_std"], self._steps)
            return lr / std, std
        beta = level_at("beta", group["beta"], self._steps)
        gain = math.sqrt(lr * beta / 2)  # η/σ, in a form that is defined at η = 0 too
        return gain, math.sqrt(2 * lr / beta)

    def _apply(self, update: Update) -> None:
        """Decay the weights, step against the gradient, and add the noise."""
        group_of_each = (
            group for group in self.param_groups for param in group["params"] if param.requires_grad
        )
        per_param = zip(update.params, update.noise, update.noise_stds, group_of_each, strict=True)
        for param, noise, std, group in per_param:
            lr = float(group["lr"])
            if group["weight_decay"]:
                param.mul_(1 - lr * group["weight_decay"])
            if param.grad is not None:
                param.add_(param.grad, alpha=-lr)
            param.add_(noise, alpha=std)
