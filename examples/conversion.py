"""Measure what each edit of docs/converting.md costs.

An ordinary Fashion-MNIST project is converted one edit at a time. Once it has noise, each edit gets
the noise at which its bound meets one target, so the test errors can be compared.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from examples.datasets import load
from lightning_cmi import CMIBound, NoisyOptimizer, PoissonSampler, find_noise, replace_batch_norm


@dataclass(frozen=True)
class Recipe:
    """How the project trains. The defaults are the project before any edit.

    Attributes:
        group_norm: Whether GroupNorm replaces BatchNorm.
        noise: The noise on the gradient. With None there is no noise, and no callback.
        hide_batches: Whether batches are drawn by Poisson sampling, and hidden from the test.
        batch_size: The size of a batch, or its mean size if batches are hidden.
        lr: The first learning rate of a cosine schedule.
    """

    group_norm: bool = False
    noise: float | None = None
    hide_batches: bool = False
    batch_size: int = 125
    lr: float = 0.005


#: Trains a recipe from a seed, and returns the Trainer.
Train = Callable[[Recipe, int], pl.Trainer]
#: The noise at which every search begins.
START = 0.01
#: The seed of the search for a noise. The runs that are reported take the next seeds.
SEARCH_SEED = 0
#: What each edit changes in the recipe. An edit includes all those above it.
EDITS = {
    "none": {},
    "group-norm": {"group_norm": True},
    "noise": {"noise": START},
    "large-batches": {"batch_size": 500, "lr": 0.015},
    "hidden-batches": {"hide_batches": True},
}


class Images(Dataset):
    """Images (examples, 1, 28, 28), scaled from bytes to [-1, 1], with their labels."""

    def __init__(
        self, images: Tensor, labels: Tensor, transform: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.images = images / 127.5 - 1
        self.labels = labels
        self.transform = transform or torch.clone

    def __len__(self) -> int:
        """The number of images."""
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """A transformed image, and its label."""
        return self.transform(self.images[index]), self.labels[index]


def shift(image: Tensor) -> Tensor:
    """The augmentation: roll an image sideways by up to a pixel."""
    return image.roll(int(torch.randint(-1, 2, ())), -1)


class Classifier(pl.LightningModule):
    """A small CNN, from images (batch, 1, 28, 28) to logits (batch, 10)."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 6, stride=4, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(512, 10),
        )
        if recipe.group_norm:
            replace_batch_norm(self.net)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean cross-entropy of a batch of images and labels."""
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        """Log the test error."""
        images, labels = batch
        self.log("error/test", (self.net(images).argmax(1) != labels).float().mean())

    def configure_optimizers(self) -> dict:
        """AdamW with a cosine schedule, on noisy gradients if the recipe has a noise."""
        recipe = self.recipe
        optimizer: torch.optim.Optimizer
        if recipe.noise:
            optimizer = NoisyOptimizer(
                self.parameters(), torch.optim.AdamW, gradient_noise=recipe.noise, lr=recipe.lr
            )
        else:
            optimizer = torch.optim.AdamW(self.parameters(), lr=recipe.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(
    data: tuple[Tensor, Tensor], options: argparse.Namespace, recipe: Recipe, seed: int
) -> pl.Trainer:
    """Train once, and return the Trainer.

    The data is cut into blocks, and each seed trains on its own. The last block is held out. The
    search holds out the one before, so that it sees none of the images that are reported on.
    """
    pl.seed_everything(seed)
    images, labels = data
    blocks = list(zip(images.split(options.examples), labels.split(options.examples), strict=True))
    train = Images(*blocks[seed], transform=shift)
    held_out = Images(*blocks[-2 if seed == SEARCH_SEED else -1])
    if recipe.hide_batches:
        sampler = PoissonSampler(len(train), recipe.batch_size / len(train))
        train_loader = DataLoader(train, batch_sampler=sampler)
    else:
        train_loader = DataLoader(train, recipe.batch_size, shuffle=True)
    trainer = pl.Trainer(
        callbacks=[CMIBound(hide_batches=recipe.hide_batches)] if recipe.noise else [],
        max_epochs=options.epochs,
        check_val_every_n_epoch=options.epochs,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Classifier(recipe), train_loader, DataLoader(held_out, 500))
    return trainer


def report(name: str, train: Train, recipe: Recipe, num_seeds: int, note: str) -> None:
    """Train a recipe on fresh seeds, and print one line with its errors, its bound and its time."""
    start = time.process_time()
    seeds = range(SEARCH_SEED + 1, SEARCH_SEED + 1 + num_seeds)
    runs = [train(recipe, seed).callback_metrics for seed in seeds]
    seconds = (time.process_time() - start) / num_seeds
    errors = ", ".join(f"{run['error/test']:.1%}" for run in runs)
    bound = statistics.mean(float(run.get("bound/tv", "nan")) for run in runs)
    print(
        f"{name}: test errors {errors}, mean bound/tv {bound:.2f}, {seconds:.0f} s each{note}",
        flush=True,
    )


def search_noise(train: Train, recipe: Recipe, target: float) -> tuple[float, int]:
    """The noise at which the recipe's ``bound/tv`` meets the target, and the trainings it took."""
    search = find_noise(
        lambda noise: train(replace(recipe, noise=noise), SEARCH_SEED), START, target=target
    )
    return search.suggestion() or START, len(search.results["noise"])


def parse_options() -> argparse.Namespace:
    """The command line's options."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where Fashion-MNIST is; by default it is downloaded")
    parser.add_argument(
        "--examples", type=int, default=10_000, help="training images, at most a sixth of all"
    )
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seeds", type=int, default=3, choices=[1, 2, 3])
    parser.add_argument("--target", type=float, default=0.45, help="for bound/tv")
    parser.add_argument(
        "--rows", nargs="+", choices=EDITS, default=EDITS, help="each includes the edits before it"
    )
    return parser.parse_args()


def main() -> None:
    """Apply the edits in turn, and report each one that was asked for."""
    options = parse_options()
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")
    logging.disable(logging.INFO)
    train = partial(fit, load("fashion-mnist", options.folder), options)

    recipe = Recipe()
    for name, edit in EDITS.items():
        recipe = replace(recipe, **edit)
        if name not in options.rows:
            continue
        note = ""
        if recipe.noise:
            noise, num_trainings = search_noise(train, recipe, options.target)
            recipe = replace(recipe, noise=noise)
            note = f", noise {noise:.3g} found in {num_trainings} trainings"
        report(name, train, recipe, options.seeds, note)


if __name__ == "__main__":
    main()
