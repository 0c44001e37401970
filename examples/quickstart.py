"""Train a small network on scikit-learn's digits, and watch its generalization bounds.

Two lines differ from an ordinary Lightning script: the optimizer is `LangevinDynamics`, and the
Trainer has the callback `CMIBound`. Nothing is downloaded.
"""

import argparse
import shlex
import sys
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics

NUM_TRAIN = 1300  # of 1,797 images


class Classifier(pl.LightningModule):
    """An ordinary module, from images (batch, 64) to logits (batch, 10)."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean cross-entropy of a batch of images and labels."""
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        """Log the test error, the training error at the same weights, and the gap between them.

        The bounds are about that gap.
        """
        if self.trainer.sanity_checking:  # there is no training loader yet
            return
        train_error = self.error(*self.trainer.train_dataloader.dataset.tensors)
        test_error = self.error(*batch)
        self.log_dict({"error/train": train_error, "error/test": test_error})
        self.log("gap", test_error - train_error)

    def error(self, images: Tensor, labels: Tensor) -> Tensor:
        """The share of the images that the network gets wrong."""
        predictions = self.network(images.to(self.device)).argmax(1)
        return (predictions != labels.to(self.device)).float().mean()

    def configure_optimizers(self) -> LangevinDynamics:
        """Gradient descent with noise. A lower ``beta`` gives more noise, and a lower bound."""
        return LangevinDynamics(self.parameters(), lr=0.5, beta=1e4)


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,300 training images and 497 held-out ones, split at random."""
    data = load_digits()
    images = torch.tensor(data.data / 16, dtype=torch.float32)  # (1797, 64), in [0, 1]
    labels = torch.tensor(data.target)  # (1797,)
    train_indices, held_out_indices = torch.randperm(len(labels)).split(NUM_TRAIN)
    train = TensorDataset(images[train_indices], labels[train_indices])
    held_out = TensorDataset(images[held_out_indices], labels[held_out_indices])
    return train, held_out


def main() -> None:
    """Train in full batch, and print the measured gap and how to see the curves."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="full-batch steps (default: 300)")
    steps = parser.parse_args().steps
    # Lightning's advice on workers and logging intervals does not apply to one batch an epoch.
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")

    pl.seed_everything(0)
    train, held_out = digits()
    trainer = pl.Trainer(
        callbacks=[CMIBound()],
        max_epochs=steps,
        devices=1,
        enable_checkpointing=False,
        enable_progress_bar=False,  # each step is an epoch, so there would be two bars a step
    )
    # The callback takes its twins from the validation loader.
    trainer.fit(Classifier(), DataLoader(train, len(train)), DataLoader(held_out, len(held_out)))

    values = trainer.callback_metrics
    print(f"Measured: test error {values['error/test']:.1%}, gap {values['gap']:.3f}")
    log_folder = Path("lightning_logs").resolve()
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(log_folder)]
    print(f"To see the curves, run this and open the Custom Scalars tab:\n  {shlex.join(command)}")


if __name__ == "__main__":
    main()
