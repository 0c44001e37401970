"""Examples that are needed at every step, kept for as long as fetching them again would give the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lightning_cmi._data.examples import digest
from lightning_cmi._data.sample import Sample

_RECHECKED = 2  # examples of each sample, at every step


class KeptCandidates:
    """For some pairs, their example in each of the samples. ``by_pair`` is None if fetching them is random."""

    def __init__(self, samples: Sequence[Sample], pairs: list[int]) -> None:
        self._samples, self._pairs, self._checked = samples, pairs, 0
        self.by_pair = self._fetch(pairs)
        #: What has been collated of them, by the pairs' numbers.
        self.collated: dict[tuple[int, ...], Any] = {}
        self._collated_at = self._versions()

    def recheck(self) -> None:
        """Fetch a few again, in turn: a transform may have been switched on or changed."""
        if self.by_pair:
            pairs = [self._pairs[(self._checked + k) % len(self._pairs)] for k in range(_RECHECKED)]
            self._checked, again = self._checked + _RECHECKED, self._fetch(pairs)
            if again is None or not all(_are_same(again[pair], self.by_pair[pair]) for pair in pairs):
                self.by_pair, self.collated = None, {}
            elif (versions := self._versions()) != self._collated_at:
                self.collated, self._collated_at = {}, versions

    def _versions(self) -> list[int]:
        """Examples are often views, which follow an edit of the dataset's tensors. What is collated does not."""
        first = self.by_pair and self.by_pair[self._pairs[0]]
        return [leaf._version for leaf in pytree.tree_leaves(first) if isinstance(leaf, Tensor)]

    def _fetch(self, pairs: list[int]) -> dict[int, tuple[Any, ...]] | None:
        found = [x.source.draw_if_fixed([x.indices[pair] for pair in pairs]) for x in self._samples]
        return None if None in found else dict(zip(pairs, zip(*found, strict=True), strict=True))


def _are_same(one: Any, other: Any) -> bool:
    """Without reading from an accelerator: tensors there count as the same only if they are the same memory."""
    leaves = [pytree.tree_leaves(examples) for examples in (one, other)]
    places = [
        [(x.data_ptr(), x.shape) for x in side if type(x) is Tensor and x.layout == torch.strided] for side in leaves
    ]
    if places[0] == places[1] and len(places[0]) == len(leaves[0]):
        return True
    return all(x.is_cpu for x in leaves[0] if isinstance(x, Tensor)) and digest(one) == digest(other)


class KeptBatch(list[Any]):
    """A batch's examples. The first ones come again at every step, and ``collated`` keeps them under ``key``."""

    def __init__(self, examples: Sequence[Any], collated: dict[Any, Any], key: Any) -> None:
        super().__init__(examples)
        self._count, self._collated, self._key = len(examples), collated, key

    def __add__(self, others: list[Any]) -> "KeptBatch":
        joined = KeptBatch(self, self._collated, self._key)
        joined.extend(others)
        return joined

    def stacked(self, collate: Callable[[list[Any]], Any]) -> Any:
        """The batch, if ``collate`` does nothing but stack examples."""
        if self._key not in self._collated:
            self._collated[self._key] = collate(self[: self._count])
        parts = [self._collated[self._key], *([collate(self[self._count :])] if len(self) > self._count else [])]
        if all(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(parts[0])):
            return pytree.tree_map(lambda *leaves: torch.cat(leaves), *parts)
        return collate(list(self))
