"""Finds the row of a batch that a ``collate_fn`` has put each example in. It may sort or shuffle them.

Each example is collated with a copy of itself, and then looked for among the batch's rows. A row
may be longer than the example, through padding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._data.contents import arrays

_ROW_AXES = (0, 1)  # batch first, or time first
_AMBIGUOUS = (
    "The `collate_fn` reorders its examples and also changes them, at random or by their batch, so "
    "Opacus's gradients cannot be matched with examples. Keep the order, or augment in the dataset."
)


def row_order(collate: Callable[[list[Any]], Any], examples: Sequence[Any]) -> list[int] | None:
    """For each example, its row in ``collate(examples)``. None if the batch does not show it."""
    batch = arrays(collate(list(examples)))
    doubles = [arrays(collate([example, example])) for example in examples]
    if any(len(double) != len(batch) for double in doubles):
        return None
    matches, has_unmatched = [], False
    for k, array in enumerate(batch):
        own = [double[k] for double in doubles]
        if axes := [axis for axis in _ROW_AXES if _runs_over_rows(array, own, axis)]:
            found = [
                _matches(array, own, axis, at_end=end) for axis in axes for end in (False, True)
            ]
            usable = [match for match in found if match.any(1).all()]
            matches += usable[:1]
            has_unmatched |= not usable
    if not matches:
        return None
    joint = np.logical_and.reduce(matches)  # (examples, rows)
    if joint.diagonal().all():
        return list(range(len(examples)))
    if has_unmatched and joint.sum(1).max() > 1:  # those examples may differ where nothing matched
        raise UnsupportedSetupError(_AMBIGUOUS)
    return _assigned(joint, sizes=[sum(array.size for array in double) for double in doubles])


def _runs_over_rows(array: np.ndarray, doubles: Sequence[np.ndarray], axis: int) -> bool:
    has_rows = array.shape[axis : axis + 1] == (len(doubles),)
    return has_rows and all(x.ndim == array.ndim and x.shape[axis] == 2 for x in doubles)


def _matches(
    array: np.ndarray, doubles: Sequence[np.ndarray], axis: int, *, at_end: bool
) -> np.ndarray:
    """(examples, rows): whether the row begins with the example, or ends with it."""
    rows = np.moveaxis(array, axis, 0)
    found = np.zeros((len(doubles), len(rows)), bool)
    rows_with: dict[tuple[int, ...], dict[bytes, list[int]]] = {}  # by shape, then by contents
    for place, double in enumerate(doubles):
        example = np.take(double, 0, axis).astype(array.dtype)
        if example.shape not in rows_with:
            region = [
                slice(-size, None) if at_end and size else slice(size) for size in example.shape
            ]
            by_contents = rows_with[example.shape] = {}
            for row, part in enumerate(rows[(slice(None), *region)]):
                by_contents.setdefault(part.tobytes(), []).append(row)
        found[place, rows_with[example.shape].get(example.tobytes(), [])] = True
    return found


def _assigned(matches: np.ndarray, sizes: Sequence[int]) -> list[int] | None:
    """Large examples choose first, since a small one may also match the beginning of their rows."""
    order, is_free = [0] * len(sizes), np.ones(len(sizes), bool)
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        if not len(rows := np.flatnonzero(matches[place] & is_free)):
            return None
        order[place], is_free[rows[0]] = int(rows[0]), False
    return order
