"""Measures how far rounding alone moves a gradient, in this network and on this device."""

import torch

from lightning_cmi._base.tensors import gradient, norm, subtract
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._measure.checks.ledger import Checks
from lightning_cmi._measure.step import MicroBatch, Runner, side_loss
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.graph import walk

_EXAMPLES = 16


def measure_rounding(runner: Runner, micro: MicroBatch, update: Update, checks: Checks) -> None:
    """Run one batch twice, the second time with the weights nudged, and compare the last layer's gradient.

    Both passes have the same examples and draws, so no coupling of examples can pass for rounding here.
    """
    if (loss := side_loss(runner, micro, micro.examples[:_EXAMPLES])) is None:
        return
    sites = walk(loss, set(update.params)).last_sites
    params = (
        [max(sites, key=lambda x: (x.node._sequence_nr(), x.param.numel())).param]
        if sites
        else update.params
    )
    once, weights = gradient(loss, params, runner.scale), [param.data for param in update.params]
    saved = [weight.clone() for weight in weights]
    with UndoStack() as undo:
        undo.callback(torch._foreach_copy_, weights, saved)
        torch._foreach_addcmul_(weights, saved, update.noise, value=checks.tolerance.nudge)
        again = gradient(side_loss(runner, micro, micro.examples[:_EXAMPLES]), params, runner.scale)
    checks.note_rounding(norm(subtract(once, again)), norm(once))
