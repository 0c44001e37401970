"""Checks on a whole step, which every engine relies on: it repeats, and what is done to its gradient is known."""

from typing import Any, NamedTuple

from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks.ledger import GRADIENT_EDITED, NOT_REPEATABLE, Checks
from lightning_cmi._measure.checks.verdict import Flag
from lightning_cmi._measure.engines.replay import Replay, losses_differ
from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, Step, side_loss

_HUGE = 1e6  # times a real gradient: enough for any clipping to act


class HookFindings(NamedTuple):
    """What the module's gradient hooks do in one step.

    Attributes:
        edit_gradient: Whether they change the gradient, other than by the Trainer's clipping by norm.
        have_changed: Whether they write to the gradients more or less often than in the last step.
            The host knows that, and it shows clipping that sets in late.
    """

    edit_gradient: Flag
    have_changed: bool


class StepChecks:
    """Remembers what it has found out about the training step."""

    def __init__(self, runner: Runner, checks: Checks) -> None:
        self._runner, self._checks = runner, checks
        self._is_chained = False
        self._writes: list[int] | None = None
        #: Whether the training step hands something of its examples on to later steps.
        self.carries_examples = False

    def replay_for(self, step: Step) -> Replay:
        """What can replay a step."""
        return Replay(self._runner, self._checks, step, is_chained=self._is_chained)

    def checked_replay_for(self, step: Step) -> Replay:
        """The same, after running the whole step again to see that it repeats."""
        checks, window = self._checks, step.micro_batches
        if len(window) > 1 and not self._is_chained and checks.are_immediate:
            # Run the second micro-batch from the state that the first one started with.
            self._runner.make_batch(window[0], window[0].examples)
            loss = self._runner.loss(
                window[1], self._runner.make_batch(window[1], window[1].examples, rewind=False)
            )
            self._is_chained = checks.is_set(losses_differ(loss, window[1].loss, checks))
        replay = self.replay_for(step)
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
            except (
                BatchRejected
            ):  # a step that cannot take these batches is judged by the other checks
                return
        self.carries_examples |= bool(losses_differ(losses[0], losses[1], self._checks))

    def check_hooks(self, step: Step) -> HookFindings:
        """See whether user code changes the gradient, and refuse if that cannot be repeated."""
        if not step.has_hooks:
            return HookFindings(edit_gradient=False, have_changed=False)
        params, rtol, clip = (
            step.update.params,
            self._checks.tolerance.smooth,
            step.clipping.of_gradient,
        )
        again = self._runner.edit_gradient(params, step.raw)
        if step.is_edited:
            self._checks.refuse_if(_differ(again, step.final, rtol), GRADIENT_EDITED)
            return HookFindings(edit_gradient=True, have_changed=False)
        # Clipping may be idle on this gradient and yet act on a twin's, so try a huge one as well.
        huge = [grad * _HUGE for grad in step.raw]
        edited_huge = self._runner.edit_gradient(params, huge)
        writes, earlier = [grad._version for grad in edited_huge], self._writes
        self._writes = writes
        self._checks.refuse_if(_differ(again, step.final, rtol), GRADIENT_EDITED)
        edit_gradient = _differ(clip(step.raw), step.final, rtol) | _differ(
            clip(huge), edited_huge, rtol
        )
        return HookFindings(edit_gradient, have_changed=writes != earlier)


def _differ(xs: list[Tensor], ys: list[Tensor], tolerance: float) -> Tensor:
    return norm(subtract(xs, ys)) > tolerance * norm(ys)
