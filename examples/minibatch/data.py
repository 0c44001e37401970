"""MNIST with fixed features, dealt at random into a training set and a test set for each run."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from examples.datasets import load
from examples.minibatch.features import FEATURES

# How MNIST's images are shared out. A smaller set of images is shared in the same proportions.
NUM_IMAGES = 70_000
NUM_FOR_DESIGN = 4_000  # these served to design the features, so no run may use them
NUM_KEPT = NUM_IMAGES - NUM_FOR_DESIGN
NUM_TEST = 6_000


@dataclass
class Digits:
    """Images of digits, with their features and their labels.

    Attributes:
        images: Bytes of shape (examples, 1, 28, 28).
        features: What the model sees, of shape (examples, features).
        labels: Of shape (examples,).
    """

    images: Tensor
    features: Tensor
    labels: Tensor

    def __len__(self) -> int:
        """The number of images."""
        return len(self.labels)

    def __getitem__(self, chosen: Tensor) -> "Digits":
        """The digits at these indices."""
        return Digits(self.images[chosen], self.features[chosen], self.labels[chosen])

    def examples(self) -> list[tuple[Tensor, int]]:
        """A dataset for a loader: each example's features and its label."""
        return list(zip(self.features, self.labels.tolist(), strict=True))


def read_digits(folder: str | None, features: str) -> Digits:
    """The 66,000 images of MNIST that runs may use, with the features of this name."""
    train_images, train_labels = load("mnist", folder)
    test_images, test_labels = load("mnist", folder, train=False)
    images = torch.cat([train_images, test_images])
    labels = torch.cat([train_labels, test_labels])

    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    kept = order[len(labels) * NUM_FOR_DESIGN // NUM_IMAGES :]
    images = images[kept]
    feature_chunks = [FEATURES[features](chunk) for chunk in images.split(100)]
    return Digits(images, torch.cat(feature_chunks), labels[kept])


def deal(digits: Digits, num_examples: int, seed: int) -> tuple[Digits, Digits]:
    """Draw a training set of ``num_examples`` digits, and a test set of 6,000 others.

    MNIST's own two files have different writers, but members and twins must come from one
    distribution. After a fresh deal either could as well have been the other, even if the settings
    were chosen on other deals of the same images.
    """
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(digits)))
    test, train = order.tensor_split([len(digits) * NUM_TEST // NUM_KEPT])
    if num_examples > len(train):
        raise ValueError(
            f"`num_examples` is {num_examples}, but only {len(train)} images are for training. "
            "Lower it."
        )
    return digits[train[:num_examples]], digits[test]
