"""Does exposure find wrong labels? It is compared with the training loss, on the digits.

A linear model trains on 800 of scikit-learn's digits, of which 10% have a planted wrong label. The
other digits are the twins, with as many wrong labels. For each noise, the script prints how well
each score ranks the wrong labels first (AUROC): in a single run, and averaged over the runs.

python -m tests.validation.wrong_labels
"""

import logging
import warnings

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import CMIBound, NoisyOptimizer

NUM_EXAMPLES = 800
WRONG_SHARE = 0.1
NOISES = (0.003, 0.01, 0.03)
NUM_RUNS = 10
UPDATES = 50


class Linear(pl.LightningModule):
    """A linear model of the 64 pixels."""

    def __init__(self, noise):
        super().__init__()
        self.noise = noise
        self.layer = torch.nn.Linear(64, 10)

    def training_step(self, batch):
        """The mean cross-entropy."""
        return F.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        """Adam on noisy gradients."""
        return NoisyOptimizer(
            self.parameters(), torch.optim.Adam, gradient_noise=self.noise, lr=0.05
        )


def with_wrong_labels(pixels, labels):
    """The dataset, in which the first tenth has a random other label, and a mask of that tenth."""
    is_wrong = torch.arange(len(labels)) < WRONG_SHARE * len(labels)
    others = (labels + torch.randint(1, 10, labels.shape)) % 10
    return TensorDataset(pixels.float() / 16, torch.where(is_wrong, others, labels)), is_wrong


def scores(train, held_out, noise, seed):
    """Train in full batch. Returns each example's exposure and final loss, (2, examples)."""
    pl.seed_everything(seed, verbose=False)
    model, bound = Linear(noise), CMIBound(held_out, num_pairs=len(train))
    trainer = pl.Trainer(
        callbacks=[bound],
        max_epochs=UPDATES,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(train, len(train)))
    pairs = bound.pairs()
    exposures = torch.empty(len(train))
    exposures[pairs["member"]] = torch.tanh(pairs["llr"] / 2).abs().float()
    inputs, labels = train.tensors
    losses = F.cross_entropy(model.layer(inputs), labels, reduction="none")
    return torch.stack([exposures, losses.detach()])


def main():
    """Plant the wrong labels, and print both scores' AUROC at each noise."""
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec)")
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    first, second, _ = torch.randperm(len(labels)).split(NUM_EXAMPLES)
    train, is_wrong = with_wrong_labels(pixels[first], labels[first])
    held_out, _ = with_wrong_labels(pixels[second], labels[second])
    for noise in NOISES:
        runs = torch.stack([scores(train, held_out, noise, seed) for seed in range(NUM_RUNS)])
        exposures, losses = runs.unbind(1)  # each (runs, examples)
        print(f"noise {noise}: mean exposure {exposures.mean():.2f}")
        for name, table in {"exposure": exposures, "training loss": losses}.items():
            single = sum(roc_auc_score(is_wrong, run) for run in table) / NUM_RUNS
            averaged = roc_auc_score(is_wrong, table.mean(0))
            print(f"  AUROC of the {name}: {single:.3f} in one run, {averaged:.3f} over all runs")


if __name__ == "__main__":
    main()
