"""Checks, at every measured step, that examples have gradients of their own.

Examples of the real batch join the side pass. In a separable step their gradients do not depend on their neighbours, so
they must come out the same in both passes. The quick check takes one member, and the last layers alone: these see all
of its forward pass, and all that the loss does with it. The full check takes two more examples, and every layer.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks import COUPLED, Checks
from lightning_cmi._measure.plan import Reading
from lightning_cmi._measure.side_pass import SidePass
from lightning_cmi._measure.step import NeedsReplay, RareCoupling
from lightning_cmi._measure.weighting import Counts
from lightning_cmi._per_example.blocks import Block, join
from lightning_cmi._per_example.reader import RowGradients

#: The checked rows' gradients in one pass: all that was read from it, and where they are among those rows.
Picked = tuple[RowGradients, Tensor | slice]


def compare_rows(parts: Iterable[tuple[Sequence[Block], Sequence[Block], Tensor]]) -> tuple[Tensor, Tensor]:
    """How far each row's gradient differs between two passes, and its size.

    Each part has a parameter's blocks in both, and a standard normal tensor. The norms are compared, and the products
    with that tensor. The norm of the difference itself would lose half of the digits.
    """
    found = []
    for one, other, noise in parts:
        block = join(one, other)
        found.append(torch.stack([block.gram(1).view(-1), block.project(noise)]))
    squares, projections = sum(found[1:], found[0]).view(2, 2, -1).unbind()
    sizes = squares.clamp_min(0).sqrt()
    return torch.maximum(sizes.diff(dim=0).abs(), projections.diff(dim=0).abs())[0], sizes.amax(0)


class RowCheck:
    """Lives as long as the fit. ``weight`` is about that of one example in the step."""

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._largest: Tensor | None = None
        self._has_quick_checks = False
        self._was_wrong: Tensor | None = None

    def quick(self, real: Picked, side: Picked, noise: dict[Tensor, Tensor], weight: float) -> bool:
        """False if the full check should decide: this one failed, or the row has too little gradient to tell."""
        checks, last = self._checks, real[0].last
        if not last:
            return False
        error, size = self._compare(real, side, last[:1], noise)
        floor = self._floor(size, weight)
        failed = error > checks.tolerance.smooth * size + floor
        if last[1:]:
            others, sizes = self._compare(real, side, last[1:], noise)
            is_kinked = others > checks.tolerance.kinked * sizes + floor
            failed |= is_kinked if checks.are_immediate else is_kinked & checks.tolerance.is_fine
        if checks.fails(failed.any() | (size.amax() <= 10 * floor) if checks.are_immediate else failed.any()):
            return False
        self._has_quick_checks = True
        return True

    def full(self, real: Picked, side: Picked, noise: dict[Tensor, Tensor], weight: float) -> None:
        """Compare the rows in the layer nearest to the loss, which is continuous in the input, and in all layers."""
        checks, params = self._checks, list(dict.fromkeys([*real[0].uses, *side[0].uses]))
        if not params:
            return
        error, size = self._compare(real, side, real[0].last[:1] or params, noise)
        errors, sizes = self._compare(real, side, params, noise)
        floor, tolerance = self._floor(sizes, weight), checks.tolerance
        failed = (error > tolerance.smooth * size + floor).any()
        # One row may sit on a kink, and a row without a gradient has no vote. With coarse rounding all rows may, once.
        wrong, silent = errors > tolerance.kinked * sizes + floor, sizes <= floor
        is_wrong, was_wrong = wrong.any() & (wrong | silent).all(), self._was_wrong
        self._was_wrong = is_wrong
        if checks.fails(failed | (is_wrong if was_wrong is None else is_wrong & (was_wrong | tolerance.is_fine))):
            # A divisor or a statistic of the batch moves every row. A coupling of a few examples spares some.
            relative = error / (size + floor)
            spared = (relative < relative.max() / 100) & (size * relative.max() > 100 * floor)
            is_rare = spared.any() and relative.max() > tolerance.kinked
            was_passed = not failed and (self._has_quick_checks or not tolerance.is_fine)
            raise (RareCoupling if is_rare or was_passed else NeedsReplay)(COUPLED)

    def divisor(self, counts: Counts, is_only_check: bool) -> None:
        """A plain mean has ignored no label. Where rows are compared finely and at once, that shows it as well."""
        checks = self._checks
        is_covered = checks.are_immediate and checks.tolerance.is_fine is True and not is_only_check
        if counts.shown is not None and not is_covered and checks.fails(counts.shown != counts.divisor):
            raise NeedsReplay(COUPLED)

    def structure(self, reading: Reading, side_pass: SidePass, is_only_check: bool) -> None:
        """Layers keep the examples apart, the divisor is as planned, and uses without a rule ignore the data."""
        real, side = reading.gradients, side_pass.gradients
        if real.undivided or side.undivided or real.unmatched.keys() != side.unmatched.keys():
            raise NeedsReplay(COUPLED)
        self.divisor(side_pass.counts, is_only_check)
        if ours := list(real.unmatched.values()):
            error = norm(subtract(ours, [side.unmatched[param] / side_pass.rescaling for param in real.unmatched]))
            if self._checks.fails(error > self._checks.tolerance.smooth * norm(ours)):
                raise NeedsReplay(COUPLED)

    def sums(self, each: list[Tensor], together: list[Tensor], weight: float) -> None:
        """Gradients that were taken one example at a time must add up to the gradient of their batch."""
        error = norm(subtract([rows.sum(0) for rows in each], [total.reshape(-1) for total in together]))
        size, allowed = norm(each), self._checks.tolerance.likely
        if self._checks.fails(error / len(each[0]) ** 0.5 > allowed * size + self._floor(size, weight)):
            raise NeedsReplay(COUPLED)

    def _compare(
        self, real: Picked, side: Picked, params: list[Tensor], noise: dict[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        parts = [(real[0].blocks(p, real[1]), side[0].blocks(p, side[1]), noise[p]) for p in params]
        if not any(one or other for one, other, _ in parts):  # no gradient reached these layers
            zero = noise[params[0]].new_zeros(1)
            return zero, zero
        return compare_rows(part for part in parts if part[0] or part[1])

    def _floor(self, sizes: Tensor, weight: float) -> Tensor:
        """Well-fitted examples have gradients that are mostly rounding error, on the scale of the ill-fitted ones."""
        largest = sizes.amax().nan_to_num(0, 0) / weight
        self._largest = largest if self._largest is None else torch.fmax(self._largest, largest)
        return self._largest * (100 * self._checks.tolerance.unit * weight)
