"""How far two passes may differ by rounding alone: what the arithmetic in use declares, and what is measured."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

_MARGIN = (
    30  # from the measured difference of a batch's gradient to what is allowed for any one example
)
_WIDEST = 0.25


@dataclass(frozen=True)
class Tolerance:
    """Relative errors that rounding can explain.

    ``smooth`` is for quantities that are continuous in the input. ``kinked`` is for gradients behind a ReLU or a
    maximum, where rounding can flip a unit. ``unit`` is the rounding error of a sum, and ``nudge`` a change of the
    weights that makes a pass round anew.
    """

    smooth: Any
    kinked: Any
    unit: Any
    nudge: float

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Tolerance":
        """For products whose factors are rounded to ``dtype``."""
        return _DECLARED[dtype]

    @property
    def is_fine(self) -> Any:
        """Whether a flipped unit is so rare that a single large error is evidence of a coupling."""
        return self.smooth < 1e-3

    @property
    def is_coarse(self) -> Any:
        """The opposite of ``is_fine``."""
        return self.smooth >= 1e-3

    @property
    def likely(self) -> Any:
        """For gradients behind kinks: ``smooth`` if flipped units are rare, and otherwise ``kinked``."""
        return self.kinked - (self.kinked - self.smooth) * self.is_fine

    def widened(self, measured: Tensor) -> "Tolerance":
        """For a network in which rounding moves the last layer's gradient by this share."""
        factor = (measured.nan_to_num(0) * (_MARGIN / self.smooth)).clamp(1, _WIDEST / self.smooth)
        # The share of flipped units grows with the error, and their effect with its root.
        kinked = (self.kinked * factor.sqrt()).clamp_max(2 * _WIDEST)
        return replace(
            self, smooth=self.smooth * factor, kinked=kinked, unit=self.unit * factor.sqrt()
        )


_DECLARED = {
    torch.float64: Tolerance(1e-8, 1e-8, 2e-16, 2**-50),
    torch.float32: Tolerance(3e-4, 3e-2, 1e-7, 2**-21),
    torch.float16: Tolerance(1e-2, 0.2, 1e-5, 2**-16),  # TF32 keeps the same ten bits
    torch.bfloat16: Tolerance(5e-2, 0.3, 1e-4, 2**-13),
}


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Of the types that have a tolerance, the one that rounds most coarsely."""
    known = [dtype for dtype in dtypes if dtype in _DECLARED]
    return max(known, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float64)


def product_dtype(dtype: torch.dtype, module: nn.Module, device: torch.device) -> torch.dtype:
    """What a module that computes in ``dtype`` rounds its products to. Torch's flags may allow float32 fewer bits."""
    if dtype != torch.float32:
        return dtype
    backends, kinds = torch.backends, {"conv": nn.modules.conv._ConvNd, "rnn": nn.RNNBase}
    used = [
        name
        for name, kind in kinds.items()
        if any(isinstance(layer, kind) for layer in module.modules())
    ]
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        is_reduced = backends.cuda.matmul.allow_tf32 or (used and backends.cudnn.allow_tf32)
        return torch.float16 if device.type == "cuda" and is_reduced else dtype
    owners = {
        "cuda": (backends.cuda, backends.cudnn),
        "cpu": (backends.mkldnn, backends.mkldnn),
    }.get(device.type)
    flags = [owners[0].matmul, *(getattr(owners[1], name) for name in used)] if owners else []
    allowed = {flag.fp32_precision for flag in flags}
    return torch.bfloat16 if "bf16" in allowed else torch.float16 if "tf32" in allowed else dtype
