"""Shows the updates of Opacus's optimizer to an observer, as the package's own optimizers do.

DP-SGD clips each example's gradient to the norm C (``max_grad_norm``), and adds to their sum noise
of standard deviation zC, where z is the ``noise_multiplier``. The callbacks' pipeline wraps such an
optimizer in a ``PrivateOptimizer``, and gets a ``PrivateUpdate`` from it at each step.
"""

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

#: The optimizers that are known to clip and to add noise as described above.
_COVERED = (
    "DPOptimizer",
    "DPPerLayerOptimizer",
    "DistributedDPOptimizer",
    "SimpleDistributedPerLayerOptimizer",
)
#: The message that refuses a batch which Opacus has split into parts.
VIRTUAL_BATCHES = (
    "Opacus's virtual batches (`BatchMemoryManager`, `signal_skip_step`) are not covered: "
    "Lightning counts each part as a step, and may end an epoch inside a batch. Pass the loader "
    "unsplit, or use `accumulate_grad_batches` with `poisson_sampling=False`."
)


@dataclass(frozen=True)
class PrivateUpdate(Update):
    """One update of DP-SGD. Its gradient G is the sum of the clipped examples of all processes.

    Attributes:
        examples: For each backward pass of this process, each parameter's ``grad_sample`` before
            clipping: (examples of the pass, *the parameter's shape).
        clipped_sum: This process's part of G, in each parameter's shape.
        max_norm: What each example is clipped to: one norm, or one for each parameter.
    """

    examples: list[list[Tensor]]
    clipped_sum: list[Tensor]
    max_norm: float | list[float]


class _ObservedAddNoise(partial):
    """Our wrapper of ``add_noise``. Its type keeps a second callback from blaming the user."""


def is_private(optimizer: Any) -> bool:
    """Whether an optimizer comes from Opacus."""
    return derives_from(optimizer, "DPOptimizer")


def private_optimizer_problems(optimizer: Any, world_size: int) -> list[str]:
    """A message for each reason why one of Opacus's optimizers cannot be followed.

    ``world_size`` is the number of the Trainer's processes.
    """
    problems = []
    if derives_from(optimizer, "AdaClipDPOptimizer"):
        problems.append(
            "Adaptive clipping sets the clipping norm and the noise from the data, which the "
            "bounds do not account for. Use `clipping='flat'`, with a scheduler if the norm "
            "should change."
        )
    elif derives_from(optimizer, "DPOptimizerFastGradientClipping"):
        problems.append(
            "Ghost clipping keeps no per-example gradients. Use `grad_sample_mode='hooks'`."
        )
    elif opacus_class(optimizer) not in _COVERED or _has_replaced_methods(optimizer):
        problems.append(
            f"This {type(optimizer).__name__} may clip or add noise in a way of its own. "
            "Use the optimizer as `make_private` returns it."
        )
    if optimizer.secure_mode:
        problems.append(
            "Opacus's secure mode is for runs whose outputs must stay private, which these logs "
            "are not, and its generator cannot be put back after a side pass. Measure a run with "
            "`secure_mode=False`."
        )
    optimizer_processes = getattr(optimizer, "world_size", 1)
    if optimizer_processes != world_size:
        problems.append(
            f"The Trainer has {world_size} processes, but Opacus's optimizer adds up the gradients "
            f"of {optimizer_processes}. In `configure_optimizers`, pass "
            "`module=self.trainer.model` to `make_private`."
        )
    return problems


def _has_replaced_methods(optimizer: Any) -> bool:
    """Whether the user has set a clipping or a noise of their own on this very optimizer."""
    on_instance = [vars(optimizer).get(name) for name in ("clip_and_accumulate", "add_noise")]
    return not all(isinstance(method, _ObservedAddNoise | None) for method in on_instance)


class PrivateOptimizer:
    """Gives one of Opacus's optimizers the ``register_observer`` of the package's own.

    It wraps the optimizer's ``add_noise``, which runs once per real update, before the noisy sum is
    divided by the batch size.

    Args:
        optimizer: Opacus's optimizer.
        ranks: The processes of the run.
    """

    def __init__(self, optimizer: Any, ranks: Ranks) -> None:
        self._optimizer = optimizer
        self._ranks = ranks
        self._steps = 0

    def register_observer(self, observer: Callable[[Update], None]) -> "PrivateOptimizer":
        """Call ``observer(update)`` once per real update. Returns this object, for ``remove``."""
        original = self._optimizer.add_noise
        self._optimizer.add_noise = _ObservedAddNoise(self._add_noise, original, observer)
        return self

    def remove(self) -> None:
        """Stop observing, and leave the optimizer as it was."""
        vars(self._optimizer).pop("add_noise", None)

    def _add_noise(self, original: Callable[[], None], observer: Callable[[Update], None]) -> None:
        """Let Opacus add its noise, and then show the update."""
        if self._optimizer._is_last_step_skipped:
            raise UnsupportedSetupError(VIRTUAL_BATCHES)
        original()
        with torch.no_grad():
            observer(self._update())
        self._steps += 1

    def _update(self) -> PrivateUpdate:
        """The update, with its noise recovered from the sums before and after ``add_noise``."""
        params = self._optimizer.params
        examples = _grad_samples(params)
        std = self._noise_std()
        self._check_noise_survives_rounding(params, examples, std)
        clipped_sum = [param.summed_grad.view_as(param) for param in params]
        # An `Update` takes the noisy gradient to be G - zC ε.
        noise = [
            (total - param.grad).div_(std).contiguous()
            for total, param in zip(clipped_sum, params, strict=True)
        ]
        self._ranks.add_up(noise)  # only the first process draws any
        return PrivateUpdate(
            step=self._steps,
            params=params,
            noise=noise,
            gains=[1 / std] * len(params),
            noise_stds=[std] * len(params),
            examples=examples,
            clipped_sum=clipped_sum,
            max_norm=self._max_norm(),
        )

    def _check_noise_survives_rounding(
        self, params: list[Tensor], examples: list[list[Tensor]], std: float
    ) -> None:
        """Refuse noise that is too small to be recovered from the noisy sum.

        No coordinate of the sum exceeds C times the number of examples. If zC is above the rounding
        error of that, rounding changes ε by less than ε's own size in the worst case, and by about
        1e-7 of it in usual ones.
        """
        optimizer = self._optimizer
        num_examples = sum(len(grad_samples[0]) for grad_samples in examples)
        machine_epsilon = max(torch.finfo(param.dtype).eps for param in params)
        rounding_error = machine_epsilon * num_examples * float(optimizer.max_grad_norm)
        if not std > rounding_error:  # a NaN is refused too
            raise UnsupportedSetupError(
                f"With `noise_multiplier={optimizer.noise_multiplier}` and "
                f"`max_grad_norm={optimizer.max_grad_norm}` there is no noise, or rounding erases "
                "it, and without noise no bound is finite. Raise them."
            )

    def _max_norm(self) -> float | list[float]:
        """The clipping norms as Python floats. Opacus keeps them as given, such as in a tensor."""
        if hasattr(self._optimizer, "max_grad_norms"):
            return [float(limit) for limit in self._optimizer.max_grad_norms]
        return float(self._optimizer.max_grad_norm)

    def _noise_std(self) -> float:
        """The value of zC on the first process, where alone a scheduler may have changed it."""
        std = float(self._optimizer.noise_multiplier * self._optimizer.max_grad_norm)
        # The processes exchange integers, so the float travels as its bits.
        own_bits = torch.tensor([std], dtype=torch.float64, device="cpu").view(torch.long)
        all_bits = self._ranks.gather(own_bits.tolist())  # (processes, 1)
        (first_std,) = all_bits[0].view(torch.float64).tolist()
        return first_std


def _grad_samples(params: list[Any]) -> list[list[Tensor]]:
    """For each backward pass since the last update, each parameter's per-example gradients."""
    # Opacus makes `grad_sample` a list once there has been a second pass.
    by_param = [
        param.grad_sample if isinstance(param.grad_sample, list) else [param.grad_sample]
        for param in params
    ]
    return [list(one_pass) for one_pass in zip(*by_param, strict=False)]
