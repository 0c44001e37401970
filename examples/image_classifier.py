"""Add the callback to an ordinary image classifier: a CNN, minibatches and random augmentation.

The images are scikit-learn's digits, so nothing is downloaded. Expect looser bounds than in full
batch: in a small minibatch, each example moves the weights more.
"""

import argparse
import warnings

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_cmi import CMIBound, LangevinDynamics

NUM_IMAGES = 1797
NUM_TRAIN = 1300


class Digits(Dataset):
    """Some of the digits, as images of 8 by 8 pixels with their labels.

    Args:
        indices: Which of the 1,797 digits.
        augment: Whether each fetch moves the image sideways by up to a pixel, and scales its ink.
    """

    def __init__(self, indices: Tensor, *, augment: bool = False) -> None:
        data = load_digits()
        images = torch.tensor(data.images / 16, dtype=torch.float32)
        self.images = images[indices, None]  # (examples, 1, 8, 8), in [0, 1]
        self.labels = torch.tensor(data.target)[indices]  # (examples,)
        self.augment = augment

    def __len__(self) -> int:
        """The number of images."""
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """An image of shape (1, 8, 8), and its label."""
        image = self.images[index]
        if self.augment:
            shift = int(torch.randint(-1, 2, ()))
            brightness = torch.empty(()).uniform_(0.8, 1.2)
            image = F.pad(image, (shift, -shift)) * brightness
        return image, self.labels[index]


class Classifier(pl.LightningModule):
    """An ordinary CNN, from images (batch, 1, 8, 8) to logits (batch, 10).

    Args:
        beta: The inverse temperature of the optimizer. Lower is noisier.
    """

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Conv2d(1, 32, 5),
            # Not BatchNorm, whose running statistics would reach the model without noise.
            nn.GroupNorm(4, 32),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(128, 10),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean cross-entropy of a batch of images and labels."""
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        """Log the test error, the training error at the same weights, and the gap between them.

        The bounds are about that gap.
        """
        train = self.trainer.train_dataloader.dataset
        train_error = self.error(train.images, train.labels)  # without augmentation
        test_error = self.error(*batch)
        self.log_dict({"error/train": train_error, "error/test": test_error})
        self.log("gap", test_error - train_error, prog_bar=True)

    def error(self, images: Tensor, labels: Tensor) -> Tensor:
        """The share of the images that the network gets wrong."""
        predictions = self.network(images.to(self.device)).argmax(1)
        return (predictions != labels.to(self.device)).float().mean()

    def configure_optimizers(self) -> LangevinDynamics:
        """Gradient descent with noise: the only change that the module needs."""
        return LangevinDynamics(self.parameters(), lr=0.05, beta=self.hparams.beta)


def main() -> None:
    """Train in minibatches, and print the measured gap."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--epochs", type=int, default=20, help="passes over the training set (default: 20)"
    )
    parser.add_argument(
        "--beta",
        type=float,
        default=3e3,
        help="inverse temperature; lower is noisier (default: 3e3)",
    )
    options = parser.parse_args()
    # Lightning's advice on workers and logging intervals does not apply to data this small.
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")

    pl.seed_everything(0)
    train, held_out = torch.randperm(NUM_IMAGES).split(NUM_TRAIN)
    train_loader = DataLoader(Digits(train, augment=True), batch_size=130, shuffle=True)
    val_loader = DataLoader(Digits(held_out), batch_size=len(held_out))
    # A twin takes a training example's place, so it needs the training augmentation. The validation
    # set lacks that, so the twins are given separately.
    bound = CMIBound(twins=Digits(held_out, augment=True))
    trainer = pl.Trainer(
        callbacks=[bound],
        max_epochs=options.epochs,
        devices=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
    )
    trainer.fit(Classifier(options.beta), train_loader, val_loader)

    values = trainer.callback_metrics
    print(f"Measured: test error {values['error/test']:.1%}, gap {values['gap']:.3f}")
    print("To see the curves: tensorboard --logdir lightning_logs")


if __name__ == "__main__":
    main()
