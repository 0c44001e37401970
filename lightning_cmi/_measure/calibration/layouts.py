"""Part of calibration: which parameters a layer rule can read, and in which layout.

A layer's tensors may have the examples before the positions, or after them. The graph does not say
which, so the same three examples are read in two batches, in either *layout*. The right one gives
them the same gradients in both. A parameter for which neither does has its gradients materialized.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_cmi._measure.calibration.plan import Plan
from lightning_cmi._measure.checks.row_check import Picked, compare_rows
from lightning_cmi._measure.checks.tolerance import Tolerance
from lightning_cmi._measure.engines.side_pass import SidePass
from lightning_cmi._per_example.reader import BATCH_FIRST, BATCH_LAST

#: A parameter's error in one layout, as a share of what rounding can explain. So it passes up to 1.
#: None if the parameter had no gradient to speak of.
Error = float | None


def has_data_without_rule(param: Tensor, passes: Sequence[SidePass], tolerance: Tolerance) -> bool:
    """Whether a use of a parameter that no rule reads depends on the examples, unlike a penalty."""
    if any(param in one.gradients.undivided for one in passes):
        return True
    if not any(param in one.gradients.unmatched for one in passes):
        return False
    zero = torch.zeros_like(param)
    first, *others = (one.gradients.unmatched.get(param, zero) / one.rescaling for one in passes)
    return not all((first - other).norm() <= tolerance.rtol * first.norm() for other in others)


def layout_error(
    param: Tensor, one: Picked, other: Picked, direction: Tensor, tolerance: Tolerance, floor: float
) -> Error:
    """How far a parameter's gradients differ for the same examples in two batches.

    ``direction`` is a standard normal tensor of the parameter's shape. Gradients under ``floor``
    are rounding error, as a bias's is before a norm layer.
    """
    blocks = [picked.gradients.blocks(param, picked.places) for picked in (one, other)]
    if not any(blocks):
        return None
    errors, norms = compare_rows([(blocks[0], blocks[1], direction)])
    if norms.max() <= floor:
        return None
    error = float(errors.max() / (tolerance.relu_rtol * norms.max() + floor))
    return None if math.isnan(error) else error  # a training that has diverged shows nothing


def choose_layouts(
    params: Sequence[Tensor],
    batch_first_errors: Sequence[Error],
    batch_last_errors: Sequence[Error],
    earlier: Plan,
) -> tuple[dict[Tensor, int], frozenset[Tensor]]:
    """The layout of each parameter that a rule can read, and those for which it is only a guess.

    A parameter has no gradient in a branch that is switched off, or behind a layer of zeros. It
    keeps what the ``earlier`` plan has found for it, if that has tried it.
    """
    tried_before = {*earlier.layouts, *earlier.materialized} - earlier.untried
    layouts, untried = {}, set()
    for param, first, last in zip(params, batch_first_errors, batch_last_errors, strict=True):
        if first is not None or last is not None:
            if (layout := _better_layout(first or 0.0, last or 0.0)) is not None:
                layouts[param] = layout
        elif param not in tried_before:
            layouts[param] = BATCH_FIRST
            untried.add(param)
        elif param in earlier.layouts:
            layouts[param] = earlier.layouts[param]
    return layouts, frozenset(untried)


def _better_layout(batch_first_error: float, batch_last_error: float) -> int | None:
    """A small gradient can pass in the wrong layout too, so one that is clearly better wins."""
    if batch_first_error > 1:
        return BATCH_LAST if batch_last_error <= 1 else None
    return BATCH_LAST if batch_last_error < batch_first_error / 2 else BATCH_FIRST
