"""From a recorded step to its terms, by the fastest engine that is exact.

The pipeline calls ``Engine.measure`` once per update. A *member* is a training example that is
followed, and a *swap* replaces it in its batch by its twin, or by nothing. The *shift* is how far
that would have moved the update. *Terms* are the few numbers per member that the metrics add up.
A *fold* of the certificate is measured as a member that is left out, and has many rows.
The glossary in ``docs/contributing.md`` has the other words.

There are two ways to the terms. The *layer-wise* engine is fast, but needs a *separable* step, in
which each example has a gradient of its own. *Replay* runs the step again after each swap, which is
slow but general. Checks watch over the first. They only return flags (a bool, or a boolean tensor),
and this is the one place that decides when to read them, and what follows.

A check passes, fails, or *sees nothing*, which means that it could not have shown a fault. A step's
terms are kept only if a check has passed on that step, or on a later one with the same autograd
graph, which is taken to run the same code. Otherwise they are measured by replay, or the run stops.

A flag is read at once if the step may *wait* for the device, which is ``Due.wait``. On the CPU each
step may. On an accelerator most may not, and the ``Ledger`` keeps their flags until a report.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._measure.calibration.plan import PendingReading
from lightning_cmi._measure.checks import step_checks
from lightning_cmi._measure.checks.audit import Drift, Floors, Shifts, check_shift
from lightning_cmi._measure.checks.ledger import (
    GRADIENT_EDITED,
    NOT_REPEATABLE,
    PREDICTIONS_READ_EXAMPLES,
    Ledger,
)
from lightning_cmi._measure.checks.reentrancy import explaining_reentrancy, unreachable_problem
from lightning_cmi._measure.checks.rounding import measure_rounding
from lightning_cmi._measure.checks.schedule import Due, Schedule
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.checks.verdict import PASSED, Flag, TwiceInARow, Verdict, either
from lightning_cmi._measure.choice import EDITED, Announce, Choice, OpacusChoice
from lightning_cmi._measure.collect import add_up_shared, baseline_terms, table_of_terms
from lightning_cmi._measure.comparisons.comparison import Comparison, Request, outside_examples
from lightning_cmi._measure.comparisons.weighting import Mean
from lightning_cmi._measure.compilation import without_cuda_graphs, without_recompiling
from lightning_cmi._measure.engines.kept_masks import KeptMasks
from lightning_cmi._measure.engines.opacus import OpacusRows
from lightning_cmi._measure.engines.planner import Attempt, Planner
from lightning_cmi._measure.engines.replay import Replay
from lightning_cmi._measure.engines.row_source import NOT_AS_COMPILED, RowSource
from lightning_cmi._measure.engines.sum_scaling import SumScaling
from lightning_cmi._measure.step import (
    COUPLED,
    BatchRejected,
    MicroBatch,
    NeedsReplay,
    Runner,
    Step,
)
from lightning_cmi._measure.terms import Measurement, Terms
from lightning_cmi._state.activations import Activations
from lightning_cmi.metrics._own import TERMS

#: Under mixed precision an audit replays this many pairs, to tell how far the engines drift apart.
_MIXED_AUDIT_PAIRS = 8


@dataclass
class _Job:
    """One step while it is being measured. ``due`` and ``replay`` change as checks find things."""

    step: Step
    requests: Sequence[Request]
    due: Due
    replay: Replay
    has_new_graph: bool


class Engine:
    """Measures the steps of one fit.

    Args:
        runner: Runs the training step on the side.
        asked: The callbacks' ``engine`` argument.
        rounding: How far two passes may differ.
        ranks: The processes of the run.
        announce: Tells the user which engine is in use.
        uses_opacus: Whether the optimizer is Opacus's, whose ``grad_sample`` then gives the rows.

    Attributes:
        choice: Which engine is in use, and why.
        carries_examples: Whether the training step hands its examples on to later steps.
        evaluate: Runs the model in eval mode. A certificate sets it, and the engine then refuses a
            step whose examples show in the result.
    """

    def __init__(
        self,
        runner: Runner,
        asked: str,
        rounding: Rounding,
        ranks: Ranks,
        announce: Announce,
        *,
        uses_opacus: bool,
    ) -> None:
        self._runner = runner
        self._rounding = rounding
        self._ranks = ranks
        if uses_opacus:
            self._source: RowSource = OpacusRows(runner, rounding, ranks)
            self.choice: Choice = OpacusChoice(runner, "per_example", rounding, announce)
        else:
            self._source = RowSource(runner, rounding, use_rules=asked != "per_example")
            self.choice = Choice(runner, asked, rounding, announce)
        self._planner = Planner(runner, self._source, rounding)
        self._kept_masks = KeptMasks(runner)
        self._sum_scaling = SumScaling(runner, rounding)
        self._schedule = Schedule()
        self._ledger = Ledger(runner.device)
        self._drift = Drift(runner.device)
        self._suspect_rows = TwiceInARow()
        self._suspect_audits = TwiceInARow()

        self._is_chained = False  # whether a micro-batch leaves state that the next one reads
        self._has_skipped = False  # whether the training step has returned None for a real batch
        self._hook_writes: tuple[int, ...] = ()  # the latest `HookFindings.writes`
        self._is_unconfirmed: Flag = False  # whether the latest step's checks saw nothing
        self.carries_examples = False
        self.evaluate: Callable[[], Activations] | None = None

    def listen(self, loss: Tensor, micro: MicroBatch, factor: Tensor | float) -> PendingReading:
        """What reads the real backward pass of ``loss``, whose gradients ``factor`` scales."""
        return self._planner.listen(loss, micro, factor, reads_rows=not self.choice.obstacle)

    def measure(self, step: Step, comparisons: Sequence[Comparison]) -> list[Terms]:
        """Each comparison's terms, the same on every process. Empty if no pair was in the step."""
        step = self._source.prepare(step)
        is_first = step.number == 1
        for problem, flag in step.problems.items():
            self._refuse_if(flag, problem, wait=is_first or self._ledger.is_free_to_read)
        self.choice.hides_batches = any(comparison.hide_batches for comparison in comparisons)
        requests = [comparison.request(step, self._ranks) for comparison in comparisons]

        if is_first and not all(request.swaps for request in requests):
            self._rehearse(step, comparisons, requests)
        if any(requests):  # a request is true if it has swaps, or absent members to measure
            measurements = self._measure(step, requests)
        elif is_first or self._ranks.world_size > 1:  # other processes may have members
            measurements = [Measurement() for _ in requests]
        else:
            return [{} for _ in requests]
        return [self._terms(step, *both) for both in zip(requests, measurements, strict=True)]

    def review(self) -> None:
        """Before a report: act on what has been left on the device. This waits for it."""
        self._review_drift()
        if not self.choice.obstacle and self._is_unconfirmed:
            self._planner.has_blind_rows = True
            self._confirm()

    def problem(self) -> str | None:
        """Wait for the device, and say if a check has failed there. It changes nothing."""
        return self._ledger.problem()

    def _rehearse(
        self, step: Step, comparisons: Sequence[Comparison], requests: Sequence[Request]
    ) -> None:
        """Measure the first step as if it held a member, so that a refusal precedes any update."""
        if micro := next((micro for micro in step.micro_batches if micro.size), None):
            both = zip(comparisons, requests, strict=True)
            self._measure(step, [comparison.trial(micro, request) for comparison, request in both])

    def _measure(self, step: Step, requests: Sequence[Request]) -> list[Measurement]:
        """Measure one step on this process.

        1. See from the real passes whether the training step has changed, and what is due.
        2. Check the step as a whole.
        3. Try the layer-wise engine.
        4. Replay, if that engine cannot serve or its checks saw nothing.
        """
        job = self._new_job(step, requests)
        with (
            self._runner.isolated(copy_weights=job.due.copy_weights),
            self._source.protected(step.update.params),
            without_cuda_graphs(),
            explaining_reentrancy(),
        ):
            hooks_edit_gradient = self._check_whole_step(job)
            attempt = None if self.choice.obstacle else self._by_layers(job, hooks_edit_gradient)
            measurements = self._completed(job, attempt)
            self._refuse_if(job.replay.does_not_repeat, NOT_REPEATABLE, wait=job.due.wait)
        return measurements

    def _new_job(self, step: Step, requests: Sequence[Request]) -> _Job:
        if problem := unreachable_problem(step, self.choice.names):
            raise UnsupportedSetupError(problem)
        self._has_skipped |= any(micro.size and micro.loss is None for micro in step.micro_batches)
        has_new_graph = self._planner.note_graphs(step)
        due = self._schedule.advance(step.number, has_new_graph=has_new_graph)
        # While it is open how the loss is averaged, any step may have to be calibrated again.
        is_guessing = self._planner.plan.averaging.is_guess and not self.choice.obstacle
        if self._ledger.is_free_to_read or is_guessing:
            due = replace(due, wait=True)
        return _Job(step, requests, due, self._replay_of(step), has_new_graph)

    def _replay_of(self, step: Step) -> Replay:
        return Replay(
            self._runner, self._rounding, step, self._sum_scaling, is_chained=self._is_chained
        )

    def _refuse_if(self, flag: Flag, problem: str, *, wait: bool) -> None:
        """If the flag is set, raise: now if that may ``wait``, and else before the next report.

        This is how a check stops a run. Only one that puts earlier steps' terms in doubt calls
        ``Ledger.stop`` instead, which also keeps the sums from being read.
        """
        if isinstance(flag, Tensor) and not wait:
            self._ledger.defer(flag, problem)
        elif flag:
            raise UnsupportedSetupError(problem)

    # Checks of the whole step

    def _check_whole_step(self, job: _Job) -> Flag:
        """Check what every engine relies on. Returns whether hooks edit the gradient."""
        runner, rounding = self._runner, self._rounding
        hooks = step_checks.check_hooks(runner, job.step, rounding)
        if hooks.writes != self._hook_writes:  # clipping may have set in
            job.due = replace(job.due, wait=True)
            self._hook_writes = hooks.writes
        self._refuse_if(hooks.cannot_be_repeated, GRADIENT_EDITED, wait=job.due.wait)
        if job.due.audit:
            self._check_that_it_repeats(job)
        swaps = [swap for request in job.requests for swap in request.swaps]
        if job.due.carrying_check and job.due.wait and swaps:
            micro = swaps[0].micro
            outside = outside_examples(job.requests)
            other = outside[0] if outside else micro.examples[swaps[0].row]
            carried = step_checks.check_carrying(runner, micro, other, rounding, self.evaluate)
            self.carries_examples |= bool(carried.into_loss)
            self._refuse_if(carried.into_predictions, PREDICTIONS_READ_EXAMPLES, wait=True)
        return hooks.edit_gradient

    def _check_that_it_repeats(self, job: _Job) -> None:
        """Run the step again. If one micro-batch feeds the next, replay has to know that first."""
        may_be_chained = job.due.wait and not self._is_chained
        if may_be_chained and step_checks.is_chained(self._runner, job.step, self._rounding):
            self._is_chained = True
            job.replay = self._replay_of(job.step)
        if self._source.has_replay:
            job.replay.check_whole_step()
            self._refuse_if(job.replay.does_not_repeat, NOT_REPEATABLE, wait=job.due.wait)

    # The layer-wise engine

    def _by_layers(self, job: _Job, hooks_edit_gradient: Flag) -> Attempt | None:
        """The layer-wise attempt. If it is None, the run usually stays on replay."""
        choice = self.choice
        try:
            with without_recompiling():
                choice.check_step(job.step, is_chained=self._is_chained)
                if job.due.wait and hooks_edit_gradient:
                    raise NeedsReplay(EDITED)
                if not (live := self._planner.live_micro_batches(job.step, job.requests)):
                    return Attempt([Measurement() for _ in job.requests])
                if (attempt := self._sound_attempt(job, live)) is None:
                    return None
            if job.due.wait:
                self._review_drift()
                # Beside replay this engine runs only for the baselines, so it stops without them.
                lacks_baselines = (one.lacks_baselines for one in attempt.measurements)
                if choice.replay_reason and any(lacks_baselines):
                    raise NeedsReplay(choice.replay_reason)
            choice.use_layers(self._planner.plan.materialized)
        except NeedsReplay as reason:
            with without_recompiling():
                choice.note_obstacle(reason, job.step)
            if not job.due.audit:  # the true cause may be that the step does not repeat
                self._check_that_it_repeats(job)
            return None
        return replace(attempt, verdict=attempt.verdict | Verdict(failed=hooks_edit_gradient))

    def _sound_attempt(self, job: _Job, live: list[MicroBatch]) -> Attempt | None:
        """An attempt that has not failed, or whose verdict is left on the device.

        1. Follow the present plan, unless it is known not to serve.
        2. If the quick row check does not pass, try again with the full one.
        3. If that fails, make a new plan.

        Raises:
            NeedsReplay: If the new plan fails too.
        """
        planner = self._planner
        doubts_earlier_steps = False
        if not (job.has_new_graph or planner.needs_calibration(job.step, live, job.due)):
            with suppress(NeedsReplay):  # the plan no longer fits, so a new one is made
                attempt = self._attempt(job, live, measures_rounding=job.due.audit)
                if not job.due.wait:
                    return attempt
                has_passed = not (attempt.verdict.failed or attempt.verdict.saw_nothing)
                has_rows = any(micro.size for micro in live)
                if has_rows and not (has_passed or job.due.full_row_check):
                    job.due = replace(job.due, full_row_check=True)
                    attempt = self._attempt(job, live, measures_rounding=False)
                if not attempt.verdict.failed:
                    return attempt
                doubts_earlier_steps = bool(
                    attempt.verdict.doubts_earlier_steps or self._is_unconfirmed
                )
        return self._attempt_with_new_plan(job, live, doubts_earlier_steps=doubts_earlier_steps)

    def _attempt_with_new_plan(
        self, job: _Job, live: list[MicroBatch], *, doubts_earlier_steps: bool
    ) -> Attempt | None:
        """Calibrate, which waits for the device, and follow the new plan.

        ``doubts_earlier_steps`` says that the old plan has failed in a way that earlier checks
        could have missed. The run then stops, unless the new plan works and reads each layer as the
        old one did. In that case only the averaging has changed, which is read at every step.

        Returns:
            None if the new plan has failed, but was made from examples without a gradient. That
            proves nothing about other steps, so only this one is replayed.

        Raises:
            NeedsReplay: If the step is not separable.
        """
        planner, earlier = self._planner, self._planner.plan
        job.due = replace(job.due, wait=True, full_row_check=True)
        try:
            planner.calibrate(job.step, job.requests, live)
            attempt = self._attempt(job, live, measures_rounding=False)
            if attempt.verdict.failed:
                doubts_earlier_steps |= (
                    bool(attempt.verdict.doubts_earlier_steps) and not job.has_new_graph
                )
                raise NeedsReplay(COUPLED)
        except NeedsReplay as reason:
            if planner.plan is not earlier and planner.plan.saw_nothing and self._may_replay:
                # Any doubt is left for a later check to settle.
                self._is_unconfirmed = either(self._is_unconfirmed, doubts_earlier_steps)
                return None
            # Without replay there has been no audit, so any coupling may have been missed.
            if doubts_earlier_steps or (str(reason) == COUPLED and not self._source.has_replay):
                self._stop_for_earlier_steps(job)
            raise
        if doubts_earlier_steps and not planner.plan.keeps_layouts_of(earlier):
            self._stop_for_earlier_steps(job)
        return attempt

    def _attempt(self, job: _Job, live: list[MicroBatch], *, measures_rounding: bool) -> Attempt:
        """Follow the plan, and audit the result if that is due."""
        plan, has_replay = self._planner.plan, self._source.has_replay
        if measures_rounding and has_replay:
            measure_rounding(self._runner, live[0], job.step.update, self._rounding)
        if job.due.wait:
            self._rounding.read_measurement()
        attempt = self._planner.follow(job.step, job.requests, live, job.due)
        if job.due.wait and attempt.does_not_repeat:
            raise NeedsReplay(NOT_AS_COMPILED)
        verdict = self._suspect_rows.judge(attempt.verdict, job.step.number)
        verdict |= Verdict(failed=attempt.does_not_repeat)

        # Without a layer rule no row can be checked, so every step is audited. Replay cannot repeat
        # the dropout masks of fused attention, so no such step is.
        is_audited = (job.due.audit or not plan.layouts) and has_replay
        if is_audited and not plan.unfused and not (job.due.wait and verdict.failed):
            audits = PASSED
            for request, measurement in zip(job.requests, attempt.measurements, strict=True):
                audits |= self._audit(job, attempt, request, measurement)
            verdict |= self._suspect_audits.judge(audits, job.step.number)
        return replace(attempt, verdict=verdict)

    def _audit(
        self, job: _Job, attempt: Attempt, request: Request, measurement: Measurement
    ) -> Verdict:
        """Replay one pair of a request, if possible the one with the largest shift."""
        replay, rounding = job.replay, self._rounding
        parts = [(pairs, terms) for pairs, terms in measurement.terms if "squared_shift" in terms]
        parts += [([p], replay.shift(x.difference)) for p, x in measurement.pair_gradients.items()]
        if not parts or not any(job.step.update.gains) or self._needs_replay(request):
            return PASSED  # nothing was measured, or it is about to be replayed anyway
        fast = Shifts.of(parts)
        first = int(fast.squared.argmax()) if job.due.wait else 0
        places = list(dict.fromkeys([first, *range(len(fast.pairs))]))
        fast = fast.at(places[: _MIXED_AUDIT_PAIRS if rounding.is_mixed else 1])

        swaps_of = request.by_pair()
        # A plan for a mean claims that a fold's stand-in is the gradient of the remaining rows. The
        # audit tests just that, so it can spare replay's costly experiments on sums.
        is_mean = isinstance(self._planner.plan.weighting, Mean)
        differences = (
            replay.difference(swaps_of[pair], attempt.draws.get, is_mean=is_mean)
            for pair in fast.pairs
        )
        shifts = map(replay.shift, differences)
        replayed = Shifts.of([([pair], x) for pair, x in zip(fast.pairs, shifts, strict=True)])
        self._drift.add(fast, replayed)
        floors = Floors.of(job.step, request.num_examples, attempt.weight, rounding)
        return check_shift(
            fast,
            replayed,
            floors,
            rounding,
            is_only_check=not self._planner.plan.layouts,
            has_many_rows=any(len(swap.rows) > 1 for swap in request.swaps),
        )

    def _stop_for_earlier_steps(self, job: _Job) -> None:
        """Stop the run, if earlier steps' shifts have come from the layer-wise engine."""
        has_measured_before = self.choice.name is not None and job.step.number > 1
        if has_measured_before and not self.choice.replay_reason:
            self._check_that_it_repeats(job)  # if it does not, replay would be no remedy
            self._ledger.stop(self.choice.late_problem)

    def _review_drift(self) -> None:
        if self.choice.watches_drift:
            self.choice.note_drift(float(self._drift.share()))

    def _confirm(self) -> None:
        """Check after the event the latest steps, whose own checks saw nothing."""
        with (
            torch.inference_mode(mode=False),  # a report may come at the start of a validation
            self._runner.isolated(copy_weights=False),
            without_recompiling(),
        ):
            try:
                verdict = self._planner.recheck()
            except NeedsReplay:  # the step has changed since, which its next graph will show
                return
        if verdict.failed:
            self._ledger.stop(self.choice.late_problem)
        self._is_unconfirmed = bool(verdict.saw_nothing)

    # Replay

    @property
    def _may_replay(self) -> bool:
        """Whether replay can stand in for the layer-wise engine in a single step."""
        return self._source.has_replay and not self.choice.hides_batches

    def _needs_replay(self, request: Request) -> bool:
        """Whether a swap may take a step that is separable as it stands into other code."""
        readings = (swap.micro.reading for swap in request.swaps)
        if any(reading and reading.has_threshold for reading in readings):
            return True
        return request.needs_replay(self._planner.runs_as_usual, has_skipped=self._has_skipped)

    def _completed(self, job: _Job, attempt: Attempt | None) -> list[Measurement]:
        """The attempt's measurements, with replay's shifts wherever its own cannot be kept."""
        if self.choice.obstacle or self.choice.replay_reason:
            self.choice.use_replay()
        if attempt is None:
            return [replace(self._by_replay(job, x), lacks_baselines=True) for x in job.requests]
        measured = zip(job.requests, attempt.measurements, strict=True)
        if self.choice.replay_reason:
            # Only the baselines come from the attempt, so a failed check costs no more than those.
            failed = attempt.verdict.failed
            return [
                one.without_baselines_if(failed).with_shifts_of(self._by_replay(job, request))
                for request, one in measured
            ]

        self._refuse_if(attempt.verdict.failed, self.choice.late_problem, wait=job.due.wait)
        # Replay could not give the other rows the dropout masks that a fused kernel has hidden.
        may_replay = self._may_replay and not self._planner.plan.unfused
        replays_all = may_replay and job.due.wait and bool(attempt.verdict.saw_nothing)
        if attempt.draws and not replays_all:
            self._is_unconfirmed = attempt.verdict.saw_nothing
        measurements = []
        for request, one in measured:
            if replays_all or (may_replay and self._needs_replay(request)):
                # If the step cannot take the batch that a swap leaves, the attempt's shift stays.
                with suppress(BatchRejected):
                    one = one.with_shifts_of(job.replay.measure(request, attempt.draws.get))
            measurements.append(one)
        return measurements

    def _by_replay(self, job: _Job, request: Request) -> Measurement:
        try:
            if request.swaps and not request.swaps[0].replacements:
                return self._kept_masks.measure(job.step, request, job.replay)
            return job.replay.measure(request, lambda micro: None)
        except BatchRejected as error:
            raise UnsupportedSetupError(error.advice) from error

    def _terms(self, step: Step, request: Request, measurement: Measurement) -> Terms:
        """Every term for every pair, each of shape (pairs,), over all processes."""
        parts = []
        for pair, gradients in add_up_shared(step, request, measurement, self._ranks).items():
            runs_hooks = step.has_hooks or step.is_edited  # then `shift` calls the user's code
            with self._runner.isolated(copy_weights=False) if runs_hooks else nullcontext():
                shift = self._replay_of(step).shift(gradients.difference)
            parts.append(([pair], shift | baseline_terms(step, gradients, measurement.whole)))
        parts += measurement.terms  # last, since they hold replay's shift if a pair has both
        lacks_baselines = bool(self.choice.obstacle or step.clipping) or measurement.lacks_baselines
        # (terms, pairs)
        table = table_of_terms(request, parts, lacks_baselines, self._runner.device)
        return dict(zip(TERMS, self._ledger.combined(table, self._ranks), strict=True))
