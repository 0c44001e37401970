"""Works out, by experiment, how a training step can be read example by example."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.tensors import norm, subtract, upload
from lightning_cmi._measure.checks import COUPLED, Checks
from lightning_cmi._measure.draws import BatchDraws, DrawRecorder
from lightning_cmi._measure.plan import CHANGED_DIVISOR, Plan, saved_factors
from lightning_cmi._measure.rounding import measure_rounding
from lightning_cmi._measure.row_check import compare_rows
from lightning_cmi._measure.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi._measure.tolerance import Tolerance
from lightning_cmi._measure.weighted_mean import find_weighted_mean
from lightning_cmi._measure.weighting import Mean, Weighting
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.graph import Graph, walk
from lightning_cmi._per_example.reader import BATCH_FIRST, BATCH_LAST

# Three examples, then five drawn from them. The sizes, places and proportions all differ.
_SMALL, _LARGE, _SMALL_IN_LARGE = [0, 1, 2], [1, 2, 0, 0, 1], [2, 0, 1]


class Calibration:
    """Runs three examples in different batches, and finds the reading under which they get the same gradients.

    A plan is only a guess: every step that follows it is checked against the real pass. ``pool`` holds those three, and
    further examples, among which any that count unequally may be.
    """

    def __init__(self, runner: Runner, micro: MicroBatch, pool: Sequence[Any], params: Sequence[Tensor]) -> None:
        self._runner, self._micro, self._pool, self._params = (
            runner,
            micro,
            [*pool, *pool, *pool][: max(len(pool), 3)],
            params,
        )
        self._recorders = [DrawRecorder(), DrawRecorder()]
        self._graph, _ = (
            self._walk(self._batch(rows), x) for rows, x in zip((_SMALL, _LARGE), self._recorders, strict=True)
        )
        factors = saved_factors(self._graph)
        #: The part of the plan that holds also for a step that is not separable.
        self.draws_only = Plan(draws=self._recorders[0].layout(self._recorders[1], factors), num_factors=len(factors))

    @property
    def has_other_draws(self) -> bool:
        """Whether the step also draws in ways that ``draws_only`` does not cover, such as with ``randperm``."""
        return self._recorders[0].has_other_draws

    def plan(self, update: Update, checks: Checks, use_rules: bool, earlier: Plan | None) -> Plan:
        """Without ``use_rules``, the layer rules serve the checks alone. What ``earlier`` has tried is kept."""
        if self._recorders[0].has_hidden_masks:
            with sdpa_kernel(SDPBackend.MATH):
                unfused = Calibration(self._runner, self._micro, self._pool, self._params)
                if unfused._recorders[0].has_hidden_masks:
                    raise NeedsReplay("a fused kernel hides its dropout mask (`scaled_dot_product_attention` is fast)")
                plan = unfused.plan(update, checks, use_rules, earlier)
            if plan.written_out:
                raise NeedsReplay(
                    "fused attention hides its dropout mask, so a parameter without a layer rule cannot get its real "
                    "gradient (under `sdpa_kernel(SDPBackend.MATH)` it can)"
                )
            return replace(plan, draws=self.draws_only.draws, num_factors=self.draws_only.num_factors, unfused=plan)
        if self._graph.obstacle:
            raise NeedsReplay(self._graph.obstacle)
        if _has_pairwise_tensor(*(recorder.shapes for recorder in self._recorders)):
            raise NeedsReplay(COUPLED)
        measure_rounding(self._runner, self._micro, update, checks)
        tolerance = checks.tolerance
        weighting, size = self._weighting(tolerance)
        floor = 100 * tolerance.unit * size  # some gradients are 0 but for rounding, as a bias's is before a norm layer
        plan, errors = replace(self.draws_only, weighting=weighting), []
        for layout in (BATCH_FIRST, BATCH_LAST):  # a small gradient can pass in the wrong one, so the better one wins
            passes = self._passes(replace(plan, layouts=dict.fromkeys(update.params, layout)))
            small, large = (passes.read(self._batch(rows), rows) for rows in (_SMALL, _LARGE))
            noises = zip(update.params, update.noise, strict=True)
            errors.append([_error(param, small, large, noise, tolerance, floor) for param, noise in noises])
        layouts, untried = {}, set()
        tried = {*earlier.layouts, *earlier.written_out} - earlier.untried if earlier else set()
        for param, first, last in zip(update.params, *errors, strict=True):
            if first is None and last is None:  # a branch that is switched off, or one behind zeros
                untried |= {param} - tried
                layouts[param] = earlier.layouts.get(param) if earlier and param in tried else BATCH_FIRST
            elif min(first := first or 0.0, last := last or 0.0) <= 1:
                layouts[param] = BATCH_LAST if last < first / 2 or last <= 1 < first else BATCH_FIRST
        readable = {param: layout for param, layout in layouts.items() if layout is not None}
        written_out = [param for param in update.params if not use_rules or param not in readable]
        return replace(plan, layouts=readable, written_out=written_out, untried=frozenset(untried))

    def _batch(self, rows: Sequence[int]) -> list[Any]:
        return [self._pool[row] for row in rows]

    def _walk(self, examples: Sequence[Any], mode: Any = None) -> Graph:
        loss = side_loss(self._runner, self._micro, examples, mode)
        return walk(torch.zeros(()) if loss is None else loss, set(self._params))

    def _passes(self, plan: Plan) -> SidePasses:
        draws = BatchDraws(self._runner, plan, self._recorders[0].drawn, len(_SMALL), seed=0)
        counts = plan.weighting.counts(self._graph, len(_SMALL))
        if counts is None:
            raise NeedsReplay(CHANGED_DIVISOR)
        return SidePasses(self._runner, plan, self._micro, counts, draws)

    def _weighting(self, tolerance: Tolerance) -> tuple[Weighting, float]:
        """The weighting, and the norm of the gradient.

        Doubling a batch leaves the gradient of a mean as it is. For a sum it adds the whole data gradient. For either,
        the batch's gradient is a mean, weighted by their counts, of those of batches that repeat one of its examples.
        """
        weighted = find_weighted_mean(self._walk(self._pool), self._walk(self._pool[1:]), len(self._pool))
        passes, batches = self._passes(self.draws_only), [_SMALL, _SMALL * 2, *([row] * len(_SMALL) for row in _SMALL)]
        grads = (passes.gradient(self._batch(rows), rows, self._params) for rows in batches)
        once, twice, *each = ([grad.nan_to_num(0) for grad in one] for one in grads)  # 0/0 where nothing counts
        counts = self._passes(replace(self.draws_only, weighting=weighted or Mean())).counts
        shares = (torch.ones(len(_SMALL)).to(once[0]) * counts.each / counts.divisor).tolist()
        mean = [torch.stack(parts, -1) @ parts[0].new_tensor(shares) for parts in zip(*each, strict=True)]
        if any(shares) and norm(subtract(mean, once)) > tolerance.kinked / 3 * max(map(norm, each)):
            raise NeedsReplay(COUPLED)
        # Penalties cancel in both differences. The second says how large a change of the data looks.
        yardstick = torch.minimum(norm(subtract(each[0], once)), norm(once))
        is_sum = norm(subtract(twice, once)) > 0.05 * yardstick + tolerance.likely * norm(once)
        return weighted or (Weighting() if is_sum else Mean()), float(norm(once))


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


def _error(
    param: Tensor, small: SidePass, large: SidePass, noise: Tensor, tolerance: Tolerance, floor: float
) -> float | None:
    """How far a parameter's gradients differ between the two batches, as a share of what rounding can explain.

    None if it has none to speak of.
    """
    first, second = small.gradients, large.gradients
    if param in first.undivided or param in second.undivided:
        return math.inf
    if param in first.unmatched or param in second.unmatched:
        # A use without a rule is harmless only if it ignores the data, as a penalty does.
        one, other = (x.gradients.unmatched.get(param, torch.zeros_like(param)) / x.rescaling for x in (small, large))
        if (one - other).norm() > tolerance.smooth * one.norm():
            return math.inf
    sides = first.blocks(param), second.blocks(param, upload(_SMALL_IN_LARGE, param.device, torch.long))
    if not any(sides):
        return None
    errors, sizes = compare_rows([(*sides, noise)])
    return float(errors.max() / (tolerance.kinked * sizes.max() + floor)) if sizes.max() > floor else None
