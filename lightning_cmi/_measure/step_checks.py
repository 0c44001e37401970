"""Checks on a whole step, which every engine relies on: it repeats, and what is done to its gradient is known."""

from typing import Any

from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks import GRADIENT_EDITED, NOT_REPEATABLE, Checks
from lightning_cmi._measure.replay import Replay, losses_differ
from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, Step, side_loss


class StepChecks:
    """Remembers what it has found out about the training step."""

    def __init__(self, runner: Runner, checks: Checks) -> None:
        self._runner, self._checks = runner, checks
        self._is_chained = self._is_edited = False
        #: Whether the training step hands something of its examples on to later steps.
        self.carries_examples = False

    def replay_for(self, step: Step, thorough: bool) -> Replay:
        """Check a step, and return what can replay it. ``thorough`` runs all of it again."""
        checks, window = self._checks, step.micro_batches
        self._check_hooks(step, thorough)
        if thorough and len(window) > 1 and not self._is_chained and checks.are_immediate:
            # Run the second micro-batch from the state that the first one started with.
            self._runner.make_batch(window[0], window[0].examples)
            loss = self._runner.loss(window[1], self._runner.make_batch(window[1], window[1].examples, rewind=False))
            self._is_chained = checks.fails(losses_differ(loss, window[1].loss, checks))
        replay = Replay(self._runner, checks, step, self._is_chained, self._is_edited)
        if thorough:
            again = replay.rerun(window)
            if step.world_size == 1:
                checks.refuse_if(_differ(again, step.raw, checks.tolerance.kinked), NOT_REPEATABLE)
        return replay

    def check_carrying(self, micro: MicroBatch, stranger: Any) -> None:
        """Notice if the loss of a batch depends on which examples the step before it saw."""
        losses = []
        for before in (micro.examples, [stranger] * micro.size):
            try:
                side_loss(self._runner, micro, before)
                losses.append(side_loss(self._runner, micro, micro.examples, rewind=False))
            except BatchRejected:  # a step that cannot take these batches is judged by the other checks
                return
        self.carries_examples |= bool(losses_differ(losses[0], losses[1], self._checks))

    def _check_hooks(self, step: Step, thorough: bool) -> None:
        """Notice when user code changes the gradient, and refuse if that cannot be repeated."""
        self._is_edited |= step.is_edited
        if not step.has_hooks:
            return
        params, smooth, clip = step.update.params, self._checks.tolerance.smooth, step.clipping.of_gradient
        if not self._is_edited:
            edited = _differ(clip(step.raw), step.final, smooth)
            if thorough:
                # Clipping may be idle on this gradient and yet act on a twin's.
                large = [grad * 1e6 for grad in step.raw]
                edited |= _differ(clip(large), self._runner.edit_gradient(params, large), smooth)
            self._is_edited = self._checks.fails(edited)
        if self._is_edited:
            again = self._runner.edit_gradient(params, step.raw)
            self._checks.refuse_if(_differ(again, step.final, smooth), GRADIENT_EDITED)


def _differ(xs: list[Tensor], ys: list[Tensor], tolerance: float) -> Tensor:
    return norm(subtract(xs, ys)) > tolerance * norm(ys)
