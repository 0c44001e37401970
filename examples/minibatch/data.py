"""MNIST, dealt at random into a training set and a test set."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from examples.datasets import load
from examples.minibatch.features import FEATURES


@dataclass
class Digits:
    """Images, their features and their labels."""

    images: Tensor
    features: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: Tensor) -> "Digits":
        return Digits(self.images[chosen], self.features[chosen], self.labels[chosen])

    def examples(self) -> list[tuple[Tensor, int]]:
        """A dataset."""
        return list(zip(self.features, self.labels.tolist(), strict=True))


def read_digits(folder: str | None, features: str) -> Digits:
    """66,000 of MNIST's 70,000 images. The other 4,000 served to design the features, so no run may use them."""
    images, labels = map(
        torch.cat, zip(load("mnist", folder), load("mnist", folder, train=False), strict=True)
    )
    kept = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[
        len(labels) * 4 // 70 :
    ]
    images, labels = images[kept], labels[kept]
    return Digits(
        images, torch.cat([FEATURES[features](chunk) for chunk in images.split(100)]), labels
    )


def deal(digits: Digits, num_examples: int, seed: int) -> tuple[Digits, Digits]:
    """A training set of ``num_examples`` digits, and a test set of 6,000 others.

    MNIST's own two files have different writers, but members and twins must come from one distribution. After a fresh
    deal either could as well have been the other, even if the settings were chosen on other deals of the same images.
    """
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(digits)))
    test, train = order.tensor_split([len(digits) * 6 // 66])
    if num_examples > len(train):
        raise ValueError(
            f"`num_examples` is {num_examples}, but only {len(train)} images are for training. Lower it."
        )
    return digits[train[:num_examples]], digits[test]
