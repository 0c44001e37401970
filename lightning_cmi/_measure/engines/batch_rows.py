"""The per-example gradients that one micro-batch gives the layer-wise engine.

A *member* is a followed training example. Its *replacement* is its held-out twin, if it has one,
and both are *candidates* for a place in the batch. The gradients of members in the batch were read
from training's real pass. Those of all other candidates come from *side passes*, which run the
training step on batches that are built here. Each side pass also holds a few rows of the real
batch, which the row checks compare. ``Layerwise`` turns the gradients into terms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import filled, upload
from lightning_cmi._measure.calibration.plan import CHANGED_DIVISOR, Reading
from lightning_cmi._measure.checks import row_check
from lightning_cmi._measure.checks.row_check import Picked, TwoPasses
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.checks.verdict import PASSED, SAW_NOTHING, Flag, Verdict, either
from lightning_cmi._measure.comparisons.comparison import Swap
from lightning_cmi._measure.comparisons.weighting import NOTHING, Blocks, Candidate
from lightning_cmi._measure.engines.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import COUPLED, NeedsReplay, Step
from lightning_cmi._measure.terms import Gradients
from lightning_cmi._per_example.blocks import Dense, join

#: A side pass takes as many pairs as keep its activations and gradients under this many numbers.
_MAX_ELEMENTS = 2**24
_UNEVEN = 1e-6  # the relative difference above which two examples count unequally


class Sides(NamedTuple):
    """The gradients of k members, and of their k replacements if they have any.

    Attributes:
        blocks: Each parameter with its block of k or 2k rows, the members first. It is an iterator,
            so that only one parameter's block is in memory, and can be read once.
        counts: For the members, and then for any replacements, what each adds to the denominator of
            the loss's mean: a number, or (k, 1).
    """

    blocks: Blocks
    counts: list[Tensor | float]


class _SideBatch(NamedTuple):
    """What goes into one side pass. A *draw row* says whose dropout masks an example gets."""

    examples: list[Any]
    draw_rows: list[int]
    checked_rows: list[int]  # of the real batch, whose examples follow the others
    checked_draw_rows: list[int]


class BatchRows:
    """One micro-batch, and the side passes beside it.

    Args:
        step: The update that it belongs to.
        reading: What was read from its real pass.
        passes: Runs side passes in its place.
        rounding: For the row checks.
        full_check: Whether side passes get the full row check, rather than the quick one.
        num_checked: How many real rows join each side pass.

    Attributes:
        counts: What its examples add to the divisor of its loss.
        fold_differences: The table that its real pass has added the folds' differences to.
        has_threshold: Whether its loss is clamped, or the like, after it has become a scalar.
        verdict: That of all checks so far.
        lacks_baselines: Whether the examples so far count unequally in a weighted mean. An example
            then has no weight of its own, which the bounds of Li et al. and Negrea et al. need.
    """

    def __init__(
        self,
        step: Step,
        reading: Reading,
        passes: SidePasses,
        rounding: Rounding,
        *,
        full_check: bool,
        num_checked: int,
    ) -> None:
        if reading.obstacle or reading.loss is None:
            raise NeedsReplay(reading.obstacle or CHANGED_DIVISOR)
        self._step = step
        self._micro = passes.micro
        self._plan = passes.plan
        self._row_choice = reading.choice
        self._real = reading.gradients
        self._real_loss = reading.loss
        self._rounding = rounding
        self._full_check = full_check
        self._num_checked = num_checked
        # The update's noise serves the row checks as random directions.
        self._directions = dict(zip(step.update.params, step.update.noise, strict=True))
        self._is_checked = False
        self.passes = passes
        self.counts = reading.loss.counts
        self.fold_differences = reading.fold_differences
        self.has_threshold = reading.has_threshold
        self.lacks_baselines: Flag = False
        self.verdict = PASSED
        # The real pass's own divisor must follow the plan, as each side pass's must.
        self._note(Verdict(failed=reading.loss.breaks(self._plan.averaging, real=reading.loss)))

    @property
    def weight(self) -> float:
        """An example's weight in the step, unless examples count unequally."""
        return self.passes.weighting.example_weight(self._micro.size, self.passes.runner.weight)

    @cached_property
    def _pairs_that_fit(self) -> int:
        """How many pairs a side pass has the memory for. It is 0 if even one needs more."""
        materialized = sum(param.numel() for param in self._plan.materialized)
        per_pair = 2 * (self._real.elements_per_row + materialized)
        return min(self.passes.max_pairs, _MAX_ELEMENTS // max(per_pair, 1))

    def chunks(self, pairs: list[Any], *, fewest: int = 1) -> Iterator[list[Any]]:
        """Split a list with one item per pair, so that the memory of a side pass stays bounded."""
        size = max(fewest, self._pairs_that_fit) if len(pairs) > fewest else fewest
        return (pairs[start : start + size] for start in range(0, len(pairs), size))

    def without_penalties(self, grads: list[Tensor], times: int) -> list[Tensor]:
        """``grads - times × (the gradient of this batch's penalties)``, for each parameter."""
        penalties = self._real.unmatched
        # A materialized gradient has the penalty inside each example's, where it stays.
        penalized = penalties.keys() - set(self._plan.materialized)
        params = zip(self._step.update.params, grads, strict=True)
        return [grad - times * penalties[p] if p in penalized else grad for p, grad in params]

    def data_gradient(self) -> list[Tensor]:
        """This micro-batch's part of the gradient before clipping, without penalties."""
        return self.without_penalties(self._total(), times=1)

    def of_present(self, swaps: Sequence[Swap]) -> Sides:
        """The gradients of some members in this batch, and of their replacements."""
        rows = [swap.row for swap in swaps]
        replacements = [example for swap in swaps for example in swap.replacements]
        picked = [Picked(self._real, self._places(rows))]
        counts = [self.counts.of(rows)]
        members = [self._micro.examples[row] for row in rows]
        materialized = self.passes.one_by_one(members, rows, counts[0])

        if replacements:
            checked = self._checked_beside(rows[0], replacements)
            batch = _SideBatch(replacements, rows, checked, checked)
            side, replaced = self._side_pass(self.passes, batch)
            picked.append(Picked(side.gradients, slice(len(rows))))
            counts.append(side.loss.counts.of(slice(len(rows))))
            materialized = [torch.cat(both) for both in zip(materialized, replaced, strict=True)]
            self._note_counts(counts[1])
        else:
            self.check(rows[0])
        return Sides(self._blocks(picked, materialized), counts)

    def check(self, member_row: int | None = None) -> None:
        """Run a side pass for the row checks alone, unless this batch has had one already."""
        if not self._is_checked and (checked := self._checked_rows(member_row, [])):
            self._side_pass(self.passes, _SideBatch([], [], checked, checked))

    def of_absent(self, candidates: list[Any], num_pairs: int, seed: int) -> Sides:
        """The gradients of members outside the batch, followed by those of their twins.

        Each is only compared with the batch as it is, so the result treats all as members, and has
        one entry in ``counts``. The candidates of one pair share fresh draws from ``seed``.
        """
        checked = self._checked_rows(None, candidates)
        passes = replace(self.passes, draws=self.passes.draws.only(checked or [0], seed))
        first_fresh = max(len(checked), 1)  # the rows before it keep the real batch's draws
        draw_rows = [first_fresh + place % num_pairs for place in range(len(candidates))]
        batch = _SideBatch(candidates, draw_rows, checked, list(range(len(checked))))
        side, materialized = self._side_pass(passes, batch)
        places = slice(len(candidates))
        blocks = self._blocks([Picked(side.gradients, places)], materialized)
        return Sides(blocks, [side.loss.counts.of(places)])

    def pair_gradients(self, swaps: Sequence[Swap]) -> Gradients:
        """The effect of all occurrences of one pair in this batch, as whole gradients."""
        params, (blocks, counts) = self._step.update.params, self.of_present(swaps)
        # Per parameter, (sides, elements).
        sums = {p: block.dense().unflatten(0, (len(counts), -1)).sum(1) for p, block in blocks}
        sides = []
        for side, added in enumerate(counts):
            grads = [sums[p][side].view(p.shape) if p in sums else None for p in params]
            total = added.sum() if isinstance(added, Tensor) else added * len(swaps)
            sides.append([Candidate(grad, total) for grad in filled(params, grads)])
        members, replacements = sides[0], sides[1] if len(sides) > 1 else [NOTHING] * len(params)

        if self.is_emptied_by(swaps):
            difference = self._total()
        else:
            changes = zip(members, replacements, self.data_gradient(), strict=True)
            difference = [self.counts.difference(*change) for change in changes]
        member = [torch.as_tensor(candidate.gradient) for candidate in members]
        return Gradients(difference, member, len(swaps) * self.weight)

    def is_emptied_by(self, swaps: Sequence[Swap]) -> bool:
        """Whether these swaps leave no example, so that the batch's penalties go as well."""
        is_emptied = len(swaps) == self._micro.size and not swaps[0].replacements
        return is_emptied and self.passes.weighting.has_penalties

    def _checked_beside(self, member_row: int, replacements: Sequence[Any]) -> list[int]:
        """The real rows that join a pass of replacements. Usually every pass gets some.

        If examples are so large that a pass holds only two replacements, a batch is checked just
        once: by one row in its first pass, or by several in a pass of their own, to save memory.
        With padding that is not done, since each pass then tries another padded length.
        """
        are_large = len(replacements) >= 2 and not self._pairs_that_fit
        if are_large and not self._row_choice.has_padding_with(replacements):
            if self._num_checked > 1:
                self.check(member_row)
            if self._is_checked:
                return []
        return self._checked_rows(member_row, replacements)

    def _checked_rows(self, member_row: int | None, others: Sequence[Any]) -> list[int]:
        """The real rows to run beside ``others``.

        To see whether padding reaches the loss, a row must be padded in one pass and not in the
        other. Where ``others`` are too long for that, such a row gets a pass of its own here.
        """
        # A row with a hidden dropout mask cannot be compared, and Opacus has empty batches.
        if self._plan.unfused or not self._micro.size:
            self._note(SAW_NOTHING)
            return []
        checked = self._row_choice.for_pass(
            member_row, others, self._num_checked, is_quick=not self._full_check
        )
        if not checked.sees_padding:
            self._note(SAW_NOTHING)
        if checked.alone is not None:
            alone = self._filled_up([checked.alone], num_others=0)
            self._side_pass(self.passes, _SideBatch([], [], alone, alone))
        return self._filled_up(checked.rows, len(others))

    def _filled_up(self, rows: list[int], num_others: int) -> list[int]:
        """The checked rows, with the first repeated until the pass's size is not 1 or the real one.

        Many steps fail on a batch of one. At the real size, no dependence on the size would show.
        """
        while num_others + len(rows) in (1, self._micro.size):
            rows = [*rows, rows[0]]
        return rows

    def _side_pass(self, passes: SidePasses, batch: _SideBatch) -> tuple[SidePass, list[Tensor]]:
        """Run and check one side pass.

        Returns also, for each materialized parameter, the gradients of ``batch.examples``.
        """
        examples = batch.examples + [self._micro.examples[row] for row in batch.checked_rows]
        draw_rows = batch.draw_rows + batch.checked_draw_rows
        needs_all_layers = batch.examples or self._full_check or self._plan.materialized
        side = passes.read(examples, draw_rows, last_only=not needs_all_layers)
        rounding, count = self._rounding, len(batch.examples)
        self._is_checked = True

        self._note(Verdict(failed=side.loss.breaks(self._plan.averaging, self._real_loss)))
        self._note(
            row_check.check_penalties(
                self._real, side.gradients, side.rescaling, rounding.tolerance
            )
        )
        if batch.checked_rows and self._plan.layouts:
            real_rows = Picked(self._real, self._places(batch.checked_rows))
            side_rows = Picked(side.gradients, slice(count, None))
            check = row_check.check_all_layers if self._full_check else row_check.check_last_layers
            self._note(
                check(TwoPasses(real_rows, side_rows, self._directions, self.weight), rounding)
            )
        if not self._plan.materialized:
            return side, []
        each = passes.one_by_one(examples, draw_rows, side.loss.counts.of(slice(None)))
        together = [side.gradients.totals[param] for param in self._plan.materialized]
        self._note(row_check.check_sum_of_examples(each, together, self.weight, rounding))
        return side, [grads[:count] for grads in each]

    def _note(self, verdict: Verdict) -> None:
        """Add a verdict. A failure that the host knows of ends the attempt at once."""
        if verdict.failed is True:  # a Python bool. Testing a tensor would wait for the device.
            raise NeedsReplay(COUPLED)
        self.verdict |= verdict

    def _note_counts(self, added: Tensor | float) -> None:
        """See whether the real examples and some replacements all count alike."""
        if isinstance(self.counts.each, Tensor) and isinstance(added, Tensor):
            least, most = torch.cat([self.counts.each, added[:, 0]]).aminmax()
            self.lacks_baselines = either(self.lacks_baselines, least < most * (1 - _UNEVEN))

    def _blocks(self, picked: list[Picked], materialized: list[Tensor]) -> Blocks:
        """Each parameter's block of all picked rows, each scaled as it enters the gradient."""

        def joined() -> Blocks:
            dense = dict(zip(self._plan.materialized, materialized, strict=True))
            for param in dict.fromkeys(param for side in picked for param in side.gradients.uses):
                if param not in dense:
                    yield param, join(*(x.gradients.blocks(param, x.places) for x in picked))
            yield from ((param, Dense(grads)) for param, grads in dense.items())

        return self.passes.weighting.contributions(joined())

    def _places(self, rows: list[int]) -> Tensor | slice:
        """Where some rows of the micro-batch are among those that were read."""
        read = self._row_choice.rows
        first = read.index(rows[0])
        if read[first : first + len(rows)] == rows:
            return slice(first, first + len(rows))
        place_of = {row: place for place, row in enumerate(read)}
        device = self._step.update.params[0].device
        return upload([place_of[row] for row in rows], device, torch.long)

    def _total(self) -> list[Tensor]:
        """This micro-batch's part of the raw gradient."""
        if self._step.is_one_pass:
            return self._step.raw
        params = self._step.update.params
        return filled(params, [self._real.totals.get(param) for param in params])
