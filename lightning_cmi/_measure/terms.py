"""From inner products to the terms that the metrics add up.

The Gram matrices here are over: the member and its stand-ins; the step's gradient, which is the raw one under clipping
and otherwise leaves penalties out; perhaps the data gradient of the member's micro-batch; and last, the noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from lightning_cmi._base.tensors import add
from lightning_cmi._measure.comparisons.weighting import (
    NOTHING,
    Candidate,
    Clipping,
    Counts,
    member_and_stand_in,
)
from lightning_cmi._per_example.products import Grams, product, square
from lightning_cmi.functional._sums import hidden_log_ratio

Terms = dict[str, Tensor]


@dataclass(frozen=True)
class Gradients:
    """A pair's effect on the raw gradient, written out, and if it is known the member's own contribution and weight."""

    difference: list[Tensor]
    member: list[Tensor] | None = None
    weight: float | Tensor = 0.0

    def __add__(self, other: "Gradients") -> "Gradients":
        member = self.member and other.member and add(self.member, other.member)
        return Gradients(add(self.difference, other.difference), member, self.weight + other.weight)


@dataclass(frozen=True)
class Measurement:
    """What an engine found for one request."""

    #: Some pairs, and terms with one number for each of them. Later entries replace earlier ones.
    terms: list[tuple[list[int], Terms]] = field(default_factory=list)
    #: Pairs that have no terms yet. Other processes may hold parts of them, which are added before any norm is taken.
    written_out: dict[int, Gradients] = field(default_factory=dict)
    #: For the baselines, if the step is separable: its gradient without penalties, and its examples' total weight.
    whole: tuple[list[Tensor], float] | None = None
    #: Whether that turned out not to hold, since the examples count unequally.
    is_uneven: Tensor | bool = False


def hidden_terms(evidence: Tensor, rate: float) -> Terms:
    """From the evidence that each candidate was in the batch: a row for the members, and one for any twins."""
    member, *others = hidden_log_ratio(evidence, rate)
    return {"hidden_llr_increment": member - others[0] if others else member}


class Pairs:
    """Some pairs of one micro-batch, whose loss has ``counts``. Each side's examples add ``added`` to its divisor."""

    def __init__(
        self, grams: Grams, counts: Counts, added: Sequence[Tensor | float], clipping: Clipping
    ) -> None:
        units = grams.units
        self._grams, self._counts, self._clipping = grams, counts, clipping
        self._member, self._stand_in = member_and_stand_in(units, added)
        self._sides, self._whole, self._own = len(added), units[len(added)], units[-2]

    def shift(self) -> Terms:
        """‖δ‖² and ⟨ε, δ⟩."""
        shift = self._change(self._member, self._stand_in)
        return {
            "squared_shift": square(self._grams.scaled, shift),
            "noise_product": self._noise_product(shift),
        }

    def baselines(self, weight: float | Tensor, total_weight: float) -> Terms:
        """The terms that need the member's own gradient, which has this weight in the step."""
        member, others = self._member.gradient, total_weight - weight
        ratio = (
            (others > 1e-6 * weight) * weight / (others + 1e-30)
        )  # the mean of no other examples is 0
        vectors = [
            member,
            member - (self._whole - member) * ratio,
            member - self._stand_in.gradient,
        ]
        stacked = torch.stack(vectors)[:, None]  # type: ignore[arg-type]
        scaled, plain = (
            square(self._grams.scaled, stacked),
            square(self._grams.plain, stacked) / weight**2,
        )
        names = ("squared_gradient_norm", "training_set_incoherence", "two_sample_incoherence")
        return {
            "squared_gradient": scaled[0],
            "squared_incoherence": scaled[1],
            **dict(zip(names, plain, strict=True)),
        }

    def hidden(self, rate: float) -> Terms:
        """The llr increment of a test that is not told the batch. A move goes from no candidate in it to one."""
        without = self._change(self._member, NOTHING)
        moves = [-without, self._change(self._member, self._stand_in) - without][: self._sides]
        evidence = [
            self._evidence(move) + product(self._grams.scaled, moves[0], move) for move in moves
        ]
        return hidden_terms(torch.stack(evidence), rate)

    def absent_evidence(self) -> Tensor:
        """The evidence that the first side's examples were in the batch, which they were not."""
        return self._evidence(self._change(NOTHING, self._member))

    def _evidence(self, move: Tensor) -> Tensor:
        return self._noise_product(move) - square(self._grams.scaled, move) / 2

    def _change(self, out: Candidate, into: Candidate) -> Tensor:
        """G, less G with one candidate taken out and another put in."""
        difference = self._counts.difference(out, into, self._own)
        if not self._clipping:
            return difference
        clipped = partial(
            self._clipping.of_combination, squared_norm=partial(square, self._grams.plain)
        )
        return clipped(self._whole) - clipped(self._whole - difference)

    def _noise_product(self, x: Tensor) -> Tensor:
        return (self._grams.gained[:, -1] * x).sum(-1)
