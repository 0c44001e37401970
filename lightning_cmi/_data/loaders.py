"""What a loader draws from, and whether it can be followed."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_cmi._base.opacus import opacus_class
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._data.origins import as_array
from lightning_cmi._data.poisson import PoissonSampler
from lightning_cmi._state.randomness import Streams
from lightning_cmi._state.snapshot import IteratorAdvanced, Snapshot


def is_map_style(dataset: Any) -> bool:
    """Whether examples can be fetched by index."""
    return (
        not isinstance(dataset, IterableDataset)
        and hasattr(dataset, "__len__")
        and hasattr(dataset, "__getitem__")
    )


def loader_problem(loader: Any) -> str | None:
    """Why a training loader cannot be followed, if it cannot."""
    if not isinstance(loader, DataLoader):
        return f"The training data is a {type(loader).__name__}. Wrap a map-style dataset in a torch DataLoader."
    if not is_map_style(loader.dataset):
        return (
            "The training set is an iterable dataset, so its examples cannot be followed. "
            "Use a map-style dataset, with `__getitem__` and `__len__`."
        )
    if loader.batch_sampler is None:
        return (
            "The training loader has `batch_size=None`, so its batches do not come apart into examples. "
            "Let the dataset return single examples, and set `batch_size` or `batch_sampler`."
        )
    if type(loader)._get_iterator is not DataLoader._get_iterator:
        return f"{type(loader).__name__} has an iterator of its own. Use torch's DataLoader."
    return None


def samplers_of(loader: DataLoader) -> list[Any]:
    """The loader's sampler, and those that it wraps."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for _ in range(4):
        # Lightning keeps a custom sampler that it has made distributed in `dataset._sampler`.
        inner = getattr(
            found[-1], "sampler", getattr(getattr(found[-1], "dataset", None), "_sampler", None)
        )
        if inner is not None and inner is not found[-1]:
            found.append(inner)
    return found


def poisson_rate(loader: Any) -> float | None:
    """The chance that an example joins a batch, if the sampler is ours or that of Opacus for one process."""
    sampler = getattr(loader, "batch_sampler", None)
    if opacus_class(sampler) == "UniformWithReplacementSampler":
        return sampler.sample_rate  # type: ignore[union-attr]
    return sampler.rate if isinstance(sampler, PoissonSampler) else None


def is_weighted(loader: DataLoader) -> bool:
    """Whether examples are drawn with unequal weights."""
    weighted = [
        sampler for sampler in samplers_of(loader) if isinstance(sampler, WeightedRandomSampler)
    ]
    return any(len(sampler.weights.unique()) > 1 for sampler in weighted)


def indices_in_use(loader: DataLoader) -> Sequence[int]:
    """The indices that the loader can deliver, in order. A sampler may confine it to a part of its dataset."""
    everything = range(len(loader.dataset))  # type: ignore[arg-type]
    samplers = [sampler for sampler in samplers_of(loader) if type(sampler) is not BatchSampler]
    whole = (RandomSampler, SequentialSampler, DistributedSampler)
    if type(samplers[-1]) in whole and len(samplers) == 1:
        return range(len(getattr(samplers[0], "data_source", everything)))
    if isinstance(samplers[0], PoissonSampler):
        return range(samplers[0].num_examples)
    if opacus_class(samplers[0]) == "UniformWithReplacementSampler":
        return range(samplers[0].num_samples)
    if opacus_class(samplers[0]) == "DistributedUniformWithReplacementSampler":
        return range(samplers[0].total_size)
    if isinstance(samplers[-1], WeightedRandomSampler):
        return samplers[-1].weights.nonzero()[:, 0].tolist()
    is_wrapper = isinstance(samplers[0], DistributedSampler)
    sampler = samplers[-1] if is_wrapper else samplers[0]
    if hasattr(sampler, "__next__"):  # it could be read only once
        return everything
    if type(sampler) is SubsetRandomSampler:
        indices = np.sort(as_array(sampler.indices))
        return indices[np.diff(indices, prepend=indices[:1] - 1) > 0].tolist()
    try:
        first, second = (_one_epoch(sampler, epoch, 4 * len(everything)) for epoch in (0, 1))
    except IteratorAdvanced:  # so could the iterator that it draws from
        return everything
    if first == second:
        return sorted(first)
    # Each epoch takes a sample. If there is a named subset, it is a sample of that.
    subset = getattr(samplers[-1], "indices", None)
    is_subset = isinstance(subset, Iterable) and (first | second) <= _flatten(subset)
    return sorted(_flatten(subset)) if is_subset else everything


def _one_epoch(sampler: Any, epoch: int, limit: int) -> set[int]:
    state = Snapshot([sampler], skip=(DataLoader, Dataset))
    streams = Streams(state.generators)
    with streams.forked(), UndoStack() as undo:
        undo.callback(state.restore)
        state.shield_iterators()
        streams.seed(epoch)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        return _flatten(islice(sampler, limit))


def _flatten(items: Any) -> set[int]:
    found: set[int] = set()
    for item in items:
        is_batch = isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
        found.update(map(int, item) if is_batch else [int(item)])
    return found
