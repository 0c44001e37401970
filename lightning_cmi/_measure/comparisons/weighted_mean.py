"""Means whose divisor depends on the batch: over tokens, with class weights, or with a mask.

The graph of such a loss keeps the tensor that says how much each element counts, such as the
labels of ``cross_entropy`` with their ``ignore_index``. This module reads each example's count
from that tensor, on the device. Calibration decides which tensor it is.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import wide_dtype
from lightning_cmi._measure.comparisons.loss_factors import (
    Proportion,
    constant_operand,
    loss_factors,
)
from lightning_cmi._measure.comparisons.weighting import Counts, Mean
from lightning_cmi._per_example.graph import Graph
from lightning_cmi._per_example.rules import saved

_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_SELECTIONS = ("IndexBackward0", "MaskedSelectBackward0")
#: How many nodes of each kind, nearest to the loss, are tried as the source of the counts.
_NODES_PER_KIND = 8
_MEAN = 1  # torch's code for `reduction="mean"`


def _counted_labels(node: Any) -> Tensor | None:
    labels = saved(node, "target")
    ignored = node._saved_ignore_index  # torch gives it as an unsigned 64-bit integer
    return None if labels is None else labels != (ignored - 2**64 if ignored >= 2**63 else ignored)


def _label_weights(node: Any) -> Tensor | None:
    """What ``nll_loss`` itself adds up for its divisor."""
    counted, class_weights = _counted_labels(node), saved(node, "weight")
    if counted is None or class_weights is None:
        return counted
    labels = node._saved_target * counted  # an ignored label becomes the valid index 0
    return class_weights[labels] * counted


def _negated(node: Any, name: str) -> Tensor | None:
    mask = saved(node, name)
    return None if mask is None else ~mask


def _boolean_index(node: Any) -> Tensor | None:
    indices = node._saved_indices
    is_one_mask = len(indices) == 1 and indices[0] is not None and indices[0].dtype == torch.bool
    return indices[0] if is_one_mask else None


#: For each kind of autograd node, the ways in which it may say how much each element counts. Each
#: returns a tensor with the examples along one dimension, or None. A node that drops elements also
#: goes in `_SELECTIONS`. One that is a mean itself needs cases in `is_own_divisor` and `guard`.
_READERS: dict[str, tuple[Callable[[Any], Tensor | None], ...]] = {
    "MaskedSelectBackward0": (partial(saved, name="mask"),),
    "IndexBackward0": (_boolean_index,),
    **dict.fromkeys(_NLL, (_label_weights, _counted_labels)),
    "MulBackward0": (constant_operand,),
    "DotBackward0": (partial(constant_operand, second="tensor"),),
    "WhereBackward0": (partial(saved, name="condition"), partial(_negated, name="condition")),
    "MaskedFillBackward0": (partial(_negated, name="mask"),),
}


@dataclass(frozen=True)
class CountSource:
    """Where a tensor of counts is in the graph of a loss, and where the examples are in it.

    Attributes:
        kind: The name of the node that keeps it.
        index: The node's place among those of its kind, from the one nearest to the loss.
        reader: What takes the tensor from the node.
        dim: The dimension that runs over the examples.
        is_batch_first: If that dimension also runs over positions, as after flattening, whether
            each example's positions lie next to each other.
    """

    kind: str
    index: int
    reader: Callable[[Any], Tensor | None]
    dim: int = 0
    is_batch_first: bool = True

    @classmethod
    def all_in(cls, graph: Graph) -> Iterator["CountSource"]:
        """Every tensor near the loss that could hold the counts, with the default layout."""
        for kind, readers in _READERS.items():
            for index in range(min(len(_near(graph, kind)), _NODES_PER_KIND)):
                yield from (cls(kind, index, reader) for reader in readers)

    @property
    def is_selection(self) -> bool:
        """Whether the node drops the elements that do not count."""
        return self.kind in _SELECTIONS

    @property
    def is_labels(self) -> bool:
        """Whether the counts follow from the labels of ``nll_loss`` or ``cross_entropy``."""
        return self.kind in _NLL

    def node(self, graph: Graph) -> Any:
        """The node in this graph, or None."""
        nodes = _near(graph, self.kind)
        return nodes[self.index] if self.index < len(nodes) else None

    def values(self, graph: Graph) -> Tensor | None:
        """How much each element counts, in the shape that the node keeps."""
        node = self.node(graph)
        return None if node is None else self.reader(node)

    def is_own_divisor(self, graph: Graph) -> bool:
        """Whether the node is a mean that divides by the sum of these very counts."""
        return self.reader is _label_weights and self.node(graph)._saved_reduction == _MEAN

    def by_example(self, values: Tensor | None, size: int) -> Tensor | None:
        """(size, elements of one example). None if the values do not divide into examples."""
        if values is None or values.ndim <= self.dim or values.shape[self.dim] % size:
            return None
        if self.is_batch_first:
            return (values.movedim(self.dim, 0) if self.dim else values).reshape(size, -1)
        positions = values.shape[self.dim] // size
        return (
            values.unflatten(self.dim, (positions, size)).movedim(self.dim + 1, 0).reshape(size, -1)
        )

    def rows(self, graph: Graph, size: int) -> Tensor | None:
        """(size, elements of one example): how much each element of a pass counts."""
        return self.by_example(self.values(graph), size)


@dataclass(frozen=True)
class WeightedMean(Mean):
    """A mean in which each example counts as much as a tensor in the graph says.

    Attributes:
        sources: The tensors that gave the divisor during calibration. There can be several, such
            as the labels and a mask while neither leaves anything out. Each pass takes the one
            whose sum comes closest to its divisor, by ``torch.where``, which does not wait.
        divisor_place: Where that divisor is among the scalars that the loss is multiplied or
            divided by, which ``loss_factors`` lists.
        proportion: How the divisor follows from the counts' sum: it may be a multiple, or inverse.
    """

    sources: tuple[CountSource, ...]
    divisor_place: int
    proportion: Proportion

    def counts(self, graph: Graph, size: int) -> Counts | None:
        """What each of a pass's examples counts, (size,). None if no source fits its graph."""
        tables = [rows for source in self.sources if (rows := source.rows(graph, size)) is not None]
        factors = loss_factors(graph) if len(tables) > 1 else None
        if not tables or (factors is not None and len(factors) <= self.divisor_place):
            return None
        each, *others = (rows.sum(1, dtype=wide_dtype(rows.device)) for rows in tables)
        for other in others:
            assert factors is not None
            divisor = factors[self.divisor_place].value
            errors = [self.proportion.error(divisor, x.sum()) for x in (each, other)]
            each = torch.where(errors[1] < errors[0], other, each)
        # Where each example counts 0 or 1, absent members can be measured by a shortcut.
        is_binary = all(rows.dtype == torch.bool and rows.shape[1] == 1 for rows in tables)
        return Counts.weighted(each, is_binary=is_binary)

    def guard(self, graph: Graph, counts: Counts) -> None:
        """Give a side pass in which no example counts the gradient 0, where it would have 0/0."""

        def zeroed(grads: tuple[Tensor | None, ...], *_: Any) -> tuple[Tensor | None, ...]:
            is_empty = torch.as_tensor(counts.total == 0)
            return tuple(None if grad is None else grad.masked_fill(is_empty, 0) for grad in grads)

        for source in self.sources:
            if (node := source.node(graph)) is None:
                continue
            if not (source.is_labels and node._saved_reduction == _MEAN):
                node.register_prehook(zeroed)  # the division's gradient flows into this node
            elif saved(node, "weight") is not None:
                # The node divides by itself. That gives 0 for ignored labels, but 0/0 where all
                # class weights are 0, so what flows out of it is zeroed.
                node.register_hook(zeroed)


def _near(graph: Graph, kind: str) -> list[Any]:
    """The nodes of one kind between the loss and the last layers, from the nearest to the loss."""
    if kind not in graph.nodes:
        return []
    nodes = [node for node in graph.near if node.name() == kind]
    return sorted(nodes, key=lambda node: -node._sequence_nr())
