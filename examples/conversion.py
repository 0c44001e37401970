"""What each edit of docs/converting.md costs: an ordinary Fashion-MNIST project, converted one edit at a time."""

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
    """By default, the project before any edit."""

    group_norm: bool = False
    noise: float | None = None
    hide_batches: bool = False
    batch_size: int = 125
    lr: float = 0.005


START = 0.01  # every search begins at this noise
EDITS = {
    "none": {},
    "group-norm": {"group_norm": True},
    "noise": {"noise": START},
    "large-batches": {"batch_size": 500, "lr": 0.015},
    "hidden-batches": {"hide_batches": True},
}


class Images(Dataset):
    def __init__(
        self, images: Tensor, labels: Tensor, transform: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self.images, self.labels, self.transform = images / 127.5 - 1, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return (self.transform or torch.clone)(self.images[index]), self.labels[index]


def shift(image: Tensor) -> Tensor:
    return image.roll(int(torch.randint(-1, 2, ())), -1)


class Classifier(pl.LightningModule):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 6, stride=4, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 10)),
        )
        if recipe.group_norm:
            replace_batch_norm(self.net)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("error/test", (self.net(batch[0]).argmax(1) != batch[1]).float().mean())

    def configure_optimizers(self) -> dict:
        noisy = partial(
            NoisyOptimizer, optimizer=torch.optim.AdamW, gradient_noise=self.recipe.noise
        )
        optimizer = (noisy if self.recipe.noise else torch.optim.AdamW)(
            self.parameters(), lr=self.recipe.lr
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def fit(
    data: tuple[Tensor, Tensor], options: argparse.Namespace, recipe: Recipe, seed: int
) -> pl.Trainer:
    """Each seed has its own training images. Seed 0 is for the search, and has its own held-out ones too."""
    pl.seed_everything(seed)
    blocks = list(zip(*(tensor.split(options.examples) for tensor in data), strict=True))
    train, held_out = Images(*blocks[seed], shift), Images(*blocks[-1 if seed else -2])
    batches = {"batch_size": recipe.batch_size, "shuffle": True}
    if recipe.hide_batches:
        batches = {"batch_sampler": PoissonSampler(len(train), recipe.batch_size / len(train))}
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
    trainer.fit(Classifier(recipe), DataLoader(train, **batches), DataLoader(held_out, 500))
    return trainer


def main() -> None:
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
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")
    logging.disable(logging.INFO)
    run, recipe = partial(fit, load("fashion-mnist", options.folder), options), Recipe()

    for name, edit in EDITS.items():
        recipe = replace(recipe, **edit)
        if name not in options.rows:
            continue
        found = ""
        if recipe.noise:
            search = find_noise(
                lambda x, r=recipe: run(replace(r, noise=x), 0), START, target=options.target
            )
            recipe = replace(recipe, noise=search.suggestion() or START)
            found = f", noise {recipe.noise:.3g} found in {len(search.results['noise'])} trainings"
        start = time.process_time()
        runs = [run(recipe, seed + 1).callback_metrics for seed in range(options.seeds)]
        errors = ", ".join(f"{x['error/test']:.1%}" for x in runs)
        bound = statistics.mean(float(x.get("bound/tv", "nan")) for x in runs)
        seconds = (time.process_time() - start) / len(runs)
        print(
            f"{name}: test errors {errors}, mean bound/tv {bound:.2f}, {seconds:.0f} s each{found}",
            flush=True,
        )


if __name__ == "__main__":
    main()
