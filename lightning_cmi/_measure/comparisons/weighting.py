"""How examples make up the gradient G: as a sum or a mean, which may then be clipped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, upload
from lightning_cmi._per_example.graph import Graph


class Candidate(NamedTuple):
    """An example's contribution to a micro-batch's gradient, and what it adds to the divisor of the loss."""

    gradient: Tensor | float
    adds: Tensor | float


NOTHING = Candidate(0.0, 0.0)


def member_and_stand_in(
    gradients: Sequence[Tensor], added: Sequence[Tensor | float]
) -> tuple[Candidate, Candidate]:
    """From one entry of ``added`` for each side. With a single side, nothing stands in."""
    return Candidate(gradients[0], added[0]), Candidate(gradients[1], added[1]) if added[
        1:
    ] else NOTHING


@dataclass(frozen=True)
class Counts:
    """What each example of one pass adds to the divisor of its loss, and that divisor.

    Attributes:
        each: 0 in a sum and 1 in a plain mean. In a weighted mean, a tensor of shape (examples,).
        total: What the examples add together. In a sum it is 1, as the divisor is.
        divisor: The total, or 1 if no example counts.
        is_binary: Whether each example is known to count either 1 or 0, as with plain labels.
    """

    each: Tensor | float
    total: Tensor | float
    divisor: Tensor | float
    is_binary: bool = True

    @classmethod
    def weighted(cls, each: Tensor, *, is_binary: bool) -> "Counts":
        """Those of a weighted mean, from each example's."""
        total = each.sum()
        return cls(each, total, total + (total == 0), is_binary)

    def of(self, rows: Sequence[int] | slice) -> Tensor | float:
        """What some rows add, as a column."""
        if not isinstance(self.each, Tensor):
            return self.each
        return self.each[
            rows if isinstance(rows, slice) else upload(rows, self.each.device, torch.long), None
        ]

    def difference(self, out: Candidate, into: Candidate, own: Tensor) -> Tensor:
        """The pass's data gradient ``own``, less the same with one candidate taken out and another put in.

        The gradients may be tensors, or coefficients of a basis. A mean over nothing has no gradient.
        """
        change, lost = out.gradient - into.gradient, out.adds - into.adds
        if isinstance(lost, Tensor):
            left = torch.as_tensor(
                self.total - out.adds + into.adds
            )  # exactly 0 if no other example counts
            return torch.where(left == 0, own, (self.divisor * change - lost * own) / left).to(
                own.dtype
            )
        if lost == 0:
            return torch.as_tensor(change)
        return (
            own
            if lost == self.divisor
            else (self.divisor * change - lost * own) / (self.divisor - lost)
        )


SUMMED = Counts(each=0.0, total=1.0, divisor=1.0)


@dataclass(frozen=True)
class Weighting:
    """A sum over the examples."""

    def counts(self, graph: Graph, size: int) -> Counts | None:
        """Those of a pass over ``size`` examples. None if its graph does not show them."""
        return SUMMED

    def guard(self, graph: Graph, counts: Counts) -> None:
        """Prepare the graph of a side pass for its backward pass."""

    def total_weight(self, micro_batches: int, examples: int) -> int:
        """What the weights of all examples of a step add up to, if each micro-batch has the weight 1."""
        return examples


@dataclass(frozen=True)
class Mean(Weighting):
    """A mean over the examples."""

    def counts(self, graph: Graph, size: int) -> Counts | None:
        return Counts(each=1.0, total=float(size), divisor=float(size))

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
        return (
            list(torch._foreach_mul(grads, self._factor(norm(grads)).to(grads[0].dtype)))
            if self
            else grads
        )

    def of_combination(self, x: Tensor, squared_norm: Callable[[Tensor], Tensor]) -> Tensor:
        """The coefficients of a combination for each pair, clipped."""
        return x * self._factor(squared_norm(x).sqrt())[:, None] if self else x

    def _factor(self, size: Tensor) -> Tensor:
        assert self.max_norm is not None
        return (self.max_norm / (size + 1e-6)).clamp_max(1)
