"""Noise on the gradient, in front of any first-order optimizer."""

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

if TYPE_CHECKING:
    _Inner = Callable[..., Optimizer] | str
    _Settings = Any
else:
    _Inner = type[Optimizer]  # LightningCLI then takes a class's name, and saves it as one
    # LightningCLI rejects `init_args` that the signature does not name, and drops such `dict_kwargs` in silence.
    # So the signature names every setting of torch's optimizers.
    _CLASSES = [
        c for c in vars(torch.optim).values() if isinstance(c, type) and issubclass(c, Optimizer)
    ]
    _NAMES = {name for c in _CLASSES for name in inspect.signature(c).parameters} - {
        "params",
        "defaults",
    }
    _Settings = Unpack[TypedDict("Settings", dict.fromkeys(sorted(_NAMES), NotRequired[Any]))]


class NoisyOptimizer(NoiseOptimizer):
    """Hands another optimizer the noisy gradient ``G - s ε`` in place of G.

    Whatever that optimizer computes from the noisy gradient and the weights, such as momentum or Adam's moments,
    is post-processing, so the bounds hold with η/σ replaced by 1/s. After the step, ``grad`` holds G again.

    Args:
        params: Parameters, or parameter groups. A group may have its own ``gradient_noise``.
        optimizer: An optimizer class, such as ``torch.optim.AdamW``, or its dotted name. Or a function of the
            parameters that builds an optimizer, such as a ``functools.partial``.
        gradient_noise: The standard deviation s. A number, or a function of the step count from 0.
        seed: As for :class:`LangevinDynamics`.
        **kwargs: Passed to ``optimizer``. In YAML they go under ``init_args``.

    Example:
        >>> import torch
        >>> weight = torch.zeros(3, requires_grad=True)
        >>> NoisyOptimizer([weight], torch.optim.Adam, gradient_noise=0.01, lr=0.1, seed=0).step()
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
        self._inner = _build(optimizer, params, kwargs)
        super().__init__(
            self._inner.param_groups,
            {**self._inner.defaults, "gradient_noise": gradient_noise},
            seed,
        )
        self.state = self._inner.state  # Adagrad fills it when it is built
        self._share()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, with the settings of either optimizer."""
        level = param_group.get("gradient_noise", self.defaults["gradient_noise"])
        param_group.update(
            _checked(param_group), gradient_noise=parse_level("gradient_noise", level)
        )
        super().add_param_group(param_group)

    def _share(self) -> None:
        """One set of groups and one state serve both, so schedulers and checkpoints reach the inner optimizer."""
        self._inner.__setstate__({"param_groups": self.param_groups, "state": self.state})

    def _gain_and_std(self, group: dict[str, Any]) -> tuple[float, float]:
        std = level_at("gradient_noise", group["gradient_noise"], self._steps)
        return 1 / std, std

    def _apply(self, update: Update) -> None:
        params = [p for group in self.param_groups for p in group["params"]]
        grads = {p: p.grad for p in params}
        # A parameter frozen after its last backward pass may still hold a gradient, which has no noise.
        with gradients_replaced(params, [None] * len(params)):
            for p, noise, std in zip(update.params, update.noise, update.noise_stds, strict=True):
                noisy = p.new_empty_strided(p.shape, p.stride()).copy_(noise).mul_(-std)
                p.grad = noisy if grads[p] is None else noisy.add_(grads[p])
            self._inner.step()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_inner": self._inner}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._share()


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    """Torch's optimizers fail obscurely on the text ``1e-3``, and some accept NaN or, in a group, a negative number."""
    common = [name for name in ("lr", "weight_decay", "momentum", "eps") if name in settings]
    numbers = [name for name in common if isinstance(settings[name], str | int | float)]
    return settings | {name: real_setting(name, settings[name]) for name in numbers}


def _build(recipe: Any, params: Iterable[Any], settings: dict[str, Any]) -> Optimizer:
    make = pydoc.locate(recipe) if isinstance(recipe, str) else recipe
    if isinstance(recipe, str) and not isinstance(make, type):
        raise ValueError(
            f"`optimizer` is {recipe!r}, which names no class. Write it in full: `torch.optim.AdamW`."
        )
    if isinstance(make, functools.partial):
        settings = make.keywords | settings
    can_build = issubclass(make, Optimizer) if isinstance(make, type) else callable(make)
    if not can_build or not isinstance(inner := make(params, **_checked(settings)), Optimizer):  # type: ignore[operator]
        raise TypeError(
            f"`optimizer` is {recipe!r}. Pass the class itself, such as `torch.optim.AdamW`, its dotted name, or a "
            "`functools.partial` of it."
        )
    _check_class(type(inner))
    return inner


def _check_class(optimizer: type[Optimizer]) -> None:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise UnsupportedSetupError(
            f"{optimizer.__name__} evaluates the loss itself, so the data would reach the weights without noise. "
            "Use an optimizer that reads only the gradient, such as SGD or AdamW."
        )
    if issubclass(optimizer, SparseAdam):
        raise UnsupportedSetupError(
            "SparseAdam needs sparse gradients, but the noise is dense. Use Adam."
        )
