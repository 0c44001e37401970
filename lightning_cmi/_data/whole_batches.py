"""Fetches as a DataLoader does, also from a dataset that returns a whole batch at once.

A dataset's ``__getitems__`` may return a list of examples, or one stacked batch such as
``(inputs, labels)``. To replace an example in a stacked batch, ``Source`` splits it into examples
with ``Columns``, and ``Collator`` stacks them again.
"""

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
    """Return what a DataLoader would hand to its ``collate_fn`` for these indices."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def batch_fetcher(dataset: Any) -> Any:
    """Return the dataset, inside any ``Subset``, that has its own ``__getitems__``, or None."""
    while getattr(type(dataset), "__getitems__", None) is Subset.__getitems__:
        dataset = dataset.dataset
    return dataset if getattr(dataset, "__getitems__", None) else None


def is_list_of(fetched: Any, count: int) -> bool:
    """Whether ``fetched`` is a list or tuple of ``count`` items, and so may hold so many rows."""
    return isinstance(fetched, list | tuple) and len(fetched) == count


class Columns:
    """The form of a dataset's stacked batches, by which they are split and stacked.

    A stacked batch is any nesting of containers around columns. A column is a tensor or an array
    of shape (examples, ...), or a list with one item per example.

    Args:
        template: One batch of the dataset, which shows the form.
        size: How many examples the template holds.
        dataset_name: For error messages.
    """

    def __init__(self, template: Any, size: int, dataset_name: str) -> None:
        self._template = template
        self._template_size = size
        self._dataset_name = dataset_name

    def split(self, batch: Any, size: int) -> list[Any]:
        """Split a batch of ``size`` examples into these. Each gets the containers of the batch."""

        def take_row(row: int, _template_column: Any, columns: Sequence[Any]) -> Any:
            (column,) = columns
            is_stacked = isinstance(column, Tensor | np.ndarray) and column.shape[:1] == (size,)
            if is_stacked or is_list_of(column, size):
                return column[row]
            raise UnsupportedSetupError(
                f"`{self._dataset_name}.__getitems__` returns a batch that holds a "
                f"{type(column).__name__} without one row per example, so no example in it can be "
                "replaced. Return a list of examples, and combine them in the `collate_fn`."
            )

        return [self._map(partial(take_row, row), self._template, [batch]) for row in range(size)]

    def stack(self, examples: Sequence[Any]) -> Any:
        """Return the batch that the dataset would have returned for these examples."""
        return self._map(_stack_column, self._template, examples)

    def _map(
        self, function: Callable[[Any, Sequence[Any]], Any], form: Any, nodes: Sequence[Any]
    ) -> Any:
        """Copy the containers of ``form``, with a new value in place of each column.

        Args:
            function: Makes the value, from the column and from what each node has in its place.
            form: The template, or a part of it.
            nodes: The same part of some batches or examples.
        """
        if form is None:
            return None
        # A list as long as the template's batch is a column, unless it is the template itself.
        is_list_column = is_list_of(form, self._template_size) and form is not self._template
        if isinstance(form, list | tuple) and not is_list_column:
            items = [
                self._map(function, item, [node[place] for node in nodes])
                for place, item in enumerate(form)
            ]
            is_named_tuple = hasattr(form, "_fields")
            return type(form)(*items) if is_named_tuple else type(form)(items)
        if isinstance(form, MutableMapping):
            mapping = copy.copy(form)
            for key in form:
                mapping[key] = self._map(function, form[key], [node[key] for node in nodes])
            return mapping
        if dataclasses.is_dataclass(form):
            instance = copy.copy(form)
            for field in dataclasses.fields(form):
                parts = [getattr(node, field.name) for node in nodes]
                value = self._map(function, getattr(form, field.name), parts)
                object.__setattr__(instance, field.name, value)  # the dataclass may be frozen
            return instance
        return function(form, nodes)


def _stack_column(template_column: Any, rows: Sequence[Any]) -> Any:
    """Stack rows into a column of the same type as the template's."""
    if isinstance(template_column, Tensor):
        return torch.stack([torch.as_tensor(row) for row in rows])
    if isinstance(template_column, np.ndarray):
        return np.stack(rows)
    return type(template_column)(rows)
