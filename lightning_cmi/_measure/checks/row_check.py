"""Checks that an example's gradient does not depend on the rest of its batch.

A *side pass* is a forward and backward pass on a batch that we build, beside training's *real*
pass. Some examples of the real batch, the *checked rows*, join each side pass. Unless something
*couples* the examples, as BatchNorm does, their gradients must come out the same in both.

The quick check takes the *last layers* alone, which are those with no other trained layer between
them and the loss. They see all of the forward pass, and all that the loss does with it. The full
check takes every layer. Two more checks cover parameters, or uses of them, that no layer rule
reads. ``checked_rows.py`` chooses the rows, ``tolerance.py`` explains each allowed error, and
``BatchRows`` calls the functions here. None of them raises, or waits for the device.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks.tolerance import Rounding, Tolerance
from lightning_cmi._measure.checks.verdict import PASSED, SAW_NOTHING, Verdict, both
from lightning_cmi._per_example.blocks import Block, join
from lightning_cmi._per_example.reader import RowGradients

#: A gradient under this many times the error that rounding alone can cause shows only gross faults.
_VISIBLE = 10
#: A coupling has spared a row if the row's relative error is this many times below the worst one.
_SPARED = 100


class Picked(NamedTuple):
    """The row gradients that were read from a pass, and the indices of the wanted rows in them."""

    gradients: RowGradients
    places: Tensor | slice


class Compared(NamedTuple):
    """Each row's error between two passes, and the larger of its two norms. Both are (rows,)."""

    errors: Tensor
    norms: Tensor


@dataclass(frozen=True)
class TwoPasses:
    """The checked rows in a real pass and in a side pass.

    Row 0 was chosen to show a fault, as in the padding. Without its gradient, a check sees nothing.

    Attributes:
        real: The rows in the real pass.
        side: The same rows, in the same order, in the side pass.
        directions: A standard normal tensor for each parameter, to project gradients on.
        weight: About what one example weighs in the step, such as 1 / batch size.
    """

    real: Picked
    side: Picked
    directions: Mapping[Tensor, Tensor]
    weight: float

    def compare(self, params: Sequence[Tensor]) -> Compared | None:
        """Over some parameters. None if no gradient has reached them in either pass."""
        parts = []
        for param in params:
            one = self.real.gradients.blocks(param, self.real.places)
            other = self.side.gradients.blocks(param, self.side.places)
            if one or other:
                parts.append((one, other, self.directions[param]))
        return compare_rows(parts) if parts else None


def compare_rows(parts: Iterable[tuple[Sequence[Block], Sequence[Block], Tensor]]) -> Compared:
    """Compare some rows' gradients between two passes, over some parameters.

    Each part has a parameter's blocks in both passes, and a standard normal tensor of its shape.
    The gradients' norms are compared, and their products with that tensor. The norm of their
    difference would lose half of the digits, since it would have to come from squared norms.
    """
    per_parameter = []
    for one, other, direction in parts:
        block = join(one, other)
        squared_norms = block.gram(1).view(-1)  # a Gram matrix of size 1 for each row
        per_parameter.append(torch.stack([squared_norms, block.project(direction)]))
    # Each is (2 passes, rows).
    squares, projections = sum(per_parameter[1:], per_parameter[0]).view(2, 2, -1)
    norms = squares.clamp_min(0).sqrt()
    errors = torch.maximum(norms.diff(dim=0).abs(), projections.diff(dim=0).abs())[0]
    return Compared(errors, norms.amax(0))


def check_last_layers(passes: TwoPasses, rounding: Rounding) -> Verdict:
    """The quick check. ``rounding`` also takes note of the gradients' scale."""
    last_layers = passes.real.gradients.last  # the first is the nearest to the loss
    if (nearest := passes.compare(last_layers[:1])) is None:
        return SAW_NOTHING
    rounding.note_gradients(nearest.norms, passes.weight)
    tolerance, floor = rounding.tolerance, rounding.floor(passes.weight)
    is_wrong = nearest.errors > tolerance.rtol * nearest.norms + floor
    norms = nearest.norms
    if (others := passes.compare(last_layers[1:])) is not None:
        # These may lie behind a ReLU. In half precision, its units flip too often to tell.
        others_are_wrong = others.errors > tolerance.relu_rtol * others.norms + floor
        is_wrong |= others_are_wrong & tolerance.is_precise
        norms = torch.maximum(norms, others.norms)
    return Verdict(failed=is_wrong.any(), saw_nothing=_is_invisible(norms[0], floor, tolerance))


def check_all_layers(passes: TwoPasses, rounding: Rounding) -> Verdict:
    """The full check: strictly in the layer nearest to the loss, and more loosely in all layers."""
    real, side = passes.real.gradients, passes.side.gradients
    if (whole := passes.compare(list(dict.fromkeys([*real.uses, *side.uses])))) is None:
        return SAW_NOTHING
    nearest = passes.compare(real.last[:1]) or whole
    rounding.note_gradients(whole.norms, passes.weight)
    tolerance, floor = rounding.tolerance, rounding.floor(passes.weight)

    # The nearest layer's gradient is continuous in the input, so one wrong row is enough.
    nearest_is_wrong = (nearest.errors > tolerance.rtol * nearest.norms + floor).any()

    # Further back, rounding may have flipped a ReLU in one row. So every row that has a gradient
    # must be wrong, and in half precision or TF32 even that is only a suspicion.
    is_wrong = whole.errors > tolerance.relu_rtol * whole.norms + floor
    has_no_gradient = whole.norms <= floor
    all_are_wrong = is_wrong.any() & (is_wrong | has_no_gradient).all()
    earlier_layers_are_wrong = both(all_are_wrong, tolerance.is_precise)
    # If only some rows are wrong, that may be flips or a weak coupling. So it is no pass either.
    is_inconclusive = both(is_wrong.any(), tolerance.is_precise)

    # Could this fault have been there, unseen, in earlier steps? Not if it moves every row, as a
    # divisor or a batch statistic does. But the quick checks may have missed a coupling that spares
    # some rows, or one that spares the nearest layer.
    relative_errors = nearest.errors / (nearest.norms + floor)
    worst = relative_errors.max()
    would_show_it = nearest.norms * worst > _SPARED * floor
    is_spared = would_show_it & (relative_errors < worst / _SPARED)
    spares_rows = nearest_is_wrong & is_spared.any() & (worst > tolerance.relu_rtol)
    spares_nearest_layer = ~nearest_is_wrong & earlier_layers_are_wrong

    return Verdict(
        failed=nearest_is_wrong | earlier_layers_are_wrong,
        saw_nothing=_is_invisible(whole.norms[0], floor, tolerance) | is_inconclusive,
        doubts_earlier_steps=spares_rows | spares_nearest_layer,
        is_suspect=all_are_wrong,
    )


def check_penalties(
    real: RowGradients, side: RowGradients, rescaling: Tensor | float, tolerance: Tolerance
) -> Verdict:
    """Uses of a parameter that no layer rule reads must ignore the data, as a penalty does.

    Their gradients are ``unmatched``. The side pass's have been multiplied by ``rescaling``, and
    the real ones have not. An ``undivided`` layer has no rows to read, so it fails the check too.
    """
    if real.undivided or side.undivided or real.unmatched.keys() != side.unmatched.keys():
        return Verdict(failed=True)
    if not real.unmatched:
        return PASSED
    expected = list(real.unmatched.values())
    found = [side.unmatched[param] / rescaling for param in real.unmatched]
    return Verdict(failed=norm(subtract(expected, found)) > tolerance.rtol * norm(expected))


def check_sum_of_examples(
    each: list[Tensor], together: list[Tensor], weight: float, rounding: Rounding
) -> Verdict:
    """Gradients that were taken one example at a time must add up to that of their batch.

    Args:
        each: Per parameter, (examples, elements).
        together: Per parameter, the gradient of the same examples in one batch.
        weight: About what one example weighs in the step.
        rounding: It also takes note of the gradients' scale.
    """
    sums = [rows.sum(0) for rows in each]
    error = norm(subtract(sums, [total.reshape(-1) for total in together]))
    size = norm(each)
    rounding.note_gradients(size, weight)
    allowed = rounding.tolerance.typical_rtol * size + rounding.floor(weight)
    # Rounding errors add up at random, and so grow with the root of the number of examples.
    return Verdict(failed=error / len(each[0]) ** 0.5 > allowed)


def _is_invisible(gradient_norm: Tensor, floor: Tensor, tolerance: Tolerance) -> Tensor:
    """Whether a row's gradient is too small to show a fault, or is NaN.

    Under coarse rounding the floor is so high that any row above it has to do.
    """
    is_faint = both(tolerance.is_precise, gradient_norm <= _VISIBLE * floor)
    return ~(gradient_norm > floor) | is_faint
