"""The gradients of members and stand-ins for one micro-batch: from its real pass, and from checked side passes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import filled, upload
from lightning_cmi._measure.calibration.plan import CHANGED_DIVISOR, Reading
from lightning_cmi._measure.checks.ledger import COUPLED
from lightning_cmi._measure.checks.row_check import Picked, RowCheck
from lightning_cmi._measure.checks.verdict import PASSED, SAW_NOTHING, Flag, Verdict, either
from lightning_cmi._measure.comparisons.comparison import Swap
from lightning_cmi._measure.comparisons.weighting import Mean, member_and_stand_in
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, Step
from lightning_cmi._measure.terms import Gradients
from lightning_cmi._per_example.blocks import Block, Dense, join

_MAX_PAIRS = 256  # per side pass
_MAX_ELEMENTS = 2**24  # of activations or of written-out gradients, per side pass
_FULL_CHECK_ROWS = 3
Blocks = Iterator[tuple[Tensor, Block]]


class BatchRows:
    """One micro-batch, and the side passes beside it. ``verdict`` collects the checks of them all.

    Args:
        full_check: Whether side passes get the full row check, rather than the quick one.
        seed: For random draws beyond those of the real pass.
    """

    def __init__(
        self,
        runner: Runner,
        step: Step,
        micro: MicroBatch,
        reading: Reading,
        check: RowCheck,
        *,
        full_check: bool,
        seed: int,
    ) -> None:
        if reading.obstacle or reading.loss is None:
            raise NeedsReplay(reading.obstacle or CHANGED_DIVISOR)
        self._step, self._micro = step, micro
        self._plan, self._choice = reading.plan, reading.choice
        self._real, self._real_loss = reading.gradients, reading.loss
        self._check, self._full_check = check, full_check
        self.counts = reading.loss.counts
        self.draws = BatchDraws.of(runner, reading.plan, micro, reading.draws, seed)
        self._passes = SidePasses(runner, reading.plan, micro, self.counts, self.draws)
        self._noise = dict(zip(step.update.params, step.update.noise, strict=True))
        self._is_checked = False
        self.verdict = PASSED
        self._note(Verdict(failed=reading.loss.breaks(self._plan.averaging, reading.loss)))
        #: Whether the examples so far count unequally in a weighted mean, so that the step is not separable.
        self.is_uneven: Flag = False

    @property
    def weight(self) -> float:
        """An example's weight in the step, unless they count unequally."""
        return self._passes.runner.weight / (
            self._micro.size if isinstance(self._plan.weighting, Mean) else 1
        )

    def chunks(self, items: list[Any]) -> Iterator[list[Any]]:
        """Split some pairs so that memory stays bounded."""
        size = 1
        if len(items) > 1:
            per_pair = 2 * (
                self._real.elements_per_row + sum(p.numel() for p in self._plan.written_out)
            )
            size = max(1, min(_MAX_PAIRS, _MAX_ELEMENTS // max(per_pair, 1)))
        return (items[start : start + size] for start in range(0, len(items), size))

    def without_penalties(self, grads: list[Tensor], times: int) -> list[Tensor]:
        """A gradient less so many times this micro-batch's penalties."""
        penalties = {
            p: grad
            for p, grad in self._real.unmatched.items()
            if p not in set(self._plan.written_out)
        }
        pairs = zip(self._step.update.params, grads, strict=True)
        return [grad - times * penalties[p] if p in penalties else grad for p, grad in pairs]

    def data_gradient(self) -> list[Tensor]:
        """This micro-batch's part of the raw gradient, without penalties."""
        return self.without_penalties(self._total(), 1)

    def present(self, swaps: Sequence[Swap]) -> tuple[Blocks, list[Tensor | float]]:
        """Each parameter's block with the members above their stand-ins, and what each side adds to the divisor."""
        rows, stand_ins = (
            [swap.row for swap in swaps],
            [x for swap in swaps for x in swap.stand_ins],
        )
        sides, counts = [Picked(self._real, self._places(rows))], [self.counts.of(rows)]
        each = []
        if self._plan.written_out:
            each = self._passes.one_by_one(
                [self._micro.examples[row] for row in rows], rows, counts[0]
            )
        if stand_ins or not (self._is_checked or self._plan.unfused):
            checked = self._checked_rows(rows[0], stand_ins)
            side, written = self._side_pass(
                self._passes, stand_ins, rows[: len(stand_ins)], checked, checked
            )
        if stand_ins:
            sides.append(Picked(side.gradients, slice(len(stand_ins))))
            counts.append(side.loss.counts.of(slice(len(stand_ins))))
            each = [torch.cat(both) for both in zip(each, written, strict=True)]
        if isinstance(self.counts.each, Tensor) and stand_ins:
            least, most = torch.cat([self.counts.each, torch.as_tensor(counts[-1])[:, 0]]).aminmax()
            self.is_uneven = either(self.is_uneven, least < most * (1 - 1e-6))
        return self._blocks(sides, each), counts

    def absent(self, examples: list[Any], count: int, seed: int) -> tuple[Blocks, Tensor | float]:
        """For ``count`` members outside the batch and then their twins. Each pair shares a fresh draw."""
        checked = self._checked_rows(self._choice.rows[0], examples)
        draw_rows = [len(checked) + k % count for k in range(len(examples))]
        passes = replace(self._passes, draws=self.draws.only(checked or [0], seed))
        side, each = self._side_pass(
            passes, examples, draw_rows, checked, list(range(len(checked)))
        )
        candidates = slice(len(examples))
        return self._blocks([Picked(side.gradients, candidates)], each), side.loss.counts.of(
            candidates
        )

    def written_out(self, swaps: Sequence[Swap]) -> Gradients:
        """All occurrences of one pair here, added up."""
        params, (blocks, counts) = self._step.update.params, self.present(swaps)
        sums = {
            param: block.dense().unflatten(0, (len(counts), -1)).sum(1) for param, block in blocks
        }
        sides = [
            filled(params, [sums[p][k].view(p.shape) if p in sums else None for p in params])
            for k in range(len(counts))
        ]
        totals = [
            count.sum() if isinstance(count, Tensor) else count * len(swaps) for count in counts
        ]
        if len(sides) == 1 and len(swaps) == self._micro.size:
            difference = self._total()
        else:
            own = (
                self.data_gradient()
                if len(sides) == 1 or isinstance(totals[0], Tensor)
                else sides[0]
            )
            candidates = (member_and_stand_in(grads, totals) for grads in zip(*sides, strict=True))
            difference = [
                self.counts.difference(out, into, x)
                for (out, into), x in zip(candidates, own, strict=True)
            ]
        return Gradients(difference, sides[0], len(swaps) * self.weight)

    def _checked_rows(self, member_row: int, stand_ins: Sequence[Any]) -> list[int]:
        """The real rows that join these stand-ins. If they cannot show padding, another pass does."""
        if self._plan.unfused:  # a row with a hidden dropout mask cannot be compared with another
            self._note(SAW_NOTHING)
            return []
        count = _FULL_CHECK_ROWS if self._full_check else 1
        checked = self._choice.for_pass(member_row, stand_ins, count)
        if not checked.sees_padding:
            self._note(SAW_NOTHING)
        if checked.alone is not None:
            twice = self._filled_up([checked.alone], 0)
            self._side_pass(self._passes, [], [], twice, twice)
        return self._filled_up(checked.rows, len(stand_ins))

    def _filled_up(self, rows: list[int], num_stand_ins: int) -> list[int]:
        """The checked rows, with the first repeated as needed.

        Many steps fail on a batch of one. And at the real size, a dependence on the size would not show.
        """
        while (size := num_stand_ins + len(rows)) == 1 or size == self._micro.size:
            rows = [*rows, rows[0]]
        return rows

    def _side_pass(
        self,
        passes: SidePasses,
        stand_ins: list[Any],
        draw_rows: list[int],
        checked: list[int],
        checked_draw_rows: list[int],
    ) -> tuple[SidePass, list[Tensor]]:
        """Run some stand-ins, with the ``checked`` real rows after them, and check the pass.

        The two lists of draw rows say which row of ``passes.draws`` each example gets. Returns also
        the stand-ins' gradients that are written out.
        """
        examples = stand_ins + [self._micro.examples[row] for row in checked]
        all_draw_rows = draw_rows + checked_draw_rows
        last_only = not (stand_ins or self._full_check or self._plan.written_out)
        side = passes.read(examples, all_draw_rows, last_only=last_only)
        self._note(Verdict(failed=side.loss.breaks(self._plan.averaging, self._real_loss)))
        self._note(self._check.penalties(self._real, side))
        if checked and self._plan.layouts:
            compare = self._check.full if self._full_check else self._check.quick
            both = (
                Picked(self._real, self._places(checked)),
                Picked(side.gradients, slice(len(stand_ins), None)),
            )
            self._note(compare(*both, self._noise, self.weight))
        each = []
        if self._plan.written_out:
            each = passes.one_by_one(examples, all_draw_rows, side.loss.counts.of(slice(None)))
            self._note(
                self._check.sums(
                    each, [side.gradients.totals[p] for p in self._plan.written_out], self.weight
                )
            )
        self._is_checked = True
        return side, [values[: len(stand_ins)] for values in each]

    def _note(self, verdict: Verdict) -> None:
        """A failure that the host knows of ends the attempt, since what follows may not even run."""
        if verdict.failed is True:
            raise NeedsReplay(COUPLED)
        self.verdict |= verdict

    def _blocks(self, sides: list[Picked], each: list[Tensor]) -> Blocks:
        written = dict(zip(self._plan.written_out, each, strict=True))
        for param in dict.fromkeys(param for gradients, _ in sides for param in gradients.uses):
            if param not in written:
                yield param, join(*(gradients.blocks(param, pick) for gradients, pick in sides))
        yield from ((param, Dense(values)) for param, values in written.items())

    def _places(self, rows: list[int]) -> Tensor | slice:
        """Where some rows of the micro-batch are among those that were read."""
        first = self._choice.rows.index(rows[0]) if rows else 0
        if self._choice.rows[first : first + len(rows)] == rows:
            return slice(first, first + len(rows))
        place_of = {row: place for place, row in enumerate(self._choice.rows)}
        return upload(
            [place_of[row] for row in rows], self._step.update.params[0].device, torch.long
        )

    def _total(self) -> list[Tensor]:
        params = self._step.update.params
        return (
            self._step.raw
            if self._step.is_one_pass
            else filled(params, [self._real.totals.get(p) for p in params])
        )
