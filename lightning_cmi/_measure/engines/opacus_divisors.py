"""What the graph of a loss shows of its divisor, under Opacus.

Opacus multiplies each example's gradient by the size of its batch, to undo a mean. That is right
only if every example adds the same to the mean's divisor.
"""

from typing import Any

import torch
from torch import Tensor

from lightning_cmi._per_example.rules import saved

_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
_TRANSPARENT = ("AddBackward0", "ToCopyBackward0")
_MEAN = 1  # torch's code for the reduction


def read_divisors(loss: Tensor, size: int, weight: float) -> tuple[Tensor | None, bool]:
    """Look at the terms that the loss of ``size`` examples, times ``weight``, adds up.

    Returns:
        Whether the examples count unequally in the mean of a cross-entropy, as a flag on the
        device, or None if there is no such mean. And whether all terms were cross-entropies that
        could be read.
    """
    root: Any = loss.grad_fn
    todo = [root if weight == 1 else root.next_functions[0][0]]
    flags, is_complete = [], True
    while todo:
        node = todo.pop()
        if node.name() in _TRANSPARENT:
            todo += [source for source, _ in node.next_functions if source is not None]
        elif (
            node.name() not in _NLL
            or (target := saved(node, "target")) is None
            or target.numel() % size
        ):
            is_complete = False
        elif node._saved_reduction == _MEAN:
            flags.append(_counts_differ(node, target, size))
    return torch.stack(flags).any() if flags else None, is_complete


def _counts_differ(node: Any, target: Tensor, size: int) -> Tensor:
    ignored = (node._saved_ignore_index + 2**63) % 2**64 - 2**63  # it comes without its sign
    counts = target != ignored
    if (class_weights := saved(node, "weight")) is not None:
        counts = class_weights[target * counts] * counts
    # Flattened tokens may have been batch first or time first, and one even reading is enough.
    totals = counts.reshape(size, -1).sum(1), counts.reshape(-1, size).sum(0)
    return torch.stack([(total != total[0]).any() for total in totals]).all()
