"""MNIST 4 against 9, with the network of Harutyunyan et al. (2021).

mnist.yaml names the dataset and the module here, for `lightning-cmi study`.
"""

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from examples.datasets import load


class FoursAndNines(TensorDataset):
    """The fours (label 0) and nines (label 1) of MNIST's training split, with pixels in [0, 1]."""

    def __init__(self, folder: str | None = None) -> None:
        images, labels = load("mnist", folder)
        is_kept = (labels == 4) | (labels == 9)
        super().__init__(images[is_kept] / 255, (labels[is_kept] == 9).long())


class SmallCNN(pl.LightningModule):
    """Four convolutions with batch normalization and two linear layers, trained with Adam."""

    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.lr = lr
        layers: list[nn.Module] = []
        for convolution in (
            nn.Conv2d(1, 32, 4, stride=2, padding=1),
            nn.Conv2d(32, 32, 4, stride=2, padding=1),
            nn.Conv2d(32, 64, 3, stride=2),
            nn.Conv2d(64, 256, 3),
        ):
            layers += [convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU()]
        self.net = nn.Sequential(
            *layers, nn.Flatten(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 2)
        )
        self.net.to(memory_format=torch.channels_last)  # faster on a CPU

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Logits (batch, 2), from images (batch, 1, 28, 28)."""
        return self.net(images)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        """The mean cross-entropy of a batch of images and labels."""
        images, labels = batch
        return nn.functional.cross_entropy(self(images), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Plain Adam. A study's bounds need no noise."""
        return torch.optim.Adam(self.parameters(), lr=self.lr, fused=True)
