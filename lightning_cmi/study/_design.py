"""What a study trains, and every random draw that it makes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np


class RunKey(NamedTuple):
    """Names one run: training-set size, supersample (0 to k1 - 1) and repeat (0 to k2 - 1)."""

    n: int
    supersample: int
    repeat: int

    def __str__(self) -> str:
        return f"n{self.n}-supersample{self.supersample}-run{self.repeat}"


@dataclass(frozen=True)
class Draws:
    """Every random draw of a study. A run's depend on its key alone, so raising n, k1 or k2 changes no run."""

    seed: int

    def examples(self, key: RunKey, available: int) -> np.ndarray:
        """The supersample: 2n distinct indices into the dataset, shaped (n, 2)."""
        return (
            self._stream(0, key.n, key.supersample)
            .permutation(available)[: 2 * key.n]
            .reshape(key.n, 2)
            .copy()
        )

    def mask(self, key: RunKey) -> np.ndarray:
        """For each pair, the column that the run trains on."""
        return self._stream(1, *key).randint(2, size=key.n, dtype=np.uint8)

    def training_seed(self, key: RunKey) -> int:
        """The seed of the run's starting weights, batch order and noise, independent of its mask."""
        return int(self._stream(2, *key).randint(2**31, dtype=np.int64))

    def _stream(self, *path: int) -> np.random.RandomState:
        # NumPy freezes the output of RandomState, unlike that of Generator, so a study resumes under any version.
        return np.random.RandomState(
            np.random.MT19937(np.random.SeedSequence(self.seed, spawn_key=path))
        )


@dataclass(frozen=True)
class Design(Draws):
    """All that a worker needs for any run."""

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
