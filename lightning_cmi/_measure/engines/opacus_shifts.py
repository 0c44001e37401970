"""From clipped per-example gradients to the terms of one comparison."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.tensors import upload
from lightning_cmi._measure.comparisons.comparison import Request, Swap
from lightning_cmi._measure.comparisons.weighting import SUMMED, Clipping
from lightning_cmi._measure.engines.opacus_rows import ClippedExamples, PrivateRows, Rows
from lightning_cmi._measure.step import MicroBatch, Step
from lightning_cmi._measure.terms import Pairs, Terms, hidden_terms
from lightning_cmi._optim.opacus import PrivateUpdate
from lightning_cmi._per_example.blocks import Dense
from lightning_cmi._per_example.products import Basis

_MAX_ELEMENTS = 2**23  # of gradients, per side pass
_MIN_ROWS = 32  # that a side pass may have, however small the real batches are
Parts = list[tuple[list[int], Terms]]


class ClippedShifts:
    """The terms of one request. ``total`` is G."""

    def __init__(self, step: Step, request: Request, total: list[Tensor]) -> None:
        self.request, self._update = request, cast(PrivateUpdate, step.update)
        self._weighting = ClippedExamples(self._update.max_norm)
        self._basis = Basis(
            self._update.params, self._update.gains, [total, self._update.noise], False
        )
        self._parts: Parts = []
        self._shared: dict[int, tuple[Rows, int]] = {}
        by_memory = _MAX_ELEMENTS // sum(param.numel() for param in self._update.params)
        self._max_rows = min(
            by_memory, max(_MIN_ROWS, *(micro.size for micro in step.micro_batches))
        )

    def measure(self, rows: dict[MicroBatch, PrivateRows]) -> "ClippedShifts":
        """Run the side passes. Pairs that other processes hold too are kept for ``parts``."""
        request, by_pair = self.request, self.request.by_pair()
        for count in sorted(set(map(len, by_pair.values()))):
            for pairs in self._chunks(
                [p for p, x in by_pair.items() if len(x) == count and p not in request.shared]
            ):
                self._add_present(
                    pairs, self._clipped_sums([by_pair[pair] for pair in pairs], rows), count
                )
        for pair in sorted(by_pair.keys() & request.shared.keys()):
            self._shared[pair] = (self._clipped_sums([by_pair[pair]], rows), len(by_pair[pair]))
        for pairs in self._chunks(list(request.absent)):
            assert request.rate is not None
            grads = next(iter(rows.values())).absent(
                [request.absent[x] for x in pairs], request.seed + 1 + pairs[0]
            )
            evidence = self._pairs(self._weighting.clip_(grads), len(grads[0])).absent_evidence()
            self._parts.append((pairs, hidden_terms(evidence.view(-1, len(pairs)), request.rate)))
        return self

    def parts(self, ranks: Ranks) -> Parts:
        """The terms that this process gives. Every process must call this."""
        params = self._update.params
        for pair, owner in self.request.shared.items():
            own, count = self._shared.get(pair, ([], 0))
            sides, occurrences = ranks.gather([len(own[0]) if own else 0, count]).T
            sums = own or [param.new_zeros(int(sides.max()), param.numel()) for param in params]
            ranks.add_up(sums)
            if owner == ranks.rank:
                self._add_present([pair], sums, int(occurrences.sum()))
        return self._parts

    def _chunks(self, pairs: list[int]) -> Iterator[list[int]]:
        """Split some pairs, so that a side pass needs about as much memory as the real one at most."""
        size = max(1, self._max_rows // len(next(iter(self.request.absent.values()), [None])))
        return (pairs[start : start + size] for start in range(0, len(pairs), size))

    def _clipped_sums(self, pairs: list[list[Swap]], rows: dict[MicroBatch, PrivateRows]) -> Rows:
        """What each member adds to G, over all its occurrences, and below them the same for the stand-ins."""
        count, sides = len(pairs), 1 + len(pairs[0][0].stand_ins)
        sums = [param.new_zeros(sides * count, param.numel()) for param in self._update.params]
        for micro, part in rows.items():
            if here := [
                (place, swap)
                for place, swaps in enumerate(pairs)
                for swap in swaps
                if swap.micro is micro
            ]:
                places = upload([place for place, _ in here], sums[0].device, torch.long)
                found = part.present(
                    [swap.row for _, swap in here], [x for _, swap in here for x in swap.stand_ins]
                )
                for side, grads in enumerate(found):
                    for total, clipped in zip(sums, self._weighting.clip_(grads), strict=True):
                        total.index_add_(0, places + side * count, clipped)
        return sums

    def _add_present(self, pairs: list[int], sums: Rows, occurrences: int) -> None:
        found, rate = self._pairs(sums, len(pairs)), self.request.rate
        terms = found.shift() | (found.hidden(rate) if rate else {})
        if len(sums[0]) > len(pairs):
            terms |= found.baselines(occurrences, self.request.num_examples)
        self._parts.append((pairs, terms))

    def _pairs(self, clipped: Rows, count: int) -> Pairs:
        sides = len(clipped[0]) // count
        grams = self._basis.grams(
            zip(self._update.params, map(Dense, clipped), strict=True), sides, count
        )
        return Pairs(grams, SUMMED, (0.0,) * sides, Clipping())
