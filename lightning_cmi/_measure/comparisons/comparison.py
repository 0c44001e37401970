"""What the real run is compared with: who stands in a member's place, and whether the test knows the batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.kept import KeptCandidates
from lightning_cmi._data.sample import Sample
from lightning_cmi._measure.step import MicroBatch, Step


@dataclass(frozen=True)
class Swap:
    """One occurrence of a pair's member, and the examples that take its place: a fresh draw of its twin, or none."""

    pair: int
    micro: MicroBatch
    row: int
    stand_ins: tuple[Any, ...]


@dataclass(frozen=True)
class Request:
    """What one comparison needs an engine to measure in one step, on this process."""

    num_pairs: int
    swaps: list[Swap]
    seed: int
    num_examples: int  # of the step, over all processes
    changes_size: bool  # whether batches are compared with ones of another size
    #: Pairs that several processes hold, each with the process that gives its terms.
    shared: dict[int, int] = field(default_factory=dict)
    #: If the batches are hidden: their rate, and for each absent pair fresh draws of its member and stand-ins.
    rate: float | None = None
    absent: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    #: Those candidates and the present pairs', if they can be read straight from tensors.
    kept: KeptCandidates | None = None

    def __bool__(self) -> bool:
        return bool(self.swaps or self.absent)

    def by_pair(self) -> dict[int, list[Swap]]:
        """The swaps of each pair that is present."""
        found: dict[int, list[Swap]] = {}
        for swap in self.swaps:
            found.setdefault(swap.pair, []).append(swap)
        return found


def swapped(micro: MicroBatch, swaps: Sequence[Swap]) -> tuple[list[Any], list[int]]:
    """The micro-batch's examples after those of the swaps that are in it, and the row that each stands for."""
    changed = {swap.row: swap.stand_ins for swap in swaps if swap.micro is micro}
    kept = [
        (x, row) for row, example in enumerate(micro.examples) for x in changed.get(row, (example,))
    ]
    return [example for example, _ in kept], [row for _, row in kept]


@dataclass(frozen=True)
class Comparison:
    """The run against the one in which each member is replaced by its entry in each of ``stand_ins``.

    With the twins as the only such sample that is ``CMIBound``'s comparison. With none, the member is left out.
    """

    members: Sample
    stand_ins: tuple[Sample, ...]
    hide_batches: bool
    seed: int
    earlier_updates: int
    _kept: list[KeptCandidates] = field(default_factory=list, init=False)  # made at the first step

    def request(self, step: Step, ranks: Ranks) -> Request:
        """Find the members of a step, and fetch what stands in for them. Every process must call this."""
        place_of, count = self.members.place_of, len(self.members.indices)
        found = [
            (m, row)
            for m in step.micro_batches
            for row in m.member_rows
            if m.indices[row] in place_of
        ]
        pairs = [place_of[micro.indices[row]] for micro, row in found]
        seed = self._seed("twins", step, ranks)
        swaps = [
            Swap(pair, *at, new)
            for pair, at, new in zip(pairs, found, self._draw(pairs, seed), strict=True)
        ]
        size, present = sum(micro.size for micro in step.micro_batches), set(pairs)
        request = Request(
            count, swaps, seed, size, changes_size=self.hide_batches or not self.stand_ins
        )
        if ranks.world_size > 1:
            table = ranks.gather(
                [*(pair in present for pair in range(count)), request.num_examples]
            )
            several = (table[:, :-1].sum(0) > 1).nonzero()[:, 0].tolist()
            shared = {pair: int(table[:, pair].argmax()) for pair in several}
            request = replace(request, shared=shared, num_examples=int(table[:, -1].sum()))
        return self._with_absent(request, present, step, ranks) if self.hide_batches else request

    def trial(self, micro: MicroBatch, request: Request) -> Request:
        """A request as if the first row held a member."""
        return replace(
            request,
            swaps=[Swap(0, micro, 0, self._draw([0], request.seed)[0])],
            shared={},
            absent={},
        )

    def _with_absent(
        self, request: Request, present: set[int], step: Step, ranks: Ranks
    ) -> Request:
        own = [
            pair
            for pair, index in enumerate(self.members.indices)
            if index % ranks.world_size == ranks.rank
        ]
        if own and not self._kept:
            self._kept.append(KeptCandidates([self.members, *self.stand_ins], own))
        for kept in self._kept:
            kept.refresh()
            if kept.by_pair:
                absent = {
                    pair: examples for pair, examples in kept.by_pair.items() if pair not in present
                }
                return replace(request, rate=step.rate, absent=absent, kept=kept)
        pairs, seed = (
            [pair for pair in own if pair not in present],
            self._seed("absent", step, ranks),
        )
        drawn = zip(pairs, self.members.draw(pairs, seed), self._draw(pairs, seed + 1), strict=True)
        return replace(
            request, rate=step.rate, absent={pair: (x, *others) for pair, x, others in drawn}
        )

    def _draw(self, pairs: list[int], seed: int) -> list[tuple[Any, ...]]:
        drawn = [sample.draw(pairs, seed) for sample in self.stand_ins]
        return [tuple(examples[k] for examples in drawn) for k in range(len(pairs))]

    def _seed(self, role: str, step: Step, ranks: Ranks) -> int:
        return derive_seed(role, self.seed, self.earlier_updates + step.number, ranks.rank)
