"""Where a dataset's examples lie in the datasets that it is made of. Nothing here fetches an example."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from lightning_cmi._data.transforms import WithTrainingTransforms


def as_array(indices: Sequence[int]) -> np.ndarray:
    """Indices as int64."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices, np.int64)


def origins(dataset: Any, indices: np.ndarray) -> list[tuple[Any, np.ndarray]]:
    """Each underlying dataset and the indices in it, through any ``Subset`` and ``ConcatDataset``."""
    if isinstance(dataset, WithTrainingTransforms):
        return origins(dataset.dataset, indices)
    if isinstance(dataset, Subset):
        is_few = 16 * len(indices) < len(dataset.indices)
        inner = (
            as_array([dataset.indices[i] for i in indices])
            if is_few
            else as_array(dataset.indices)[indices]
        )
        base: Any = dataset.dataset
        return origins(base, inner % len(base) if inner.min(initial=0) < 0 else inner)
    if isinstance(dataset, ConcatDataset):
        parts = zip(
            dataset.datasets, [0, *dataset.cumulative_sizes], dataset.cumulative_sizes, strict=False
        )
        return [
            x
            for part, a, b in parts
            for x in origins(part, indices[(a <= indices) & (indices < b)] - a)
        ]
    return [(dataset, indices)]


def is_composed(dataset: Any) -> bool:
    """Whether ``origins`` looks through it."""
    return isinstance(dataset, Subset | ConcatDataset | WithTrainingTransforms)


def bases(dataset: Any) -> set[int]:
    """The identities of the underlying datasets."""
    return {id(base) for base, _ in origins(dataset, np.empty(0, np.int64))}


def occupied(dataset: Any, indices: Sequence[int]) -> dict[int, np.ndarray]:
    """By an underlying dataset's identity, a mask of its examples that some indices reach."""
    masks: dict[int, np.ndarray] = {}
    for base, inner in origins(dataset, as_array(indices)):
        masks.setdefault(id(base), np.zeros(max(len(base), inner.max(initial=-1) + 1), bool))[
            inner
        ] = True
    return masks


def in_second_copy(dataset: Any, other: Any, indices: Sequence[int]) -> list[int]:
    """Where ``dataset`` would hold these examples of ``other``, were both built on copies of one dataset."""
    if len(bases(dataset)) > 1 or bases(dataset) & bases(other):
        return []
    if not (is_composed(dataset) or is_composed(other)):
        return list(indices)
    wanted = np.concatenate([inner for _, inner in origins(other, as_array(indices))])
    own = np.concatenate([inner for _, inner in origins(dataset, np.arange(len(dataset)))])
    return np.flatnonzero(np.isin(own, wanted))[: len(indices)].tolist()
