"""Keeps a plan for the layer-wise engine, and makes a new one when the training step outgrows it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.tensors import scaled
from lightning_cmi._measure.calibration import Calibration
from lightning_cmi._measure.checks import Checks
from lightning_cmi._measure.comparison import Request, swapped
from lightning_cmi._measure.draws import BatchDraws
from lightning_cmi._measure.layerwise import Layerwise
from lightning_cmi._measure.plan import PendingReading, Plan, Reading
from lightning_cmi._measure.replay import losses_differ
from lightning_cmi._measure.rounding import measure_rounding
from lightning_cmi._measure.row_check import RowCheck
from lightning_cmi._measure.step import MicroBatch, NeedsReplay, RareCoupling, Runner, Step, side_loss
from lightning_cmi._measure.terms import Measurement
from lightning_cmi._measure.weighted_mean import WeightedMean
from lightning_cmi._per_example.graph import walk

_MAX_GRAPHS = 16  # that are calibrated on sight. With sequences of many lengths, there can be many more.
_MAX_POOL = 256
#: A measurement for each request, and the draws that each micro-batch's side passes had.
Measured = tuple[list[Measurement], dict[MicroBatch, BatchDraws]]


class Planner:
    """Measures separable steps. Without ``use_rules``, every per-example gradient is written out."""

    def __init__(self, runner: Runner, checks: Checks, use_rules: bool) -> None:
        self._runner, self._checks, self._use_rules = runner, checks, use_rules
        self._row_check = RowCheck(checks)
        self._graph_sizes: set[int] = set()
        self._changes_size = False
        self._draws_only: Plan | None = None
        self.plan: Plan | None = None

    def listen(self, loss: Tensor, micro: MicroBatch, factor: Tensor | float, is_whole: bool) -> PendingReading | None:
        """Read from the real backward pass that follows, if possible. ``is_whole`` if the step has no other."""
        if self.plan is None or (graph := walk(loss, self.plan.layouts)).is_compiled:
            return None
        pending = PendingReading(self.plan, graph, micro.size, micro.member_rows, factor)
        changes_divisor = self._changes_size or isinstance(self.plan.weighting, WeightedMean)
        pending.reader.listen(totals=changes_divisor and not is_whole)
        return pending

    def measure(self, step: Step, requests: Sequence[Request], thorough: bool, audit: bool) -> Measured:
        """Follow the plan. If there is none or it no longer holds, make a new one. An ``audit`` measures rounding."""
        live = self._live_micro_batches(step, requests)
        self._changes_size = any(request.changes_size for request in requests)
        if not live:
            return [Measurement() for _ in requests], {}
        plan = self.plan
        if plan is None or not plan.covers(step.update.params) or self._has_new_graph(live):
            return self._calibrate(step, requests, live)
        if audit and self._checks.are_immediate and any(_uses_untried(micro.reading) for micro in live):
            return self._calibrate(step, requests, live)  # those parameters may have a gradient by now
        try:
            if audit:
                measure_rounding(self._runner, live[0], step.update, self._checks)
            return self._follow(plan, step, requests, live, thorough)
        except RareCoupling:
            with suppress(NeedsReplay):
                found = self._calibrate(step, requests, live)
                now = self.plan.layouts if self.plan else {}
                if all(now.get(p) == layout for p, layout in plan.layouts.items() if p not in plan.untried):
                    return found  # earlier steps were read as they would be now
            raise
        except NeedsReplay:
            return self._calibrate(step, requests, live)

    def draws_for_replay(self, step: Step, request: Request) -> dict[MicroBatch, BatchDraws]:
        """With these, the other examples keep their dropout masks when a row is taken out."""
        touched = dict.fromkeys(swap.micro for swap in request.swaps)
        if self._draws_only is None:
            calibration = self._calibration(step, [request], request.swaps[0].micro)
            if calibration.has_other_draws:  # they would use the random numbers that went into the kept masks
                raise NeedsReplay("not all draws can be kept")
            self._draws_only = calibration.draws_only
        return {micro: BatchDraws.of(self._runner, self._draws_only, micro, {}, request.seed) for micro in touched}

    def _calibration(self, step: Step, requests: Sequence[Request], micro: MicroBatch) -> Calibration:
        others = [x for request in requests for swap in request.swaps if swap.micro is micro for x in swap.stand_ins]
        pool = [*others[:1], *micro.examples[:_MAX_POOL], *others[1:_MAX_POOL]]
        return Calibration(self._runner, micro, pool, step.update.params)

    def _calibrate(self, step: Step, requests: Sequence[Request], live: list[MicroBatch]) -> Measured:
        self._checks.may_wait = True
        self.plan = self._calibration(step, requests, live[0]).plan(
            step.update, self._checks, self._use_rules, self.plan
        )
        return self._follow(self.plan, step, requests, live, thorough=True)

    def _follow(
        self, plan: Plan, step: Step, requests: Sequence[Request], live: list[MicroBatch], thorough: bool
    ) -> Measured:
        readings = {micro: self._reading(plan, step, requests, micro) for micro in live}
        thorough = thorough or any(map(_uses_untried, readings.values()))
        for reading in readings.values():
            if reading.obstacle:
                raise NeedsReplay(reading.obstacle)
        if plan.unfused and thorough:  # the real pass's rows cannot be had again, so check those of an unfused one
            with sdpa_kernel(SDPBackend.MATH):
                self._follow(plan.unfused, step, [replace(x, absent={}) for x in requests], live, thorough)
        engine = Layerwise(self._runner, step, readings, self._row_check, thorough, requests[0].seed)
        return [engine.measure(x) for x in requests], {micro: part.draws for micro, part in engine.parts.items()}

    def _reading(self, plan: Plan, step: Step, requests: Sequence[Request], micro: MicroBatch) -> Reading:
        """That of the real pass, or else of a second pass over the whole micro-batch."""
        if micro.reading is not None and micro.reading.plan is plan:
            return micro.reading
        runner = self._runner
        loss = runner.loss(micro, runner.make_batch(micro, micro.examples))
        if loss is None or (plan is self.plan and self._checks.fails(losses_differ(loss, micro.loss, self._checks))):
            raise NeedsReplay(
                "compiled code does not draw or round as uncompiled code does (without compiling it is fast)"
            )
        rows = sorted({swap.row for request in requests for swap in request.swaps if swap.micro is micro})
        pending = PendingReading(plan, walk(loss, plan.layouts), micro.size, rows, 1 / runner.scale)
        pending.reader.run(scaled(loss, runner.scale), () if step.is_one_pass else step.update.params)
        return pending.finish()

    def _has_new_graph(self, live: list[MicroBatch]) -> bool:
        """Whether the step has a graph unlike the earlier ones, as it has once dropout or pruning sets in."""
        if len(self._graph_sizes) >= _MAX_GRAPHS:
            return False
        sizes = {micro.reading.graph_size for micro in live if micro.reading is not None}
        is_new = bool(self._graph_sizes) and not sizes <= self._graph_sizes
        self._graph_sizes |= sizes
        return is_new

    def _live_micro_batches(self, step: Step, requests: Sequence[Request]) -> list[MicroBatch]:
        """Those with something to measure. One that returned None must do so after any swap as well."""
        swaps = [swap for request in requests for swap in request.swaps]
        is_hidden = any(request.rate is not None for request in requests)
        needed = [micro for micro in step.micro_batches if is_hidden or any(swap.micro is micro for swap in swaps)]
        for micro in [micro for micro in needed if micro.loss is None]:
            batches = (
                swapped(micro, x)[0] for r in requests for x in r.by_pair().values() if any(s.micro is micro for s in x)
            )
            if is_hidden or any(x and side_loss(self._runner, micro, x) is not None for x in batches):
                raise NeedsReplay("the training step returns None for some batches")
        return [micro for micro in needed if micro.loss is not None]


def _uses_untried(reading: Reading | None) -> bool:
    return reading is not None and not reading.plan.untried.isdisjoint(reading.gradients.uses)
