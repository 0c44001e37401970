"""Train a small network on scikit-learn's digits, and watch its generalization bounds. Nothing is downloaded."""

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


class Classifier(pl.LightningModule):
    """An ordinary module. Only its optimizer is ours."""

    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        if self.trainer.sanity_checking:  # there is no training loader yet
            return
        # Measure the training error at the same weights, to log the gap that the bounds are about.
        train_error, test_error = (
            self.error(*self.trainer.train_dataloader.dataset.tensors),
            self.error(*batch),
        )
        self.log_dict({"error/train": train_error, "error/test": test_error})
        self.log("gap", test_error - train_error)

    def error(self, images: Tensor, labels: Tensor) -> Tensor:
        return (
            (self.network(images.to(self.device)).argmax(1) != labels.to(self.device))
            .float()
            .mean()
        )

    def configure_optimizers(self) -> LangevinDynamics:
        return LangevinDynamics(self.parameters(), lr=0.5, beta=1e4)


def digits() -> tuple[TensorDataset, TensorDataset]:
    """1,300 training images and 497 held-out ones, split at random."""
    data = load_digits()
    images, labels = torch.tensor(data.data / 16, dtype=torch.float32), torch.tensor(data.target)
    train, held_out = torch.randperm(len(labels)).split(1300)
    return TensorDataset(images[train], labels[train]), TensorDataset(
        images[held_out], labels[held_out]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="full-batch steps (default: 300)")
    steps = parser.parse_args().steps
    # Lightning's advice on workers and logging intervals does not apply to one small batch per epoch.
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")

    pl.seed_everything(0)
    train, held_out = digits()
    # Each step is an epoch, so there would be two progress bars a step.
    trainer = pl.Trainer(
        callbacks=[CMIBound()],
        max_epochs=steps,
        devices=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), DataLoader(train, len(train)), DataLoader(held_out, len(held_out)))

    values = trainer.callback_metrics
    print(f"Measured: test error {values['error/test']:.1%}, gap {values['gap']:.3f}")
    command = [
        sys.executable,
        "-m",
        "tensorboard.main",
        "--logdir",
        str(Path("lightning_logs").resolve()),
    ]
    print(f"To see the curves, run this and open the Custom Scalars tab:\n  {shlex.join(command)}")


if __name__ == "__main__":
    main()
