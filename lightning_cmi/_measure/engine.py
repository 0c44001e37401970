"""From a step to its terms, by the fastest engine that is exact.

This is the one place that reads the checks' verdicts and decides what follows. The rule: a step's
terms are kept only if a check that could have caught a fault has passed on that step or a later
one. Otherwise they are measured again by replay, or the run stops.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._measure.calibration.plan import PendingReading
from lightning_cmi._measure.checks.audit import Audit
from lightning_cmi._measure.checks.ledger import (
    COUPLED,
    NOT_SEPARABLE,
    NOT_SEPARABLE_HIDDEN,
    Checks,
)
from lightning_cmi._measure.checks.nested_backward import REENTRANT
from lightning_cmi._measure.checks.rounding import measure_rounding
from lightning_cmi._measure.checks.schedule import Due, due_at
from lightning_cmi._measure.checks.step_checks import StepChecks
from lightning_cmi._measure.checks.verdict import Flag, Verdict, either
from lightning_cmi._measure.choice import EDITED, Choice
from lightning_cmi._measure.collect import add_up_shared, all_terms, written_out_terms
from lightning_cmi._measure.comparisons.comparison import Comparison, Request
from lightning_cmi._measure.engines.kept_masks import KeptMasks
from lightning_cmi._measure.engines.planner import Attempt, Planner
from lightning_cmi._measure.engines.replay import Replay
from lightning_cmi._measure.step import BatchRejected, MicroBatch, NeedsReplay, Runner, Step
from lightning_cmi._measure.terms import Measurement, Terms

#: No side pass is as small as such a batch is without its member, so no check would see a training
#: step that skips it. These batches are replayed, which costs no more than a side pass.
_TINY = 3


class Engine:
    """The engines of one fit. For ``asked`` and ``announce`` see ``Choice``."""

    def __init__(
        self,
        runner: Runner,
        asked: str,
        checks: Checks,
        ranks: Ranks,
        announce: Callable[[str, str, str], None],
    ) -> None:
        self._runner, self._checks, self._ranks = runner, checks, ranks
        self.choice = Choice(runner, asked, checks, announce)
        self.step_checks = StepChecks(runner, checks)
        self._planner = Planner(runner, checks, use_rules=asked != "per_example")
        self._audit = Audit(checks)
        self._measured = 0
        self._kept_masks = KeptMasks(runner)
        self._hides_batches = False
        #: Whether the latest terms come from steps whose checks saw nothing.
        self._is_unconfirmed: Flag = False

    def listen(
        self, loss: Tensor, micro: MicroBatch, factor: Tensor | float, is_whole: bool
    ) -> PendingReading:
        """What reads the real backward pass that follows."""
        return self._planner.listen(
            loss, micro, factor, is_whole=is_whole, reads_rows=not self.choice.obstacle
        )

    def measure(self, step: Step, comparisons: Sequence[Comparison]) -> list[Terms]:
        """Each comparison's terms, the same on every process. They are empty if no pair had a part in the step."""
        self._hides_batches = any(comparison.hide_batches for comparison in comparisons)
        requests = [comparison.request(step, self._ranks) for comparison in comparisons]
        is_trial = step.number == 1 and not any(request.swaps for request in requests)
        if is_trial and (
            micro := next((micro for micro in step.micro_batches if micro.size), None)
        ):
            # Go through the motions, so that a refusal comes before the first update.
            self._measure(
                step,
                [c.trial(micro, request) for c, request in zip(comparisons, requests, strict=True)],
            )
        if not (any(requests) or is_trial or self._ranks.world_size > 1):
            return [{} for _ in requests]
        found, replay = (
            self._measure(step, requests)
            if any(requests)
            else ([Measurement() for _ in requests], None)
        )
        return [
            self._collect(step, request, one, replay)
            for request, one in zip(requests, found, strict=True)
        ]

    def review(self) -> None:
        """Before a report: act on what has been left on the device. This waits for it."""
        self._checks.may_wait = True
        self.choice.note_drift(self._audit.drift)
        if self._checks.is_set(self._is_unconfirmed) and not self.choice.obstacle:
            self._confirm()
        self._checks.may_wait = False

    def _measure(self, step: Step, requests: Sequence[Request]) -> tuple[list[Measurement], Replay]:
        """Measure one step.

        1. Read from the real passes whether the training step has changed, and see what is due.
        2. Check the step as a whole.
        3. Try the layer-wise engine.
        4. Replay, if that engine cannot serve or its checks saw nothing.
        """
        self._refuse_unreachable(step)
        self._measured += 1
        has_new_graph = self._planner.note_graphs(step)
        due, plan = due_at(self._measured, has_new_graph=has_new_graph), self._planner.plan
        is_guessing = plan is not None and plan.averaging.is_guess and not self.choice.obstacle
        self._checks.may_wait = due.wait or is_guessing

        # A second call of a CUDA graph would overwrite what the first has handed to the user.
        with (
            self._runner.isolated(copy_weights=due.copy_weights),
            _uncompiled(_uses_cuda_graphs()),
            _naming_reentrancy(),
        ):
            hooks = self.step_checks.check_hooks(step)
            self._checks.may_wait |= hooks.have_changed
            replay = (
                self.step_checks.checked_replay_for(step)
                if due.audit
                else self.step_checks.replay_for(step)
            )
            swap = next((swap for request in requests for swap in request.swaps), None)
            if swap is not None and due.carrying_check and self._checks.are_immediate:
                self.step_checks.check_carrying(
                    swap.micro, (*swap.stand_ins, swap.micro.examples[swap.row])[0]
                )

            attempt = None
            if not self.choice.obstacle:
                with _uncompiled(
                    _has_compiled()
                ):  # other batch sizes would recompile the user's code
                    attempt = self._by_layers(
                        step,
                        requests,
                        replay,
                        due,
                        hooks.edit_gradient,
                        has_new_graph=has_new_graph,
                    )
                if (
                    self.choice.obstacle and not due.audit
                ):  # the cause may be that the step does not repeat
                    replay = self.step_checks.checked_replay_for(step)
            found = self._completed(step, requests, replay, attempt)
        self._checks.may_wait = False
        return found, replay

    def _by_layers(
        self,
        step: Step,
        requests: Sequence[Request],
        replay: Replay,
        due: Due,
        is_edited: Flag,
        *,
        has_new_graph: bool,
    ) -> Attempt | None:
        """None if the layer-wise engine cannot serve the step. Mostly, it then serves no later one."""
        choice, checks = self.choice, self._checks
        try:
            choice.check_step(step, replay)
            if checks.are_immediate and checks.is_set(is_edited):
                raise NeedsReplay(EDITED)
            if not (live := self._planner.live_micro_batches(step, requests)):
                return Attempt([Measurement() for _ in requests])
            attempt = self._checked_attempt(
                step, requests, live, replay, due, has_new_graph=has_new_graph
            )
            if attempt is None:
                return None
            assert self._planner.plan is not None
            if checks.are_immediate:
                choice.note_drift(self._audit.drift)
                if choice.prefers_replay and any(
                    checks.is_set(one.is_uneven) for one in attempt.measurements
                ):
                    raise NeedsReplay(choice.prefers_replay)  # there are no baselines to give
            else:
                attempt = replace(attempt, verdict=attempt.verdict | Verdict(failed=is_edited))
            choice.use_layers(self._planner.plan.written_out)
            return attempt
        except NeedsReplay as reason:
            choice.note_obstacle(str(reason), step)
            return None

    def _checked_attempt(
        self,
        step: Step,
        requests: Sequence[Request],
        live: list[MicroBatch],
        replay: Replay,
        due: Due,
        *,
        has_new_graph: bool,
    ) -> Attempt | None:
        """An attempt that has not failed, or whose verdict is still on the device.

        A failure of the plan at hand leads to a new plan. A failure of that raises ``NeedsReplay``.
        The result is None if the new plan has failed only because it was made without any gradient.
        """
        planner, checks = self._planner, self._checks
        earlier, may_be_old = planner.plan, False
        may_try_layouts = due.audit and checks.are_immediate
        if not (
            has_new_graph or planner.needs_calibration(step, live, may_try_layouts=may_try_layouts)
        ):
            with suppress(NeedsReplay):
                if due.audit:
                    measure_rounding(self._runner, live[0], step.update, checks)
                attempt = self._attempt(step, requests, live, replay, due)
                if not checks.are_immediate:
                    return attempt
                is_in_doubt = checks.is_set(
                    either(attempt.verdict.failed, attempt.verdict.saw_nothing)
                )
                if is_in_doubt and not due.full_row_check:
                    attempt = self._attempt(
                        step, requests, live, replay, replace(due, full_row_check=True)
                    )
                if not checks.is_set(attempt.verdict.failed):
                    return attempt
                may_be_old = checks.is_set(either(attempt.verdict.may_be_old, self._is_unconfirmed))

        checks.may_wait = True
        try:
            planner.calibrate(step, requests, live)
            attempt = self._attempt(step, requests, live, replay, replace(due, full_row_check=True))
            if checks.is_set(attempt.verdict.failed):
                may_be_old |= not has_new_graph and checks.is_set(attempt.verdict.may_be_old)
                raise NeedsReplay(COUPLED)
        except NeedsReplay:
            if (
                planner.plan is not earlier
                and planner.plan
                and planner.plan.saw_nothing
                and not self._hides_batches
            ):
                return None
            if may_be_old:
                self._doubt_earlier_steps(step)
            raise
        if may_be_old and earlier is not None and not _keeps_layouts(planner.plan, earlier):
            self._doubt_earlier_steps(step)
        return attempt

    def _attempt(
        self,
        step: Step,
        requests: Sequence[Request],
        live: list[MicroBatch],
        replay: Replay,
        due: Due,
    ) -> Attempt:
        """Follow the plan, and audit the result if that is due."""
        attempt = self._planner.follow(step, requests, live, full_check=due.full_row_check)
        plan, verdict = self._planner.plan, attempt.verdict
        assert plan is not None
        if self._checks.are_immediate and self._checks.is_set(verdict.failed):
            return attempt
        # Without a layer rule, no row of the real pass can be checked.
        if (due.audit or not plan.layouts) and not plan.unfused:
            for request, one in zip(requests, attempt.measurements, strict=True):
                if not _has_tiny_batch(request):  # which is replayed anyway
                    verdict |= self._audit.check(
                        step, request, one, replay, attempt.draws.get, strict=not plan.layouts
                    )
        return replace(attempt, verdict=verdict)

    def _completed(
        self, step: Step, requests: Sequence[Request], replay: Replay, attempt: Attempt | None
    ) -> list[Measurement]:
        """The attempt's measurements, with replay's shifts wherever they cannot be kept."""
        choice, checks = self.choice, self._checks
        if choice.obstacle or choice.prefers_replay:
            choice.use_replay(hides_batches=self._hides_batches)
        if attempt is None:
            return [
                replace(self._by_replay(step, request, replay), is_uneven=True)
                for request in requests
            ]
        verdict, results = attempt.verdict, []
        if (
            choice.prefers_replay
        ):  # the attempt gives only the baselines, which a failure leaves out
            for request, one in zip(requests, attempt.measurements, strict=True):
                one = replace(one, is_uneven=either(one.is_uneven, verdict.failed))
                results.append(_with_baselines(self._by_replay(step, request, replay), one))
            return results

        checks.refuse_if(verdict.failed, self._late_problem)
        has_hidden_masks = self._planner.plan is not None and self._planner.plan.unfused is not None
        may_replay = not (self._hides_batches or has_hidden_masks)
        replays_all = may_replay and checks.are_immediate and checks.is_set(verdict.saw_nothing)
        if attempt.draws and not replays_all:
            self._is_unconfirmed = verdict.saw_nothing
        for request, one in zip(requests, attempt.measurements, strict=True):
            if replays_all or (may_replay and _has_tiny_batch(request)):
                with suppress(
                    BatchRejected
                ):  # it would have failed, and the formula is all there is
                    one = _with_baselines(replay.measure(request, attempt.draws.get), one)
            results.append(one)
        return results

    def _by_replay(self, step: Step, request: Request, replay: Replay) -> Measurement:
        try:
            if request.swaps and not request.swaps[0].stand_ins:
                return self._kept_masks.measure(step, request, replay)
            return replay.measure(request, lambda micro: None)
        except BatchRejected as error:
            raise UnsupportedSetupError(error.advice) from error

    def _confirm(self) -> None:
        """Check the latest steps after the event, on examples that have a gradient."""
        with (
            torch.inference_mode(mode=False),
            self._runner.isolated(copy_weights=False),
            _uncompiled(_has_compiled()),
        ):
            try:
                verdict = self._planner.recheck()
            except NeedsReplay:  # the step has changed since, and its next graph will show that
                return
        if self._checks.is_set(verdict.failed):
            self._checks.stop(self._late_problem)
        self._is_unconfirmed = self._checks.is_set(verdict.saw_nothing)

    def _doubt_earlier_steps(self, step: Step) -> None:
        """Stop, if the layer-wise engine has given shifts for earlier steps."""
        if self.choice.name is not None and step.number > 1 and not self.choice.prefers_replay:
            self.step_checks.checked_replay_for(
                step
            )  # replay is no remedy if the step does not repeat
            self._checks.stop(self._late_problem)

    @property
    def _late_problem(self) -> str:
        return NOT_SEPARABLE_HIDDEN if self._hides_batches else NOT_SEPARABLE

    def _refuse_unreachable(self, step: Step) -> None:
        readings = [micro.reading for micro in step.micro_batches if micro.reading is not None]
        trained = (
            set(step.update.params) if any(reading.unreachable for reading in readings) else set()
        )
        if unreachable := [
            param for reading in readings for param in reading.unreachable if param in trained
        ]:
            raise UnsupportedSetupError(
                f"{self.choice.names(unreachable)} get a gradient from a backward pass inside the backward pass, "
                f"which a side pass cannot follow. {REENTRANT}"
            )

    def _collect(
        self, step: Step, request: Request, found: Measurement, replay: Replay | None
    ) -> Terms:
        parts = list(found.terms)
        for pair, gradients in add_up_shared(step, request, found, self._ranks).items():
            assert replay is not None
            with self._runner.isolated(copy_weights=False):
                parts.append(([pair], written_out_terms(step, gradients, found, replay)))
        inseparable = bool(self.choice.obstacle or step.clipping) or found.is_uneven
        return all_terms(request, parts, inseparable, self._checks, self._ranks)


def _has_tiny_batch(request: Request) -> bool:
    """Whether a swap leads to a batch that is smaller than any side pass."""
    return any(swap.micro.size <= (1 if swap.stand_ins else _TINY) for swap in request.swaps)


def _keeps_layouts(plan: Any, earlier: Any) -> bool:
    """Whether earlier steps were read as they would be now."""
    tried = {
        param: layout for param, layout in earlier.layouts.items() if param not in earlier.untried
    }
    return all(plan.layouts.get(param) == layout for param, layout in tried.items())


@contextmanager
def _naming_reentrancy() -> Iterator[None]:
    """Torch refuses a gradient on the side through a reentrant checkpoint, in words about its own API."""
    try:
        yield
    except RuntimeError as error:
        if "use_reentrant" not in str(error) and "Checkpointing is not compatible" not in str(
            error
        ):
            raise
        raise UnsupportedSetupError(REENTRANT) from error


def _uncompiled(is_wanted: bool) -> AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager") if is_wanted else nullcontext()


def _has_compiled() -> bool:
    """Whether ``torch.compile`` has compiled anything in this process, as far as that can be told."""
    return bool(getattr(sys.modules.get("torch._dynamo.utils"), "compilation_time_metrics", True))


def _uses_cuda_graphs() -> bool:
    trees = (
        sys.modules.get("torch._inductor.cudagraph_trees") if torch.cuda.is_initialized() else None
    )
    return (
        trees is not None
        and trees.get_manager(torch.cuda.current_device(), create_if_none_exists=False) is not None
    )


def _with_baselines(replayed: Measurement, by_layers: Measurement) -> Measurement:
    """Replay's shifts, beside what only the layer-wise engine gives."""
    both = {
        p: replace(x, difference=replayed.written_out.get(p, x).difference)
        for p, x in by_layers.written_out.items()
    }
    return replace(
        by_layers,
        terms=[*by_layers.terms, *replayed.terms],
        written_out=replayed.written_out | both,
    )
