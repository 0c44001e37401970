"""How examples make up the gradient G: as a sum or a mean, which may then be clipped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm
from lightning_cmi._per_example.graph import Graph


class Candidate(NamedTuple):
    """An example's contribution to a micro-batch's gradient, and what it adds to the divisor of the loss."""

    gradient: Tensor | float
    adds: Tensor | float


NOTHING = Candidate(0.0, 0.0)


@dataclass(frozen=True)
class Counts:
    """The divisor of one pass's loss, and what each example adds to it."""

    each: float
    divisor: float

    def of(self, rows: Tensor | slice) -> Tensor | float:
        """What some rows add."""
        return self.each

    def difference(self, out: Candidate, into: Candidate, own: Tensor) -> Tensor:
        """The pass's data gradient ``own``, less the same with one candidate taken out and another put in.

        The gradients may be tensors, or coefficients of a basis.
        """
        change, lost = out.gradient - into.gradient, out.adds - into.adds
        if lost == 0:
            return torch.as_tensor(change)
        return own if lost == self.divisor else (self.divisor * change - lost * own) / (self.divisor - lost)


class Weighting:
    """A sum over the examples."""

    def counts(self, graph: Graph | None, size: int) -> Counts:
        """Those of a pass over ``size`` examples."""
        return Counts(0.0, 1.0)

    def total_weight(self, micro_batches: int, examples: int) -> int:
        """What the weights of all examples of a step add up to, if each micro-batch has the weight 1."""
        return examples


class Mean(Weighting):
    """A mean over the examples."""

    def counts(self, graph: Graph | None, size: int) -> Counts:
        return Counts(1.0, float(size))

    def total_weight(self, micro_batches: int, examples: int) -> int:
        return micro_batches


@dataclass(frozen=True)
class Clipping:
    """Clipping of the total by its norm, as ``torch.nn.utils.clip_grad_norm_`` does it. None leaves it alone."""

    max_norm: float | None = None

    def __bool__(self) -> bool:
        return self.max_norm is not None

    def of_gradient(self, grads: list[Tensor]) -> list[Tensor]:
        """A gradient, clipped."""
        return list(torch._foreach_mul(grads, self._factor(norm(grads)).to(grads[0].dtype))) if self else grads

    def of_combination(self, x: Tensor, squared_norm: Callable[[Tensor], Tensor]) -> Tensor:
        """The coefficients of a combination for each pair, clipped."""
        return x * self._factor(squared_norm(x).sqrt())[:, None] if self else x

    def _factor(self, size: Tensor) -> Tensor:
        assert self.max_norm is not None
        return (self.max_norm / (size + 1e-6)).clamp_max(1)
