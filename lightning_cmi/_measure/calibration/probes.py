"""Part of calibration: which tensors in a loss's graph could say how much each example counts.

A *probe* is read from the graph of the loss on one batch from calibration's pool. The first two
probes hold the same three examples, so they are padded alike. ``averaging.py`` compares what is
found here with the loss's divisor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._measure.comparisons.loss_factors import loss_factors
from lightning_cmi._measure.comparisons.weighted_mean import CountSource
from lightning_cmi._per_example.graph import Graph
from lightning_cmi._per_example.rules import saved

_RTOL = 1e-5  # between two sums of the same float32 weights
_ORDER_KEEPING = ("ViewBackward0", "UnsafeViewBackward0", "ToCopyBackward0")


class Probe:
    """What the graph of one batch shows of its averaging.

    It does not keep the graph, so that only one batch's activations are in memory at a time.

    Attributes:
        rows: Which examples of calibration's pool the batch holds.
        factors: The scalars that its loss is multiplied or divided by.
        sources: Every tensor near its loss that could hold the counts.
    """

    def __init__(self, graph: Graph, rows: Sequence[int]) -> None:
        self.rows = rows
        self.factors = loss_factors(graph)
        self.sources = list(CountSource.all_in(graph))
        self._values = {source: source.values(graph) for source in self.sources}
        of_labels = (source for source in self.sources if source.is_labels)
        self._labels = {source: saved(source.node(graph), "target") for source in of_labels}

    def values(self, source: CountSource) -> Tensor | None:
        """How much each element counts by a source, in the shape that its node keeps."""
        return self._values.get(_in_default_layout(source))

    def labels(self, source: CountSource) -> Tensor | None:
        """(examples, labels of one example), for a source that is made from labels."""
        return source.by_example(self._labels.get(_in_default_layout(source)), len(self.rows))

    def counts(self, source: CountSource) -> Tensor | None:
        """(examples,), on the host: what each example counts by a source that fits the batch."""
        table = source.by_example(self.values(source), len(self.rows))
        return None if table is None else table.cpu().double().sum(1)

    def total(self, source: CountSource) -> float:
        """What the examples count together, by a source that fits the batch."""
        counts = self.counts(source)
        assert counts is not None
        return float(counts.sum())


def count_sources(probes: Sequence[Probe]) -> Iterator[CountSource]:
    """The tensors near the loss, in each layout that gives an example one count in all probes."""
    small, large = probes[:2]
    for source in small.sources:
        in_small, in_large = small.values(source), large.values(source)
        if in_small is None or in_large is None or in_small.ndim != in_large.ndim:
            continue
        grown = [dim for dim in range(in_small.ndim) if in_small.shape[dim] != in_large.shape[dim]]
        if len(grown) != 1:
            continue
        is_flattened = in_small.shape[grown[0]] != len(small.rows)
        orders = (True, False) if is_flattened else (True,)
        layouts = (replace(source, dim=grown[0], is_batch_first=order) for order in orders)
        yield from (layout for layout in layouts if _follows_the_examples(layout, probes))


def settle_order(
    sources: Sequence[CountSource], graph: Graph
) -> tuple[list[CountSource], list[CountSource]]:
    """One order for each tensor, and those of them for which the order is only a guess.

    A flattened mask that is all ones fits either order. If it is applied straight to the losses of
    some labels, it has their order.
    """
    fits_both = {x for x in sources if replace(x, is_batch_first=not x.is_batch_first) in sources}
    labels = [source for source in sources if source.is_labels and source not in fits_both]
    order_of = {source.node(graph): source.is_batch_first for source in labels}
    ordered, guessed = [], []
    for source in sources:
        inputs = [_before_views(node) for node, _ in source.node(graph).next_functions]
        inherited = next((order_of[node] for node in inputs if node in order_of), None)
        if source not in fits_both or source.is_batch_first == inherited:
            ordered.append(source)
        elif inherited is None and source.is_batch_first:
            ordered.append(source)
            guessed.append(source)
    return ordered, guessed


def masks(probes: Sequence[Probe]) -> list[CountSource]:
    """The constant factors near the loss that have a row for each example."""
    products = (x for x in probes[0].sources if x.kind == "MulBackward0")
    return [x for x in products if all(probe.counts(x) is not None for probe in probes)]


def is_blank(mask: CountSource, probes: Sequence[Probe]) -> bool:
    """Whether a mask has had one value for all elements of each probe."""
    tables = (probe.values(mask) for probe in probes)
    return all(values is not None and bool(values.amin() == values.amax()) for values in tables)


def is_normalised(mask: CountSource, probes: Sequence[Probe]) -> bool:
    """Whether a mask has been divided by its own sum or mean, which couples the examples."""
    if _follows_the_examples(mask, probes) or is_blank(mask, probes):
        return False
    tables = [values.cpu().double() for x in probes if (values := x.values(mask)) is not None]
    sums = torch.stack([values.sum() for values in tables])
    means = torch.stack([values.mean() for values in tables])
    return any(torch.allclose(totals, totals[0], rtol=_RTOL) for totals in (sums, means))


def _follows_the_examples(source: CountSource, probes: Sequence[Probe]) -> bool:
    """Whether each example counts the same in every probe, wherever it stands there."""
    count_of: dict[int, float] = {}
    for probe in probes:
        if (counts := probe.counts(source)) is None:
            return False
        for row, count in zip(probe.rows, counts.tolist(), strict=True):
            if abs(count_of.setdefault(row, count) - count) > _RTOL * abs(count):
                return False
    if not source.is_labels:
        return True
    # The labels themselves show the order, even while all of them count.
    small, large = probes[:2]
    in_small, in_large = small.labels(source), large.labels(source)
    if in_small is None or in_large is None:
        return False
    return torch.equal(in_small[list(large.rows)], in_large)


def _in_default_layout(source: CountSource) -> CountSource:
    """The source as ``CountSource.all_in`` gives it."""
    return CountSource(source.kind, source.index, source.reader)


def _before_views(node: Any) -> Any:
    """The node whose output has reached this one with its elements in the same order."""
    while node is not None and node.name() in _ORDER_KEEPING:
        node = node.next_functions[0][0]
    return node
