"""Part of calibration: from the graphs of a few batches, what a loss is averaged over.

A loss has scalar *factors*, such as a mean's divisor (``loss_factors.py``). Those that differ
between the probes (``probes.py``) are the *varying* ones. They must all be proportional to one
total, or to its inverse: the batch's size in a plain mean, or the sum of some tensor in the graph
in a weighted mean. If no total explains them, the loss is not separable.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from lightning_cmi._measure.calibration.probes import (
    Probe,
    count_sources,
    is_blank,
    is_normalised,
    masks,
    settle_order,
)
from lightning_cmi._measure.comparisons.loss_factors import (
    FactorRules,
    Proportion,
    form_of,
    varying_places,
)
from lightning_cmi._measure.comparisons.weighted_mean import CountSource, WeightedMean
from lightning_cmi._measure.comparisons.weighting import Mean, Weighting
from lightning_cmi._per_example.graph import Graph

_EQUAL = 1e-3  # a divisor within this share of a tensor's sum is taken to be that sum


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
        sources, other_sources = (getattr(x.weighting, "sources", ()) for x in (self, other))
        same_weighting = type(self.weighting) is type(other.weighting) and sources == other_sources
        return same_weighting and self.blank == other.blank and self.rules.are_like(other.rules)


def find_averaging(probes: Sequence[Probe], graph: Graph, *, is_sum: bool) -> Averaging | None:
    """The averaging that explains the factors of all probes. None if there is none.

    Args:
        probes: Batches of different sizes.
        graph: That of the first probe.
        is_sum: Whether the gradient has been seen to grow with the batch.
    """
    varying = _varying(probes)
    if varying is None or (is_sum and varying):  # a loop over examples, or a mean times its divisor
        return Averaging(Weighting() if is_sum else Mean(), is_guess=True)
    by_size = _rules(probes, varying, [len(probe.rows) for probe in probes])
    if is_sum:
        assert by_size is not None  # since nothing varies
        return Averaging(Weighting(), by_size, is_guess=_has_still_divisor(by_size))

    # A divisor on the host shows at no cost when it stops being the batch's size. One on the device
    # was computed from the batch, so a tensor that explains it is the better explanation.
    is_on_host = all(probes[0].factors[place].is_on_host for place in varying)
    may_be_weighted = by_size is None or not is_on_host
    if may_be_weighted and (weighted := _weighted_mean(probes, graph, varying)):
        return weighted
    # A weighted mean may also be hidden in weights that were divided by their sum beforehand.
    if by_size is None or any(is_normalised(mask, probes) for mask in masks(probes)):
        return None
    blank = tuple(mask for mask in masks(probes) if is_blank(mask, probes))
    is_explained = bool(varying) and is_on_host and not _has_still_divisor(by_size)
    return Averaging(Mean(), by_size, is_guess=bool(blank) or not is_explained, blank=blank)


def find_fixed_averaging(probes: Sequence[Probe]) -> Averaging | None:
    """The rules for a loss whose factors may follow only the batch's size, as Opacus needs it.

    None if a factor depends on the data. The weighting is left as a sum.
    """
    if (varying := _varying(probes)) is None:
        return Averaging(is_guess=True)
    rules = _rules(probes, varying, [len(probe.rows) for probe in probes])
    return None if rules is None else Averaging(rules=rules, is_guess=_has_still_divisor(rules))


def _varying(probes: Sequence[Probe]) -> list[int] | None:
    """The places of the varying factors. None if the probes do not even have the same factors."""
    if len({form_of(probe.factors) for probe in probes}) > 1:
        return None
    return varying_places([probe.factors for probe in probes])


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
        elif factor.is_divisor and not factor.is_on_host:
            proportions[place] = Proportion(float(factor.value), power=0)
    return FactorRules(form_of(probes[0].factors), proportions)


def _has_still_divisor(rules: FactorRules) -> bool:
    """Whether the loss is divided by a tensor that has not varied. It may count something rare."""
    return any(proportion.power == 0 for proportion in rules.proportions.values())


def _weighted_mean(
    probes: Sequence[Probe], graph: Graph, varying: Sequence[int]
) -> Averaging | None:
    """The weighted mean whose counts explain the varying factors, if there is one."""
    divisor_place = varying[0]
    totals = {x: [probe.total(x) for probe in probes] for x in count_sources(probes)}
    rules_of = {x: rules for x in totals if (rules := _rules(probes, varying, totals[x]))}
    if not rules_of:
        return None
    # While all examples are alike, many tensors are proportional to the divisor. One may equal it.
    equal = (x for x in rules_of if abs(rules_of[x].proportions[divisor_place].unit - 1) <= _EQUAL)
    best = next(equal, next(iter(rules_of)))
    rules = rules_of[best]

    if best.is_own_divisor(graph):  # no other tensor can be the right one
        same_node = (best, replace(best, is_batch_first=not best.is_batch_first))
        sources, has_rival = [x for x in rules_of if x in same_node], False
        rules = replace(rules, implied=_places_of(best.node(graph)._saved_total_weight, probes[0]))
    else:
        sources = [x for x in rules_of if totals[x] == totals[best]]
        has_rival = len(sources) < len(rules_of)
    ordered, guessed = settle_order(sources, graph)
    mean = WeightedMean(tuple(ordered), divisor_place, rules.proportions[divisor_place])
    is_guess = has_rival or bool(guessed) or _has_still_divisor(rules)
    return Averaging(mean, rules, is_guess, blank=tuple(guessed))


def _places_of(value: Tensor, probe: Probe) -> frozenset[int]:
    """Where this very tensor is among a probe's factors."""
    tensors = ((place, factor.value) for place, factor in enumerate(probe.factors))
    return frozenset(
        k for k, x in tensors if isinstance(x, Tensor) and x.data_ptr() == value.data_ptr()
    )
