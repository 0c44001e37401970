"""Works out, by experiment, how a training step can be read example by example."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.tensors import norm, subtract, upload
from lightning_cmi._data.appearance import signs_of_being_ignored
from lightning_cmi._measure.calibration.averaging import Averaging, Probe, find_averaging
from lightning_cmi._measure.calibration.plan import CHANGED_DIVISOR, Plan, saved_factors
from lightning_cmi._measure.checks.ledger import COUPLED, Checks
from lightning_cmi._measure.checks.rounding import measure_rounding
from lightning_cmi._measure.checks.row_check import Picked, RowCheck, compare_rows
from lightning_cmi._measure.checks.tolerance import Tolerance, narrowest
from lightning_cmi._measure.checks.verdict import Verdict
from lightning_cmi._measure.comparisons.comparison import Request
from lightning_cmi._measure.engines.draws import BatchDraws, DrawRecorder
from lightning_cmi._measure.engines.side_pass import SidePass, SidePasses
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.graph import Graph, walk
from lightning_cmi._per_example.reader import BATCH_FIRST, BATCH_LAST

# Three examples of the pool, then five drawn from them. The sizes, places and proportions all differ.
_SMALL, _LARGE = [0, 1, 2], [1, 2, 0, 0, 1]
_SMALL_IN_LARGE = [2, 0, 1]
TRIED = len(_SMALL)
_MIN_POOL, _MAX_POOL = 32, 256  # examples of the batches, and as many stand-ins


def calibration_pool(requests: Sequence[Request], micro_batches: Sequence[MicroBatch]) -> list[Any]:
    """Examples to calibrate on: a stand-in and those of the batches first, unless they look ignored."""
    stand_ins = [x for request in requests for swap in request.swaps for x in swap.stand_ins]
    stand_ins += [
        x for request in requests for candidates in request.absent.values() for x in candidates
    ]
    # A real micro-batch is known to fit into memory, so the pool is at most a few times its size.
    limit = min(_MAX_POOL, max(_MIN_POOL, *(micro.size for micro in micro_batches)))
    real = [
        x
        for micro in micro_batches
        for x in micro.examples[: -(-limit // len(micro_batches)) + TRIED]
    ]
    pool = [*stand_ins[:1], *real[:limit], *stand_ins[1:limit]]
    return sorted(pool, key=signs_of_being_ignored)


class Calibration:
    """Runs three examples in different batches, and finds the reading under which they get the same gradients.

    A plan is only a guess: every step that follows it is checked against the real pass.

    Args:
        micro: The micro-batch whose module state and random state the passes get.
        pool: Those three examples, and further ones, among which any that count unequally may be.
        params: The trained parameters.
    """

    def __init__(
        self, runner: Runner, micro: MicroBatch, pool: Sequence[Any], params: Sequence[Tensor]
    ) -> None:
        self._runner, self._micro, self._params = runner, micro, params
        self._pool = [*pool, *pool, *pool][: max(len(pool), TRIED)]
        self._small, self._large = DrawRecorder(), DrawRecorder()
        self._graph = self._walk(_SMALL, self._small)
        self._walk(_LARGE, self._large)
        factors = saved_factors(self._graph)
        #: The part of the plan that holds also for a step that is not separable.
        self.draws_only = Plan(
            draws=self._small.layout(self._large, factors), num_factors=len(factors)
        )

    @property
    def has_other_draws(self) -> bool:
        """Whether the step also draws in ways that ``draws_only`` does not cover, such as with ``randperm``."""
        return self._small.has_other_draws

    def plan(
        self, update: Update, checks: Checks, earlier: Plan | None, *, use_rules: bool
    ) -> Plan:
        """Without ``use_rules``, the layer rules serve the checks alone. What ``earlier`` has tried is kept."""
        if self._small.has_hidden_masks:
            return self._plan_for_fused_attention(update, checks, earlier, use_rules=use_rules)
        checks.note_dtype(narrowest([self._small.narrowest, *self._graph.dtypes]))
        if self._graph.obstacle:
            raise NeedsReplay(self._graph.obstacle)
        if _has_pairwise_tensor(self._small.shapes, self._large.shapes):
            raise NeedsReplay(COUPLED)
        measure_rounding(self._runner, self._micro, update, checks)
        averaging, gradient_norm = self._averaging(checks.tolerance)
        plan = replace(self.draws_only, averaging=averaging)
        first, last = (
            self._errors(plan, x, update, checks.tolerance, gradient_norm)
            for x in (BATCH_FIRST, BATCH_LAST)
        )
        layouts, untried = _choose_layouts(update.params, first, last, earlier)
        return replace(
            plan,
            layouts=layouts,
            written_out=[param for param in update.params if not use_rules or param not in layouts],
            untried=untried,
            saw_nothing=all(error is None for error in (*first, *last)),
        )

    def recheck(self, plan: Plan, check: RowCheck, weight: float) -> Verdict:
        """The full row check without a real pass: the three examples alone, and with all the pool."""
        passes, everything = self._passes(plan), list(range(len(self._pool)))
        alone = passes.read(self._batch(_SMALL), _SMALL)
        together = passes.read(self._batch(everything + _SMALL[:1]), everything + _SMALL[:1])
        generator = torch.Generator(self._params[0].device).manual_seed(0)
        directions = {
            param: torch.empty_like(param).normal_(generator=generator) for param in plan.layouts
        }
        one, other = (Picked(side_pass.gradients, slice(TRIED)) for side_pass in (alone, together))
        return check.full(one, other, directions, weight / TRIED)

    def _plan_for_fused_attention(
        self, update: Update, checks: Checks, earlier: Plan | None, *, use_rules: bool
    ) -> Plan:
        """A kernel hides its dropout mask, so the experiments run without such kernels."""
        with sdpa_kernel(SDPBackend.MATH):
            unfused = Calibration(self._runner, self._micro, self._pool, self._params)
            if unfused._small.has_hidden_masks:
                raise NeedsReplay(
                    "a fused kernel hides its dropout mask (`scaled_dot_product_attention` is fast)"
                )
            plan = unfused.plan(update, checks, earlier, use_rules=use_rules)
        if plan.written_out:
            raise NeedsReplay(
                "fused attention hides its dropout mask, so a parameter without a layer rule cannot get its real "
                "gradient (under `sdpa_kernel(SDPBackend.MATH)` it can)"
            )
        return replace(
            plan, draws=self.draws_only.draws, num_factors=self.draws_only.num_factors, unfused=plan
        )

    def _batch(self, rows: Sequence[int]) -> list[Any]:
        return [self._pool[row] for row in rows]

    def _walk(self, rows: Sequence[int], mode: Any) -> Graph:
        loss = side_loss(self._runner, self._micro, self._batch(rows), mode)
        return walk(torch.zeros(()) if loss is None else loss, set(self._params))

    def _passes(self, plan: Plan) -> SidePasses:
        draws = BatchDraws(self._runner, plan, self._small.drawn, TRIED, seed=0)
        counts = plan.weighting.counts(self._graph, TRIED)
        if counts is None:
            raise NeedsReplay(CHANGED_DIVISOR)
        return SidePasses(self._runner, plan, self._micro, counts, draws)

    def _averaging(self, tolerance: Tolerance) -> tuple[Averaging, float]:
        """How the loss is averaged, and the norm of the three examples' gradient.

        Doubling a batch leaves the gradient of a mean as it is. For a sum it adds the whole data
        gradient. For either, the batch's gradient is a mean, weighted by their counts, of those of
        the batches that repeat one of its examples.
        """
        passes = self._passes(self.draws_only)

        def gradient_of(rows: list[int]) -> list[Tensor]:
            grads = passes.gradient(self._batch(rows), rows, self._params)
            return [grad.nan_to_num(0) for grad in grads]  # a mean over nothing is 0/0

        once, twice = gradient_of(_SMALL), gradient_of(_SMALL * 2)
        repeated = [gradient_of([row] * TRIED) for row in _SMALL]
        # Penalties cancel in both differences. The second says how large a change of the data looks.
        yardstick = torch.minimum(norm(subtract(repeated[0], once)), norm(once))
        is_sum = bool(
            norm(subtract(twice, once)) > 0.05 * yardstick + tolerance.likely * norm(once)
        )

        everything = list(range(len(self._pool)))
        batches = (_SMALL, _LARGE, everything, everything[1:])
        probes = [Probe(self._walk(rows, passes.draws.mode(rows)), rows) for rows in batches]
        if (averaging := find_averaging(probes, is_sum=is_sum)) is None:
            raise NeedsReplay(COUPLED)

        counts = self._passes(replace(self.draws_only, averaging=averaging)).counts
        shares = (
            (counts.each / counts.divisor).tolist()
            if isinstance(counts.each, Tensor)
            else [1 / TRIED] * TRIED
        )
        mean = [
            torch.stack(parts, -1) @ parts[0].new_tensor(shares)
            for parts in zip(*repeated, strict=True)
        ]
        if any(shares) and norm(subtract(mean, once)) > tolerance.kinked / 3 * max(
            map(norm, repeated)
        ):
            raise NeedsReplay(COUPLED)
        return averaging, float(norm(once))

    def _errors(
        self, plan: Plan, layout: int, update: Update, tolerance: Tolerance, gradient_norm: float
    ) -> list[float | None]:
        """For each parameter, ``_error`` if all are read in this layout."""
        floor = (
            100 * tolerance.unit * gradient_norm
        )  # a bias before a norm layer has 0, but for rounding
        passes = self._passes(replace(plan, layouts=dict.fromkeys(update.params, layout)))
        small, large = (passes.read(self._batch(rows), rows) for rows in (_SMALL, _LARGE))
        # A mean in which one example alone counts is the same in both, so try that of each one too.
        others = [
            passes.read(self._batch([row] * 2), [row] * 2)
            for row in _SMALL
            if small.gradients.unmatched
        ]
        errors: list[float | None] = []
        for param, noise in zip(update.params, update.noise, strict=True):
            if _has_data_without_rule(param, [small, large, *others], tolerance):
                errors.append(math.inf)
            else:
                errors.append(_error(param, small, large, noise, tolerance, floor))
        return errors


def _choose_layouts(
    params: Sequence[Tensor],
    batch_first_errors: Sequence[float | None],
    batch_last_errors: Sequence[float | None],
    earlier: Plan | None,
) -> tuple[dict[Tensor, int], frozenset[Tensor]]:
    """The layout of each parameter that a rule can read, and those for which it is only a guess."""
    tried_before = {*earlier.layouts, *earlier.written_out} - earlier.untried if earlier else set()
    layouts, untried = {}, set()
    for param, first, last in zip(params, batch_first_errors, batch_last_errors, strict=True):
        if first is None and last is None:  # a branch that is switched off, or one behind zeros
            if param not in tried_before:
                untried.add(param)
                layouts[param] = BATCH_FIRST
            elif earlier and param in earlier.layouts:
                layouts[param] = earlier.layouts[param]
            continue
        first, last = first or 0.0, last or 0.0
        if (
            min(first, last) <= 1
        ):  # a small gradient can pass in the wrong layout, so the better wins
            layouts[param] = BATCH_LAST if last < first / 2 or last <= 1 < first else BATCH_FIRST
    return layouts, frozenset(untried)


def _has_pairwise_tensor(small: set[torch.Size], large: set[torch.Size]) -> bool:
    """Whether a tensor has two dimensions that both grow with the batch, as a table of distances has."""
    for shape in small - large:
        grown = [
            sum(a != b for a, b in zip(shape, other, strict=True))
            for other in large
            if len(other) == len(shape)
            and all(
                a == b or a * len(_LARGE) == b * len(_SMALL)
                for a, b in zip(shape, other, strict=True)
            )
        ]
        if min(grown, default=0) > 1:
            return True
    return False


def _has_data_without_rule(param: Tensor, passes: Sequence[SidePass], tolerance: Tolerance) -> bool:
    """Whether a use of a parameter that no rule can read depends on the examples, unlike a penalty."""
    if any(param in x.gradients.undivided for x in passes):
        return True
    if not any(param in x.gradients.unmatched for x in passes):
        return False
    first, *others = (
        x.gradients.unmatched.get(param, torch.zeros_like(param)) / x.rescaling for x in passes
    )
    return not all((first - other).norm() <= tolerance.smooth * first.norm() for other in others)


def _error(
    param: Tensor,
    small: SidePass,
    large: SidePass,
    noise: Tensor,
    tolerance: Tolerance,
    floor: float,
) -> float | None:
    """How far a parameter's gradients differ between the two batches, as a share of what rounding can explain.

    None if it has none to speak of.
    """
    places = upload(_SMALL_IN_LARGE, param.device, torch.long)
    sides = small.gradients.blocks(param), large.gradients.blocks(param, places)
    if not any(sides):
        return None
    errors, norms = compare_rows([(*sides, noise)])
    return (
        float(errors.max() / (tolerance.kinked * norms.max() + floor))
        if norms.max() > floor
        else None
    )
