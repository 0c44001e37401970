"""Keeps the plan of the layer-wise engine: makes one, follows it, and notices when it is outgrown.

A *plan* says how a training step is read example by example: how its loss is averaged, where each
layer has its batch dimension, and which random numbers it draws. *Calibration* finds that out by
experiment. It exists only for a *separable* step, in which each example has a gradient of its own.

For each real backward pass the engine calls ``listen``. For each update it calls ``note_graphs``,
``live_micro_batches`` and ``needs_calibration``, then ``calibrate`` if need be, and ``follow``. It
reads the verdict, and calibrates again if that has failed. Each process has a planner of its own.
"""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_cmi._base.tensors import norm
from lightning_cmi._measure.calibration.experiments import NUM_TRIED, Calibration, calibration_pool
from lightning_cmi._measure.calibration.plan import NO_PLAN, PendingReading, Plan, Reading
from lightning_cmi._measure.calibration.zero_layers import zeros_filled
from lightning_cmi._measure.checks.checked_rows import MANY_ROWS, RowChoice
from lightning_cmi._measure.checks.schedule import Due
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.checks.verdict import PASSED, SAW_NOTHING, Flag, Verdict, either
from lightning_cmi._measure.comparisons.comparison import Request, Swap, swapped
from lightning_cmi._measure.compilation import without_recompiling
from lightning_cmi._measure.engines.batch_rows import BatchRows
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.layerwise import Layerwise
from lightning_cmi._measure.engines.row_source import RowSource
from lightning_cmi._measure.step import (
    BatchRejected,
    MicroBatch,
    NeedsReplay,
    Runner,
    Step,
    side_loss,
)
from lightning_cmi._measure.terms import Measurement
from lightning_cmi._per_example.graph import walk

#: Graphs that differ only in their number of nodes count as new up to this many. A loop over
#: sequences of many lengths makes any number of them.
_MAX_GRAPH_SIZES = 16
#: How many rows the full row check compares. Rounding rarely flips a ReLU in all of three.
_FULL_CHECK_ROWS = 3
#: How often calibration starts over with other examples, if those it tried have no gradient.
_ATTEMPTS = 4
#: How many examples of the latest batch are kept for ``recheck``.
_RECHECKED = 12


@dataclass(frozen=True)
class Attempt:
    """One step as the layer-wise engine measured it. Its terms hold if the verdict has passed.

    Attributes:
        measurements: One for each request.
        verdict: That of all checks on its side passes.
        does_not_repeat: Whether a real pass had to be run again, and gave another loss.
        draws: The random draws that each micro-batch's side passes had. Empty if there were none
            to measure.
        weight: About what one example weighs in the step.
    """

    measurements: list[Measurement]
    verdict: Verdict = PASSED
    does_not_repeat: Flag = False
    draws: dict[MicroBatch, BatchDraws] = field(default_factory=dict)
    weight: float = 1.0


class Planner:
    """Measures the separable steps of one fit, with per-example gradients from ``source``.

    Attributes:
        plan: The present plan. It is ``NO_PLAN`` until the first calibration.
        has_blind_rows: Whether examples without a gradient have been met, as with a hinge loss.
    """

    def __init__(self, runner: Runner, source: RowSource, rounding: Rounding) -> None:
        self._runner = runner
        self._source = source
        self._rounding = rounding
        self.plan = NO_PLAN
        self.has_blind_rows = False
        #: The graphs that the plan has served. The key says which kinds of node a graph has, and
        #: the set how many of each.
        self._graphs: dict[Hashable, set[Hashable]] = {}
        self._needs_batch_gradients = False  # as the latest requests did
        self._witnesses: list[Any] = []  # examples that had a gradient when the plan was made
        self._latest: MicroBatch | None = None

    def listen(
        self, loss: Tensor, micro: MicroBatch, factor: Tensor | float, *, reads_rows: bool
    ) -> PendingReading:
        """Prepare to read a real backward pass. Without ``reads_rows``, only its graph is read."""
        plan = self.plan if reads_rows else NO_PLAN
        # Without accumulation or other processes, `weight` is 1 and the step's gradient serves.
        totals = self._needs_batch_gradients and self._runner.weight != 1
        choice = RowChoice.of(
            micro.examples,
            micro.member_rows,
            may_be_padded=micro.may_be_padded,
            has_blind_rows=self.has_blind_rows,
            has_folds=micro.folds is not None,
        )
        return self._source.listen(plan, loss, choice, micro, factor, totals=totals)

    def note_graphs(self, step: Step) -> bool:
        """Remember the real passes' graphs, and say if one is new, as when dropout is turned on."""
        readings = [(micro, micro.reading) for micro in step.micro_batches if micro.reading]
        are_new = [self._note_graph(micro, reading) for micro, reading in readings]
        return any(are_new)

    def needs_calibration(self, step: Step, live: Sequence[MicroBatch], due: Due) -> bool:
        """Whether the plan is known not to serve this step, or can now be improved."""
        if self.plan.saw_nothing or not self.plan.covers(step.update.params):
            return True
        # A guessed layout is worth a calibration only in a step that is slow and may wait anyway.
        may_calibrate = due.audit and due.wait
        if not (may_calibrate and any(_uses_untried(micro.reading) for micro in live)):
            return False
        # Calibration cannot try a gradient that is lost in rounding, as that of a bias before a
        # norm layer is.
        floor = self._rounding.error_of(norm(step.raw))
        gradients = zip(step.update.params, step.raw, strict=True)
        return any(grad.norm() > floor for param, grad in gradients if param in self.plan.untried)

    def calibrate(self, step: Step, requests: Sequence[Request], live: list[MicroBatch]) -> None:
        """Make a new plan from the examples of a step. This waits for the device."""
        earlier, pool = self.plan, calibration_pool(requests, live)
        if len(pool) < NUM_TRIED:  # on copies of one example, a wrong layout fits as well
            pool += self._witnesses
        for start in range(0, min(len(pool), _ATTEMPTS * NUM_TRIED), NUM_TRIED):
            rotated = pool[start:] + pool[:start]
            with zeros_filled(step.update):
                calibration = self._calibration(live[0], rotated, step.update.params)
                plan = self._source.plan(calibration, step, earlier)
            if not plan.saw_nothing:
                self._witnesses = rotated[:NUM_TRIED]
                break
        if not plan.is_like(earlier):
            self._graphs.clear()
        self.plan = plan

    def follow(
        self, step: Step, requests: Sequence[Request], live: list[MicroBatch], due: Due
    ) -> Attempt:
        """Measure a step by the plan. Raises ``NeedsReplay`` for a failure seen without waiting."""
        weighting = self.plan.weighting
        self._needs_batch_gradients = any(x.needs_batch_gradients(weighting) for x in requests)
        self._latest = live[-1].holding(live[-1].examples[:_RECHECKED])
        attempt = self._follow(self.plan, step, requests, live, due)
        if self.plan.unfused is None or not due.full_row_check:
            return attempt
        # Fused attention hides its dropout mask, so no row of the real pass can be checked. Repeat
        # the pass with the plain kernel, and take that verdict. The repeat has other masks, and so
        # another loss. Absent members add nothing to the check.
        with sdpa_kernel(SDPBackend.MATH):
            present = [replace(request, absent={}) for request in requests]
            unfused = self._follow(self.plan.unfused, step, present, live, due)
        verdict = replace(attempt.verdict, saw_nothing=False) | unfused.verdict
        return replace(attempt, verdict=verdict)

    def recheck(self) -> Verdict:
        """A row check that needs no real pass, on examples that have had a gradient before."""
        assert self._latest is not None
        plan = self.plan.unfused or self.plan
        params, pool = list(plan.layouts), [*self._witnesses, *self._latest.examples]
        if plan.saw_nothing or not (params and pool):
            return SAW_NOTHING
        unfused = sdpa_kernel(SDPBackend.MATH) if self.plan.unfused else nullcontext()
        with unfused, self._source.protected(params):
            return self._calibration(self._latest, pool, params).recheck(plan, self._rounding)

    def live_micro_batches(self, step: Step, requests: Sequence[Request]) -> list[MicroBatch]:
        """The micro-batches with something to measure: all if batches are hidden from the test.

        Raises:
            NeedsReplay: If the step has returned None for one, but has a loss after a swap.
        """
        is_hidden = any(request.rate is not None for request in requests)
        with_member = {swap.micro for request in requests for swap in request.swaps}
        needed = [micro for micro in step.micro_batches if is_hidden or micro in with_member]
        for micro in needed:
            if micro.loss is None and (is_hidden or self._has_loss_after_a_swap(micro, requests)):
                raise NeedsReplay("the training step returns None for some batches")
        return [micro for micro in needed if micro.loss is not None]

    def runs_as_usual(self, swap: Swap) -> bool:
        """Whether the batch that a swap leaves has a graph that the plan has served."""
        examples, _ = swapped(swap.micro, [swap])
        try:
            with without_recompiling():
                loss = side_loss(self._runner, swap.micro, examples)
        except BatchRejected:
            return False
        if loss is None:
            return False
        return (walk(loss, self.plan.layouts).outline, swap.micro.has_drawn) in self._graphs

    def _has_loss_after_a_swap(self, micro: MicroBatch, requests: Sequence[Request]) -> bool:
        for swaps in (swaps for request in requests for swaps in request.by_pair().values()):
            if any(swap.micro is micro for swap in swaps):
                examples, _ = swapped(micro, swaps)
                if examples and side_loss(self._runner, micro, examples) is not None:
                    return True
        return False

    def _calibration(
        self, micro: MicroBatch, pool: list[Any], params: Sequence[Tensor]
    ) -> Calibration:
        return Calibration(self._runner, micro, pool, params, self._source.passes_type)

    def _follow(
        self, plan: Plan, step: Step, requests: Sequence[Request], live: list[MicroBatch], due: Due
    ) -> Attempt:
        batches: dict[MicroBatch, BatchRows] = {}
        does_not_repeat: Flag = False
        made_here: Reading | None = None  # the latest reading that the real pass had not left
        for micro in live:
            reading, passes, differs = self._source.real_pass(
                plan, step, requests, micro, made_here
            )
            if reading is not micro.reading:
                made_here = reading
            does_not_repeat = either(does_not_repeat, differs)
            # A second pass has another graph than a compiled real one. Neither is to count as new.
            if plan is self.plan:
                self._note_graph(micro, reading)
                self._note_graph(micro, micro.reading or reading)
            if due.wait:
                reading = reading.with_known_strengths()
                self.has_blind_rows |= reading.choice.has_blind_rows
            is_full = due.full_row_check or _uses_untried(reading)
            num_checked = _FULL_CHECK_ROWS if is_full else 1
            # Without waiting, no row that has a gradient can be picked. So many are checked.
            if self.has_blind_rows and not due.wait:
                num_checked = MANY_ROWS
            is_padded = bool(reading.choice.longest_rows)
            if micro.folds and is_padded:
                num_checked = MANY_ROWS
            batches[micro] = BatchRows(
                step, reading, passes, self._rounding, full_check=is_full, num_checked=num_checked
            )
        layerwise = Layerwise(step, batches)
        measurements = [layerwise.measure(request) for request in requests]
        verdict = PASSED
        for batch in batches.values():
            verdict |= batch.verdict
        draws = {micro: batch.passes.draws for micro, batch in batches.items()}
        return Attempt(measurements, verdict, does_not_repeat, draws, batches[live[0]].weight)

    def _note_graph(self, micro: MicroBatch, reading: Reading) -> bool:
        """Remember a graph, and say whether it is new."""
        sizes = self._graphs.setdefault((reading.outline, micro.has_drawn), set())
        if reading.sizes in sizes or len(sizes) >= _MAX_GRAPH_SIZES:
            return False
        sizes.add(reading.sizes)
        return True


def _uses_untried(reading: Reading | None) -> bool:
    """Whether a gradient has reached a parameter whose layout the plan has only guessed."""
    return reading is not None and not reading.plan.untried.isdisjoint(reading.gradients.uses)
