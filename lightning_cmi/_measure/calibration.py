"""Works out, by experiment, how a training step can be read example by example."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract, upload
from lightning_cmi._measure.checks import COUPLED, Tolerance
from lightning_cmi._measure.draws import BatchDraws, DrawRecorder
from lightning_cmi._measure.plan import Plan, saved_factors
from lightning_cmi._measure.row_check import compare_rows
from lightning_cmi._measure.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi._measure.weighting import Mean, Weighting
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.graph import walk
from lightning_cmi._per_example.reader import BATCH_FIRST, BATCH_LAST

# Three examples, then five drawn from them. The sizes, places and proportions all differ.
_SMALL, _LARGE, _SMALL_IN_LARGE = [0, 1, 2], [1, 2, 0, 0, 1], [2, 0, 1]


class Calibration:
    """Runs three examples in different batches, and finds the reading under which they get the same gradients.

    A plan is only a guess: every step that follows it is checked against the real pass.
    """

    def __init__(self, runner: Runner, micro: MicroBatch, examples: Sequence[Any]) -> None:
        self._runner, self._micro, self._examples = runner, micro, examples
        self._recorders, graphs = [DrawRecorder(), DrawRecorder()], []
        for recorder, rows in zip(self._recorders, (_SMALL, _LARGE), strict=True):
            loss = side_loss(runner, micro, self._batch(rows), recorder)
            graphs.append(walk(torch.zeros(()) if loss is None else loss, ()))
        self._graph, factors = graphs[0], saved_factors(graphs[0])
        #: The part of the plan that holds also for a step that is not separable.
        self.draws_only = Plan(draws=self._recorders[0].layout(self._recorders[1], factors), num_factors=len(factors))

    def plan(self, update: Update, tolerance: Tolerance, use_rules: bool) -> Plan:
        """Without ``use_rules``, the layer rules serve the checks alone."""
        if self._graph.obstacle:
            raise NeedsReplay(self._graph.obstacle)
        if _has_pairwise_tensor(*(recorder.shapes for recorder in self._recorders)):
            raise NeedsReplay(
                "the training step builds a batch-by-batch tensor, and so compares examples with each other"
            )
        weighting, size = self._weighting(update.params, tolerance)
        plan = replace(self.draws_only, weighting=weighting)
        floor = 100 * tolerance.unit * size  # some gradients are 0 but for rounding, as a bias's is before a norm layer
        noise, layouts = dict(zip(update.params, update.noise, strict=True)), {}  # type: ignore[var-annotated]
        for layout in (BATCH_FIRST, BATCH_LAST):
            if pending := [p for p in update.params if p not in layouts]:
                passes = self._passes(replace(plan, layouts=dict.fromkeys(pending, layout)))
                small, large = (passes.read(self._batch(rows), rows) for rows in (_SMALL, _LARGE))
                layouts |= {p: layout for p in pending if _agree(p, small, large, noise[p], tolerance, floor)}
        return replace(
            plan, layouts=layouts, written_out=[p for p in update.params if not use_rules or p not in layouts]
        )

    def _batch(self, rows: Sequence[int]) -> list[Any]:
        return [self._examples[row] for row in rows]

    def _passes(self, plan: Plan) -> SidePasses:
        draws = BatchDraws(plan.draws, self._recorders[0].drawn, len(_SMALL), seed=0)
        return SidePasses(self._runner, plan, self._micro, plan.weighting.counts(self._graph, len(_SMALL)), draws)

    def _weighting(self, params: list[Tensor], tolerance: Tolerance) -> tuple[Weighting, float]:
        """The weighting, and the norm of the gradient.

        Doubling a batch leaves the gradient of a mean as it is. For a sum it adds the whole data gradient. For either,
        the batch's gradient is the mean of those of batches that repeat one of its examples.
        """
        passes, batches = self._passes(self.draws_only), [_SMALL, _SMALL * 2, *([row] * len(_SMALL) for row in _SMALL)]
        once, twice, *each = (passes.gradient(self._batch(rows), rows, params) for rows in batches)
        mean = [torch.stack(parts).mean(0) for parts in zip(*each, strict=True)]
        if norm(subtract(mean, once)) > tolerance.kinked / 3 * max(map(norm, each)):
            raise NeedsReplay(COUPLED)
        # Penalties cancel in both differences. The second says how large a change of the data looks.
        yardstick = torch.minimum(norm(subtract(each[0], once)), norm(once))
        is_sum = norm(subtract(twice, once)) > 0.05 * yardstick + tolerance.smooth * norm(once)
        return Weighting() if is_sum else Mean(), float(norm(once))


def _has_pairwise_tensor(small: set[torch.Size], large: set[torch.Size]) -> bool:
    """Whether a tensor has two dimensions that both grow with the batch, as a table of distances has."""
    for shape in small - large:
        grown = [
            sum(a != b for a, b in zip(shape, other, strict=True))
            for other in large
            if len(other) == len(shape)
            and all(a == b or a * len(_LARGE) == b * len(_SMALL) for a, b in zip(shape, other, strict=True))
        ]
        if min(grown, default=0) > 1:
            return True
    return False


def _agree(param: Tensor, small: SidePass, large: SidePass, noise: Tensor, tolerance: Tolerance, floor: float) -> bool:
    first, second = small.gradients, large.gradients
    if param in first.undivided or param in second.undivided:
        return False
    if param in first.unmatched or param in second.unmatched:
        # A use without a rule is harmless only if it ignores the data, as a penalty does.
        one, other = (x.gradients.unmatched.get(param, torch.zeros_like(param)) / x.rescaling for x in (small, large))
        if (one - other).norm() > tolerance.smooth * one.norm():
            return False
    sides = first.blocks(param), second.blocks(param, upload(_SMALL_IN_LARGE, param.device, torch.long))
    if not any(sides):
        return True
    errors, sizes = compare_rows([(*sides, noise)])
    return not bool(errors.max() > tolerance.kinked * sizes.max() + floor)
