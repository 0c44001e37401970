"""Fetching examples on the side, and telling them apart."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Subset, TensorDataset

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._data.origins import as_array, occupied, origins
from lightning_cmi._data.whole_batches import Columns, batch_fetcher, fetch, is_list_of
from lightning_cmi._state.first_use import OwnStreams
from lightning_cmi._state.places import slot_names

_CHUNK = 64  # examples that are fetched in one call. Stored fingerprints depend on it.


class Source:
    """A dataset, and the indices of it that are in use. ``validates`` if they are those of a validation loader."""

    def __init__(self, dataset: Any, indices: Sequence[int], validates: bool = False) -> None:
        self.dataset, self.indices, self.validates = dataset, indices, validates
        self._own = OwnStreams(dataset)

    def draw(self, indices: Sequence[int], seed: int) -> list[Any]:
        """Fetch examples with augmentation drawn from ``seed``, leaving every random stream where it was."""
        return self.apart(self._fetch(indices, seed), len(indices)) if indices else []

    def apart(self, fetched: Any, size: int) -> list[Any]:
        """The examples in what the dataset has returned for ``size`` indices."""
        return self.columns.apart(fetched, size) if self.columns else list(fetched)

    def offered(self, indices: Sequence[int]) -> list[int]:
        """The indices of a batch as plain integers, checked to be among those in use."""
        if not isinstance(indices, list) or (indices and type(indices[0]) is not int):
            indices = [int(index) for index in indices]
        if not self.uses(indices):
            raise UnsupportedSetupError(
                "The sampler has moved on to examples that it did not offer when the pairs were drawn. "
                "Train on one fixed set, and give the DataLoader a `Subset` that holds exactly that set."
            )
        return indices

    def uses(self, indices: Sequence[int]) -> bool:
        """Whether these indices of the dataset are all in use."""
        return self._mask is None or bool(self._mask[indices].all())

    def digests(self, indices: Sequence[int], seed: int = 0) -> Iterator[tuple[bytes, Any]]:
        """Each example's hash, and the example. All get the same draw, so that copies come out equal."""
        size = 1 if self.is_random else _CHUNK
        examples = (x for start in range(0, len(indices), size) for x in self.draw(indices[start : start + size], seed))
        return ((digest(example), example) for example in examples)

    @property
    def name(self) -> str:
        """The class of the dataset, inside any ``Subset``."""
        return type(origins(self.dataset, as_array([]))[0][0]).__name__

    @cached_property
    def occupied(self) -> dict[int, np.ndarray]:
        """By an underlying dataset's identity, a mask of its examples that are in use."""
        return occupied(self.dataset, self.indices)

    @cached_property
    def is_random(self) -> bool:
        """Whether fetching one of the first examples twice can give two results."""
        return any(self._first_digests(seed) != self._first_draw for seed in (1, 2, 3))

    @cached_property
    def obeys_seed(self) -> bool:
        """False if its randomness comes from a source that cannot be seen, and so cannot be put back."""
        return not self.is_random or self._first_digests(0) == self._first_draw

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is known to be nothing but tensors."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) is TensorDataset

    @cached_property
    def columns(self) -> Columns | None:
        """The form of the stacked batches that its ``__getitems__`` returns. None if it gives lists of examples."""
        if (fetcher := batch_fetcher(self.dataset)) is None:
            return None
        some = list(islice(cycle(self.indices[:13]), 13))
        batch = self._fetch(some[:7], 0)
        if is_list_of(batch, 7) and is_list_of(self._fetch(some[:1], 0), 1):
            return None
        columns = Columns(batch, 7, type(fetcher).__name__)
        first, again = (columns.apart(x, 7)[0] for x in (batch, self._fetch([some[0], *some[7:]], 0)))
        if digest(first) != digest(again):
            raise columns.refusal("makes each example depend on the others, as padding or normalising by batch does")
        return columns

    @cached_property
    def _mask(self) -> np.ndarray | None:
        if len(self.indices) == len(self.dataset):
            return None
        mask = np.zeros(len(self.dataset), bool)
        mask[as_array(self.indices)] = True
        return mask

    @cached_property
    def _first_draw(self) -> list[bytes]:
        return self._first_digests(0)

    def _first_digests(self, seed: int) -> list[bytes]:
        return [digest(example) for example in self.draw(self.indices[:16], seed)]

    def _fetch(self, indices: Sequence[int], seed: int) -> Any:
        if self.is_plain:
            return fetch(self.dataset, list(indices))
        if not self._own.is_known:
            self._own.try_first_use(lambda: fetch(self.dataset, list(indices[:1])))
        with self._own.in_place(), self._own.streams.forked():
            self._own.streams.seed(seed)
            return fetch(self.dataset, list(indices))


def leaves(example: Any, slots: bool = False) -> Iterator[np.ndarray]:
    """The arrays, numbers and text in an example, with or without those in ``__slots__``."""
    for leaf in _raw_leaves(example, slots):
        if isinstance(leaf, Tensor):
            tensor = (leaf if leaf.is_cpu else leaf.cpu()).detach().to_dense()
            yield (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
        elif isinstance(leaf, str | bytes):
            yield np.frombuffer(leaf.encode(errors="replace") if isinstance(leaf, str) else leaf, np.uint8)
        else:
            array = np.asarray(leaf)
            yield from leaves(repr(array.tolist())) if array.dtype == object else [array]


def is_on_host(example: Any) -> bool:
    """Whether ``leaves`` can read it without waiting for a device."""
    return all(leaf.is_cpu for leaf in _raw_leaves(example, True) if isinstance(leaf, Tensor))


def _raw_leaves(example: Any, slots: bool, depth: int = 6) -> Iterator[Any]:
    if isinstance(example, type):
        return
    if isinstance(example, Tensor | str | bytes | int | float | np.generic) or hasattr(example, "__array_interface__"):
        yield example
    elif depth:
        names = slot_names(type(example)) if slots and not dataclasses.is_dataclass(example) else ()
        for part in (*_parts(example), *(getattr(example, name, None) for name in names)):
            yield from _raw_leaves(part, slots, depth - 1)


def _parts(example: Any) -> Any:
    if isinstance(example, Mapping):
        return example.values()
    if isinstance(example, list | tuple):
        return [np.asarray(example)] if all(type(item) in (int, float) for item in example) else example
    if dataclasses.is_dataclass(example):
        return [getattr(example, field.name) for field in dataclasses.fields(example)]
    return () if isinstance(example, nn.Module) else getattr(example, "__dict__", {}).values()


def digest(example: Any) -> bytes:
    """A hash of an example's contents. It leaves out slots, as the stored fingerprints do."""
    return hashlib.sha256(b"|".join(leaf.tobytes() for leaf in leaves(example))).digest()
