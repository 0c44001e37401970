"""Who is followed."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_cmi._data.examples import Source
from lightning_cmi._errors import UnsupportedSetupError
from lightning_cmi._seeds import derive_seed


def choose(source: Source, count: int, seed: int, role: str) -> list[int]:
    """Indices drawn uniformly without replacement, from a private stream."""
    # NumPy keeps this older generator's stream fixed, so a checkpoint finds the same pairs under any version.
    generator = np.random.RandomState(divmod(derive_seed(role, seed), 2**32))
    places = generator.choice(len(source.indices), count, replace=False)
    return [int(source.indices[place]) for place in places]


def fingerprint(source: Source, followed: Sequence[int]) -> str:
    """A hash of the source's size, of the followed examples, and of an even spread of the others."""
    spread = source.indices[:: max(1, len(source.indices) // 128)]
    digests = b"".join(key for key, _ in source.digests([*followed, *spread]))
    return f"{len(source.indices)}:{hashlib.sha256(digests).hexdigest()[:24]}"


@dataclass
class Pairs:
    """Each pair's member, as an index into ``train``, and its twin, as an index into ``held_out``."""

    train: Source
    held_out: Source
    members: list[int]
    twins: list[int]

    @classmethod
    def draw(cls, train: Source, held_out: Source, count: int, seed: int) -> "Pairs":
        """As many pairs as the data allows, up to ``count``."""
        count = min(count, len(train.indices), len(held_out.indices))
        return cls(train, held_out, choose(train, count, seed, "members"), choose(held_out, count, seed, "twins"))

    @cached_property
    def pair_of(self) -> dict[int, int]:
        """From a member's index to its pair."""
        return {member: pair for pair, member in enumerate(self.members)}

    @cached_property
    def data(self) -> list[str]:
        """Fingerprints of the two sources."""
        return [fingerprint(self.train, self.members), fingerprint(self.held_out, self.twins)]

    def locate(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        """(pair, row) for each member in a batch."""
        if not isinstance(indices, list) or (indices and type(indices[0]) is not int):
            indices = [int(index) for index in indices]
        if self._in_use is not None and not self._in_use.issuperset(indices):
            raise UnsupportedSetupError(
                "The sampler has moved on to examples that it did not offer when the pairs were drawn. "
                "Train on one fixed set, and give the DataLoader a `Subset` that holds exactly that set."
            )
        pair_of = self.pair_of
        return [(pair_of[index], row) for row, index in enumerate(indices) if index in pair_of]

    @cached_property
    def _in_use(self) -> frozenset[int] | None:
        return None if len(self.train.indices) == len(self.train.dataset) else frozenset(self.train.indices)
