"""What the engines find, and how inner products become the terms that the metrics add up.

A *pair* is a followed training example, the *member*, with its *replacement*: a held-out twin, or
nothing if the member is left out. Either of the two is a *candidate* for a place in the batch. A
*term* is one number per pair for one step, such as ‖δ‖². ``metrics/_own.py`` lists them in
``TERMS``. ``layerwise.py`` calls the methods of ``Pairs``, and so does ``collect.py`` for pairs
that have whole ``Gradients``.

Let G be the step's gradient, and a parameter's *gain* its step size over its noise's standard
deviation. The *shift* δ = gain × (G - G with the member replaced) is a linear combination of a few
vectors, so every term follows from their Gram matrices. Those vectors, the *basis*, are in order:

1. the member's contribution to G, and its replacement's if it has one. These are the *sides*;
2. G: before clipping if the step clips, and otherwise without penalties such as weight decay;
3. the gradient of the member's micro-batch without penalties, if a swap changes that batch's
   divisor and item 2 is not that gradient already;
4. the standard normal noise ε.

The *baselines* are the bounds of Li et al. and Negrea et al., which need the member's own gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import add
from lightning_cmi._measure.checks.verdict import Flag, either
from lightning_cmi._measure.comparisons.weighting import (
    NOTHING,
    Candidate,
    Clipping,
    Counts,
)
from lightning_cmi._per_example.products import Grams, product, square
from lightning_cmi.functional._sums import hidden_log_ratio

#: By each term's name, a tensor of shape (pairs,).
Terms = dict[str, Tensor]
#: Below this share of the member's weight, the other examples' weight is only rounding error.
_NO_OTHERS = 1e-6


@dataclass(frozen=True)
class Gradients:
    """One pair's effect on a step, as whole gradients with one tensor per parameter.

    Attributes:
        difference: The gradient before clipping, minus what it is with the member replaced.
        member: The member's own contribution, if the engine knows it.
        weight: The member's weight in the step, over all its occurrences.
    """

    difference: list[Tensor]
    member: list[Tensor] | None = None
    weight: float | Tensor = 0.0

    @classmethod
    def zero(cls, params: Sequence[Tensor]) -> "Gradients":
        """Those of a pair that has no effect."""
        difference = [torch.zeros_like(param) for param in params]
        return cls(difference, member=[torch.zeros_like(param) for param in params])

    def __add__(self, other: "Gradients") -> "Gradients":
        member = self.member and other.member and add(self.member, other.member)
        return Gradients(add(self.difference, other.difference), member, self.weight + other.weight)


class Whole(NamedTuple):
    """What the baselines need of a whole step: its gradient without penalties, and its weight."""

    data_gradient: list[Tensor]
    total_weight: float


@dataclass(frozen=True)
class Measurement:
    """What an engine found for one request, on this process.

    Attributes:
        terms: Entries of (some pairs' indices, their terms). Later entries replace earlier ones.
        pair_gradients: Pairs that have no terms yet. Other processes may hold parts of them, which
            are added before any norm is taken.
        whole: For those pairs' baselines, if the step has any.
        lacks_baselines: Whether the baselines are undefined, as when examples count unequally.
    """

    terms: list[tuple[list[int], Terms]] = field(default_factory=list)
    pair_gradients: dict[int, Gradients] = field(default_factory=dict)
    whole: Whole | None = None
    lacks_baselines: Flag = False

    def without_baselines_if(self, flag: Flag) -> "Measurement":
        """The same, with the baselines marked as undefined if the flag is set."""
        return replace(self, lacks_baselines=either(self.lacks_baselines, flag))

    def with_shifts_of(self, replayed: "Measurement") -> "Measurement":
        """A measurement with the shifts of ``replayed``, and the baselines' terms of this one."""
        gradients = dict(replayed.pair_gradients)
        terms = [*self.terms, *replayed.terms]
        for pair, own in self.pair_gradients.items():
            gradients[pair] = replace(own, difference=gradients.get(pair, own).difference)
        return replace(self, terms=terms, pair_gradients=gradients)


def hidden_terms(evidence: Tensor, rate: float) -> Terms:
    """What a step adds to the log-likelihood ratio (llr) for membership, with hidden batches.

    Args:
        evidence: (sides, pairs): the log-likelihood ratio of "this candidate was in the batch"
            against "no candidate was", for the members and for any twins.
        rate: The chance that an example joins a batch.
    """
    members, *twins = hidden_log_ratio(evidence, rate)
    return {"hidden_llr_increment": members - twins[0] if twins else members}


class Pairs:
    """Makes the terms of some pairs of one micro-batch.

    Vectors are held as their coefficients in the basis, of shape (basis,) or (pairs, basis).

    Args:
        grams: The Gram matrices of each pair's basis, (pairs, basis, basis). They come ``plain``,
            ``gained`` (times the gain) and ``scaled`` (times its square, so in units of the noise).
        counts: What the micro-batch's examples add to the divisor of its loss, such as 1 each in a
            plain mean, or their numbers of tokens.
        added: The same for the members, and for any replacements: a number, or (pairs, 1).
        clipping: How the step's whole gradient is clipped.
    """

    def __init__(
        self, grams: Grams, counts: Counts, added: Sequence[Tensor | float], clipping: Clipping
    ) -> None:
        self._grams = grams
        self._counts = counts
        self._clipping = clipping
        self._num_sides = len(added)
        units = grams.units  # the coefficients of each basis vector by itself
        self._member = Candidate(units[0], added[0])
        self._replacement = Candidate(units[1], added[1]) if self._num_sides > 1 else NOTHING
        self._step_gradient = units[self._num_sides]
        self._batch_gradient = units[-2]  # item 3 of the basis, or item 2 if there is none

    def shift(self) -> Terms:
        """‖δ‖² and ⟨ε, δ⟩."""
        change = self._change(self._member, self._replacement)
        return {
            "squared_shift": square(self._grams.scaled, change),
            "noise_product": self._noise_product(change),
        }

    def baselines(self, weight: float | Tensor, total_weight: float) -> Terms:
        """The terms that need the member's own gradient, for pairs that have a twin.

        The member has this scalar ``weight`` in the step, which is positive, and all examples
        together ``total_weight``. An *incoherence* is the squared distance between the member's
        gradient and either the mean of the other examples' or its twin's. The first two terms are
        weighted and in units of the noise, for the bounds. The others are plain, for diagnostics.
        """
        member = self._member.gradient
        others_weight = total_weight - weight
        # The mean of no other examples is 0. This runs on the device, so it cannot branch.
        has_others = others_weight > _NO_OTHERS * weight
        ratio = has_others * weight / (others_weight + 1e-30)
        against_others = member - (self._step_gradient - member) * ratio
        against_twin = member - self._replacement.gradient
        vectors = torch.stack([member, against_others, against_twin])[:, None]  # type: ignore[list-item]
        in_noise_units = square(self._grams.scaled, vectors)  # (3, pairs)
        unweighted = square(self._grams.plain, vectors) / weight**2
        return {
            "squared_gradient": in_noise_units[0],
            "squared_incoherence": in_noise_units[1],
            "squared_gradient_norm": unweighted[0],
            "training_set_incoherence": unweighted[1],
            "two_sample_incoherence": unweighted[2],
        }

    def hidden(self, rate: float) -> Terms:
        """The llr increment of a test that is not told that the batch held the members."""
        # A move takes the step from having no candidate in its batch to having one.
        member_move = -self._change(self._member, NOTHING)
        moves = [member_move]
        if self._num_sides > 1:
            moves.append(member_move + self._change(self._member, self._replacement))
        # Without the member, the test would have seen the noise ε plus the member's move.
        scaled = self._grams.scaled
        evidence = [self._evidence(move) + product(scaled, member_move, move) for move in moves]
        return hidden_terms(torch.stack(evidence), rate)

    def absent_evidence(self) -> Tensor:
        """(pairs,): the log-likelihood ratio that each of some absent candidates was in the batch.

        The basis then has one side, which holds those candidates in the members' place.
        """
        return self._evidence(self._change(NOTHING, self._member))

    def _evidence(self, move: Tensor) -> Tensor:
        """⟨ε, v⟩ - ½‖v‖², where v is a move in units of the noise."""
        return self._noise_product(move) - square(self._grams.scaled, move) / 2

    def _change(self, out: Candidate, into: Candidate) -> Tensor:
        """G, less G with one candidate taken out and another put in."""
        difference = self._counts.difference(out, into, self._batch_gradient)
        if not self._clipping:
            return difference
        squared_norm = partial(square, self._grams.plain)
        real = self._clipping.of_combination(self._step_gradient, squared_norm)
        return real - self._clipping.of_combination(self._step_gradient - difference, squared_norm)

    def _noise_product(self, change: Tensor) -> Tensor:
        """⟨ε, gain × change⟩."""
        return (self._grams.gained[:, -1] * change).sum(-1)
