"""Makes each batch of a DataLoader travel with its indices, and with its examples as they were before collation.

The record is made where the batch is made, so prefetching, workers and out-of-order delivery cannot shift it.
"""

import copy
from collections import deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from lightning_cmi._data.collator import Collator
from lightning_cmi._data.examples import Source
from lightning_cmi._data.padding import Padding


@dataclass
class Record:
    """One batch, and how it was made."""

    indices: Any
    keep: bool
    batch: Any = None
    examples: Any = None
    collate_state: list[Any] | None = None
    padding: Padding = field(default_factory=dict)
    packed: bool = False

    def pin_memory(self) -> "Record":
        self.batch = pin_memory(self.batch)
        return self

    def unpacked_examples(self) -> Any:
        """The examples as the dataset gave them, without any padding."""
        if self.packed:
            return apply_to_collection(self.examples, _Packed, _Packed.unpack, allow_frozen=True)
        return self.examples


class _Packed:
    """A worker hands over each tensor through a file of its own, which is slow for many small ones."""

    def __init__(self, tensor: Tensor) -> None:
        self._dtype, self._shape = tensor.dtype, tuple(tensor.shape)
        self._bytes: np.ndarray = tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()

    def unpack(self) -> Tensor:
        return torch.from_numpy(self._bytes).view(self._dtype).view(self._shape)


def _pack(tensor: Tensor) -> Any:
    is_plain = (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and tensor.numel()
        and tensor.is_cpu
    )
    return _Packed(tensor) if is_plain else tensor


class _Maker:
    """Stands in for the dataset, and fetches and collates as the loader would."""

    def __init__(self, loader: DataLoader, collator: Collator) -> None:
        self._dataset, self._collator, self._worker_init_fn = (
            loader.dataset,
            collator,
            loader.worker_init_fn,
        )

    @cached_property
    def _source(self) -> Source:
        """Made in the process that fetches, so that it finds the generators which are used there."""
        return Source(self._dataset, range(len(self._dataset)))  # type: ignore[arg-type]

    def __getitems__(self, record: Record) -> Record:
        fetched, examples, record.padding = self._source.fetch_for_training(
            record.indices, keep=record.keep
        )
        if record.keep:
            record.examples = self._collator.protect(examples)
        record.batch, record.collate_state = self._collator.for_training(fetched, record.keep)
        if record.keep and get_worker_info() is not None:
            record.examples = apply_to_collection(record.examples, Tensor, _pack, allow_frozen=True)
            record.packed = True
        return record

    def start_worker(self, worker_id: int) -> None:
        object.__setattr__(
            get_worker_info(), "dataset", self._dataset
        )  # what the user's code expects there
        self._collator = Collator(self._collator.collate_fn)  # the worker makes its own first use
        if self._worker_init_fn is not None:
            self._worker_init_fn(worker_id)


def _as_is(record: Record) -> Record:
    return record


class Tracker:
    """Watches one loader, from ``attach`` until ``detach``.

    ``on_new_iterator`` is called with the loader before that makes an iterator, and any workers.
    """

    def __init__(self, loader: DataLoader, on_new_iterator: Callable[[DataLoader], None]) -> None:
        self._on_new_iterator = on_new_iterator
        self.loader, self.collator = loader, Collator(loader.collate_fn, loader.dataset)
        #: Examples are kept for batches that hold one of these indices. None keeps them for all.
        self.wanted: Collection[int] | None = None
        #: The indices of the batch that was claimed last, as the sampler gave them.
        self.last_indices: Any = None
        self._delivered: deque[Record] = deque(maxlen=3)

    def attach(self) -> None:
        """Have the loader's next iterator go through this tracker."""
        vars(self.loader)["_get_iterator"] = self._iterator

    def detach(self) -> None:
        """Leave the loader as it was."""
        vars(self.loader).pop("_get_iterator", None)
        if isinstance(self.loader._iterator, _Unwrapper):
            self.loader._iterator = None
        self._delivered.clear()

    def claim(self, batch: Any) -> Record | None:
        """The record of a batch that the loader has just delivered."""
        for place, record in enumerate(self._delivered):
            if record.batch is batch:
                del self._delivered[place]
                record.batch = None
                self.last_indices = record.indices
                self.collator.padding |= record.padding
                return record
        return None

    def take_over(self, iterator: Any) -> "_Unwrapper | None":
        """A watched iterator with the batches of an unwatched one. None if that has fetched any."""
        if self.loader.num_workers or iterator._num_yielded:
            return None
        inner = self._inner_loader(
            _Requests(self.loader.batch_sampler, self, iterator._sampler_iter)
        )
        inner.generator = (
            torch.Generator()
        )  # the first iterator has drawn the workers' seed already
        return _Unwrapper(inner, self._delivered)

    def _iterator(self) -> "_Unwrapper":
        self._on_new_iterator(self.loader)
        return _Unwrapper(
            self._inner_loader(_Requests(self.loader.batch_sampler, self)), self._delivered
        )

    def _inner_loader(self, sampler: "_Requests") -> DataLoader:
        """A copy of the loader that delivers records."""
        if self.loader.collate_fn is not self.collator.collate_fn:
            self.collator = Collator(self.loader.collate_fn, self.loader.dataset)
        maker, inner = _Maker(self.loader, self.collator), copy.copy(self.loader)
        del vars(inner)["_get_iterator"]
        vars(inner).update(
            dataset=maker,
            batch_sampler=sampler,
            collate_fn=_as_is,
            worker_init_fn=maker.start_worker,
        )
        return inner


class _Requests:
    """Stands in for the batch sampler, or for an iterator of it that has been ``started``."""

    def __init__(
        self, batch_sampler: Any, tracker: Tracker, started: Iterator[Any] | None = None
    ) -> None:
        self._batch_sampler, self._tracker = batch_sampler, tracker
        self._batches = batch_sampler if started is None else started

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Record]:
        return map(self._request, self._batches)

    def _request(self, indices: Any) -> Record:
        wanted = self._tracker.wanted
        return Record(
            copy.copy(indices), wanted is None or any(int(index) in wanted for index in indices)
        )


class _Unwrapper:
    """Stands in for the loader's iterator."""

    def __init__(self, loader: DataLoader, delivered: deque[Record]) -> None:
        self._loader, self._inner, self._delivered = loader, loader._get_iterator(), delivered

    def __iter__(self) -> "_Unwrapper":
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __next__(self) -> Any:
        record = next(self._inner)
        self._delivered.append(record)
        return record.batch

    def _reset(self, loader: DataLoader, first_iter: bool = False) -> None:
        """What torch calls on persistent workers at each epoch."""
        self._inner._reset(self._loader, first_iter)
