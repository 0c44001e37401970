"""Checks that a dataset's ``__getitems__`` makes each example without regard to the rest of its batch.

Such a method may work on the whole batch, as a Hugging Face dataset's transform does. Putting a
twin in a member's place is then right only if no other row would have changed. Padding is the one
joint operation that can be repeated for the twin.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.contents import digest, leaves, shapes
from lightning_cmi._data.padding import Padding, find_padding, padded, uneven_shapes
from lightning_cmi._state.randomness import Streams

_RTOL = 1e-5  # float32 arithmetic on a batch may round otherwise than on one example
_COPIES = 32  # so many examples hardly ever get the same augmentation by chance
_OTHER_SEEDS = (1, 2)
_REMEDY = (
    "Return a list of examples that are each made alone, and combine them in the `collate_fn`."
)


@dataclass(frozen=True)
class SeparateRows:
    """The check of one batch, by fetching its examples again in other company.

    Attributes:
        owner: The dataset's name, for errors.
        fetch: Gives the rows of one call of ``__getitems__``.
        rewound: Inside it, the streams that it gives are as they were before the batch was fetched.
    """

    owner: str
    fetch: Callable[[list[int]], list[Any]]
    rewound: Callable[[], AbstractContextManager[Streams]]

    def examples(self, indices: list[int], rows: list[Any]) -> tuple[list[Any], Padding]:
        """The examples behind a batch's ``rows``, without any padding, and that padding."""
        with self.rewound() as streams:
            before = streams.save()
            alone = [self.fetch([index])[0] for index in indices]
            after = streams.save()
        padding = find_padding(alone, rows)
        if _are_close(padded(alone, padding), rows):
            return (alone if any(padding.values()) else rows), padding
        # Random numbers that are drawn for all rows at once do not come out the same one by one.
        is_random = digest(before) != digest(after)
        is_resized = list(map(shapes, alone)) != list(map(shapes, rows))
        if not _are_close(self._again(indices), rows):
            raise self._refusal("gives other examples for the same indices and random state")
        if not is_random or is_resized or self._rows_interact(indices, rows):
            raise self._refusal(
                "makes each example depend on the others, as mixing or normalising does"
            )
        if self._shares_a_draw(indices[0]):
            raise self._refusal(
                "gives all examples of a batch one and the same random augmentation"
            )
        return rows, dict.fromkeys(uneven_shapes(rows))

    def _again(self, indices: list[int], seed: int | None = None) -> list[Any]:
        with self.rewound() as streams:
            if seed is not None:
                streams.seed(seed)
            return self.fetch(indices)

    def _rows_interact(self, indices: list[int], rows: list[Any]) -> bool:
        """Whether half of the rows change when the other half hold another example."""
        places = np.arange(len(indices))
        shuffled = np.random.default_rng(derive_seed("rows", indices)).permutation(places)
        halves = [order[start::2].tolist() for order in (places, shuffled) for start in (0, 1)]
        for half in filter(None, halves):
            replaced = [indices[half[0]]] * len(indices)
            for place in half:
                replaced[place] = indices[place]
            again = self._again(replaced)
            if not _are_close([again[place] for place in half], [rows[place] for place in half]):
                return True
        return False

    def _shares_a_draw(self, index: int) -> bool:
        """Whether copies of an example come out alike within a batch, but not from batch to batch."""
        outcomes = set()
        for seed in (None, *_OTHER_SEEDS):
            different_rows = set(map(digest, self._again([index] * _COPIES, seed)))
            if len(different_rows) > 1:
                return False
            outcomes |= different_rows
        return len(outcomes) > 1

    def _refusal(self, cause: str) -> UnsupportedSetupError:
        return UnsupportedSetupError(
            f"`{self.owner}.__getitems__` {cause}. So no example in a batch can be replaced or left out. {_REMEDY}"
        )


def _are_close(examples: Sequence[Any], others: Sequence[Any]) -> bool:
    one, other = (
        [leaf for x in side for leaf in leaves(x, slots=True)] for side in (examples, others)
    )
    return len(one) == len(other) and all(map(_is_close, one, other))


def _is_close(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.tobytes() == other.tobytes() or np.array_equal(one, other):
        return True
    if one.dtype.kind not in "fc" or other.dtype.kind not in "fc":
        return False
    size = np.abs(one[np.isfinite(one)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=_RTOL * size, equal_nan=True)
