"""Checks that a dataset's ``__getitems__`` makes each example without regard to the others.

Such a method may work on the whole batch, as a Hugging Face dataset's transform does. Putting a
twin in a member's place is then right only if no other row would have changed. Padding is the one
joint operation that can be repeated for the twin.

``Source`` runs this check on the batches whose examples it hands on, and gets those examples back
without their padding.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.contents import digest, leaves, shapes
from lightning_cmi._data.padding import Padding, find_padding, padded, uneven_shapes
from lightning_cmi._state.randomness import Streams

#: Relative to an array's largest value. In float32, a batch may round differently than one example.
_RTOL = 1e-5
#: So many copies of an example hardly ever get the same augmentation by chance.
_NUM_COPIES = 32
#: The seeds under which those copies are fetched. None is the real batch's random state.
_SEEDS_FOR_COPIES = (None, 1, 2)


class Unpadded(NamedTuple):
    """The examples of a batch without any padding, and the padding that was taken off."""

    examples: list[Any]
    padding: Padding


@dataclass(frozen=True)
class SeparateRows:
    """Checks one batch, by fetching its examples again, alone and in other batches.

    Attributes:
        dataset_name: For error messages.
        fetch: Returns the rows of one call of ``__getitems__``.
        rewound: Makes a context in which the random streams are as they were before the batch was
            fetched.
    """

    dataset_name: str
    fetch: Callable[[list[int]], list[Any]]
    rewound: Callable[[], AbstractContextManager[Streams]]

    def unpad(self, indices: list[int], rows: list[Any]) -> Unpadded:
        """Check the ``rows`` that the dataset gave for these indices, and take off their padding.

        Raises:
            UnsupportedSetupError: If a row depends on the others through anything but padding.
        """
        with self.rewound() as streams:
            state_before = streams.save()
            alone = [self.fetch([index])[0] for index in indices]
            state_after = streams.save()
        padding = find_padding(alone, rows)
        if _are_close(padded(alone, padding), rows):
            is_padded = any(padding.values())
            return Unpadded(alone if is_padded else rows, padding)

        # The examples come out differently alone. That has one harmless cause: random numbers that
        # are drawn for all rows at once are not the same as those drawn one by one.
        is_random = digest(state_before) != digest(state_after)
        is_resized = list(map(shapes, alone)) != list(map(shapes, rows))
        if not _are_close(self._fetch_again(indices), rows):
            raise self._refusal("gives other examples for the same indices and random state")
        if not is_random or is_resized or self._rows_interact(indices, rows):
            raise self._refusal(
                "makes each example depend on the others, as mixing or normalising does"
            )
        if self._shares_a_draw(indices[0]):
            raise self._refusal(
                "gives all examples of a batch one and the same random augmentation"
            )
        return Unpadded(rows, padding=dict.fromkeys(uneven_shapes(rows)))

    def _fetch_again(self, indices: list[int], seed: int | None = None) -> list[Any]:
        """Fetch a batch with the real batch's random draws, or with those of ``seed``."""
        with self.rewound() as streams:
            if seed is not None:
                streams.seed(seed)
            return self.fetch(indices)

    def _rows_interact(self, indices: list[int], rows: list[Any]) -> bool:
        """Whether half of the rows change when the other half hold another example."""
        in_order = np.arange(len(indices))
        shuffled = np.random.default_rng(derive_seed("rows", indices)).permutation(in_order)
        for half in (in_order[0::2], in_order[1::2], shuffled[0::2], shuffled[1::2]):
            kept = half.tolist()
            if not kept:
                continue
            # All other rows get a copy of the first example that is kept.
            altered = [indices[kept[0]]] * len(indices)
            for place in kept:
                altered[place] = indices[place]
            again = self._fetch_again(altered)
            if not _are_close([again[place] for place in kept], [rows[place] for place in kept]):
                return True
        return False

    def _shares_a_draw(self, index: int) -> bool:
        """Whether copies of an example are alike within a batch, but differ between batches."""
        in_all_batches = set()
        for seed in _SEEDS_FOR_COPIES:
            in_this_batch = set(map(digest, self._fetch_again([index] * _NUM_COPIES, seed)))
            if len(in_this_batch) > 1:
                return False
            in_all_batches |= in_this_batch
        return len(in_all_batches) > 1

    def _refusal(self, cause: str) -> UnsupportedSetupError:
        return UnsupportedSetupError(
            f"`{self.dataset_name}.__getitems__` {cause}. So no example in a batch can be replaced "
            "or left out. Return a list of examples that are each made alone, and combine them in "
            "the `collate_fn`."
        )


def _are_close(examples: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether two lists of examples are equal up to rounding."""
    arrays = [leaf for example in examples for leaf in leaves(example, slots=True)]
    other_arrays = [leaf for example in others for leaf in leaves(example, slots=True)]
    return len(arrays) == len(other_arrays) and all(map(_is_close, arrays, other_arrays))


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    """Whether two arrays are equal, up to rounding if they hold floats."""
    if one.shape != other.shape:
        return False
    if one.tobytes() == other.tobytes() or np.array_equal(one, other):
        return True
    if one.dtype.kind not in "fc" or other.dtype.kind not in "fc":
        return False
    largest = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=_RTOL * largest, equal_nan=True)
