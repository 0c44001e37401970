"""Fetches examples from a dataset, for training and on the side.

Every fetch of the library goes through a ``Source``. ``_lightning/sources.py`` makes one for the
training set and one for the held-out set, and ``sample`` chooses the members and twins from them.
A fetch on the side leaves every random stream where it was, so training does not notice it.
"""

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
from lightning_cmi._data.separate_rows import SeparateRows, Unpadded
from lightning_cmi._data.whole_batches import Columns, batch_fetcher, fetch, is_list_of
from lightning_cmi._state.first_use import OwnStreams
from lightning_cmi._state.randomness import Streams

#: So many examples from the start of a dataset are fetched under several seeds, to see whether it
#: is random. Stored fingerprints depend on these two, and on ``_DIGEST_CHUNK``.
NUM_FIRST_EXAMPLES = 16
_OTHER_SEEDS = (1, 2, 3)
#: How many examples are fetched in one call, to be hashed.
_DIGEST_CHUNK = 64
#: The size of the batch that shows the form of stacked batches. It is an unusual number of fields
#: for an example, so a list of this length can be taken to have one item per example.
_FORM_PROBE_SIZE = 7
#: About so many examples, spread over the dataset, are fetched together to see how it pads.
_PADDING_PROBE_SIZE = 64
#: Comparing rows on a device makes the host wait, so only so many batches are checked there.
_MAX_CHECKS_ON_DEVICE = 3


class Source:
    """A dataset, together with the indices of it that are in use.

    Args:
        dataset: A map-style dataset.
        indices: Those that the loader can deliver. A sampler may leave some out.
        validates: Whether the indices are those of a validation loader.
    """

    def __init__(self, dataset: Any, indices: Sequence[int], *, validates: bool = False) -> None:
        self.dataset = dataset
        self.indices = indices
        self.validates = validates
        self._randomness = OwnStreams(dataset)
        self._num_checks_on_device = 0

    def draw(self, indices: Sequence[int], seed: int) -> list[Any]:
        """Fetch examples on the side, with any augmentation drawn from ``seed``.

        They come without any padding that the dataset gives a batch.
        """
        if not indices or not self.fetches_batches:
            return self._unchecked_rows(indices, seed)
        requested = list(indices)
        if len(requested) == 1:  # one row alone could not show that it depends on others
            others = [index for index in self.indices[:2] if index not in requested]
            requested += others[:1]
        return self._draw_batch(requested, seed).examples[: len(indices)]

    def fetch_for_training(self, indices: Any, *, keep: bool) -> tuple[Any, list[Any], Padding]:
        """Fetch a real batch, which uses up random numbers just as the loader would.

        Returns:
            What the ``collate_fn`` gets, the examples in it, and the padding that was taken off
            them. The last two are empty without ``keep``.
        """
        if not self.fetches_batches:
            fetched = fetch(self.dataset, indices)
            return fetched, fetched if keep else [], {}
        if self._randomness.is_known:
            state = self._randomness.streams.save()
            fetched = fetch(self.dataset, indices)
        else:
            fetched, state = self._randomness.watch_first_use(lambda: fetch(self.dataset, indices))
        if not keep:
            return fetched, [], {}
        examples, padding = self._unpadded([int(index) for index in indices], fetched, state)
        return fetched, examples, padding

    def offered(self, indices: Sequence[int]) -> list[int]:
        """Return the indices of a batch as plain integers.

        Raises:
            UnsupportedSetupError: If one of them is not among the indices in use.
        """
        if not isinstance(indices, list) or (indices and type(indices[0]) is not int):
            indices = [int(index) for index in indices]
        if not self.uses(indices):
            raise UnsupportedSetupError(
                "The sampler has moved on to examples that it did not offer when the pairs were "
                "drawn, so the members no longer represent the training set. Train on one fixed "
                "set, and give the DataLoader a `Subset` that holds exactly that set."
            )
        return indices

    def uses(self, indices: Sequence[int]) -> bool:
        """Whether these indices of the dataset are all in use."""
        return self._is_in_use is None or bool(self._is_in_use[indices].all())

    def digests(self, indices: Sequence[int], seed: int = 0) -> Iterator[tuple[bytes, Any]]:
        """Yield each example's hash, with the example.

        Random examples are fetched one by one under the same seed, so that copies come out equal.
        """
        chunk_size = 1 if self.is_random else _DIGEST_CHUNK
        for start in range(0, len(indices), chunk_size):
            for example in self._unchecked_rows(indices[start : start + chunk_size], seed):
                yield digest(example), example

    @property
    def name(self) -> str:
        """The name of the dataset's class, inside any ``Subset``, for error messages."""
        first_origin = origins(self.dataset, as_array([]))[0]
        return type(first_origin.dataset).__name__

    @cached_property
    def occupied(self) -> dict[int, np.ndarray]:
        """By the ``id`` of each underlying dataset, a mask of its examples that are in use."""
        return occupied(self.dataset, self.indices)

    @cached_property
    def is_random(self) -> bool:
        """Whether fetching one of the first examples twice can give two results."""
        return any(self._first_digests(seed) != self._reference_digests for seed in _OTHER_SEEDS)

    @cached_property
    def obeys_seed(self) -> bool:
        """False if the dataset draws from a generator that cannot be found, and so not restored."""
        return not self.is_random or self._first_digests(seed=0) == self._reference_digests

    @cached_property
    def is_plain(self) -> bool:
        """Whether the dataset is a ``TensorDataset``, inside any ``Subset``. None is random."""
        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) is TensorDataset

    @cached_property
    def fetches_batches(self) -> bool:
        """Whether the dataset has its own ``__getitems__``, which may work on a whole batch."""
        return batch_fetcher(self.dataset) is not None

    @cached_property
    def columns(self) -> Columns | None:
        """The form of the stacked batches that ``__getitems__`` returns, or None for lists."""
        fetcher = batch_fetcher(self.dataset)
        if fetcher is None:
            return None
        size = _FORM_PROBE_SIZE
        indices = list(islice(cycle(self.indices[:size]), size))
        batch = self._fetch_seeded(indices, seed=0)
        # A stacked batch may have as many columns as it has examples, but not at two sizes.
        if is_list_of(batch, size) and is_list_of(self._fetch_seeded(indices[:1], seed=0), 1):
            return None
        return Columns(batch, size, type(fetcher).__name__)

    @cached_property
    def padding(self) -> Padding:
        """How ``__getitems__`` pads, as far as one batch shows."""
        stride = max(1, len(self.indices) // _PADDING_PROBE_SIZE)
        return self._draw_batch(list(self.indices[::stride]), seed=0).padding

    @cached_property
    def _is_in_use(self) -> np.ndarray | None:
        """A mask of the indices in use, (len(dataset),). None if all of them are."""
        if len(self.indices) == len(self.dataset):
            return None
        mask = np.zeros(len(self.dataset), bool)
        mask[as_array(self.indices)] = True
        return mask

    @cached_property
    def _reference_digests(self) -> list[bytes]:
        return self._first_digests(seed=0)

    def _first_digests(self, seed: int) -> list[bytes]:
        examples = self._unchecked_rows(self.indices[:NUM_FIRST_EXAMPLES], seed)
        return [digest(example) for example in examples]

    def _unchecked_rows(self, indices: Sequence[int], seed: int) -> list[Any]:
        """Fetch the rows of one batch on the side, with any padding left on."""
        if not indices:
            return []
        return self._split(self._fetch_seeded(indices, seed), len(indices))

    def _draw_batch(self, indices: list[int], seed: int) -> Unpadded:
        """Fetch one batch from ``__getitems__`` on the side, check it, and take off its padding."""
        with self._seeded(indices, seed) as streams:
            state = streams.save()
            fetched = fetch(self.dataset, list(indices))
        return self._unpadded(indices, fetched, state)

    def _unpadded(self, indices: list[int], fetched: Any, state: list[Any]) -> Unpadded:
        """Check a batch that was ``fetched`` from this random ``state``, and return its examples.

        Raises:
            UnsupportedSetupError: If ``__getitems__`` makes its rows depend on each other.
        """
        rows = self._split(fetched, len(indices))
        if len(rows) < 2 or self._num_checks_on_device >= _MAX_CHECKS_ON_DEVICE:
            return Unpadded(rows, {})
        check = SeparateRows(
            dataset_name=type(batch_fetcher(self.dataset)).__name__,
            fetch=lambda some: self._split(fetch(self.dataset, list(some)), len(some)),
            rewound=partial(self._rewound, state),
        )
        unpadded = check.unpad(indices, rows)
        # Padding must be taken off every time, so a padded batch does not count towards the limit.
        is_padded = any(unpadded.padding.values())
        if not is_padded and not is_on_host(rows[0]):
            self._num_checks_on_device += 1
        return unpadded

    def _split(self, fetched: Any, size: int) -> list[Any]:
        """Split what the dataset has returned for ``size`` indices into its rows."""
        rows = self.columns.split(fetched, size) if self.columns else list(fetched)
        if len(rows) != size:
            raise UnsupportedSetupError(
                f"`{self.name}.__getitems__` returns {len(rows)} examples for {size} indices. "
                "Return one example per index, so that each can be followed."
            )
        return rows

    def _fetch_seeded(self, indices: Sequence[int], seed: int) -> Any:
        if self.is_plain:  # it draws nothing, so no stream needs to be saved
            return fetch(self.dataset, list(indices))
        with self._seeded(indices, seed):
            return fetch(self.dataset, list(indices))

    @contextmanager
    def _seeded(self, indices: Sequence[int], seed: int) -> Iterator[Streams]:
        """Make a fetch of these indices draw from ``seed``, and restore the streams afterwards."""
        if not self._randomness.is_known:  # the dataset may make its generators on first use
            self._randomness.try_first_use(lambda: fetch(self.dataset, list(indices[:1])))
        with self._randomness.in_place(), self._randomness.streams.forked():
            self._randomness.streams.seed(seed)
            yield self._randomness.streams

    @contextmanager
    def _rewound(self, state: list[Any]) -> Iterator[Streams]:
        """Make a fetch repeat the draws from ``state`` on, and restore the streams afterwards."""
        with self._randomness.in_place(state), self._randomness.streams.forked():
            self._randomness.streams.load(state)
            yield self._randomness.streams
