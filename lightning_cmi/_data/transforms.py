"""Gives the examples of one dataset the transforms of another, without changing either.

Twins must be augmented as training examples are, but a validation set usually is not.
``choose_twins`` uses this module to mend that, and users can do so through ``with_transforms``.
"""

import copy
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset, Subset

from lightning_cmi._data.whole_batches import batch_fetcher, fetch

#: The attributes in which torchvision's datasets, and many others, keep their transforms.
_TRANSFORM_ATTRIBUTES = ("transform", "transforms", "target_transform")


class WithTrainingTransforms(Dataset):
    """The examples of ``dataset``, with the transforms that ``train`` has at the time of a fetch.

    The transforms are set on a shallow copy, so neither dataset is changed. The two must pass
    ``can_share_transforms``.
    """

    def __init__(self, dataset: Any, train: Any) -> None:
        self.dataset = dataset
        self._train_holder = _transform_holder(train)
        # Each `Subset` is copied too, down to the dataset that holds the transforms.
        self._copy = copy.copy(dataset)
        holder = self._copy
        while _is_bare_subset(holder):
            holder.dataset = copy.copy(holder.dataset)
            holder = holder.dataset
        self._copied_holder = holder
        if batch_fetcher(dataset) is None:
            vars(self)["__getitems__"] = None  # torch's sign for a dataset that fetches one by one

    def __len__(self) -> int:
        """Return the length of ``dataset``."""
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        """Fetch one example."""
        return self._updated_copy()[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        """Fetch a batch, through the ``__getitems__`` of ``dataset``."""
        return fetch(self._updated_copy(), indices)

    def _updated_copy(self) -> Any:
        """Give the copy the current transforms, which training may have replaced, and return it."""
        for name in _transform_names(self._train_holder):
            setattr(self._copied_holder, name, getattr(self._train_holder, name))
        return self._copy


def with_transforms(dataset: Dataset, like: Dataset) -> Dataset:
    """Return the examples of one dataset with the transforms of another. Neither is changed.

    Training data is usually augmented and held-out data is not, but the callbacks sometimes need it
    the other way round:

    - :class:`CMIBound` compares training examples with held-out ones (their *twins*), which must be
      augmented alike. Pass it ``twins=with_transforms(held_out, like=train)``.
    - :class:`RiskCertificate` and :class:`LeaveOneOutBound` measure the loss of training examples
      without augmentation. Pass them ``eval_dataset=with_transforms(train, like=held_out)``.

    Both datasets must be of one class, and either may be inside a
    :class:`~torch.utils.data.Subset`.

    Args:
        dataset: The dataset that supplies the examples.
        like: The dataset that supplies the transforms. It must keep them in the attributes
            ``transform``, ``transforms`` or ``target_transform``, as torchvision's datasets do.

    Returns:
        A dataset with the length and the order of ``dataset``.

    Raises:
        TypeError: If the two are not of one class, inside any ``Subset``, with such an attribute.

    Example:
        >>> from torch.utils.data import Dataset
        >>> from lightning_cmi import with_transforms
        >>> class Numbers(Dataset):
        ...     def __init__(self, values, transform):
        ...         self.values = values
        ...         self.transform = transform
        ...
        ...     def __getitem__(self, index):
        ...         return self.transform(self.values[index])
        >>> train = Numbers([1, 2], transform=lambda value: -value)
        >>> held_out = Numbers([3, 4], transform=lambda value: value)
        >>> with_transforms(held_out, like=train)[0], held_out[0]
        (-3, 3)
    """
    if not can_share_transforms(dataset, like):
        classes = " and ".join(type(_transform_holder(one)).__name__ for one in (dataset, like))
        raise TypeError(
            f"The datasets are {classes}, but must be of one class with a `transform` attribute. "
            "Build the dataset a second time, with the other's transforms."
        )
    return WithTrainingTransforms(dataset, like)


def can_share_transforms(dataset: Any, train: Any) -> bool:
    """Whether both, inside any ``Subset``, are of one class with its transforms in attributes."""
    train_holder = _transform_holder(train)
    is_same_class = type(_transform_holder(dataset)) is type(train_holder)
    return is_same_class and bool(_transform_names(train_holder))


def _transform_holder(dataset: Any) -> Any:
    """Return the dataset inside any ``Subset`` that has no transforms of its own."""
    while _is_bare_subset(dataset):
        dataset = dataset.dataset
    return dataset


def _is_bare_subset(dataset: Any) -> bool:
    return isinstance(dataset, Subset) and not _transform_names(dataset)


def _transform_names(dataset: Any) -> list[str]:
    return [name for name in _TRANSFORM_ATTRIBUTES if name in getattr(dataset, "__dict__", ())]
