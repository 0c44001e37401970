"""The outcomes of checks, which can wait on the device."""

from typing import NoReturn

import torch
from torch import Tensor, nn

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.tensors import wide_dtype
from lightning_cmi._measure.checks.tolerance import Tolerance, narrowest, product_dtype
from lightning_cmi._measure.checks.verdict import Flag

COUPLED = "an example's gradient depends on the rest of its batch"
_SET_IN_LATE = (
    "The training step has turned out not to be a sum or mean over examples, and earlier steps were measured as if it "
    "were. For a bound, start again "
)
NOT_SEPARABLE = f"{_SET_IN_LATE}with `engine='replay'` in every callback."
NOT_SEPARABLE_HIDDEN = (
    f"{_SET_IN_LATE}with `engine='replay'` and `hide_batches=False` in every callback."
)
NOT_REPEATABLE = (
    "Running `training_step` again on the same examples, with the same module state and random state, gives another "
    "loss or gradient than training used. So it reads state that lives outside the LightningModule. Keep that state, "
    "and any random generator, in attributes of the module."
)
GRADIENT_EDITED = (
    "The gradient is changed between the backward pass and the update in a way that cannot be repeated for a twin. "
    "Make the change in the module's `on_before_optimizer_step`, and let it depend on the gradient alone."
)
NOT_ZEROED = "The gradients are not zeroed between updates. Let `optimizer_zero_grad` call `optimizer.zero_grad()`."
NOT_PER_EXAMPLE = (
    "An example's `grad_sample` is not the same in a small batch as it was in training, so Opacus does not clip each "
    "example's own gradient. Usual causes: a class-weighted mean, `ignore_index`, a mean over tokens, unmasked "
    "padding, a loss that compares examples, a wrong `loss_reduction`, a hook that edits `grad_sample`, or random "
    "draws other than dropout, `rand` and `randn`. Use a plain sum or mean of per-example losses, and augment in the "
    "dataset."
)
#: In the order in which they are reported. The first ones can be the cause of the later ones.
_PROBLEMS = (
    NOT_ZEROED,
    NOT_REPEATABLE,
    GRADIENT_EDITED,
    NOT_SEPARABLE,
    NOT_SEPARABLE_HIDDEN,
    NOT_PER_EXAMPLE,
)


class Checks:
    """Answers at once where that costs no wait, and otherwise keeps the answer on the device until ``problem``.

    ``dtype`` is the type that ``module`` is known to compute in.
    """

    def __init__(self, dtype: torch.dtype, module: nn.Module, device: torch.device) -> None:
        self._dtype, self._module, self._device = dtype, module, device
        self.tolerance = self._declared = Tolerance.of(product_dtype(dtype, module, device))
        self._measured = self._largest = torch.zeros((), dtype=wide_dtype(device), device=device)
        #: Set on the first few steps, for which waiting for the device is worth it.
        self.may_wait = True
        self.failures = torch.zeros(len(_PROBLEMS), device=device)
        self._on_host = device.type == "cpu"

    @property
    def are_immediate(self) -> bool:
        """Whether ``read`` may be called."""
        return self.may_wait or self._on_host

    @property
    def is_mixed(self) -> bool:
        """Whether some of the training step runs in half precision."""
        return self._dtype.itemsize < 4

    def note_dtype(self, dtype: torch.dtype) -> None:
        """A part of the training step computes in this type, as a frozen bfloat16 base does."""
        self._dtype = narrowest([self._dtype, dtype])
        declared = Tolerance.of(product_dtype(self._dtype, self._module, self._device))
        if declared.smooth > self._declared.smooth:
            self.tolerance = self._declared = declared

    def note_rounding(self, difference: Tensor, size: Tensor) -> None:
        """Allow from now on for the ``difference`` that rounding made to a gradient of this ``size``."""
        # A well-fitted batch has a gradient that is mostly rounding error. The checks have a floor for that.
        self._largest = torch.fmax(self._largest, size.nan_to_num(0, 0))
        self._measured = torch.fmax(
            self._measured / 2, (difference / torch.fmax(size, self._largest / 10)).nan_to_num(0, 0)
        )
        self.tolerance = self._declared.widened(self._measured)
        if self.are_immediate:  # plain numbers cost less
            self.tolerance = Tolerance(
                *(
                    self.read(x) if isinstance(x, Tensor) else x
                    for x in vars(self.tolerance).values()
                )
            )

    def read(self, value: Tensor) -> float:
        """A tensor's value. Past the first steps this goes through NumPy, which cannot touch an accelerator."""
        return float(value) if self.may_wait else float(value.numpy())

    def read_all(self, values: Tensor) -> list[float]:
        """The same for a tensor of shape (n,)."""
        return values.tolist() if self.may_wait else values.float().numpy().tolist()

    def is_set(self, flag: Flag) -> bool:
        """A flag's value."""
        return flag if isinstance(flag, bool) else bool(self.read(flag))

    def fails(self, failed: Flag, problem: str) -> bool:
        """True if the check is known to have failed. NaN compares as no failure, and shows as divergence."""
        if isinstance(failed, bool):
            return failed
        if self.are_immediate:
            return self.is_set(failed)
        self.failures[_PROBLEMS.index(problem)] += failed
        return False

    def refuse_if(self, failed: Flag, problem: str) -> None:
        """Raise now, or before the next report."""
        if self.fails(failed, problem):
            raise UnsupportedSetupError(problem)

    def stop(self, problem: str) -> NoReturn:
        """Raise, and remember that the sums so far cannot be trusted."""
        self.failures[_PROBLEMS.index(problem)] += 1
        raise UnsupportedSetupError(problem)

    def problem(self) -> str | None:
        """Wait for the device, and return the first check that failed there."""
        return next(
            (text for text, count in zip(_PROBLEMS, self.failures.tolist(), strict=True) if count),
            None,
        )
