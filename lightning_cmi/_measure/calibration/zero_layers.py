"""Part of calibration: lets its experiments see through parameters that start at zero.

LoRA's B matrices start at zero, and so does many a head or gate. No gradient then reaches the
layers before them, and nothing that those layers do reaches the loss. Calibration would learn
nothing about them, and would have to run again a few updates later.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_cmi._base.undo import UndoStack
from lightning_cmi._optim.base import Update

#: The standard deviation of the values, which is a usual one for starting weights.
_SIZE = 0.02


@contextmanager
def zeros_filled(update: Update) -> Iterator[None]:
    """Inside, each trained parameter that is all zeros holds small random values. This waits."""
    has_values = torch.stack([param.detach().any() for param in update.params]).tolist()
    with UndoStack() as undo:
        for param, noise, is_set in zip(update.params, update.noise, has_values, strict=True):
            if not is_set:
                undo.callback(param.data.copy_, param.detach().clone())  # zeros have a sign
                param.data.add_(noise, alpha=_SIZE)
        yield
