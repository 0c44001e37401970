"""How examples make up the gradient G: as a sum, a mean or a sum of clipped examples.

A micro-batch's gradient is Σ uᵢ / M. Here uᵢ is example i's own gradient, and the divisor M = Σ mᵢ
adds up what the examples *count*: 1 each in a plain mean, and their tokens in a mean over tokens.
In a sum they count nothing, and M is 1. An example's *contribution* is uᵢ / M.

Calibration finds the weighting, and the layer-wise engine uses it to turn contributions into the
effect of a swap. ``weighted_mean.py`` has the one whose counts depend on the data.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, upload
from lightning_cmi._per_example.blocks import Block, Dense
from lightning_cmi._per_example.graph import Graph

#: Each parameter with a block that holds some examples' gradients. It may be read only once.
Blocks = Iterable[tuple[Tensor, Block]]
_CLIP_EPS = 1e-6  # what torch and Opacus add to a norm before they divide by it


class Candidate(NamedTuple):
    """An example that is taken out of a micro-batch, or put into it.

    Attributes:
        gradient: Its contribution, as a tensor or as coefficients of a basis, (pairs, basis).
        adds: What it adds to the divisor: a number, or (pairs, 1).
    """

    gradient: Tensor | float
    adds: Tensor | float


NOTHING = Candidate(0.0, 0.0)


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
        """What some rows count: one number for all, or (rows, 1)."""
        if not isinstance(self.each, Tensor):
            return self.each
        index = rows if isinstance(rows, slice) else upload(rows, self.each.device, torch.long)
        return self.each[index, None]

    def difference(self, out: Candidate, into: Candidate, own: Tensor) -> Tensor:
        """The pass's gradient, less the same with one candidate taken out and another put in.

        That is (u_out - u_into - (m_out - m_into) G) / (M - m_out + m_into), where G is ``own``,
        the pass's gradient without penalties. A mean over nothing has no gradient.
        """
        change = out.gradient - into.gradient
        lost = out.adds - into.adds
        if isinstance(lost, Tensor):
            # In this order it is exactly 0 if no other example counts.
            remaining = torch.as_tensor(self.total - out.adds + into.adds)
            difference = (self.divisor * change - lost * own) / remaining
            return torch.where(remaining == 0, own, difference).to(own.dtype)
        if lost == 0:
            return torch.as_tensor(change)
        if lost == self.divisor:
            return own
        return (self.divisor * change - lost * own) / (self.divisor - lost)


SUMMED = Counts(each=0.0, total=1.0, divisor=1.0)


@dataclass(frozen=True)
class Weighting:
    """A sum over the examples, and the base of the other weightings."""

    #: Whether terms of the loss that depend on no example, such as weight decay, reach G.
    has_penalties: ClassVar[bool] = True

    def counts(self, graph: Graph, size: int) -> Counts | None:
        """Those of a pass over ``size`` examples. None if its graph does not show them."""
        return SUMMED

    def guard(self, graph: Graph, counts: Counts) -> None:
        """Prepare the graph of a side pass for its backward pass."""

    def contributions(self, blocks: Blocks) -> Blocks:
        """What some examples add to G, from their gradients as a pass gives them."""
        return blocks

    def example_weight(self, size: int, batch_weight: float) -> float:
        """An example's weight in G, in a micro-batch of this size and weight."""
        return batch_weight

    def total_weight(self, num_batches: int, num_examples: int, batch_weight: float) -> float:
        """What the weights of all examples of a step add up to."""
        return num_examples * batch_weight


@dataclass(frozen=True)
class Mean(Weighting):
    """A plain mean over the examples."""

    def counts(self, graph: Graph, size: int) -> Counts | None:
        """Each example counts 1."""
        return Counts(each=1.0, total=float(size), divisor=float(size))

    def example_weight(self, size: int, batch_weight: float) -> float:
        """The examples share their micro-batch's weight."""
        return batch_weight / size

    def total_weight(self, num_batches: int, num_examples: int, batch_weight: float) -> float:
        """That of the micro-batches."""
        return num_batches * batch_weight


@dataclass(frozen=True)
class ClippedExamples(Weighting):
    """The weighting of DP-SGD: a sum of examples, each clipped to a norm.

    Attributes:
        max_norm: One norm for an example's whole gradient, or one for each parameter.
    """

    has_penalties: ClassVar[bool] = False
    max_norm: float | Mapping[Tensor, float]

    @classmethod
    def of(cls, params: Sequence[Tensor], max_norm: float | list[float]) -> "ClippedExamples":
        """From Opacus's setting, which is a list if it clips parameter by parameter."""
        if isinstance(max_norm, list):
            return cls(dict(zip(params, max_norm, strict=False)))
        return cls(max_norm)

    def factors(self, grads: Mapping[Tensor, Tensor]) -> list[Tensor]:
        """Per parameter, (examples,): what clipping multiplies its (examples, elements) by."""
        norms = [torch.linalg.vector_norm(rows, dim=1) for rows in grads.values()]
        if isinstance(self.max_norm, Mapping):
            limits = [self.max_norm[param] for param in grads]
            return [_clip_factor(*both) for both in zip(limits, norms, strict=True)]
        return [_clip_factor(self.max_norm, torch.stack(norms).norm(dim=0))] * len(norms)

    def contributions(self, blocks: Blocks) -> Blocks:
        """The clipped gradients."""
        grads = {param: block.dense() for param, block in blocks}
        for (param, rows), factor in zip(grads.items(), self.factors(grads), strict=True):
            yield param, Dense(rows * factor[:, None])

    def example_weight(self, size: int, batch_weight: float) -> float:
        """Each clipped example is added as it is."""
        return 1.0

    def total_weight(self, num_batches: int, num_examples: int, batch_weight: float) -> float:
        """Their number."""
        return num_examples


@dataclass(frozen=True)
class Clipping:
    """Clipping of a step's whole gradient by its norm, as ``clip_grad_norm_`` does it.

    Without a ``max_norm`` it does nothing, and is false.
    """

    max_norm: float | None = None

    def __bool__(self) -> bool:
        return self.max_norm is not None

    def of_gradient(self, grads: list[Tensor]) -> list[Tensor]:
        """A gradient with one tensor per parameter, clipped."""
        if self.max_norm is None:
            return grads
        factor = _clip_factor(self.max_norm, norm(grads)).to(grads[0].dtype)
        return list(torch._foreach_mul(grads, factor))

    def of_combination(
        self, coefficients: Tensor, squared_norm: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """(pairs, basis): each pair's combination of some vectors, clipped."""
        if self.max_norm is None:
            return coefficients
        factors = _clip_factor(self.max_norm, squared_norm(coefficients).sqrt())
        return coefficients * factors[:, None]


def _clip_factor(max_norm: float, norms: Tensor) -> Tensor:
    return (max_norm / (norms + _CLIP_EPS)).clamp_max(1)
