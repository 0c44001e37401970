"""Fetching as a DataLoader does, also from a dataset whose ``__getitems__`` returns one stacked batch."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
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
        self._batch, self._size, self._owner = batch, size, owner

    def apart(self, batch: Any, size: int) -> list[Any]:
        """The batch's examples, each in the batch's containers."""

        def pick(row: int, _: Any, columns: Sequence[Any]) -> Any:
            (column,) = columns
            if is_list_of(column, size) or (
                isinstance(column, Tensor | np.ndarray) and column.shape[:1] == (size,)
            ):
                return column[row]
            raise self.refusal(f"holds a {type(column).__name__} without one row per example")

        return [self._map(partial(pick, row), self._batch, [batch]) for row in range(size)]

    def together(self, examples: Sequence[Any]) -> Any:
        """The batch that the dataset would have returned for these examples."""
        return self._map(_stack, self._batch, examples)

    def refusal(self, cause: str) -> UnsupportedSetupError:
        """For a batch that does not come apart."""
        return UnsupportedSetupError(
            f"`{self._owner}.__getitems__` returns a batch that {cause}, so no example in it can be replaced. "
            "Return a list of examples, and combine them in the `collate_fn`."
        )

    def _map(
        self, function: Callable[[Any, Sequence[Any]], Any], form: Any, nodes: Sequence[Any]
    ) -> Any:
        """Containers like ``form``, with each column replaced by a function of it and of its match in every node."""
        if isinstance(form, list | tuple) and (form is self._batch or len(form) != self._size):
            items = [
                self._map(function, item, [node[k] for node in nodes])
                for k, item in enumerate(form)
            ]
            return type(form)(*items) if hasattr(form, "_fields") else type(form)(items)
        if isinstance(form, MutableMapping):
            result = copy.copy(form)
            for key in form:
                result[key] = self._map(function, form[key], [node[key] for node in nodes])
            return result
        if dataclasses.is_dataclass(form):
            filled = copy.copy(form)
            for name in (field.name for field in dataclasses.fields(form)):
                value = self._map(
                    function, getattr(form, name), [getattr(node, name) for node in nodes]
                )
                object.__setattr__(filled, name, value)
            return filled
        return None if form is None else function(form, nodes)


def _stack(column: Any, rows: Sequence[Any]) -> Any:
    if isinstance(column, Tensor):
        return torch.stack([torch.as_tensor(row) for row in rows])
    return np.stack(rows) if isinstance(column, np.ndarray) else type(column)(rows)
