"""A fast way to the candidates of hidden batches, for datasets that are nothing but tensors.

With hidden batches every member and twin is needed at every step, as the dataset holds it just
then. No copy is kept from one step to the next, since an edit of a dataset leaves no reliable
trace. The rows of a ``TensorDataset`` are read with one indexing operation per tensor. Any other
dataset is fetched from again, example by example.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_cmi._base.tensors import upload
from lightning_cmi._data.origins import as_array, origins
from lightning_cmi._data.sample import Sample


class KeptCandidates:
    """The examples of some pairs in each of the samples, as views of the datasets' tensors.

    Attributes:
        by_pair: For each pair, its example in each sample. Views follow every edit in place.
            None if a dataset is not made of dense tensors.
    """

    def __init__(self, samples: Sequence[Sample], pairs: list[int]) -> None:
        self._samples, self._pairs = samples, pairs
        self.by_pair: dict[int, tuple[Any, ...]] | None = None
        #: For each sample, its dataset's tensors, and the row in them of each of its examples.
        self._tables: list[tuple[Sequence[Tensor], np.ndarray]] = []
        self._viewed: list[Any] = []  # the memory and the rows that ``by_pair`` was made from

    def refresh(self) -> None:
        """Make the views again if a tensor has been replaced, or the indices of a ``Subset``."""
        tables = [_table(sample) for sample in self._samples]
        self._tables = [table for table in tables if table is not None]
        if len(self._tables) < len(tables):
            self.by_pair, self._viewed = None, []
            return
        viewed = [(list(map(_memory, tensors)), rows.tobytes()) for tensors, rows in self._tables]
        if viewed != self._viewed:
            self.by_pair = {pair: self._views(pair) for pair in self._pairs}
            self._viewed = viewed

    def collated(self, pairs: Sequence[int]) -> list[list[Tensor]]:
        """For each sample, the batch of these pairs' examples, read from the tensors now."""
        batches = []
        for tensors, rows in self._tables:
            chosen = rows[list(pairs)].tolist()
            batches.append([x[upload(chosen, x.device, torch.long)] for x in tensors])
        return batches

    def _views(self, pair: int) -> tuple[Any, ...]:
        return tuple(tuple(x[int(rows[pair])] for x in tensors) for tensors, rows in self._tables)


def _table(sample: Sample) -> tuple[Sequence[Tensor], np.ndarray] | None:
    if not sample.source.is_plain:
        return None
    ((dataset, rows),) = origins(sample.source.dataset, as_array(sample.indices))
    is_dense = all(type(x) is Tensor and x.layout == torch.strided for x in dataset.tensors)
    return (dataset.tensors, rows) if is_dense else None


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    """The views keep their memory alive, so no other tensor can get the same address."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class KeptBatch(list[Any]):
    """A batch's examples, of which the first are the kept candidates of ``pairs``.

    ``collated`` is ``KeptCandidates.collated``.
    """

    def __init__(
        self,
        examples: Sequence[Any],
        collated: Callable[[Sequence[int]], list[list[Tensor]]],
        pairs: Sequence[int],
    ) -> None:
        super().__init__(examples)
        self._count, self._collated, self._pairs = len(examples), collated, pairs

    def __add__(self, others: list[Any]) -> "KeptBatch":
        joined = KeptBatch(self[: self._count], self._collated, self._pairs)
        joined.extend([*self[self._count :], *others])
        return joined

    def stacked(self, collate: Callable[[list[Any]], Any]) -> Any:
        """The batch, if ``collate`` does nothing but stack examples."""
        parts = self._collated(self._pairs)
        if others := self[self._count :]:
            parts.append(collate(others))
        return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]
