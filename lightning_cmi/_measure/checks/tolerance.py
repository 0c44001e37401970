"""How far two passes may differ by rounding alone. Every check takes its limits from here."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

#: One example may differ by this many times what rounding was measured to do to a whole batch.
_MARGIN = 30
#: No measurement widens ``rtol`` beyond this, or ``relu_rtol`` beyond twice this.
_WIDEST = 0.25
#: Below this ``rtol``, rounding flips a ReLU so rarely that one large error is evidence.
_PRECISE = 1e-3
#: A sum may be off by this many roundings of its largest part.
_ROUNDINGS = 100


@dataclass(frozen=True)
class Tolerance:
    """Relative errors that rounding can explain.

    The first three are floats, or tensors of shape () while a measurement has not been read.

    Attributes:
        rtol: For what is continuous in the input, such as the last layer's gradient.
        relu_rtol: For gradients behind a ReLU or a maximum, where rounding can flip a unit.
        eps: The error of one rounding in a sum. Sums are kept wider than their products.
        perturbation: A change of the weights that is just enough to make a pass round anew.
    """

    rtol: Any
    relu_rtol: Any
    eps: Any
    perturbation: float

    @property
    def is_precise(self) -> Any:
        """Whether a flipped unit is so rare that a single large error shows a coupling."""
        return self.rtol < _PRECISE

    @property
    def typical_rtol(self) -> Any:
        """For gradients behind ReLUs: ``rtol`` if flipped units are rare, else ``relu_rtol``."""
        if isinstance(self.rtol, Tensor):
            return torch.where(self.is_precise, self.rtol, self.relu_rtol)
        return self.rtol if self.is_precise else self.relu_rtol

    def widened(self, measured: Tensor) -> "Tolerance":
        """For a network in which rounding moves the last layer's gradient by this share."""
        factor = (measured * (_MARGIN / self.rtol)).clamp(1, _WIDEST / self.rtol)
        # The share of flipped units grows with the error, and their effect with its root.
        relu_rtol = (self.relu_rtol * factor.sqrt()).clamp_max(2 * _WIDEST)
        eps = self.eps * factor.sqrt()
        return replace(self, rtol=self.rtol * factor, relu_rtol=relu_rtol, eps=eps)


#: By the type that the factors of products are rounded to. TF32 keeps the ten bits of float16.
_BY_DTYPE = {
    torch.float64: Tolerance(rtol=1e-8, relu_rtol=1e-8, eps=2e-16, perturbation=2**-50),
    torch.float32: Tolerance(rtol=3e-4, relu_rtol=3e-2, eps=1e-7, perturbation=2**-21),
    torch.float16: Tolerance(rtol=1e-2, relu_rtol=0.2, eps=1e-5, perturbation=2**-16),
    torch.bfloat16: Tolerance(rtol=5e-2, relu_rtol=0.3, eps=1e-4, perturbation=2**-13),
}


class Rounding:
    """What one fit has learnt about rounding: the types, a measurement, and the gradients' scale.

    Args:
        dtype: The type that the module is known to compute in.
        module: Its layers say which of torch's flags for TF32 apply.
        device: Where it trains.

    Attributes:
        tolerance: The relative errors that are allowed at present.
    """

    def __init__(self, dtype: torch.dtype, module: nn.Module, device: torch.device) -> None:
        self._dtype = dtype
        self._module = module
        self._device = device
        self._declared = _BY_DTYPE[product_dtype(dtype, module, device)]
        self.tolerance = self._declared
        self._measured = torch.zeros((), dtype=torch.float32, device=device)
        self._largest_norm = torch.zeros((), dtype=torch.float32, device=device)

    @property
    def is_mixed(self) -> bool:
        """Whether some of the training step runs in half precision."""
        return self._dtype.itemsize < 4

    def note_dtype(self, dtype: torch.dtype) -> None:
        """A part of the training step computes in this type, as a frozen bfloat16 base does."""
        self._dtype = narrowest([self._dtype, dtype])
        declared = _BY_DTYPE[product_dtype(self._dtype, self._module, self._device)]
        if declared.rtol > self._declared.rtol:
            self.tolerance = self._declared = declared

    def note_difference(self, difference: Tensor, gradient_norm: Tensor, weight: float) -> None:
        """Allow from now on for the ``difference`` that rounding alone has made to a gradient."""
        unexplained = (difference - self.floor(weight)).clamp_min(0)
        share = (unexplained / gradient_norm).nan_to_num(0, 0).float()
        self._measured = torch.fmax(self._measured / 2, share)  # an old measurement fades
        self.tolerance = self._declared.widened(self._measured)

    def read_measurement(self) -> None:
        """Wait for the device, and keep the tolerance as plain numbers, which cost less to use."""
        self.tolerance = Tolerance(*map(float, vars(self.tolerance).values()))

    def note_gradients(self, norms: Tensor, weight: float) -> None:
        """Some examples, each with this ``weight`` in its step, had gradients of these norms."""
        largest = norms.amax().nan_to_num(0, 0) / weight
        self._largest_norm = torch.fmax(self._largest_norm, largest)

    def error_of(self, size: Tensor) -> Tensor:
        """The absolute error that rounding may leave in a sum whose parts have this size."""
        return size * (_ROUNDINGS * self.tolerance.eps)

    def largest_gradient(self, weight: float) -> Tensor:
        """The largest norm that a checked example's gradient has had, at this ``weight``."""
        return self._largest_norm * weight

    def floor(self, weight: float) -> Tensor:
        """The absolute error that the gradient of any example with this ``weight`` may have.

        A well-fitted example's gradient is the difference of nearly equal numbers. So it is mostly
        rounding error, on the scale of the largest gradient that an example has had.
        """
        return self.error_of(self.largest_gradient(weight))


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of the types that have a tolerance, the one that rounds most coarsely."""
    known = [dtype for dtype in dtypes if dtype in _BY_DTYPE]
    return max(known, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def product_dtype(dtype: torch.dtype, module: nn.Module, device: torch.device) -> torch.dtype:
    """What a module that computes in ``dtype`` rounds its products to.

    Torch's flags may allow float32 fewer bits. TF32 is returned as float16.
    """
    if dtype != torch.float32:
        return dtype
    backends = torch.backends
    kinds = {"conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
    layers = list(module.modules())
    used = [name for name, kind in kinds.items() if any(isinstance(x, kind) for x in layers)]
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        allows_tf32 = backends.cuda.matmul.allow_tf32 or (used and backends.cudnn.allow_tf32)
        return torch.float16 if device.type == "cuda" and allows_tf32 else dtype
    if device.type == "cuda":
        flags = [backends.cuda.matmul, *(getattr(backends.cudnn, name) for name in used)]
    elif device.type == "cpu":
        flags = [getattr(backends.mkldnn, name) for name in ("matmul", *used)]
    else:
        flags = []
    allowed = {flag.fp32_precision for flag in flags}
    if "bf16" in allowed:
        return torch.bfloat16
    return torch.float16 if "tf32" in allowed else dtype
