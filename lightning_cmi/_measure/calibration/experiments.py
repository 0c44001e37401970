"""Works out, by experiment, how a training step can be read example by example.

Three examples are run in several batches. From those passes come the step's random draws, how its
loss is averaged (``averaging.py``), and each parameter's *layout*, which is whether its layer has
the batch dimension first or second (``layouts.py``). Together they are a ``Plan``. It is only a
guess: every step that follows it is checked against its real pass. An experiment that finds the
examples coupled raises ``NeedsReplay``, and the engine then replays the step, or refuses it.
Calibration waits for the device freely, since it runs only when a training step is new.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.tensors import gradient, norm, subtract, upload
from lightning_cmi._data.appearance import signs_of_being_ignored
from lightning_cmi._measure.calibration.averaging import Averaging, find_averaging
from lightning_cmi._measure.calibration.layouts import (
    Error,
    choose_layouts,
    has_data_without_rule,
    layout_error,
)
from lightning_cmi._measure.calibration.plan import CHANGED_DIVISOR, Plan, saved_factors
from lightning_cmi._measure.calibration.probes import Probe
from lightning_cmi._measure.calibration.sum_or_mean import is_sum
from lightning_cmi._measure.checks.rounding import measure_rounding
from lightning_cmi._measure.checks.row_check import Picked, TwoPasses, check_all_layers
from lightning_cmi._measure.checks.tolerance import Rounding, Tolerance, narrowest
from lightning_cmi._measure.checks.verdict import Verdict
from lightning_cmi._measure.comparisons.comparison import Request, outside_examples
from lightning_cmi._measure.comparisons.weighting import Counts
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.random_ops import DrawRecorder
from lightning_cmi._measure.engines.side_pass import SidePasses
from lightning_cmi._measure.step import COUPLED, MicroBatch, NeedsReplay, Runner, side_loss
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.graph import Graph, walk
from lightning_cmi._per_example.reader import BATCH_FIRST, BATCH_LAST

# Batches, as places in the pool: three examples, then five copies of them. The two differ in size,
# in their order, and in how often they hold each example.
_SMALL = [0, 1, 2]
_LARGE = [1, 2, 0, 0, 1]
_SMALL_IN_LARGE = [2, 0, 1]  # where examples 0, 1 and 2 are in `_LARGE`
#: How many examples of the pool are tried.
NUM_TRIED = len(_SMALL)
#: The pool takes as many of the step's examples as a micro-batch has, within these limits, and as
#: many from outside the step: twins, or absent members.
_MIN_POOL, _MAX_POOL = 32, 256
#: How often the three examples are repeated to tell a sum from a mean. More would cost memory.
_COPIES = 3


def calibration_pool(requests: Sequence[Request], micro_batches: Sequence[MicroBatch]) -> list[Any]:
    """Examples to calibrate on: one from outside the step, its own, and then more from outside.

    Those that look ignored, as by a label of -100, come last: the first three need a gradient.
    """
    limit = min(_MAX_POOL, max(_MIN_POOL, *(micro.size for micro in micro_batches)))
    per_batch = math.ceil(limit / len(micro_batches))
    real = [example for micro in micro_batches for example in micro.examples[:per_batch]]
    outside = outside_examples(requests)
    return sorted([*outside[:1], *real, *outside[1:limit]], key=signs_of_being_ignored)


class Calibration:
    """The experiments on one pool of examples.

    Args:
        runner: Runs the training step.
        micro: The micro-batch whose module state and random state the passes get.
        pool: The three examples to try, and more, which may show that a mean has unequal weights.
        params: The trained parameters.
        passes_type: The class that runs side passes, and reads their rows.

    Attributes:
        draws_only: The part of a plan that holds also for a step that is not separable.
        nearest_parameter: One of the layer nearest to the loss, if a layer rule finds one.
    """

    def __init__(
        self,
        runner: Runner,
        micro: MicroBatch,
        pool: Sequence[Any],
        params: Sequence[Tensor],
        passes_type: type[SidePasses] = SidePasses,
    ) -> None:
        self._runner = runner
        self._micro = micro
        self._pool = list(pool) if len(pool) >= NUM_TRIED else (list(pool) * NUM_TRIED)[:NUM_TRIED]
        self._params = params
        self._passes_type = passes_type
        self._small_trace, self._large_trace = DrawRecorder(), DrawRecorder()
        # No graph is kept, so that only one batch's activations are in memory at a time.
        graph = self._graph(_SMALL, self._small_trace)
        factors = saved_factors(graph)  # of products, among which dropout's masks are
        self._dtypes = graph.dtypes
        self._obstacle = graph.obstacle
        self.nearest_parameter = _nearest_parameter(graph)
        del graph
        self._graph(_LARGE, self._large_trace)
        draws = self._small_trace.layout(self._large_trace, factors)
        self.draws_only = Plan(draws=draws, num_factors=len(factors))

    @property
    def has_other_draws(self) -> bool:
        """Whether the step also draws in ways that a plan does not cover, as ``randperm`` does."""
        return self._small_trace.has_other_draws

    def plan(self, update: Update, rounding: Rounding, earlier: Plan, *, use_rules: bool) -> Plan:
        """Make a plan for reading the step by layer rules.

        1. Rule out what the graph and the shapes show not to be separable.
        2. Measure the rounding.
        3. Find how the loss is averaged, and try that on each example without the others.
        4. Find each parameter's layout. Without ``use_rules``, it serves the checks alone.

        Parameters without a gradient here keep the layout that the ``earlier`` plan has for them.

        Raises:
            NeedsReplay: If the step is not separable.
        """
        if self._small_trace.has_hidden_masks:
            return self._plan_for_fused_attention(update, rounding, earlier, use_rules=use_rules)
        rounding.note_dtype(narrowest([self._small_trace.narrowest, *self._dtypes]))
        if self._obstacle:
            raise NeedsReplay(self._obstacle)
        if _has_pairwise_tensor(self._small_trace.shapes, self._large_trace.shapes):
            raise NeedsReplay(COUPLED)

        measure_rounding(self._runner, self._micro, update, rounding)
        rounding.read_measurement()
        plan = replace(self.draws_only, averaging=self._averaging(rounding))
        passes = self._passes(plan)
        of_three = self._gradient(_SMALL, self._runner.scale)
        if not self._is_mean_of_its_examples(of_three, passes.counts, rounding):
            raise NeedsReplay(COUPLED)

        floor = float(rounding.error_of(norm(of_three)))
        first, last = (
            self._errors(passes, layout, update, rounding.tolerance, floor)
            for layout in (BATCH_FIRST, BATCH_LAST)
        )
        layouts, untried = choose_layouts(update.params, first, last, earlier)
        materialized = [param for param in update.params if not use_rules or param not in layouts]
        saw_nothing = all(error is None for error in (*first, *last))
        return replace(
            plan,
            layouts=layouts,
            materialized=materialized,
            untried=untried,
            saw_nothing=saw_nothing,
        )

    def probes(self) -> tuple[list[Probe], Graph]:
        """Probes of several sizes, in which an example keeps its draws, and the first one's graph.

        Together they hold the whole pool. None needs much more memory than a real batch.
        """
        draws = self._draws(self.draws_only)
        largest = max(self._micro.size + 1, len(_LARGE))
        # Each part has example 0, so a mask that varies in the pool varies within some part.
        later = range(1, len(self._pool))
        num_parts = math.ceil(len(later) / (largest - 1))
        parts = [[0, *part.tolist()] for part in np.array_split(later, num_parts)]
        batches = [_LARGE, parts[0], parts[0][1:], *parts[1:]]
        others = [Probe(self._graph(rows, draws.mode(rows)), rows) for rows in batches]
        graph = self._graph(_SMALL, draws.mode(_SMALL))
        return [Probe(graph, _SMALL), *others], graph

    def gradient_of_copies(self, copies: int, scale: Tensor | float) -> list[Tensor]:
        """The gradient of a batch that holds the three examples so many times, with their draws."""
        return self._gradient(_SMALL * copies, scale)

    def row_norms(self, plan: Plan, copies: int) -> Tensor:
        """(3,): the norms of the three examples' gradients, in a batch with so many copies."""
        rows = _SMALL * copies
        gradients = self._passes(plan).read(self._batch(rows), rows).gradients
        blocks = (
            block for param in plan.layouts for block in gradients.blocks(param, slice(NUM_TRIED))
        )
        return torch.stack([block.gram(1).view(-1) for block in blocks]).sum(0).sqrt()

    def recheck(self, plan: Plan, rounding: Rounding) -> Verdict:
        """The full row check without a real pass: the three examples alone, and with the pool."""
        passes = self._passes(replace(plan, materialized=()))
        everything = [*range(len(self._pool)), 0]  # one more, in case the pool has only the three
        alone, together = (passes.read(self._batch(rows), rows) for rows in (_SMALL, everything))
        if together.loss.breaks(plan.averaging, alone.loss):
            raise NeedsReplay(CHANGED_DIVISOR)
        generator = torch.Generator(self._runner.device).manual_seed(0)
        directions = {p: torch.empty_like(p).normal_(generator=generator) for p in plan.layouts}
        one, other = (Picked(each.gradients, slice(NUM_TRIED)) for each in (alone, together))
        weight = plan.weighting.example_weight(NUM_TRIED, self._runner.weight)
        return check_all_layers(TwoPasses(one, other, directions, weight), rounding)

    def _plan_for_fused_attention(
        self, update: Update, rounding: Rounding, earlier: Plan, *, use_rules: bool
    ) -> Plan:
        """A kernel hides its dropout mask, so the experiments run without such kernels."""
        with sdpa_kernel(SDPBackend.MATH):
            unfused = Calibration(self._runner, self._micro, self._pool, self._params)
            if unfused._small_trace.has_hidden_masks:
                raise NeedsReplay(
                    "a fused kernel hides its dropout mask (calling `scaled_dot_product_attention` "
                    "in its place is fast)"
                )
            plan = unfused.plan(update, rounding, earlier, use_rules=use_rules)
        if plan.materialized:
            raise NeedsReplay(
                "fused attention hides its dropout mask, so a parameter without a layer rule "
                "cannot get its real gradient (under `sdpa_kernel(SDPBackend.MATH)` it can)"
            )
        fused = self.draws_only
        return replace(plan, draws=fused.draws, num_factors=fused.num_factors, unfused=plan)

    def _averaging(self, rounding: Rounding) -> Averaging:
        """How the loss is averaged. Raises ``NeedsReplay`` if it is no sum or weighted mean."""
        scale, rtol = self._runner.scale, rounding.tolerance.typical_rtol
        adds_up = is_sum(lambda copies: self.gradient_of_copies(copies, scale), _COPIES, rtol)
        if (averaging := find_averaging(*self.probes(), is_sum=adds_up)) is None:
            raise NeedsReplay(COUPLED)
        return averaging

    def _is_mean_of_its_examples(
        self, of_three: list[Tensor], counts: Counts, rounding: Rounding
    ) -> bool:
        """Whether the gradient of [a, b, c] is a mean of those of [a, a, a], [b, b, b] and so on.

        That holds for a sum as well. Such a batch has no padding, so this sees padding that reaches
        the loss, which the other experiments cannot: all their batches hold the longest example.
        """
        shares = [1 / NUM_TRIED] * NUM_TRIED
        if isinstance(counts.each, Tensor):
            shares = (counts.each / counts.divisor).tolist()
        if not any(shares):
            return True
        repeated = [self._gradient([row] * NUM_TRIED, self._runner.scale) for row in _SMALL]
        by_param = (torch.stack(grads, -1) for grads in zip(*repeated, strict=True))
        mean = [grads @ grads.new_tensor(shares) for grads in by_param]
        error = norm(subtract(mean, of_three))
        # A flipped ReLU is in one example, which is a third of the batch. NaN shows nothing.
        return not error > rounding.tolerance.relu_rtol / NUM_TRIED * max(map(norm, repeated))

    def _errors(
        self, passes: SidePasses, layout: int, update: Update, tolerance: Tolerance, floor: float
    ) -> list[Error]:
        """Each parameter's error if all are read in this layout. ``floor`` is rounding error."""
        layouts = dict.fromkeys(update.params, layout)
        passes = replace(passes, plan=replace(passes.plan, layouts=layouts))
        # In this order, the larger pass has the memory to itself.
        large, small = (passes.read(self._batch(rows), rows) for rows in (_LARGE, _SMALL))
        all_passes = [small, large]
        if small.gradients.unmatched:
            # If only one of the three counts in a mean, both batches give its gradient, which would
            # pass for a penalty. Batches that repeat one example tell the two apart.
            all_passes += [passes.read(self._batch([row] * 2), [row] * 2) for row in _SMALL]
        in_small = Picked(small.gradients, slice(None))
        in_large = Picked(large.gradients, upload(_SMALL_IN_LARGE, self._runner.device, torch.long))
        errors: list[Error] = []
        for param, noise in zip(update.params, update.noise, strict=True):
            if has_data_without_rule(param, all_passes, tolerance):
                errors.append(math.inf)
            else:
                errors.append(layout_error(param, in_small, in_large, noise, tolerance, floor))
        return errors

    def _batch(self, rows: Sequence[int]) -> list[Any]:
        return [self._pool[row] for row in rows]

    def _graph(self, rows: Sequence[int], mode: Any) -> Graph:
        loss = side_loss(self._runner, self._micro, self._batch(rows), mode)
        return walk(torch.zeros(()) if loss is None else loss, set(self._params))

    def _gradient(self, rows: Sequence[int], scale: Tensor | float) -> list[Tensor]:
        mode = self._draws(self.draws_only).mode(rows)
        loss = side_loss(self._runner, self._micro, self._batch(rows), mode)
        # A mean in which nothing counts has the gradient 0/0.
        return [grad.nan_to_num(0) for grad in gradient(loss, self._params, scale)]

    def _draws(self, plan: Plan) -> BatchDraws:
        return BatchDraws(self._runner, plan, self._small_trace.drawn, NUM_TRIED, seed=0)

    def _passes(self, plan: Plan) -> SidePasses:
        """Side passes in which each example weighs what it does among the three."""
        graph = self._graph(_SMALL, self._draws(self.draws_only).mode(_SMALL))
        if (counts := plan.weighting.counts(graph, NUM_TRIED)) is None:
            raise NeedsReplay(CHANGED_DIVISOR)
        draws = self._draws(plan)
        return self._passes_type(self._runner, plan, self._micro, counts, draws, plan.weighting)


def _nearest_parameter(graph: Graph) -> Tensor | None:
    sites = graph.last_sites
    return max(sites, key=lambda site: site.node._sequence_nr()).param if sites else None


def _has_pairwise_tensor(small: set[torch.Size], large: set[torch.Size]) -> bool:
    """Whether a tensor has two dimensions that grow with the batch, as a table of distances has.

    The two sets hold the shapes of all tensors in the small batch and in the large one.
    """
    for shape in small - large:
        grown = [_grown_dims(shape, other) for other in large if len(other) == len(shape)]
        # Several tensors may fit. One with a single grown dimension is the likelier match.
        if min(filter(None, grown), default=0) > 1:
            return True
    return False


def _grown_dims(small: torch.Size, large: torch.Size) -> int | None:
    """How many dimensions have grown as the batch has. None if another has changed too."""
    changed = [(one, other) for one, other in zip(small, large, strict=True) if one != other]
    are_proportional = all(one * len(_LARGE) == other * len(_SMALL) for one, other in changed)
    return len(changed) if are_proportional else None
