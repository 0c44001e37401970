"""Part of calibration: from the graphs of a few batches, what a loss is averaged over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._measure.comparisons.loss_factors import (
    Factor,
    FactorRules,
    Proportion,
    form_of,
    loss_factors,
    varying_places,
)
from lightning_cmi._measure.comparisons.weighted_mean import CountSource, WeightedMean
from lightning_cmi._measure.comparisons.weighting import Mean, Weighting
from lightning_cmi._per_example.graph import Graph
from lightning_cmi._per_example.rules import saved


@dataclass(frozen=True)
class Probe:
    """The graph of one batch. ``rows`` says which examples of calibration's pool it holds."""

    graph: Graph
    rows: Sequence[int]

    @cached_property
    def factors(self) -> list[Factor]:
        """The scalars that its loss is multiplied or divided by."""
        return loss_factors(self.graph)


@dataclass(frozen=True)
class Averaging:
    """How a loss is averaged, and how to tell that it still is.

    Attributes:
        weighting: How examples make up the gradient.
        rules: What the loss's factors must be in every pass.
        is_guess: Whether the probes left open what the loss does with examples that count
            unequally. The engine then reads every step's verdict at once, on an accelerator too,
            so that it can calibrate again when the first such example comes.
        blank: Masks or weights that have been the same for all elements, so that it is unknown what
            the loss does with them, or in which order a flattened one is. They must stay so.
    """

    weighting: Weighting = field(default_factory=Weighting)
    rules: FactorRules = field(default_factory=FactorRules)
    is_guess: bool = False
    blank: tuple[CountSource, ...] = ()

    def is_like(self, other: "Averaging") -> bool:
        """Whether the two read every pass in the same way."""
        kinds = [
            (type(x.weighting), getattr(x.weighting, "sources", ()), x.blank) for x in (self, other)
        ]
        return kinds[0] == kinds[1] and self.rules.are_like(other.rules)


def find_averaging(probes: Sequence[Probe], *, is_sum: bool) -> Averaging | None:
    """The averaging that explains the factors of all probes. None if there is none.

    Args:
        probes: Batches of different sizes. The first two hold the same examples, so they are
            padded alike.
        is_sum: Whether doubling a batch has doubled its gradient.
    """
    plain = Weighting() if is_sum else Mean()
    if len({form_of(probe.factors) for probe in probes}) > 1:
        return Averaging(plain, is_guess=True)
    varying = varying_places([probe.factors for probe in probes])
    if is_sum and varying:  # such as a mean times its divisor
        return Averaging(plain, is_guess=True)
    sources = list(_count_sources(probes))
    by_size = _rules(probes, varying, [len(probe.rows) for probe in probes])
    is_on_host = all(probes[0].factors[place].is_on_host for place in varying)
    # A divisor on the host shows at no cost when it stops being the batch's size. One on the device
    # was computed from the batch, so a tensor that explains it is the better explanation.
    if (by_size is None or not is_on_host) and (weighted := _weighted(probes, varying, sources)):
        return weighted
    if by_size is None:
        return None
    # A weighted mean may be hidden in weights that were divided by their sum beforehand.
    masks = (
        [] if is_sum else [x for x in CountSource.all_in(probes[0].graph) if _is_mask(x, probes)]
    )
    blank = tuple(x for x in masks if _is_blank(x, probes))
    if any(_is_normalised(x, probes) for x in masks):
        return None
    is_unexplained = not (is_sum or varying)
    is_guess = bool(blank) or is_unexplained or not is_on_host or _has_still_divisor(by_size)
    return Averaging(plain, by_size, is_guess, blank)


def _rules(
    probes: Sequence[Probe], varying: Sequence[int], totals: Sequence[float]
) -> FactorRules | None:
    """The rules under which each varying factor follows ``totals``, one for each probe."""
    proportions = {}
    for place, factor in enumerate(probes[0].factors):
        if place in varying:
            proportion = Proportion.fit([probe.factors[place].value for probe in probes], totals)
            if proportion is None:
                return None
            proportions[place] = proportion
        elif factor.is_divisor and not factor.is_on_host:  # it may count something that is rare
            proportions[place] = Proportion(float(factor.value), power=0)
    return FactorRules(form_of(probes[0].factors), proportions)


def _has_still_divisor(rules: FactorRules) -> bool:
    return any(proportion.power == 0 for proportion in rules.proportions.values())


def _weighted(
    probes: Sequence[Probe], varying: Sequence[int], sources: Sequence[CountSource]
) -> Averaging | None:
    """The weighted mean whose counts explain the varying factors, if there is one."""
    graph = probes[0].graph
    totals = {x: [float(_each(x, probe).sum()) for probe in probes] for x in sources}
    explained = {x: rules for x in sources if (rules := _rules(probes, varying, totals[x]))}
    if not explained:
        return None
    # While all examples are alike, many tensors are proportional to the divisor. One may equal it.
    first = min(explained, key=lambda x: abs(explained[x].proportions[varying[0]].unit - 1) > 1e-3)
    rules = explained[first]
    fitting = [x for x in explained if totals[x] == totals[first]]
    has_rival = len(fitting) < len(explained)
    if first.divides_by_itself(graph):
        has_rival = False
        fitting = [
            x
            for x in fitting
            if replace(x, is_batch_first=True) == replace(first, is_batch_first=True)
        ]
        own = first.node(graph)._saved_total_weight
        factors = enumerate(probes[0].factors)
        places = [k for k, x in factors if isinstance(x.value, Tensor) and x.value.is_set_to(own)]
        rules = replace(rules, implied=frozenset(places))
    ordered, unordered = _settle_order(fitting, graph)
    mean = WeightedMean(tuple(ordered), varying[0], rules.proportions[varying[0]])
    return Averaging(
        mean, rules, has_rival or bool(unordered) or _has_still_divisor(rules), tuple(unordered)
    )


def _settle_order(
    sources: Sequence[CountSource], graph: Graph
) -> tuple[list[CountSource], list[CountSource]]:
    """One order for each tensor, and the tensors for which that order is only a guess.

    A flattened mask that is all ones fits either order. If it is applied straight to the losses of
    some labels, it has their order.
    """
    is_open = {x: replace(x, is_batch_first=not x.is_batch_first) in sources for x in sources}
    order_of = {x.node(graph): x.is_batch_first for x in sources if x.is_labels and not is_open[x]}
    ordered, unordered = [], []
    for source in sources:
        inputs = (node for node, _ in source.node(graph).next_functions)
        inherited = next(
            (order_of[node] for node in map(_before_views, inputs) if node in order_of), None
        )
        if not is_open[source] or source.is_batch_first == inherited:
            ordered.append(source)
        elif inherited is None and source.is_batch_first:
            ordered.append(source)
            unordered.append(source)
    return ordered, unordered


def _before_views(node: Any) -> Any:
    """The node whose output has reached this one with its elements in the same order."""
    while node is not None and node.name() in (
        "ViewBackward0",
        "UnsafeViewBackward0",
        "ToCopyBackward0",
    ):
        node = node.next_functions[0][0]
    return node


def _count_sources(probes: Sequence[Probe]) -> Iterator[CountSource]:
    """The tensors near the loss, in each layout under which an example has one count everywhere."""
    small, large = probes[:2]
    for source in CountSource.all_in(small.graph):
        one, other = source.values(small.graph), source.values(large.graph)
        if one is None or other is None or one.ndim != other.ndim:
            continue
        grown = [dim for dim in range(one.ndim) if one.shape[dim] != other.shape[dim]]
        if len(grown) != 1:
            continue
        is_flattened = one.shape[grown[0]] != len(small.rows)
        for is_batch_first in (True, False) if is_flattened else (True,):
            laid_out = replace(source, dim=grown[0], is_batch_first=is_batch_first)
            if _follows_the_examples(laid_out, probes):
                yield laid_out


def _follows_the_examples(source: CountSource, probes: Sequence[Probe]) -> bool:
    count_of: dict[int, float] = {}
    for probe in probes:
        if source.rows(probe.graph, len(probe.rows)) is None:
            return False
        for row, count in zip(probe.rows, _each(source, probe).tolist(), strict=True):
            if abs(count_of.setdefault(row, count) - count) > 1e-6 * abs(count):
                return False
    if not source.is_labels:
        return True
    # Labels show the order even while all of them count.
    small, large = probes[:2]
    one, other = (
        source.by_example(saved(source.node(x.graph), "target"), len(x.rows))
        for x in (small, large)
    )
    return one is not None and other is not None and torch.equal(one[list(large.rows)], other)


def _each(source: CountSource, probe: Probe) -> Tensor:
    """(examples,): what each example of a probe counts, on the host."""
    rows = source.rows(probe.graph, len(probe.rows))
    assert rows is not None
    return rows.cpu().double().sum(1)


def _is_mask(source: CountSource, probes: Sequence[Probe]) -> bool:
    """Whether it is a constant factor with a row for each example."""
    return source.kind == "MulBackward0" and all(
        source.rows(x.graph, len(x.rows)) is not None for x in probes
    )


def _is_blank(source: CountSource, probes: Sequence[Probe]) -> bool:
    """Whether it has had one value for all elements of each probe."""
    tables = (source.values(probe.graph) for probe in probes)
    return all(x is not None and bool(x.amin() == x.amax()) for x in tables)


def _is_normalised(source: CountSource, probes: Sequence[Probe]) -> bool:
    """Whether it is uneven, and yet adds up to the same in every probe, or to the same per element."""
    tables = [
        values.cpu().double()
        for probe in probes
        if (values := source.values(probe.graph)) is not None
    ]
    if _follows_the_examples(source, probes) or _is_blank(source, probes):
        return False
    totals = (torch.stack([reduce(x) for x in tables]) for reduce in (torch.sum, torch.mean))
    return any(torch.allclose(x, x[0], rtol=1e-5) for x in totals)
