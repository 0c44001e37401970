"""Who is followed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.examples import Source


@dataclass(frozen=True)
class Sample:
    """Some examples of a source, such as the members or the twins. A pair's number is its place in ``indices``."""

    source: Source
    indices: list[int]

    @classmethod
    def choose(cls, source: Source, count: int, seed: int, role: str) -> "Sample":
        """Up to ``count`` examples, drawn uniformly without replacement from a private stream."""
        # NumPy keeps this older generator's stream fixed, so a checkpoint finds the same pairs under any version.
        generator = np.random.RandomState(divmod(derive_seed(role, seed), 2**32))
        places = generator.choice(
            len(source.indices), min(count, len(source.indices)), replace=False
        )
        return cls(source, [int(source.indices[place]) for place in places])

    def draw(self, places: Sequence[int], seed: int) -> list[Any]:
        """Fetch some of the examples, with augmentation drawn from ``seed``."""
        return self.source.draw([self.indices[place] for place in places], seed)

    @cached_property
    def place_of(self) -> dict[int, int]:
        """From an example's index in the source to its place."""
        return {index: place for place, index in enumerate(self.indices)}

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the source's size, of these examples, and of an even spread of the others."""
        everything = self.source.indices
        spread = everything[:: max(1, len(everything) // 128)]
        digests = b"".join(key for key, _ in self.source.digests([*self.indices, *spread]))
        return f"{len(everything)}:{hashlib.sha256(digests).hexdigest()[:24]}"
