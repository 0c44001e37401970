"""Measures how far rounding alone moves a gradient, in this network and on this device.

A deep network can magnify rounding far beyond what its type suggests, and a device may round more
coarsely than torch's flags say. Calibration and each audit therefore start with this measurement.
"""

import torch

from lightning_cmi._base.tensors import gradient, norm, subtract
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._measure.checks.tolerance import Rounding
from lightning_cmi._measure.step import MicroBatch, Runner, side_loss
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.graph import walk

_EXAMPLES = 8  # enough for a typical error, and cheap beside a real batch


def measure_rounding(runner: Runner, micro: MicroBatch, update: Update, rounding: Rounding) -> None:
    """Run one batch twice, with the weights perturbed, and tell ``rounding`` the difference.

    The last layer's gradients are compared. Both passes have the same examples and draws, so no
    coupling of examples can pass for rounding here.
    """
    examples = micro.examples[:_EXAMPLES]
    if (loss := side_loss(runner, micro, examples)) is None:
        return
    params = update.params
    if sites := walk(loss, set(params)).last_sites:
        latest = max(sites, key=lambda site: (site.node._sequence_nr(), site.param.numel()))
        params = [latest.param]
    once = gradient(loss, params, runner.scale)

    weights = [param.data for param in update.params]
    saved = [weight.clone() for weight in weights]
    with UndoStack() as undo:
        undo.callback(torch._foreach_copy_, weights, saved)
        # The update's noise serves as a random direction.
        torch._foreach_addcmul_(weights, saved, update.noise, value=rounding.tolerance.perturbation)
        again = gradient(side_loss(runner, micro, examples), params, runner.scale)
    rounding.note_difference(norm(subtract(once, again)), norm(once), runner.weight)
