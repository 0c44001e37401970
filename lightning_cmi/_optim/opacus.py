"""Opacus's optimizer, as an observer sees it. It adds noise of standard deviation zC to a sum of clipped examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.opacus import derives_from, opacus_class
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._optim.base import Update

_COVERED = (
    "DPOptimizer",
    "DPPerLayerOptimizer",
    "DistributedDPOptimizer",
    "SimpleDistributedPerLayerOptimizer",
)
VIRTUAL_BATCHES = (
    "Opacus's virtual batches (`BatchMemoryManager`, `signal_skip_step`) are not covered: Lightning counts each part "
    "as a step, and may end an epoch inside a batch. Pass the loader unsplit, or use `accumulate_grad_batches` with "
    "`poisson_sampling=False`."
)


@dataclass(frozen=True)
class PrivateUpdate(Update):
    """One update of DP-SGD. G is the sum of the clipped examples, over all processes.

    Attributes:
        examples: For each backward pass of this process, each parameter's ``grad_sample``, before clipping.
        clipped_sum: This process's part of G.
        max_norm: What each example is clipped to: one norm, or one for each parameter.
    """

    examples: list[list[Tensor]]
    clipped_sum: list[Tensor]
    max_norm: float | list[float]


class _Observed(partial):
    """Our own wrapper of ``add_noise``, which a second callback must not take for the user's."""


def is_private(optimizer: Any) -> bool:
    """Whether an optimizer comes from Opacus."""
    return derives_from(optimizer, "DPOptimizer")


def private_optimizer_problems(optimizer: Any, world_size: int) -> list[str]:
    """Why one of Opacus's optimizers cannot be followed."""
    found = []
    if derives_from(optimizer, "AdaClipDPOptimizer"):
        found.append(
            "Adaptive clipping sets the clipping norm and the noise from the data, which the bounds do not account "
            "for. Use `clipping='flat'`, with a scheduler if the norm should change."
        )
    elif derives_from(optimizer, "DPOptimizerFastGradientClipping"):
        found.append(
            "Ghost clipping keeps no per-example gradients. Use `grad_sample_mode='hooks'`."
        )
    elif opacus_class(optimizer) not in _COVERED or any(
        not isinstance(vars(optimizer).get(name), _Observed | None)
        for name in ("clip_and_accumulate", "add_noise")
    ):
        found.append(
            f"This {type(optimizer).__name__} may clip or add noise in a way of its own. "
            "Use the optimizer as `make_private` returns it."
        )
    if optimizer.secure_mode:
        found.append(
            "Opacus's secure mode is for runs whose outputs must stay private, which these logs are not, and its "
            "generator cannot be put back after a side pass. Measure a run with `secure_mode=False`."
        )
    if (own := getattr(optimizer, "world_size", 1)) != world_size:
        found.append(
            f"The Trainer has {world_size} processes, but Opacus's optimizer adds up the gradients of {own}. "
            "In `configure_optimizers`, pass `module=self.trainer.model` to `make_private`."
        )
    return found


class PrivateOptimizer:
    """Wraps the optimizer's ``add_noise``, which runs once per real update and before the sum is scaled."""

    def __init__(self, optimizer: Any, ranks: Ranks) -> None:
        self._optimizer, self._ranks, self._steps = optimizer, ranks, 0

    def register_observer(self, observer: Callable[[Update], None]) -> "PrivateOptimizer":
        """Call ``observer(update)`` once per real update, until ``remove``."""
        self._optimizer.add_noise = _Observed(self._add_noise, self._optimizer.add_noise, observer)
        return self

    def remove(self) -> None:
        """Leave the optimizer as it was."""
        vars(self._optimizer).pop("add_noise", None)

    def _add_noise(self, real: Callable[[], None], observer: Callable[[Update], None]) -> None:
        if self._optimizer._is_last_step_skipped:
            raise UnsupportedSetupError(VIRTUAL_BATCHES)
        real()
        with torch.no_grad():
            observer(self._update())
        self._steps += 1

    def _update(self) -> PrivateUpdate:
        optimizer, params = self._optimizer, self._optimizer.params
        passes = zip(
            *(p.grad_sample if isinstance(p.grad_sample, list) else [p.grad_sample] for p in params)
        )  # noqa: B905
        examples, std = [list(grads) for grads in passes], self._std()
        # No coordinate of the sum exceeds C times the number of examples. Above this level, rounding the noisy sum
        # changes ε by less than ε's own size in the worst case, and by about 1e-7 of it in usual ones.
        count, unit = (
            sum(len(grads[0]) for grads in examples),
            max(torch.finfo(p.dtype).eps for p in params),
        )
        if not std > unit * count * float(optimizer.max_grad_norm):
            raise UnsupportedSetupError(
                f"With `noise_multiplier={optimizer.noise_multiplier}` and `max_grad_norm={optimizer.max_grad_norm}` "
                "there is no noise, or rounding erases it, and without noise no bound is finite. Raise them."
            )
        clipped = [p.summed_grad.view_as(p) for p in params]
        noise = [
            (total - p.grad).div_(std).contiguous()
            for total, p in zip(clipped, params, strict=True)
        ]
        self._ranks.add_up(noise)  # only the first process draws any
        gains, stds = [1 / std] * len(params), [std] * len(params)
        return PrivateUpdate(
            self._steps, params, noise, gains, stds, examples, clipped, self._max_norm()
        )

    def _max_norm(self) -> float | list[float]:
        """The clipping norms as Python floats. Opacus keeps them as given, such as in an array or a tensor."""
        if hasattr(self._optimizer, "max_grad_norms"):
            return [float(limit) for limit in self._optimizer.max_grad_norms]
        return float(self._optimizer.max_grad_norm)

    def _std(self) -> float:
        """zC on the first process, which a scheduler may have changed there alone."""
        std = float(self._optimizer.noise_multiplier * self._optimizer.max_grad_norm)
        own = torch.tensor([std], dtype=torch.float64, device="cpu")
        return self._ranks.gather(own.view(torch.long).tolist())[0].view(torch.float64).tolist()[0]
