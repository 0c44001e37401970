"""Checks on a step as a whole, which every engine relies on.

They see whether the step can be repeated, whether it hands state on, and what hooks do to its
gradient. Each returns flags, and leaves it to the engine to read them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor

from lightning_cmi._base.tensors import norm, subtract
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.checks.verdict import Flag
from lightning_cmi._measure.step import BatchRejected, MicroBatch, Runner, Step, side_loss
from lightning_cmi._state.activations import Activations

_HUGE = 1e6  # times a real gradient: enough for any clipping to act


def losses_differ(loss: Tensor | None, real: Tensor | None, rounding: Rounding) -> Flag:
    """Whether a pass that was run again has another loss than the real one. NaN equals anything."""
    if loss is None or real is None:
        return (loss is None) != (real is None)
    loss, real = loss.detach(), real.detach()
    return ((loss - real).abs() > rounding.error_of(real.abs())).any()


def gradients_differ(grads: Sequence[Tensor], real: Sequence[Tensor], rtol: Any) -> Tensor:
    """Whether two gradients, each with one tensor per parameter, differ by more than a share."""
    return norm(subtract(grads, real)) > rtol * norm(real)


def is_chained(runner: Runner, step: Step, rounding: Rounding) -> Flag:
    """Whether the first micro-batch of a step leaves state that the second one reads."""
    if len(step.micro_batches) < 2:
        return False
    first, second = step.micro_batches[:2]
    runner.make_batch(first, first.examples)  # this goes back to the state before the first
    loss = runner.loss(second, runner.make_batch(second, second.examples, rewind=False))
    return losses_differ(loss, second.loss, rounding)


class Carried(NamedTuple):
    """What depends on which examples the training step has seen before.

    Attributes:
        into_loss: Whether the loss of the next step does.
        into_predictions: Whether the model does, in eval mode.
    """

    into_loss: Flag = False
    into_predictions: bool = False


def check_carrying(
    runner: Runner,
    micro: MicroBatch,
    other: Any,
    rounding: Rounding,
    evaluate: Callable[[], Activations] | None,
) -> Carried:
    """Compare what follows a step on the batch, and a step on a batch that repeats ``other``.

    The predictions are compared only with ``evaluate``, which runs the model in eval mode, and
    waits for the device. What the step does not let us compare is left to the other checks.
    """
    losses, predictions = [], []
    for before in (micro.examples, [other] * micro.size):
        with suppress(BatchRejected):
            side_loss(runner, micro, before)
            if evaluate is not None:
                predictions.append(evaluate())
            losses.append(_without_graph(side_loss(runner, micro, micro.examples, rewind=False)))
    return Carried(
        into_loss=len(losses) == 2 and losses_differ(losses[0], losses[1], rounding),
        into_predictions=len(predictions) == 2 and predictions[0].differ_from(predictions[1]),
    )


def _without_graph(loss: Tensor | None) -> Tensor | None:
    """The loss alone, so that its activations are freed before the next pass."""
    return None if loss is None else loss.detach()


class HookFindings(NamedTuple):
    """What the code between the backward pass and the update does in one step.

    Attributes:
        edit_gradient: Whether it changes the gradient, apart from the Trainer's norm clipping.
        cannot_be_repeated: Whether the module's hooks do not give the gradient that the optimizer
            got, as when a callback has changed it.
        writes: How often the hooks write to each parameter's gradient. The host knows that, and it
            changes when clipping sets in.
    """

    edit_gradient: Flag = False
    cannot_be_repeated: Flag = False
    writes: tuple[int, ...] = ()


def check_hooks(runner: Runner, step: Step, rounding: Rounding) -> HookFindings:
    """Run the module's gradient hooks again, and compare with what happened in training."""
    if not step.has_hooks:
        return HookFindings()
    params, rtol, clip = step.update.params, rounding.tolerance.rtol, step.clipping.of_gradient
    cannot_be_repeated = gradients_differ(runner.edit_gradient(params, step.raw), step.final, rtol)
    if step.is_edited:
        return HookFindings(edit_gradient=True, cannot_be_repeated=cannot_be_repeated)
    # Clipping may be idle on this gradient and yet act on a twin's, so try a huge one as well.
    huge = [grad * _HUGE for grad in step.raw]
    edited_huge = runner.edit_gradient(params, huge)
    edits_real = gradients_differ(clip(step.raw), step.final, rtol)
    edits_huge = gradients_differ(clip(huge), edited_huge, rtol)
    writes = tuple(grad._version for grad in edited_huge)
    return HookFindings(edits_real | edits_huge, cannot_be_repeated, writes)
