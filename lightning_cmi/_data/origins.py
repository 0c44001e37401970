"""Traces a dataset's examples to the underlying datasets that it is made of.

An underlying dataset is what is left inside all ``Subset``, ``ConcatDataset`` and
``WithTrainingTransforms`` wrappers. ``held_out`` uses this to find examples that two datasets
share, and ``kept`` to find rows in a ``TensorDataset``. Nothing here fetches an example.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lightning_cmi._data.transforms import WithTrainingTransforms

#: Looking one index up in Python takes about as long as converting so many to an array.
_LOOKUP_COST = 16


class Origin(NamedTuple):
    """An underlying dataset, and the indices in it, (examples,), of the examples it supplies."""

    dataset: Any
    indices: np.ndarray


def as_array(indices: Sequence[int]) -> np.ndarray:
    """Convert indices to an int64 array."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices, np.int64)


def origins(dataset: Any, indices: np.ndarray) -> list[Origin]:
    """Trace some indices of a dataset. Every underlying dataset is listed, even if it has none."""
    if isinstance(dataset, WithTrainingTransforms):
        return origins(dataset.dataset, indices)
    if isinstance(dataset, Subset):
        return origins(dataset.dataset, _indices_in_parent(dataset, indices))
    if isinstance(dataset, ConcatDataset):
        found = []
        spans = pairwise([0, *dataset.cumulative_sizes])
        for part, (start, stop) in zip(dataset.datasets, spans, strict=False):
            is_in_part = (start <= indices) & (indices < stop)
            found += origins(part, indices[is_in_part] - start)
        return found
    return [Origin(dataset, indices)]


def _indices_in_parent(subset: Any, indices: np.ndarray) -> np.ndarray:
    """Translate indices of a ``Subset`` to indices of the dataset that it wraps, none negative."""
    if _LOOKUP_COST * len(indices) < len(subset.indices):
        translated = as_array([subset.indices[index] for index in indices])
    else:
        translated = as_array(subset.indices)[indices]
    if translated.min(initial=0) < 0:
        return translated % len(subset.dataset)
    return translated


def is_composed(dataset: Any) -> bool:
    """Whether the dataset is one of the wrappers that ``origins`` looks through."""
    return isinstance(dataset, Subset | ConcatDataset | WithTrainingTransforms)


def bases(dataset: Any) -> set[int]:
    """Return the ``id`` of each underlying dataset."""
    return {id(origin.dataset) for origin in origins(dataset, as_array([]))}


def occupied(dataset: Any, indices: Sequence[int]) -> dict[int, np.ndarray]:
    """Return, by the ``id`` of each underlying dataset, a mask of the examples that are reached."""
    masks: dict[int, np.ndarray] = {}
    for origin in origins(dataset, as_array(indices)):
        size = max(len(origin.dataset), origin.indices.max(initial=-1) + 1)
        mask = masks.setdefault(id(origin.dataset), np.zeros(size, bool))  # (size,)
        mask[origin.indices] = True
    return masks


def in_second_copy(dataset: Any, other: Any, indices: Sequence[int]) -> list[int]:
    """Return the indices at which ``dataset`` would hold these examples of ``other``.

    This supposes that the two are built on separate copies of one underlying dataset. The result
    is empty where that cannot be so.
    """
    has_several_bases = len(bases(dataset)) > 1
    shares_a_base = bool(bases(dataset) & bases(other))
    if has_several_bases or shares_a_base:
        return []
    if not is_composed(dataset) and not is_composed(other):
        return list(indices)
    wanted = _underlying_indices(other, as_array(indices))
    held = _underlying_indices(dataset, np.arange(len(dataset)))
    return np.flatnonzero(np.isin(held, wanted))[: len(indices)].tolist()


def _underlying_indices(dataset: Any, indices: np.ndarray) -> np.ndarray:
    return np.concatenate([origin.indices for origin in origins(dataset, indices)])
