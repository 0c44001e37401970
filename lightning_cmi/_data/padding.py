"""The padding that a dataset's ``__getitems__`` adds, so that a side batch can be given the same.

A sequence is a tensor, an array or a list of numbers in an example. Its path is the keys and
positions that lead to it. The padding is found by comparing the rows of a batch with the same
examples fetched alone.
"""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_cmi._data.contents import as_numpy

Path = tuple[Any, ...]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Pad:
    """Sequences are filled up with ``value``, to the largest shape in their batch."""

    value: Any
    on_left: bool

    def applied(self, sequence: Any, shape: Shape) -> Any:
        """A copy of the sequence in this shape."""
        if isinstance(sequence, list):
            filling = [self.value] * (shape[0] - len(sequence))
            return filling + sequence if self.on_left else sequence + filling
        if isinstance(sequence, Tensor):
            padded: Any = sequence.new_full(shape, self.value)
        else:
            padded = np.full(shape, self.value, sequence.dtype)
        padded[_region(sequence.shape, shape, on_left=self.on_left)] = sequence
        return padded


#: For each path whose sequences have been seen to differ in shape, how they are padded, or None.
Padding = dict[Path, Pad | None]


def find_padding(alone: Sequence[Any], rows: Sequence[Any]) -> Padding:
    """A guess at what turns examples fetched ``alone`` into these ``rows``. Callers must check it."""
    found: Padding = {}
    alone_by_path, rows_by_path = _by_path(alone), _by_path(rows)
    for path, shape in uneven_shapes(alone).items():
        padded = rows_by_path.get(path, [])
        if len(padded) != len(rows) or any(_shape(row) != shape for row in padded):
            found[path] = None
            continue
        pairs = [
            (as_numpy(x), as_numpy(row)) for x, row in zip(alone_by_path[path], padded, strict=True)
        ]
        on_left = not all(_begins_with(row, sequence) for sequence, row in pairs)
        filled_row = next(row for sequence, row in pairs if sequence.shape != shape)
        found[path] = Pad(filled_row.flat[0 if on_left else -1].item(), on_left=on_left)
    return found


def padded(examples: Sequence[Any], padding: Padding) -> list[Any]:
    """The examples as the rows of one batch. They are left unchanged."""
    if not any(padding.values()):
        return list(examples)
    shapes = uneven_shapes(examples)

    def pad(path: Path, sequence: Any) -> Any:
        rule = padding.get(path)
        return rule.applied(sequence, shapes[path]) if rule and path in shapes else sequence

    return [_map(pad, example) for example in examples]


def uneven_shapes(examples: Sequence[Any]) -> dict[Path, Shape]:
    """The paths at which the examples' sequences differ in shape, each with a shape that holds all."""
    largest = {}
    for path, sequences in _by_path(examples).items():
        shapes = set(map(_shape, sequences))
        if len(sequences) == len(examples) and len(shapes) > 1 and len(set(map(len, shapes))) == 1:
            largest[path] = tuple(map(max, *shapes))
    return largest


def _by_path(examples: Sequence[Any]) -> dict[Path, list[Any]]:
    found: dict[Path, list[Any]] = {}

    def note(path: Path, sequence: Any) -> Any:
        found.setdefault(path, []).append(sequence)
        return sequence

    for example in examples:
        _map(note, example)
    return found


def _map(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """A copy of the containers in an example, with a function applied to each sequence."""
    if isinstance(node, Tensor | np.ndarray):
        return function(path, node) if node.ndim else node
    if isinstance(node, list) and all(isinstance(item, int | float) for item in node):
        return function(path, node)
    if type(node) in (list, tuple) or hasattr(node, "_fields"):
        items = [_map(function, item, (*path, k)) for k, item in enumerate(node)]
        return type(node)(*items) if hasattr(node, "_fields") else type(node)(items)
    if isinstance(node, MutableMapping):
        result = copy.copy(node)
        result.update({key: _map(function, node[key], (*path, key)) for key in node})
        return result
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        changed = copy.copy(node)
        for name in (field.name for field in dataclasses.fields(node)):
            object.__setattr__(changed, name, _map(function, getattr(node, name), (*path, name)))
        return changed
    return node


def _shape(sequence: Any) -> Shape:
    return (len(sequence),) if isinstance(sequence, list) else tuple(sequence.shape)


def _region(inner: Sequence[int], outer: Sequence[int], *, on_left: bool) -> tuple[slice, ...]:
    """Where a sequence lies in its padded form."""
    sizes = zip(inner, outer, strict=True)
    return tuple(slice(whole - size, whole) if on_left else slice(size) for size, whole in sizes)


def _begins_with(row: np.ndarray, sequence: np.ndarray) -> bool:
    start = row[_region(sequence.shape, row.shape, on_left=False)]
    return np.allclose(start, sequence, equal_nan=True)
