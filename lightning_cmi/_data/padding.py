"""The padding that a dataset's ``__getitems__`` adds, so that a side batch can be given the same.

A sequence is a tensor, an array or a list of numbers in an example. Its path is the keys and
positions that lead to it. ``separate_rows`` finds the padding, by comparing the rows of a batch
with the same examples fetched alone. ``Collator`` applies it to the batches that it makes.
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
    """How the sequences at one path are padded to the largest shape in their batch.

    Attributes:
        value: What they are filled up with.
        on_left: Whether the filling comes before the sequence.
    """

    value: Any
    on_left: bool

    def applied(self, sequence: Any, shape: Shape) -> Any:
        """Return a copy of the sequence, padded to this shape."""
        if isinstance(sequence, list):
            filling = [self.value] * (shape[0] - len(sequence))
            return filling + sequence if self.on_left else sequence + filling
        if isinstance(sequence, Tensor):
            result: Any = sequence.new_full(shape, self.value)
        else:
            result = np.full(shape, self.value, sequence.dtype)
        result[_region(sequence.shape, shape, on_left=self.on_left)] = sequence
        return result


#: How a dataset pads, for each path whose sequences have been seen to differ in shape. None means
#: that it leaves them as they are.
Padding = dict[Path, Pad | None]


def find_padding(alone: Sequence[Any], rows: Sequence[Any]) -> Padding:
    """Guess the padding that turns the examples fetched ``alone`` into the ``rows`` of a batch.

    The caller must check the guess, by applying it.
    """
    padding: Padding = {}
    alone_by_path = _by_path(alone)
    rows_by_path = _by_path(rows)
    for path, shape in uneven_shapes(alone).items():
        in_rows = rows_by_path.get(path, [])
        is_padded = len(in_rows) == len(rows) and all(_shape(row) == shape for row in in_rows)
        padding[path] = _find_pad(alone_by_path[path], in_rows) if is_padded else None
    return padding


def _find_pad(sequences: Sequence[Any], rows: Sequence[Any]) -> Pad:
    """Read the side and the value of the padding from sequences and their padded ``rows``."""
    pairs = list(zip(map(as_numpy, sequences), map(as_numpy, rows), strict=True))
    on_left = not all(_begins_with(row, sequence) for sequence, row in pairs)
    filled_row = next(row for sequence, row in pairs if sequence.shape != row.shape)
    value = filled_row.flat[0 if on_left else -1].item()
    return Pad(value, on_left=on_left)


def padded(examples: Sequence[Any], padding: Padding) -> list[Any]:
    """Return the examples padded as the rows of one batch. The originals are left unchanged."""
    if not any(padding.values()):
        return list(examples)
    shapes = uneven_shapes(examples)

    def pad_sequence(path: Path, sequence: Any) -> Any:
        pad = padding.get(path)
        if pad is None or path not in shapes:
            return sequence
        return pad.applied(sequence, shapes[path])

    return [_map_sequences(pad_sequence, example) for example in examples]


def uneven_shapes(examples: Sequence[Any]) -> dict[Path, Shape]:
    """Find the paths at which the examples differ in shape, each with the shape that holds all."""
    largest = {}
    for path, sequences in _by_path(examples).items():
        shapes = set(map(_shape, sequences))
        is_in_every_example = len(sequences) == len(examples)
        have_same_ndim = len({len(shape) for shape in shapes}) == 1
        if len(shapes) > 1 and is_in_every_example and have_same_ndim:
            largest[path] = tuple(map(max, *shapes))
    return largest


def _by_path(examples: Sequence[Any]) -> dict[Path, list[Any]]:
    """Group the sequences of all examples by their path."""
    groups: dict[Path, list[Any]] = {}

    def collect(path: Path, sequence: Any) -> Any:
        groups.setdefault(path, []).append(sequence)
        return sequence

    for example in examples:
        _map_sequences(collect, example)
    return groups


def _map_sequences(function: Callable[[Path, Any], Any], node: Any, path: Path = ()) -> Any:
    """Copy the containers of an example, with ``function(path, sequence)`` for each sequence."""
    if isinstance(node, Tensor | np.ndarray):
        return function(path, node) if node.ndim else node
    if isinstance(node, list) and all(isinstance(item, int | float) for item in node):
        return function(path, node)
    is_named_tuple = hasattr(node, "_fields")
    if is_named_tuple or type(node) in (list, tuple):
        items = [_map_sequences(function, item, (*path, place)) for place, item in enumerate(node)]
        return type(node)(*items) if is_named_tuple else type(node)(items)
    if isinstance(node, MutableMapping):
        mapping = copy.copy(node)
        mapping.update({key: _map_sequences(function, node[key], (*path, key)) for key in node})
        return mapping
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        instance = copy.copy(node)
        for field in dataclasses.fields(node):
            value = _map_sequences(function, getattr(node, field.name), (*path, field.name))
            object.__setattr__(instance, field.name, value)  # the dataclass may be frozen
        return instance
    return node


def _shape(sequence: Any) -> Shape:
    return (len(sequence),) if isinstance(sequence, list) else tuple(sequence.shape)


def _region(
    shape: Sequence[int], padded_shape: Sequence[int], *, on_left: bool
) -> tuple[slice, ...]:
    """Return the index at which a sequence of this ``shape`` lies in its padded form."""
    sizes = zip(shape, padded_shape, strict=True)
    return tuple(slice(whole - size, whole) if on_left else slice(size) for size, whole in sizes)


def _begins_with(row: np.ndarray, sequence: np.ndarray) -> bool:
    start = row[_region(sequence.shape, row.shape, on_left=False)]
    return np.allclose(start, sequence, equal_nan=True)
