"""Fetching examples, for training and on the side."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._data.contents import digest, is_on_host
from lightning_cmi._data.origins import as_array, occupied, origins
from lightning_cmi._data.padding import Padding
from lightning_cmi._data.separate_rows import SeparateRows
from lightning_cmi._data.whole_batches import Columns, batch_fetcher, fetch, is_list_of
from lightning_cmi._state.first_use import OwnStreams
from lightning_cmi._state.randomness import Streams

_PADDING_PROBE = 64  # examples, spread over the dataset, that show how it pads
_CHECKS_ON_A_DEVICE = (
    3  # comparing rows waits for the device, so only the first batches are checked there
)
_CHUNK = 64  # examples that are fetched in one call. Stored fingerprints depend on it.


class Source:
    """A dataset, and the indices of it that are in use. ``validates`` if they are those of a validation loader."""

    def __init__(self, dataset: Any, indices: Sequence[int], validates: bool = False) -> None:
        self.dataset, self.indices, self.validates = dataset, indices, validates
        self._own = OwnStreams(dataset)
        self._device_checks = 0

    def draw(self, indices: Sequence[int], seed: int) -> list[Any]:
        """Fetch examples with augmentation drawn from ``seed``, leaving every random stream where it was.

        They come without any padding that the dataset gives a batch.
        """
        if not (indices and self.fetches_batches):
            return self._rows(indices, seed)
        asked = list(indices)
        if len(asked) == 1:  # one row alone could not show that it depends on others
            asked += [index for index in self.indices[:2] if index != asked[0]][:1]
        return self._draw_batch(asked, seed)[0][: len(indices)]

    def fetch_for_training(self, indices: Any, *, keep: bool) -> tuple[Any, list[Any], Padding]:
        """What the ``collate_fn`` gets and, with ``keep``, the examples in it and their padding."""
        if not self.fetches_batches:
            fetched = fetch(self.dataset, indices)
            return fetched, fetched if keep else [], {}
        if self._own.is_known:
            state, fetched = self._own.streams.save(), fetch(self.dataset, indices)
        else:
            fetched, state = self._own.watch_first_use(lambda: fetch(self.dataset, indices))
        if not keep:
            return fetched, [], {}
        return fetched, *self._examples([int(index) for index in indices], fetched, state)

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
        examples = (
            x
            for start in range(0, len(indices), size)
            for x in self._rows(indices[start : start + size], seed)
        )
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
        return Columns(batch, 7, type(fetcher).__name__)

    @cached_property
    def fetches_batches(self) -> bool:
        """Whether it has a ``__getitems__`` of its own, which may work on a batch as a whole."""
        return batch_fetcher(self.dataset) is not None

    @cached_property
    def padding(self) -> Padding:
        """How its ``__getitems__`` pads, as far as one batch shows."""
        step = max(1, len(self.indices) // _PADDING_PROBE)
        return self._draw_batch(list(self.indices[::step]), seed=0)[1]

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
        return [digest(example) for example in self._rows(self.indices[:16], seed)]

    def _rows(self, indices: Sequence[int], seed: int) -> list[Any]:
        """The rows of one batch as the dataset gives them, unchecked."""
        return self._apart(self._fetch(indices, seed), len(indices)) if indices else []

    def _draw_batch(self, indices: list[int], seed: int) -> tuple[list[Any], Padding]:
        with self._seeded(indices, seed) as streams:
            state, fetched = streams.save(), fetch(self.dataset, list(indices))
        return self._examples(indices, fetched, state)

    def _examples(
        self, indices: list[int], fetched: Any, state: list[Any]
    ) -> tuple[list[Any], Padding]:
        """The checked examples in what was ``fetched`` from this random ``state``, and their padding."""
        rows = self._apart(fetched, len(indices))
        if len(rows) < 2 or self._device_checks >= _CHECKS_ON_A_DEVICE:
            return rows, {}
        check = SeparateRows(
            type(batch_fetcher(self.dataset)).__name__,
            fetch=lambda some: self._apart(fetch(self.dataset, list(some)), len(some)),
            rewound=partial(self._rewound, state),
        )
        examples, padding = check.examples(indices, rows)
        if not (
            is_on_host(rows[0]) or any(padding.values())
        ):  # padding must be taken off every time
            self._device_checks += 1
        return examples, padding

    def _apart(self, fetched: Any, size: int) -> list[Any]:
        """The rows in what the dataset has returned for ``size`` indices."""
        rows = self.columns.apart(fetched, size) if self.columns else list(fetched)
        if len(rows) != size:
            raise UnsupportedSetupError(
                f"`{self.name}.__getitems__` returns {len(rows)} examples for {size} indices. "
                "Return one example per index."
            )
        return rows

    def _fetch(self, indices: Sequence[int], seed: int) -> Any:
        if self.is_plain:
            return fetch(self.dataset, list(indices))
        with self._seeded(indices, seed):
            return fetch(self.dataset, list(indices))

    @contextmanager
    def _seeded(self, indices: Sequence[int], seed: int) -> Iterator[Streams]:
        """Inside, a fetch of these indices draws from ``seed``."""
        if not self._own.is_known:
            self._own.try_first_use(lambda: fetch(self.dataset, list(indices[:1])))
        with self._own.in_place(), self._own.streams.forked():
            self._own.streams.seed(seed)
            yield self._own.streams

    @contextmanager
    def _rewound(self, state: list[Any]) -> Iterator[Streams]:
        """Inside, a fetch draws what the one that started from ``state`` drew."""
        with self._own.in_place(state), self._own.streams.forked():
            self._own.streams.load(state)
            yield self._own.streams
