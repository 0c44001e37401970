"""A fast way to fetch every member and twin at every step, for datasets of plain tensors.

With hidden batches, all these candidates are needed at every step, as the dataset holds them just
then. No copy is kept from one step to the next, since an edit of a dataset leaves no reliable
trace. Instead, the rows of a ``TensorDataset`` are read with one indexing operation per tensor.
Any other dataset is fetched from again, example by example.

The comparison in ``_measure`` owns a ``KeptCandidates``. The layer-wise engine wraps its examples
in a ``KeptBatch``, which ``Collator`` recognises.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_cmi._base.tensors import upload
from lightning_cmi._data.origins import as_array, origins
from lightning_cmi._data.sample import Sample


class _Table(NamedTuple):
    """Where the examples of one sample are stored.

    Attributes:
        tensors: Those of the ``TensorDataset``, each (examples, ...).
        rows: (pairs,). For each pair, the row of its example in the tensors.
    """

    tensors: Sequence[Tensor]
    rows: np.ndarray

    def view(self, pair: int) -> tuple[Tensor, ...]:
        """Return a pair's example, as views of the tensors."""
        return tuple(tensor[int(self.rows[pair])] for tensor in self.tensors)

    def batch(self, pairs: Sequence[int]) -> list[Tensor]:
        """Return the batch of these pairs' examples. Each tensor is (len(pairs), ...)."""
        rows = self.rows[list(pairs)]
        return [x.index_select(0, upload(rows, x.device, torch.long)) for x in self.tensors]

    def layout(self) -> tuple[Any, ...]:
        """Return a value that stays equal for as long as earlier views show the right examples.

        The views keep their memory alive, so no other tensor can get the same address.
        """
        memory = [
            (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            for tensor in self.tensors
        ]
        return memory, self.rows.tobytes()


class KeptCandidates:
    """The examples of some pairs, as views of the datasets' tensors.

    Args:
        samples: The members, and the twins if there are any.
        pairs: The numbers of the pairs whose examples are wanted.

    Attributes:
        by_pair: For each pair, its example in each sample. Views follow every edit in place. It is
            None before ``refresh``, and if a dataset is not made of dense tensors.
    """

    def __init__(self, samples: Sequence[Sample], pairs: list[int]) -> None:
        self.by_pair: dict[int, tuple[Any, ...]] | None = None
        self._samples = samples
        self._pairs = pairs
        self._tables: list[_Table] = []  # one for each sample
        self._layouts: list[Any] = []  # of the tables that ``by_pair`` was made from

    def refresh(self) -> None:
        """Make the views again if a tensor has been replaced, or the indices of a ``Subset``."""
        tables = [_table(sample) for sample in self._samples]
        self._tables = [table for table in tables if table is not None]
        if len(self._tables) < len(tables):
            self.by_pair = None
            self._layouts = []
            return
        layouts = [table.layout() for table in self._tables]
        if layouts != self._layouts:
            self.by_pair = {
                pair: tuple(table.view(pair) for table in self._tables) for pair in self._pairs
            }
            self._layouts = layouts

    def collated(self, pairs: Sequence[int]) -> list[list[Tensor]]:
        """Return, for each sample, the batch of these pairs' examples as the tensors are now."""
        return [table.batch(pairs) for table in self._tables]


def _table(sample: Sample) -> _Table | None:
    """Find where a sample is stored. None if its dataset is not made of dense tensors."""
    if not sample.source.is_plain:
        return None
    (origin,) = origins(sample.source.dataset, as_array(sample.indices))
    tensors = origin.dataset.tensors
    is_dense = all(type(tensor) is Tensor and tensor.layout == torch.strided for tensor in tensors)
    return _Table(tensors, origin.indices) if is_dense else None


class KeptBatch(list[Any]):
    """A list of examples that starts with kept candidates, and so can be collated quickly.

    Args:
        examples: The candidates of ``pairs``, sample by sample. Other examples may be added later.
        collated: ``KeptCandidates.collated``.
        pairs: The numbers of the pairs.
    """

    def __init__(
        self,
        examples: Sequence[Any],
        collated: Callable[[Sequence[int]], list[list[Tensor]]],
        pairs: Sequence[int],
    ) -> None:
        super().__init__(examples)
        self._num_kept = len(examples)
        self._collated = collated
        self._pairs = pairs

    def __add__(self, others: list[Any]) -> "KeptBatch":
        """Append other examples in a new list, which still knows its kept candidates."""
        joined = KeptBatch(self[: self._num_kept], self._collated, self._pairs)
        joined.extend(self[self._num_kept :])
        joined.extend(others)
        return joined

    def stacked(self, collate: Callable[[list[Any]], Any]) -> Any:
        """Return the batch that ``collate`` would make. It must do nothing but stack examples."""
        parts = self._collated(self._pairs)
        if others := self[self._num_kept :]:
            parts.append(collate(others))
        return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]
