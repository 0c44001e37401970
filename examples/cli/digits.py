"""An ordinary module and data module. LightningCLI supplies the optimizer."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    """A network with one hidden layer.

    Args:
        width: The number of hidden units.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        # Measure the training error at the same weights, to log the gap that the bounds are about.
        train_error, test_error = (
            self.error(*self.trainer.datamodule.train.tensors),
            self.error(*batch),
        )
        self.log("error/train", train_error)
        self.log_dict({"error/test": test_error, "gap": test_error - train_error}, prog_bar=True)

    def error(self, images: Tensor, labels: Tensor) -> Tensor:
        return (
            (self.network(images.to(self.device)).argmax(1) != labels.to(self.device))
            .float()
            .mean()
        )


class Digits(pl.LightningDataModule):
    """1,300 training images and 497 held-out ones.

    Args:
        batch_size: The default is the whole training set.
    """

    def __init__(self, batch_size: int = 1300) -> None:
        super().__init__()
        self.batch_size = batch_size
        data = load_digits()
        images, labels = (
            torch.tensor(data.data / 16, dtype=torch.float32),
            torch.tensor(data.target),
        )
        # The split has a seed of its own, so that a resumed run gets the same one whatever `seed_everything` is.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        self.train, self.held_out = (
            TensorDataset(images[part], labels[part]) for part in order.split(1300)
        )

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=self.batch_size < len(self.train))

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out, len(self.held_out))
