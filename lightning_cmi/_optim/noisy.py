"""The public optimizer that adds noise to the gradient, in front of any first-order optimizer.

This file builds that inner optimizer and steps it. ``base.py`` draws the noise, and shows it to the
callbacks.
"""

import functools
import inspect
import pydoc
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer, SparseAdam
from typing_extensions import NotRequired, TypedDict, Unpack

from lightning_cmi._base.arguments import real_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.gradients import gradients_replaced
from lightning_cmi._optim.base import NoiseOptimizer, Update
from lightning_cmi._optim.levels import level_at, parse_level

#: The settings that most optimizers have, and that are numbers which must not be negative.
_COMMON_SETTINGS = ("lr", "weight_decay", "momentum", "eps")


def _torch_setting_names() -> list[str]:
    """The name of every setting that one of torch's optimizers has."""
    names: set[str] = set()
    for candidate in vars(torch.optim).values():
        if isinstance(candidate, type) and issubclass(candidate, Optimizer):
            names.update(inspect.signature(candidate).parameters)
    return sorted(names - {"params", "defaults"})


# LightningCLI reads the annotations at run time, and needs other ones than a type checker does.
if TYPE_CHECKING:
    _Inner = Callable[..., Optimizer] | str
    _Settings = Any
else:
    # With this annotation, LightningCLI takes the name of a class, and saves it as a name.
    _Inner = type[Optimizer]
    # LightningCLI rejects `init_args` that the signature does not name, and silently drops such
    # `dict_kwargs`. So the signature names every setting of torch's optimizers.
    _Settings = Unpack[
        TypedDict("Settings", dict.fromkeys(_torch_setting_names(), NotRequired[Any]))
    ]


class NoisyOptimizer(NoiseOptimizer):
    r"""Wraps another optimizer, such as Adam, and adds Gaussian noise to the gradient that it gets.

    The callbacks need noise in every update, and need to know the draw. Return this optimizer from
    ``configure_optimizers`` to keep your momentum or Adam. In place of the gradient :math:`G`, the
    wrapped optimizer gets

    .. math:: G - s \, \varepsilon

    Here :math:`\varepsilon` is a standard normal draw of the same shape, and :math:`s` is
    ``gradient_noise``. The wrapped optimizer sees the data only through this noisy gradient, so its
    momentum or moments reveal nothing more. The bounds are therefore those
    of :class:`LangevinDynamics`, with :math:`1 / s` in place of :math:`\eta / \sigma`. After the
    step, each parameter's ``grad`` holds :math:`G` again. See :doc:`/optimizers` for more.

    Args:
        params: Parameters, or parameter groups. A group may have its own ``gradient_noise``.
        optimizer: An optimizer class, such as ``torch.optim.AdamW``, or its dotted name. It may
            also be a function that builds an optimizer from the parameters, such as a
            ``functools.partial``.
        gradient_noise: The noise's standard deviation s. It is a number, or a function of the step
            count, which starts at 0.
        seed: Together with the starting weights, it fixes the noise. None takes one draw from
            torch's global generator, and so follows ``seed_everything``.
        **kwargs (typing.Any): The settings of ``optimizer``, such as ``lr``. In YAML they go under
            ``init_args``.

    Raises:
        TypeError: If ``optimizer`` does not build an optimizer.
        ValueError: If ``optimizer`` names no class, or a setting is not a number in its range.
        UnsupportedSetupError: If the noise is zero, a parameter is listed twice, or ``optimizer``
            needs sparse gradients or evaluates the loss itself, as L-BFGS does.

    Example:
        In a LightningModule, pass ``self.parameters()`` and return the optimizer. Here the gradient
        is pure noise, and Adam's first step moves each weight by ``lr``:

        >>> import torch
        >>> from lightning_cmi import NoisyOptimizer
        >>> weight = torch.zeros(3, requires_grad=True)
        >>> optimizer = NoisyOptimizer(
        ...     [weight], torch.optim.Adam, gradient_noise=0.01, lr=0.1, seed=0
        ... )
        >>> optimizer.step()
        >>> weight.detach().abs().round(decimals=3)
        tensor([0.1000, 0.1000, 0.1000])
    """

    _levels = ("gradient_noise",)

    def __init__(
        self,
        params: Iterable[Any],
        optimizer: _Inner,
        *,
        gradient_noise: float | Callable[[int], float],
        seed: int | None = None,
        **kwargs: _Settings,
    ) -> None:
        self._inner = _build_inner(optimizer, params, kwargs)
        defaults = {**self._inner.defaults, "gradient_noise": gradient_noise}
        super().__init__(self._inner.param_groups, defaults, seed)
        self.state = self._inner.state  # Adagrad fills its state when it is built
        self._share_with_inner()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, which may have settings of this optimizer and of the one that it wraps."""
        level = param_group.get("gradient_noise", self.defaults["gradient_noise"])
        param_group.update(
            _checked_settings(param_group), gradient_noise=parse_level("gradient_noise", level)
        )
        super().add_param_group(param_group)

    def _share_with_inner(self) -> None:
        """Give the inner optimizer our groups and state, so schedulers and checkpoints reach it."""
        self._inner.__setstate__({"param_groups": self.param_groups, "state": self.state})

    def _gain_and_std(self, group: dict[str, Any]) -> tuple[float, float]:
        """A group's 1/s and s at the current step."""
        std = level_at("gradient_noise", group["gradient_noise"], self._steps)
        return 1 / std, std

    def _apply(self, update: Update) -> None:
        """Step the inner optimizer on the noisy gradients, and put the real ones back."""
        params = [param for group in self.param_groups for param in group["params"]]
        grads = {param: param.grad for param in params}
        # All gradients are cleared first. A parameter that was frozen after its last backward pass
        # may still hold one, which would reach the weights without noise.
        with gradients_replaced(params, [None] * len(params)):
            per_param = zip(update.params, update.noise, update.noise_stds, strict=True)
            for param, noise, std in per_param:
                # Like a real gradient, the noisy one has its parameter's memory layout.
                noisy = param.new_empty_strided(param.shape, param.stride())
                noisy.copy_(noise).mul_(-std)
                if grads[param] is not None:
                    noisy.add_(grads[param])
                param.grad = noisy
            self._inner.step()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inner": self._inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share_with_inner()


def _checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """A copy of an optimizer's settings, with the common ones checked and made floats.

    Torch's optimizers fail obscurely on the text ``1e-3``. Some accept NaN, or, in a group, a
    negative number.
    """
    checked = dict(settings)
    for name in _COMMON_SETTINGS:
        if isinstance(settings.get(name), str | int | float):
            checked[name] = real_setting(name, settings[name])
    return checked


def _build_inner(given: Any, params: Iterable[Any], settings: dict[str, Any]) -> Optimizer:
    """Build the optimizer that the user has ``given`` as a class, a dotted name or a function."""
    make: Any = given
    if isinstance(given, str):
        make = pydoc.locate(given)
        if not isinstance(make, type):
            raise ValueError(
                f"`optimizer` is {given!r}, which names no class. "
                "Write it in full: `torch.optim.AdamW`."
            )
    if isinstance(given, functools.partial):
        settings = given.keywords | settings  # so that its own settings are checked too
    can_build = issubclass(make, Optimizer) if isinstance(make, type) else callable(make)
    inner = make(params, **_checked_settings(settings)) if can_build else None
    if not isinstance(inner, Optimizer):
        raise TypeError(
            f"`optimizer` is {given!r}. Pass the class itself, such as `torch.optim.AdamW`, its "
            "dotted name, or a `functools.partial` of it."
        )
    _check_supported(type(inner))
    return inner


def _check_supported(optimizer: type[Optimizer]) -> None:
    """Refuse an optimizer that cannot work from a dense noisy gradient alone."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    needs_closure = closure is not None and closure.default is inspect.Parameter.empty
    if needs_closure:
        raise UnsupportedSetupError(
            f"{optimizer.__name__} evaluates the loss itself, so the data would reach the weights "
            "without noise. Use an optimizer that reads only the gradient, such as SGD or AdamW."
        )
    if issubclass(optimizer, SparseAdam):
        raise UnsupportedSetupError(
            "SparseAdam needs sparse gradients, but the noise is dense. Use Adam."
        )
