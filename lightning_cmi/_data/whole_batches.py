"""Fetching as a DataLoader does, also from a dataset whose ``__getitems__`` returns one stacked batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import Subset

from lightning_cmi._base.errors import UnsupportedSetupError


def fetch(dataset: Any, indices: Sequence[int]) -> Any:
    """What a DataLoader would hand to its ``collate_fn``."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def batch_fetcher(dataset: Any) -> Any:
    """The dataset, inside any ``Subset``, that has a ``__getitems__`` of its own. None if there is none."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return dataset if getattr(dataset, "__getitems__", None) else None


def is_list_of(fetched: Any, count: int) -> bool:
    """Whether it could be a list of that many examples."""
    return isinstance(fetched, list | tuple) and len(fetched) == count


class Columns:
    """The form of a stacked batch: containers of tensors, arrays and lists, each with one row per example.

    It is read from a ``batch`` of ``size`` examples. ``owner`` names the dataset in errors.
    """

    def __init__(self, batch: Any, size: int, owner: str) -> None:
        self._owner = owner
        columns, self._form = pytree.tree_flatten(batch, lambda x: x is not batch and is_list_of(x, size))
        self._types = [type(column) for column in columns]
        self.apart(batch, size)

    def apart(self, batch: Any, size: int) -> list[Any]:
        """The batch's examples, each in the batch's containers."""
        columns = self._form.flatten_up_to(batch)
        for column in columns:
            if not (
                is_list_of(column, size) or (isinstance(column, Tensor | np.ndarray) and column.shape[:1] == (size,))
            ):
                raise self.refusal(f"holds a {type(column).__name__} without one row per example")
        return [self._form.unflatten([column[row] for column in columns]) for row in range(size)]

    def together(self, examples: Sequence[Any]) -> Any:
        """The batch that the dataset would have returned for these examples."""
        columns = zip(*map(self._form.flatten_up_to, examples), strict=True)
        return self._form.unflatten([_stack(kind, rows) for kind, rows in zip(self._types, columns, strict=True)])

    def refusal(self, cause: str) -> UnsupportedSetupError:
        """For a batch that does not come apart."""
        return UnsupportedSetupError(
            f"`{self._owner}.__getitems__` returns a batch that {cause}, so no example in it can be replaced. "
            "Return a list of examples, and combine them in the `collate_fn`."
        )


def _stack(kind: Any, rows: Sequence[Any]) -> Any:
    if issubclass(kind, Tensor):
        return torch.stack([torch.as_tensor(row) for row in rows])
    return np.stack(rows) if issubclass(kind, np.ndarray) else kind(rows)
