"""Finds the row of a batch in which a ``collate_fn`` has put each example.

A ``collate_fn`` may sort or shuffle its examples. Opacus gives one gradient per row, so the engine
needs this order to find a member's gradient.

Each example is collated with a copy of itself, which gives its "double": a batch of two rows that
shows how the example looks after collation. That is then looked for among the batch's rows. A row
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
    """Return each example's row in ``collate(examples)``, or None if the batch does not show it.

    Raises:
        UnsupportedSetupError: If the examples are reordered, and some cannot be told apart.
    """
    batch = arrays(collate(list(examples)))
    doubles = [arrays(collate([example, example])) for example in examples]
    if any(len(double) != len(batch) for double in doubles):
        return None

    matches_by_array = []
    has_unmatched_array = False
    for place, array in enumerate(batch):
        in_doubles = [double[place] for double in doubles]
        axes = [axis for axis in _ROW_AXES if _runs_over_rows(array, in_doubles, axis)]
        if not axes:
            continue
        matches = _complete_matches(array, in_doubles, axes)
        if matches is None:
            has_unmatched_array = True
        else:
            matches_by_array.append(matches)
    if not matches_by_array:
        return None

    matches_in_all = np.logical_and.reduce(matches_by_array)  # (examples, rows)
    if matches_in_all.diagonal().all():
        return list(range(len(examples)))
    # Examples that match the same rows may still differ in an array where nothing matched.
    matches_several_rows = matches_in_all.sum(1).max() > 1
    if has_unmatched_array and matches_several_rows:
        raise UnsupportedSetupError(_AMBIGUOUS)
    sizes = [sum(array.size for array in double) for double in doubles]
    return _assign_rows(matches_in_all, sizes)


def _runs_over_rows(array: np.ndarray, doubles: Sequence[np.ndarray], axis: int) -> bool:
    """Whether this axis has one entry per example, in the batch's array and in each double's."""
    if array.ndim <= axis or array.shape[axis] != len(doubles):
        return False
    return all(double.ndim == array.ndim and double.shape[axis] == 2 for double in doubles)


def _complete_matches(
    array: np.ndarray, doubles: Sequence[np.ndarray], axes: Sequence[int]
) -> np.ndarray | None:
    """Return the ``_matches`` of the first axis and padding side that find every example a row."""
    for axis in axes:
        for at_end in (False, True):
            matches = _matches(array, doubles, axis, at_end=at_end)
            if matches.any(1).all():
                return matches
    return None


def _matches(
    array: np.ndarray, doubles: Sequence[np.ndarray], axis: int, *, at_end: bool
) -> np.ndarray:
    """Return (examples, rows): whether a row begins with an example or, ``at_end``, ends so."""
    rows = np.moveaxis(array, axis, 0)  # (rows, ...)
    matches = np.zeros((len(doubles), len(rows)), bool)
    lookup_by_shape: dict[tuple[int, ...], dict[bytes, list[int]]] = {}
    for place, double in enumerate(doubles):
        example = np.take(double, 0, axis).astype(array.dtype)
        if example.shape not in lookup_by_shape:
            lookup_by_shape[example.shape] = _rows_by_contents(rows, example.shape, at_end=at_end)
        matching_rows = lookup_by_shape[example.shape].get(example.tobytes(), [])
        matches[place, matching_rows] = True
    return matches


def _rows_by_contents(
    rows: np.ndarray, shape: tuple[int, ...], *, at_end: bool
) -> dict[bytes, list[int]]:
    """Cut each row down to ``shape``, and group the rows' numbers by the bytes that are left."""
    region = [slice(-size, None) if at_end and size else slice(size) for size in shape]
    groups: dict[bytes, list[int]] = {}
    for number, row in enumerate(rows[(slice(None), *region)]):
        groups.setdefault(row.tobytes(), []).append(number)
    return groups


def _assign_rows(matches: np.ndarray, sizes: Sequence[int]) -> list[int] | None:
    """Give each example a row of its own among its ``matches``, (examples, rows), or return None.

    Large examples choose first, since a small one may also match the beginning of their rows.
    """
    order = [0] * len(sizes)
    is_free = np.ones(len(sizes), bool)  # (rows,)
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place]):
        free_matches = np.flatnonzero(matches[place] & is_free)
        if len(free_matches) == 0:
            return None
        row = int(free_matches[0])
        order[place] = row
        is_free[row] = False
    return order
