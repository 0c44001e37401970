"""Means whose divisor depends on the batch: over tokens, with class weights or ``ignore_index``, or with a mask.

The graph of the loss keeps the tensor that says what counts. One that adds up to a divisor in that graph is taken for
the counts. That is only a guess: the checks hold every side pass to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import wide_dtype
from lightning_cmi._measure.weighting import Counts, Mean
from lightning_cmi._per_example.graph import Graph
from lightning_cmi._per_example.rules import output_shape, saved

_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_SELECTIONS = ("IndexBackward0", "MaskedSelectBackward0")


def _targets(node: Any, weighted: bool) -> Tensor | None:
    target, weight = saved(node, "target"), saved(node, "weight")
    if target is None or (weighted and weight is None):
        return None
    ignored = node._saved_ignore_index
    counted = target != (ignored - 2**64 if ignored >= 2**63 else ignored)  # it is handed over without its sign
    return weight[target * counted] * counted if weighted and weight is not None else counted


def _constant_factor(node: Any, second: str) -> Tensor | None:
    first, other = (source is None for source, _ in node.next_functions)
    return saved(node, "self" if first else second) if first != other else None


def _negated(node: Any, name: str) -> Tensor | None:
    mask = saved(node, name)
    return None if mask is None else ~mask


def _boolean_index(node: Any) -> Tensor | None:
    indices = node._saved_indices
    return indices[0] if len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool else None


#: For each kind of node, the ways in which it may say how much each element of the batch counts.
_SOURCES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(_NLL, (partial(_targets, weighted=True), partial(_targets, weighted=False))),
    "MulBackward0": (partial(_constant_factor, second="other"),),
    "DotBackward0": (partial(_constant_factor, second="tensor"),),
    "WhereBackward0": (partial(saved, name="condition"), partial(_negated, name="condition")),
    "MaskedFillBackward0": (partial(_negated, name="mask"),),
    "MaskedSelectBackward0": (partial(saved, name="mask"),),
    "IndexBackward0": (_boolean_index,),
}


@dataclass(frozen=True)
class WeightedMean(Mean):
    """The counts are in the ``rank``-th node of a ``kind`` near the loss, and read in the ``way``-th of its ways."""

    kind: str
    rank: int
    way: int
    is_batch_first: bool

    def counts(self, graph: Graph, size: int) -> Counts | None:
        nodes = _near(graph, self.kind)
        values = _SOURCES[self.kind][self.way](nodes[self.rank]) if self.rank < len(nodes) else None
        if values is None or not values.ndim or values.numel() % size:
            return None
        rows = values.reshape(size, -1) if self.is_batch_first else values.reshape(-1, size).T
        each = rows.sum(1, dtype=wide_dtype(rows.device))
        total = each.sum()
        return Counts(each, total + (total == 0))

    def guard(self, graph: Graph, counts: Counts) -> None:
        """A side pass may hold no example that counts, where the real one does. Its gradient is then 0, not 0/0."""
        node, is_empty = _near(graph, self.kind)[self.rank], torch.as_tensor(counts.total == 0)

        def zeroed(grads: tuple[Tensor | None, ...], *_: Any) -> tuple[Tensor | None, ...]:
            return tuple(None if grad is None else grad.masked_fill(is_empty, 0) for grad in grads)

        is_divided_inside = self.kind in _NLL and node._saved_reduction == 1
        if not is_divided_inside:
            node.register_prehook(zeroed)
        elif self.way == 0:  # without class weights, an ignored target is passed over
            node.register_hook(zeroed)


def find_weighted_mean(whole: Graph, rest: Graph, size: int) -> WeightedMean | None:
    """From the graphs of a batch of ``size`` examples, and of the same batch without its first."""
    for mean in _possible(whole):
        one, other = mean.counts(whole, size), mean.counts(rest, size - 1)
        if one is None or other is None or not torch.equal(torch.as_tensor(one.each)[1:], torch.as_tensor(other.each)):
            continue
        if _divides(whole, mean, one) and _divides(rest, mean, other):
            # Plain labels, one to an example, are served faster as a plain mean until one of them is ignored.
            node = _near(whole, mean.kind)[mean.rank]
            is_usual = mean.kind in _NLL and mean.way == 1 and node._saved_ignore_index % 2**64 == 2**64 - 100
            return None if is_usual and node._saved_target.numel() == size == one.total else mean
    return None


def _near(graph: Graph, kind: str) -> list[Any]:
    return sorted((node for node in graph.near if node.name() == kind), key=lambda node: -node._sequence_nr())


def _possible(graph: Graph) -> Iterator[WeightedMean]:
    for kind, ways in _SOURCES.items():
        for rank in range(min(len(_near(graph, kind)), 8)):
            yield from (WeightedMean(kind, rank, way, first) for way in range(len(ways)) for first in (True, False))


def _divides(graph: Graph, mean: WeightedMean, counts: Counts) -> bool:
    """Whether the loss is divided by the sum of the counts somewhere."""
    divisors = [
        saved(node, "total_weight") for kind in _NLL for node in _near(graph, kind) if node._saved_reduction == 1
    ]
    divisors += [
        saved(x, "other") for x in _near(graph, "DivBackward0") if not output_shape(x) and not x.next_functions[1][0]
    ]
    if mean.kind in _SELECTIONS:
        divisors += [torch.tensor(node._saved_self_sym_numel) for node in _near(graph, "MeanBackward0")]
    total = float(counts.total)
    return any(
        abs(float(x) - total) <= total * max(1e-5, torch.finfo(x.dtype).eps if x.is_floating_point() else 0)
        for x in divisors
        if x is not None
    )
