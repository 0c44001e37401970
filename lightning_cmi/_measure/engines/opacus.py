"""The engine for DP-SGD, whose G is a sum of clipped examples. It takes the place of ``Engine``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.tensors import add, norm, subtract, upload
from lightning_cmi._measure.calibration.experiments import Calibration
from lightning_cmi._measure.calibration.plan import Plan
from lightning_cmi._measure.checks.ledger import NOT_PER_EXAMPLE, Checks
from lightning_cmi._measure.checks.step_checks import StepChecks
from lightning_cmi._measure.collect import all_terms
from lightning_cmi._measure.comparisons.comparison import Comparison, Request
from lightning_cmi._measure.engines.draws import BatchDraws
from lightning_cmi._measure.engines.opacus_rows import (
    ClippedExamples,
    ExampleCheck,
    NotPerExample,
    PrivateRows,
    Rows,
    as_rows,
    grad_samples_kept,
)
from lightning_cmi._measure.engines.opacus_shifts import ClippedShifts
from lightning_cmi._measure.step import BatchRejected, MicroBatch, NeedsReplay, Runner, Step
from lightning_cmi._measure.terms import Terms
from lightning_cmi._optim.opacus import PrivateUpdate

_FIRST_STEPS = 3  # that may wait for the device
_ANY_BATCH = " Let it take batches of any size, and give any twins the form of training examples."


class PrivateEngine:
    """Refuses where ``Engine`` would replay: Opacus too needs every example to have a gradient of its own."""

    def __init__(
        self, runner: Runner, checks: Checks, ranks: Ranks, announce: Callable[[str, str], None]
    ) -> None:
        self._runner, self._checks, self._ranks, self._announce = runner, checks, ranks, announce
        self._check, self.step_checks = ExampleCheck(checks), StepChecks(runner, checks)
        self._plan: Plan | None = None
        self._measured = 0

    def listen(
        self, loss: Tensor, micro: MicroBatch, factor: Tensor | float, is_whole: bool
    ) -> None:
        """Opacus's own hooks read the real backward pass. Only the loss's divisor is read here."""
        if micro.size and loss.requires_grad:
            self._check.read_loss(loss, micro.size, self._runner.weight)

    def measure(self, step: Step, comparisons: Sequence[Comparison]) -> list[Terms]:
        """Each comparison's terms, the same on every process. They are empty if no pair had a part in the step."""
        requests = [comparison.request(step, self._ranks) for comparison in comparisons]
        if step.number == 1 and not any(requests) and (micro := step.micro_batches[0]).size:
            # Go through the motions, so that a refusal comes before the first update.
            trials = [
                c.trial(micro, request) for c, request in zip(comparisons, requests, strict=True)
            ]
            self._measure(step, trials, _update(step).clipped_sum)
        if not (any(requests) or self._ranks.world_size > 1):
            return [{} for _ in requests]
        total = _update(step).clipped_sum
        if self._ranks.world_size > 1:
            self._ranks.add_up(total := [x.contiguous().clone() for x in total])
        found = self._measure(step, requests, total)
        return [
            all_terms(x.request, x.parts(self._ranks), False, self._checks, self._ranks)
            for x in found
        ]

    def review(self) -> None:
        """No verdict here can change the engine."""

    def _measure(
        self, step: Step, requests: Sequence[Request], total: list[Tensor]
    ) -> list[ClippedShifts]:
        if not any(requests):  # only other processes have members
            return [ClippedShifts(step, request, total) for request in requests]
        self._measured += 1
        checks = self._checks
        checks.may_wait = self._measured <= _FIRST_STEPS
        with (
            self._runner.isolated(copy_weights=checks.may_wait),
            grad_samples_kept(step.update.params),
            torch.compiler.set_stance(
                "force_eager"
            ),  # other batch sizes would recompile the user's code
        ):
            try:
                found = self._follow_or_calibrate(step, requests, total)
            except NotPerExample as reason:
                if self._measured > 1:
                    checks.stop(NOT_PER_EXAMPLE)  # earlier steps may have passed by chance
                raise UnsupportedSetupError(str(reason)) from None
            except NeedsReplay as reason:
                remedy = _ANY_BATCH if isinstance(reason, BatchRejected) else ""
                raise UnsupportedSetupError(
                    f"This Opacus run cannot be measured: {reason}.{remedy}"
                ) from reason
        checks.may_wait = False
        self._announce("per_example", "Opacus clips each example's gradient")
        return found

    def _follow_or_calibrate(
        self, step: Step, requests: Sequence[Request], total: list[Tensor]
    ) -> list[ClippedShifts]:
        """A check also fails when the random draws of the training step have changed, as when dropout sets in."""
        real, stranger = self._real_rows(step), _any_example(next(filter(None, requests)))
        if self._plan is not None:
            try:
                return self._follow(self._plan, step, requests, total, real, stranger)
            except NeedsReplay:
                pass
        micro = next((m for m in step.micro_batches if m.examples), step.micro_batches[0])
        self._plan = Calibration(self._runner, micro, [stranger], ()).draws_only
        return self._follow(self._plan, step, requests, total, real, stranger)

    def _follow(
        self,
        plan: Plan,
        step: Step,
        requests: Sequence[Request],
        total: list[Tensor],
        real: list[Rows],
        stranger: Any,
    ) -> list[ClippedShifts]:
        rows, used = {}, {swap.micro for request in requests for swap in request.swaps}
        for micro, grads in zip(step.micro_batches, real, strict=True):
            if micro in used or any(request.absent for request in requests):
                drawn = (
                    micro if micro.size else replace(micro, indices=[0], examples=[stranger])
                )  # for the shapes
                draws = BatchDraws.of(self._runner, plan, drawn, {}, requests[0].seed)
                rows[micro] = PrivateRows(self._runner, step, micro, grads, draws, self._check)
        if self._measured in (1, 16) and self._checks.are_immediate:
            self._check_carrying(step, next(iter(rows)), stranger)
        return [ClippedShifts(step, request, total).measure(rows) for request in requests]

    def _real_rows(self, step: Step) -> list[Rows]:
        """Each micro-batch's gradients. At first, clipping them here must give the sum that Opacus has."""
        update = _update(step)
        if len(update.examples) != len(step.micro_batches):
            raise NeedsReplay(
                "not every batch has exactly one backward pass. Let `training_step` return a loss"
            )
        real = [
            as_rows(x, micro.size)
            for x, micro in zip(update.examples, step.micro_batches, strict=True)
        ]
        if self._checks.may_wait:
            ours = reduce(add, map(ClippedExamples(update.max_norm).total, real))
            theirs = [x.flatten() for x in update.clipped_sum]
            limit = upload(update.max_norm, theirs[0].device).norm()
            if norm(subtract(theirs, ours)) > self._checks.tolerance.smooth * (
                norm(theirs) + limit
            ):
                raise NeedsReplay(
                    "`summed_grad` is not the sum of the clipped `grad_sample`. Change neither"
                )
        return real

    def _check_carrying(self, step: Step, micro: MicroBatch, stranger: Any) -> None:
        if micro.size:
            self.step_checks.check_carrying(micro, stranger)
        if self.step_checks.carries_examples and len(step.micro_batches) > 1:
            raise NeedsReplay(
                "one micro-batch leaves state that the next one reads. Set `accumulate_grad_batches=1`"
            )


def _update(step: Step) -> PrivateUpdate:
    return cast(PrivateUpdate, step.update)


def _any_example(request: Request) -> Any:
    """If possible one from outside the step."""
    present = ((*swap.stand_ins, swap.micro.examples[swap.row]) for swap in request.swaps)
    return next(chain(request.absent.values(), present))[0]
