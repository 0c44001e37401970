"""Checks that an example's gradient does not depend on the rest of its batch.

Some examples of the real batch join each side pass. In a separable step their gradients do not
depend on their neighbours, so they must come out the same in both passes. The quick check takes
the last layers alone: these see all of the forward pass, and all that the loss does with it. The
full check takes every layer. ``checked_rows.py`` chooses the examples.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks.ledger import Checks
from lightning_cmi._measure.checks.verdict import PASSED, SAW_NOTHING, Verdict
from lightning_cmi._measure.engines.side_pass import SidePass
from lightning_cmi._per_example.blocks import Block, join
from lightning_cmi._per_example.reader import RowGradients

#: In rounding errors of the largest gradient so far: the error that any row may have.
_FLOOR = 100
#: A row whose gradient is under so many floors would show only a gross error.
_VISIBLE = 10
#: A row is spared by a coupling if its relative error is this many times below the worst row's.
_SPARED = 100


class Picked(NamedTuple):
    """The checked rows' gradients in one pass: all that was read, and their places in that."""

    gradients: RowGradients
    places: Tensor | slice


class Compared(NamedTuple):
    """Per row, both of shape (rows,): how far its gradient differs in two passes, and its norm."""

    errors: Tensor
    norms: Tensor


def compare_rows(parts: Iterable[tuple[Sequence[Block], Sequence[Block], Tensor]]) -> Compared:
    """Compare some rows' gradients between two passes, over some parameters.

    Each part has a parameter's blocks in both passes, and a standard normal tensor of its shape.
    The gradients' norms are compared, and their products with that tensor. The norm of their
    difference would lose half of the digits, since it comes from squared norms.
    """
    per_parameter = []
    for one, other, direction in parts:
        block = join(one, other)
        per_parameter.append(torch.stack([block.gram(1).view(-1), block.project(direction)]))
    squares, projections = sum(per_parameter[1:], per_parameter[0]).view(2, 2, -1)  # (passes, rows)
    norms = squares.clamp_min(0).sqrt()
    errors = torch.maximum(norms.diff(dim=0).abs(), projections.diff(dim=0).abs())[0]
    return Compared(errors, norms.amax(0))


class RowCheck:
    """The row checks of one fit. It remembers the scale of the gradients, and the last outcome.

    In every method, ``directions`` holds a standard normal tensor for each parameter, and
    ``weight`` is about that of one example in the step. The first row is the one that must have a
    gradient, for the check to have seen something.
    """

    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._largest_norm: Tensor | None = None
        self._has_run_quickly = False
        self._was_wrong_behind_kinks: Tensor | bool = False

    def quick(
        self, real: Picked, side: Picked, directions: Mapping[Tensor, Tensor], weight: float
    ) -> Verdict:
        """Compare the rows in the last layers."""
        tolerance, last_layers = self._checks.tolerance, real.gradients.last
        nearest = _compare(real, side, last_layers[:1], directions)
        if nearest is None:
            return SAW_NOTHING
        self._has_run_quickly = True
        floor = self._floor(nearest.norms, weight)
        failed = nearest.errors > tolerance.smooth * nearest.norms + floor
        norms = nearest.norms
        if (others := _compare(real, side, last_layers[1:], directions)) is not None:
            # These may lie behind a ReLU. Coarse rounding flips its units too often to judge once.
            failed |= (others.errors > tolerance.kinked * others.norms + floor) & tolerance.is_fine
            norms = torch.maximum(norms, others.norms)
        return Verdict(failed=failed.any(), saw_nothing=self._is_invisible(norms[0], floor))

    def full(
        self, real: Picked, side: Picked, directions: Mapping[Tensor, Tensor], weight: float
    ) -> Verdict:
        """Compare the rows in the layer nearest to the loss, and more loosely in all layers."""
        params = list(dict.fromkeys([*real.gradients.uses, *side.gradients.uses]))
        if (whole := _compare(real, side, params, directions)) is None:
            return SAW_NOTHING
        nearest = _compare(real, side, real.gradients.last[:1], directions) or whole
        tolerance, floor = self._checks.tolerance, self._floor(whole.norms, weight)

        # The nearest layer's gradient is continuous in the input, so one wrong row is enough.
        nearest_is_wrong = (nearest.errors > tolerance.smooth * nearest.norms + floor).any()

        # Further back one row may sit on a kink, so all rows that have a gradient must be wrong.
        is_wrong = whole.errors > tolerance.kinked * whole.norms + floor
        all_are_wrong = is_wrong.any() & (is_wrong | (whole.norms <= floor)).all()
        # With coarse rounding even that happens now and then, but not twice in a row.
        is_wrong_behind_kinks = all_are_wrong & (self._was_wrong_behind_kinks | tolerance.is_fine)
        self._was_wrong_behind_kinks = all_are_wrong

        # A divisor or a batch statistic moves every row, so earlier checks would have seen it. They
        # may have missed a coupling that spares some rows, or one that spares the nearest layer.
        relative = nearest.errors / (nearest.norms + floor)
        worst = relative.max()
        is_spared = (relative < worst / _SPARED) & (nearest.norms * worst > _SPARED * floor)
        is_sparse = nearest_is_wrong & is_spared.any() & (worst > tolerance.kinked)
        was_overlooked = ~nearest_is_wrong & is_wrong_behind_kinks
        if not self._has_run_quickly:
            was_overlooked &= tolerance.is_coarse
        return Verdict(
            failed=nearest_is_wrong | is_wrong_behind_kinks,
            saw_nothing=self._is_invisible(whole.norms[0], floor),
            may_be_old=is_sparse | was_overlooked,
        )

    def penalties(self, real: RowGradients, side_pass: SidePass) -> Verdict:
        """Uses of a parameter that have no layer rule must ignore the data, as a penalty does."""
        side = side_pass.gradients
        if real.undivided or side.undivided or real.unmatched.keys() != side.unmatched.keys():
            return Verdict(failed=True)
        if not real.unmatched:
            return PASSED
        expected = list(real.unmatched.values())
        found = [side.unmatched[param] / side_pass.rescaling for param in real.unmatched]
        return Verdict(
            failed=norm(subtract(expected, found)) > self._checks.tolerance.smooth * norm(expected)
        )

    def sums(self, each: list[Tensor], together: list[Tensor], weight: float) -> Verdict:
        """Gradients that were taken one example at a time must add up to that of their batch.

        Args:
            each: Per parameter, (examples, elements).
            together: Per parameter, the gradient of the same examples in one batch.
            weight: About that of one example in the step.
        """
        error = norm(
            subtract([rows.sum(0) for rows in each], [total.reshape(-1) for total in together])
        )
        size = norm(each)
        allowed = self._checks.tolerance.likely * size + self._floor(size, weight)
        return Verdict(failed=error / len(each[0]) ** 0.5 > allowed)

    def _floor(self, norms: Tensor, weight: float) -> Tensor:
        """The absolute error that any row may have.

        A well-fitted example's gradient is mostly rounding error, on the scale of the ill-fitted ones.
        """
        largest = norms.amax().nan_to_num(0, 0) / weight
        self._largest_norm = (
            largest if self._largest_norm is None else torch.fmax(self._largest_norm, largest)
        )
        return self._largest_norm * (_FLOOR * self._checks.tolerance.unit * weight)

    def _is_invisible(self, gradient_norm: Tensor, floor: Tensor) -> Tensor:
        """Under coarse rounding the floor is so high that any row above it has to do."""
        is_fine = self._checks.tolerance.is_fine
        return gradient_norm <= floor * (1 + (_VISIBLE - 1) * is_fine)


def _compare(
    real: Picked, side: Picked, params: Sequence[Tensor], directions: Mapping[Tensor, Tensor]
) -> Compared | None:
    """None if no gradient has reached these parameters in either pass."""
    parts = []
    for param in params:
        one, other = (picked.gradients.blocks(param, picked.places) for picked in (real, side))
        if one or other:
            parts.append((one, other, directions[param]))
    return compare_rows(parts) if parts else None
