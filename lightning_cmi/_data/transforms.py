"""Held-out examples with the training set's transforms."""

import copy
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset, Subset

from lightning_cmi._data.whole_batches import batch_fetcher, fetch

_ATTRIBUTES = ("transform", "transforms", "target_transform")


class WithTrainingTransforms(Dataset):
    """The examples of ``dataset``, fetched from a shallow copy that has the transforms which ``train`` has just then.

    Neither dataset is changed. Both must pass ``can_share_transforms``.
    """

    def __init__(self, dataset: Any, train: Any) -> None:
        self.dataset, self._lender, self._copy = dataset, _holder(train), copy.copy(dataset)
        self._borrower = self._copy
        while _wraps_holder(self._borrower):
            self._borrower.dataset = copy.copy(self._borrower.dataset)
            self._borrower = self._borrower.dataset
        if batch_fetcher(dataset) is None:
            vars(self)["__getitems__"] = None  # torch's sign for a dataset that fetches one by one

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self._current()[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return fetch(self._current(), indices)

    def _current(self) -> Any:
        for name in _names(self._lender):
            setattr(self._borrower, name, getattr(self._lender, name))
        return self._copy


def with_transforms(dataset: Dataset, like: Dataset) -> Dataset:
    """The examples of ``dataset``, with the transforms of ``like``. Neither is changed.

    ``with_transforms(held_out, like=train)`` gives twins, and ``with_transforms(train, like=held_out)`` an
    ``eval_dataset``. Both must be of one class, also inside any ``Subset``, which keeps its transforms in the
    attributes ``transform``, ``transforms`` or ``target_transform``, as torchvision's datasets do.
    """
    if not can_share_transforms(dataset, like):
        found = " and ".join(type(_holder(one)).__name__ for one in (dataset, like))
        raise TypeError(
            f"The datasets are {found}, but must be of one class with a `transform` attribute. "
            "Build the dataset a second time, with the other's transforms."
        )
    return WithTrainingTransforms(dataset, like)


def can_share_transforms(dataset: Any, train: Any) -> bool:
    """Whether both are of one class that keeps its transforms in an attribute, also inside any ``Subset``."""
    return type(_holder(dataset)) is type(_holder(train)) and bool(_names(_holder(train)))


def _holder(dataset: Any) -> Any:
    while _wraps_holder(dataset):
        dataset = dataset.dataset
    return dataset


def _wraps_holder(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and not _names(dataset)


def _names(dataset: Any) -> list[str]:

    return [name for name in _ATTRIBUTES if name in getattr(dataset, "__dict__", ())]
