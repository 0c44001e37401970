"""Replaces the parameters' ``grad`` for a while.

``NoisyOptimizer`` uses this to hand its inner optimizer the noisy gradient, and the runner of side
passes to keep the real gradient out of their reach.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_cmi._base.undo import UndoStack


@contextmanager
def gradients_replaced(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Iterator[None]:
    """Give each parameter one of ``grads`` inside this context, and its own back afterwards."""
    with UndoStack() as undo:
        undo.callback(_set_grads, params, [param.grad for param in params])
        _set_grads(params, grads)
        yield


def _set_grads(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
