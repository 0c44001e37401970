"""What a study trains, and every random draw that it makes.

`Study` makes one `Design`, and sends it to a worker with the `RunKey` of each run. `_store` repeats
the `Draws` to check that a file holds the run that it is named after.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np

# Each kind of draw has a random stream of its own. Stored studies depend on these numbers.
_EXAMPLES_STREAM = 0
_MASK_STREAM = 1
_TRAINING_STREAM = 2


class RunKey(NamedTuple):
    """Names one run: its size n, supersample (0 to k1 - 1) and repeat (0 to k2 - 1)."""

    n: int
    supersample: int
    repeat: int

    def __str__(self) -> str:
        return f"n{self.n}-supersample{self.supersample}-run{self.repeat}"


@dataclass(frozen=True)
class Draws:
    """Every random draw of a study.

    A run's draws depend only on the seed and its key, so adding sizes or raising k1 or k2 changes
    no run.
    """

    seed: int

    def examples(self, key: RunKey, available: int) -> np.ndarray:
        """Return the supersample: (n, 2) distinct indices into a dataset of size `available`."""
        order = self._stream(_EXAMPLES_STREAM, key.n, key.supersample).permutation(available)
        # A view would keep the whole permutation in memory.
        return order[: 2 * key.n].reshape(key.n, 2).copy()

    def mask(self, key: RunKey) -> np.ndarray:
        """Return the column of each pair that the run trains on: (n,), each 0 or 1."""
        return self._stream(_MASK_STREAM, *key).randint(2, size=key.n, dtype=np.uint8)

    def training_seed(self, key: RunKey) -> int:
        """Return the seed of the first weights, batch order and noise, independent of the mask."""
        return int(self._stream(_TRAINING_STREAM, *key).randint(2**31, dtype=np.int64))

    def _stream(self, *path: int) -> np.random.RandomState:
        """A random stream that is independent of those with any other path."""
        seeds = np.random.SeedSequence(self.seed, spawn_key=path)
        # NumPy freezes the output of RandomState, unlike that of Generator. So a study can be
        # resumed under any version of NumPy.
        return np.random.RandomState(np.random.MT19937(seeds))


@dataclass(frozen=True)
class Design(Draws):
    """All that a worker needs for any run: the draws, and the checked arguments of `Study`."""

    module: Callable[[], Any]
    trainer: Mapping[str, Any] | Callable[[], Any]
    dataset: Any
    eval_dataset: Any
    loader: Mapping[str, Any]
    predict: Callable[[Any, Any], Any] | None
    loss: Callable[[Any, Any], Any] | None
    every_n_epochs: int | None
    #: Lets a worker recognise a design whose data it has built already.
    token: str = field(default_factory=lambda: uuid4().hex)
