"""An ordinary module and data module. LightningCLI supplies the optimizer."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

NUM_TRAIN = 1300  # of 1,797 images


class Classifier(pl.LightningModule):
    """A network with one hidden layer, from images (batch, 64) to logits (batch, 10).

    Args:
        width: The number of hidden units.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean cross-entropy of a batch of images and labels."""
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        """Log the test error, the training error at the same weights, and the gap between them.

        The bounds are about that gap.
        """
        train_error = self.error(*self.trainer.datamodule.train.tensors)
        test_error = self.error(*batch)
        self.log("error/train", train_error)
        self.log_dict({"error/test": test_error, "gap": test_error - train_error}, prog_bar=True)

    def error(self, images: Tensor, labels: Tensor) -> Tensor:
        """The share of the images that the network gets wrong."""
        predictions = self.network(images.to(self.device)).argmax(1)
        return (predictions != labels.to(self.device)).float().mean()


class Digits(pl.LightningDataModule):
    """1,300 training images and 497 held-out ones.

    Args:
        batch_size: The default is the whole training set.
    """

    def __init__(self, batch_size: int = NUM_TRAIN) -> None:
        super().__init__()
        self.batch_size = batch_size
        data = load_digits()
        images = torch.tensor(data.data / 16, dtype=torch.float32)  # (1797, 64), in [0, 1]
        labels = torch.tensor(data.target)  # (1797,)
        # The split has a seed of its own, so that a resumed run gets the same one whatever
        # `seed_everything` is.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        train_indices, held_out_indices = order.split(NUM_TRAIN)
        self.train = TensorDataset(images[train_indices], labels[train_indices])
        self.held_out = TensorDataset(images[held_out_indices], labels[held_out_indices])

    def train_dataloader(self) -> DataLoader:
        """The training images, shuffled unless one batch holds them all."""
        return DataLoader(self.train, self.batch_size, shuffle=self.batch_size < len(self.train))

    def val_dataloader(self) -> DataLoader:
        """The held-out images in one batch. The callback takes its twins from these."""
        return DataLoader(self.held_out, len(self.held_out))
