"""Replacing the parameters' ``grad`` for a while."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from lightning_cmi._base.undo import UndoStack


@contextmanager
def gradients_replaced(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> Iterator[None]:
    """Inside, the parameters hold these gradients. Afterwards each holds the one that it had."""
    with UndoStack() as undo:
        undo.callback(_set_grads, params, [param.grad for param in params])
        _set_grads(params, grads)
        yield


def _set_grads(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
