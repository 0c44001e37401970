"""Works out, by experiment, how a training step can be read example by example."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._engines.blocks import join
from lightning_cmi._engines.draws import Survey
from lightning_cmi._engines.graph import find_uses
from lightning_cmi._engines.side_pass import Plan, Rows, SidePasses
from lightning_cmi._engines.step import COUPLED, Inexact, MicroBatch, Rehearsal, gradient, norm, subtract
from lightning_cmi._engines.tap import BATCH_FIRST, BATCH_LAST, Tap
from lightning_cmi._engines.verdicts import Tolerance
from lightning_cmi._optim.base import Update

# Three examples, then five drawn from them. The sizes, places and proportions all differ.
_SMALL, _LARGE, _SMALL_IN_LARGE = [0, 1, 2], [1, 2, 0, 0, 1], [2, 0, 1]


def calibrate(
    rehearsal: Rehearsal, micro: MicroBatch, examples: Sequence[Any], update: Update, tolerance: Tolerance, rules: bool
) -> Plan:
    """Run three examples in two different batches, and find the reading under which they get the same gradients.

    A plan is only a guess: every step that follows it is checked against the real pass. Without ``rules``,
    the layer rules serve that check alone.
    """
    small, large = (Rows([examples[row] for row in rows], rows) for rows in (_SMALL, _LARGE))
    surveys = [Survey(), Survey()]
    for survey, rows in zip(surveys, (small, large), strict=True):
        with survey:
            loss = rehearsal.loss(micro, rehearsal.prepare(micro, rows.examples))
        if loss is not None and (obstacle := find_uses(loss, ()).obstacle):
            raise Inexact(obstacle)
    if surveys[0].has_pairwise_tensor(surveys[1], len(_SMALL), len(_LARGE)):
        raise Inexact("the training step builds a batch-by-batch tensor, and so compares examples with each other")
    plan = Plan(draws=surveys[0].against(surveys[1]), is_mean=False)
    plan.is_mean, size = _weigh(SidePasses(rehearsal, plan, micro, len(_SMALL)), small, update.params, tolerance)
    floor = 100 * tolerance.unit * size  # some gradients are 0 but for rounding, as a bias's is before a norm layer
    noise = dict(zip(update.params, update.noise, strict=True))
    pending = list(update.params)
    for layout in (BATCH_FIRST, BATCH_LAST):
        if pending:
            passes = SidePasses(rehearsal, replace(plan, layouts=dict.fromkeys(pending, layout)), micro, len(_SMALL))
            first, second = passes.tap(small), passes.tap(large)
            ratio = passes.rescaling(len(_LARGE)) / passes.rescaling(len(_SMALL))
            agreed = [p for p in pending if _agree(p, first, second, ratio, noise[p], tolerance, floor)]
            plan.layouts.update(dict.fromkeys(agreed, layout))
            pending = [p for p in pending if p not in plan.layouts]
    plan.singles = pending if rules else list(update.params)
    plan.vectorised = not plan.draws
    return plan


def _weigh(passes: SidePasses, rows: Rows, params: list[Tensor], tolerance: Tolerance) -> tuple[bool, float]:
    """Whether the loss is a mean, and the norm of the gradient.

    Doubling a batch leaves the gradient of a mean as it is. For a sum it adds the whole data gradient. For either,
    the batch's gradient is the mean of those of batches that repeat one of its examples.
    """
    doubled = Rows(rows.examples * 2, rows.rows * 2)
    alone = [Rows(one.examples * len(rows.rows), one.rows * len(rows.rows)) for one in rows.each()]
    once, twice, *each = (gradient(passes.loss(r), params, passes.rehearsal.scale) for r in (rows, doubled, *alone))
    mean = [torch.stack(parts).mean(0) for parts in zip(*each, strict=True)]
    if norm(subtract(mean, once)) > tolerance.loose / 3 * max(map(norm, each)):
        raise Inexact(COUPLED)
    # Penalties cancel in both differences. The second says how large a change of the data looks.
    yardstick = torch.minimum(norm(subtract(each[0], once)), norm(once))
    return not bool(norm(subtract(twice, once)) > 0.05 * yardstick + tolerance.tight * norm(once)), float(norm(once))


def _agree(
    param: Tensor, first: Tap, second: Tap, ratio: float, noise: Tensor, tolerance: Tolerance, floor: float
) -> bool:
    if param in first.misfits or param in second.misfits:
        return False
    if param in first.loose or param in second.loose:
        # A use without a rule is harmless only if it ignores the data, as a penalty does.
        zero = torch.zeros_like(param)
        one, other = first.loose.get(param, zero), second.loose.get(param, zero) / ratio
        if (one - other).norm() > tolerance.tight * one.norm():
            return False
    pick = torch.tensor(_SMALL_IN_LARGE, device=param.device)
    ones, others = first.blocks(param), second.blocks(param, pick)
    if not ones and not others:
        return True
    block = join(ones, others)
    projections, gram = block.project(noise).view(2, -1), block.gram()
    sizes = gram.diagonal(dim1=1, dim2=2).clamp_min(0).sqrt()
    errors = torch.maximum((projections[0] - projections[1]).abs(), (sizes[:, 0] - sizes[:, 1]).abs())
    return not bool(errors.max() > tolerance.loose * sizes.max() + floor)
