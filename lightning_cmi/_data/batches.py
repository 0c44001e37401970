"""Examples that are evaluated again and again, fetched and collated once."""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from lightning_cmi._data.collator import Collator
from lightning_cmi._data.contents import digest
from lightning_cmi._data.sample import Sample


class FixedBatches:
    """A sample's examples in their order, in batches of at most ``size``, kept on the host.

    Any augmentation is drawn once, from ``seed``. One draw serves every step, since training does not depend on it.
    """

    def __init__(
        self, sample: Sample, collate_fn: Callable[[Any], Any], size: int, seed: int
    ) -> None:
        self._collator, self._seed = Collator(collate_fn, sample.source.dataset), seed
        examples = sample.draw(range(len(sample.indices)), seed)
        self.num_examples = len(examples)
        #: Whether collating twice can give two results.
        self.is_random = not self._collator.is_default and self._varies(examples[:size])
        #: Whether the ``collate_fn`` may mix or reorder examples, so that each has a batch of its own.
        self.are_single = self.is_random or (
            not self._collator.is_default and self._reorders(examples)
        )
        count = len(examples) if self.are_single else math.ceil(len(examples) / size)
        parts = [
            examples[a:b] for a, b in pairwise(len(examples) * k // count for k in range(count + 1))
        ]
        self._batches = [(self._collate(part, k), len(part)) for k, part in enumerate(parts)]
        self._first = parts[0]

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """Each batch with its size. It is a copy, since hooks may edit it in place."""
        return ((copy.deepcopy(batch), size) for batch, size in self._batches)

    def in_other_company(self) -> tuple[Any, Any, int]:
        """The first batch, the same with its later half replaced by its first example, and their size."""
        size = len(self._first)
        other = [*self._first[: (size + 1) // 2], *self._first[:1] * (size // 2)]
        return self._collate(self._first), self._collate(other), size

    def _collate(self, examples: list[Any], draw: int = 0) -> Any:
        return self._collator.seeded(examples, self._seed + draw)

    def _varies(self, examples: list[Any]) -> bool:
        return len({digest(self._collate(examples, draw)) for draw in range(4)}) > 1

    def _reorders(self, examples: list[Any]) -> bool:
        """One that sorts gives the same batch for two different examples in either order."""
        return any(
            digest(a) != digest(b)
            and digest(self._collate([a, b])) == digest(self._collate([b, a]))
            for a, b in pairwise(examples)
        )
