"""Fetching examples on the side, and telling them apart."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._state.randomness import Streams
from lightning_cmi._state.snapshot import Snapshot


def fetch(dataset: Any, indices: Sequence[int]) -> Any:
    """The examples at some indices, by the route that a DataLoader takes."""
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


class Source:
    """A dataset, and the indices of it that are in use. ``validates`` if they are those of a validation loader."""

    def __init__(self, dataset: Any, indices: Sequence[int], validates: bool = False) -> None:
        self.dataset, self.indices, self.validates = dataset, indices, validates
        self._streams = Streams(Snapshot([dataset], contents=False).generators)

    def draw(self, indices: Sequence[int], seed: int) -> list[Any]:
        """Fetch examples with augmentation drawn from ``seed``, leaving every random stream where it was."""
        if not indices or self.is_plain:
            return list(fetch(self.dataset, indices)) if indices else []
        with self._streams.forked():
            self._streams.seed(seed)
            return list(fetch(self.dataset, indices))

    def offered(self, indices: Sequence[int]) -> list[int]:
        """The indices of a batch as plain integers, checked to be among those in use."""
        if not isinstance(indices, list) or (indices and type(indices[0]) is not int):
            indices = [int(index) for index in indices]
        if self._subset is not None and not self._subset.issuperset(indices):
            raise UnsupportedSetupError(
                "The sampler has moved on to examples that it did not offer when the pairs were drawn. "
                "Train on one fixed set, and give the DataLoader a `Subset` that holds exactly that set."
            )
        return indices

    @cached_property
    def _subset(self) -> frozenset[int] | None:
        return None if len(self.indices) == len(self.dataset) else frozenset(self.indices)

    def digests(self, indices: Sequence[int], seed: int = 0) -> Iterator[tuple[bytes, Any]]:
        """Each example's hash, and the example. All get the same draw, so that copies come out equal."""
        if self.is_random:
            examples: Any = (self.draw([index], seed)[0] for index in indices)
        else:
            examples = (e for start in range(0, len(indices), 64) for e in self.draw(indices[start : start + 64], 0))
        return ((digest(example), example) for example in examples)

    @cached_property
    def is_random(self) -> bool:
        """Whether fetching an example twice can give two results."""
        return self.varies()

    @cached_property
    def obeys_seed(self) -> bool:
        """False if its randomness comes from a source that cannot be seen, and so cannot be put back."""
        return self._sample(0) == self._sample(0)

    def varies(self) -> bool:
        """``is_random``, tried afresh."""
        first = self._sample(0)
        return any(self._sample(seed) != first for seed in (1, 2, 3))

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is known to be nothing but tensors."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) is TensorDataset

    def _sample(self, seed: int) -> list[bytes]:
        return [digest(example) for example in self.draw(self.indices[:16], seed)]


def origin(dataset: Any, index: int) -> tuple[int, int]:
    """The underlying dataset's identity and the index in it, through any ``Subset`` and ``ConcatDataset``."""
    while True:
        if isinstance(dataset, Subset):
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif isinstance(dataset, ConcatDataset):
            part = int(np.searchsorted(dataset.cumulative_sizes, index, side="right"))
            dataset, index = dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0)
        else:
            return id(dataset), index


def leaves(example: Any, depth: int = 6) -> Iterator[np.ndarray]:
    """The arrays, numbers and text in an example."""
    if isinstance(example, Tensor):
        tensor = example.detach().cpu().to_dense()
        yield (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
    elif isinstance(example, str | bytes):
        yield np.frombuffer(example.encode(errors="replace") if isinstance(example, str) else example, np.uint8)
    elif isinstance(example, int | float | np.generic) or hasattr(example, "__array_interface__"):
        array = np.asarray(example)
        yield from leaves(repr(array.tolist())) if array.dtype == object else [array]
    elif depth:
        for part in _parts(example):
            yield from leaves(part, depth - 1)


def _parts(example: Any) -> Any:
    if isinstance(example, Mapping):
        return example.values()
    if isinstance(example, list | tuple):
        return [np.asarray(example)] if all(type(item) in (int, float) for item in example) else example
    if dataclasses.is_dataclass(example):
        return [getattr(example, field.name) for field in dataclasses.fields(example)]
    return () if isinstance(example, type | nn.Module) else getattr(example, "__dict__", {}).values()


def digest(example: Any) -> bytes:
    """A hash of an example's contents."""
    return hashlib.sha256(b"|".join(leaf.tobytes() for leaf in leaves(example))).digest()
