"""The gradients of members and stand-ins for one micro-batch: from its real pass, and from checked side passes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import filled, upload
from lightning_cmi._measure.comparison import Swap
from lightning_cmi._measure.draws import BatchDraws
from lightning_cmi._measure.plan import Reading
from lightning_cmi._measure.row_check import Picked, RowCheck
from lightning_cmi._measure.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import MicroBatch, Runner, Step
from lightning_cmi._measure.terms import Gradients
from lightning_cmi._measure.weighting import Mean, member_and_stand_in
from lightning_cmi._per_example.blocks import Block, Dense, join
from lightning_cmi._per_example.reader import RowGradients

_MAX_PAIRS = 256  # per side pass
_MAX_ELEMENTS = 2**24  # of activations or of written-out gradients, per side pass
Blocks = Iterator[tuple[Tensor, Block]]


class BatchRows:
    """One micro-batch, and the side passes beside it."""

    def __init__(
        self,
        runner: Runner,
        step: Step,
        micro: MicroBatch,
        reading: Reading,
        check: RowCheck,
        thorough: bool,
        seed: int,
    ) -> None:
        self._step, self._micro, self._reading, self._check, self._thorough = step, micro, reading, check, thorough
        self.counts, self._plan, self._real = reading.counts, reading.plan, reading.gradients
        self.draws = BatchDraws.of(runner, reading.plan, micro, reading.draws, seed)
        self._passes = SidePasses(runner, reading.plan, micro, reading.counts, self.draws)
        self._noise = dict(zip(step.update.params, step.update.noise, strict=True))
        self._is_checked = False
        check.divisor(self.counts, is_only_check=bool(self._plan.unfused))
        #: Whether the examples so far count unequally in a weighted mean, so that the step is not separable.
        self.is_uneven: Tensor | bool = False

    @property
    def weight(self) -> float:
        """An example's weight in the step, unless they count unequally."""
        return self._passes.runner.weight / (self._micro.size if isinstance(self._plan.weighting, Mean) else 1)

    def chunks(self, items: list[Any]) -> Iterator[list[Any]]:
        """Split some pairs so that memory stays bounded."""
        size = 1
        if len(items) > 1:
            per_pair = 2 * (self._real.elements_per_row + sum(p.numel() for p in self._plan.written_out))
            size = max(1, min(_MAX_PAIRS, _MAX_ELEMENTS // max(per_pair, 1)))
        return (items[start : start + size] for start in range(0, len(items), size))

    def without_penalties(self, grads: list[Tensor], times: int) -> list[Tensor]:
        """A gradient less so many times this micro-batch's penalties."""
        penalties = {p: grad for p, grad in self._real.unmatched.items() if p not in set(self._plan.written_out)}
        pairs = zip(self._step.update.params, grads, strict=True)
        return [grad - times * penalties[p] if p in penalties else grad for p, grad in pairs]

    def data_gradient(self) -> list[Tensor]:
        """This micro-batch's part of the raw gradient, without penalties."""
        return self.without_penalties(self._total(), 1)

    def present(self, swaps: Sequence[Swap]) -> tuple[Blocks, list[Tensor | float]]:
        """Each parameter's block with the members above their stand-ins, and what each side adds to the divisor."""
        rows, examples = [swap.row for swap in swaps], [x for swap in swaps for x in swap.stand_ins]
        sides, each = [(self._real, self._places(rows))], []
        counts = [self.counts.of(rows)]
        if self._plan.written_out:
            each = self._passes.one_by_one([self._micro.examples[row] for row in rows], rows)
        if examples or not (self._is_checked or self._plan.unfused):
            side, written = self._side_pass(self._passes, examples, rows[: len(examples)], rows[0], lambda row: row)
        if examples:
            sides.append((side.gradients, slice(len(examples))))
            counts.append(side.counts.of(slice(len(examples))))
            each = [torch.cat(both) for both in zip(each, written, strict=True)]
        if isinstance(self.counts.each, Tensor):
            seen = torch.cat([self.counts.each, torch.as_tensor(counts[-1])[:, 0]])
            self.is_uneven = (seen.amin() < seen.amax() * (1 - 1e-6)) | self.is_uneven
        return self._blocks(sides, each), counts

    def absent(self, examples: list[Any], count: int, seed: int) -> tuple[Blocks, Tensor | float]:
        """For ``count`` members outside the batch and then their twins. Each pair shares a fresh draw."""
        checked = self._checked_rows(self._reading.rows[0], others=2)
        rows = [len(checked) + k % count for k in range(len(examples))]
        passes = replace(self._passes, draws=self.draws.only(checked, seed))
        side, each = self._side_pass(passes, examples, rows, checked[0], checked.index)
        return self._blocks([(side.gradients, slice(len(examples)))], each), side.counts.of(slice(len(examples)))

    def written_out(self, swaps: Sequence[Swap]) -> Gradients:
        """All occurrences of one pair here, added up."""
        params, (blocks, counts) = self._step.update.params, self.present(swaps)
        sums = {param: block.dense().unflatten(0, (len(counts), -1)).sum(1) for param, block in blocks}
        sides = [
            filled(params, [sums[p][k].view(p.shape) if p in sums else None for p in params])
            for k in range(len(counts))
        ]
        totals = [count.sum() if isinstance(count, Tensor) else count * len(swaps) for count in counts]
        if len(sides) == 1 and len(swaps) == self._micro.size:
            difference = self._total()
        else:
            own = self.data_gradient() if len(sides) == 1 or isinstance(totals[0], Tensor) else sides[0]
            candidates = (member_and_stand_in(grads, totals) for grads in zip(*sides, strict=True))
            difference = [self.counts.difference(out, into, x) for (out, into), x in zip(candidates, own, strict=True)]
        return Gradients(difference, sides[0], len(swaps) * self.weight)

    def _side_pass(
        self, passes: SidePasses, examples: list[Any], rows: list[int], member_row: int, draw_row: Callable[[int], int]
    ) -> tuple[SidePass, list[Tensor]]:
        """Run some examples, with checked ones after them. Returns also the examples' gradients that are written out.

        ``draw_row`` gives the row of the passes' draws that a real row has.
        """

        def run(checked: list[int], last_only: bool = False) -> tuple[SidePass, Any, tuple[Picked, Picked]]:
            batch = examples + [self._micro.examples[row] for row in checked], [*rows, *map(draw_row, checked)]
            side = passes.read(*batch, last_only)
            check.structure(self._reading, side, is_only_check=not checked)
            return side, batch, ((self._real, self._places(checked)), (side.gradients, slice(len(examples), None)))

        check, is_settled = self._check, bool(self._plan.unfused)  # with hidden masks no row can be compared
        if is_settled:
            side, batch, _ = run([])
        elif not self._thorough:
            side, batch, both = run(self._checked_rows(member_row, others=0 if examples else 1), not examples)
            is_settled = check.quick(*both, self._noise, self.weight)
        if not is_settled:
            side, batch, both = run(self._checked_rows(member_row, others=2))
            check.full(*both, self._noise, self.weight)
        self._is_checked, each = True, passes.one_by_one(*batch) if self._plan.written_out else []
        if each:
            check.sums(each, [side.gradients.totals[p] for p in self._plan.written_out], self.weight)
        return side, [values[: len(examples)] for values in each]

    def _blocks(self, sides: list[tuple[RowGradients, Tensor | slice]], each: list[Tensor]) -> Blocks:
        written = dict(zip(self._plan.written_out, each, strict=True))
        for param in dict.fromkeys(param for gradients, _ in sides for param in gradients.uses):
            if param not in written:
                yield param, join(*(gradients.blocks(param, pick) for gradients, pick in sides))
        yield from ((param, Dense(values)) for param, values in written.items())

    def _checked_rows(self, member_row: int, others: int) -> list[int]:
        """The member's row and some others, if possible of examples that are no members."""
        return [member_row, *[row for row in reversed(self._reading.rows) if row != member_row][:others][::-1]]

    def _places(self, rows: list[int]) -> Tensor | slice:
        """Where some rows of the micro-batch are among those that were read."""
        first = self._reading.rows.index(rows[0]) if rows else 0
        if self._reading.rows[first : first + len(rows)] == rows:
            return slice(first, first + len(rows))
        place_of = {row: place for place, row in enumerate(self._reading.rows)}
        return upload([place_of[row] for row in rows], self._step.update.params[0].device, torch.long)

    def _total(self) -> list[Tensor]:
        params = self._step.update.params
        return self._step.raw if self._step.is_one_pass else filled(params, [self._real.totals.get(p) for p in params])
