"""Bound the test error of a small CNN from its training set alone, and then measure it.

    python -m examples.leave_one_out [--dataset fashion-mnist]

The test file serves only for that comparison. A run takes about a minute on one core, and finished
runs are kept.
"""

import argparse
import csv
import logging
import warnings
from pathlib import Path
from typing import NamedTuple

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from scipy.stats import binomtest
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examples.datasets import load
from lightning_cmi import CMIBound, LeaveOneOutBound, NoisyOptimizer, PoissonSampler, pool_runs

BATCH = 1100  # the mean size of a Poisson batch
MEMBERS = 1024  # how many training examples each run follows
FIRST_SEED = 1000
LONGEST_VALIDATION_INTERVAL = 30  # in updates


class Settings(NamedTuple):
    """What differs between the data sets.

    Attributes:
        centre: What is subtracted from the pixels in [0, 1]. It is a round constant, since the
            bound does not allow preprocessing that is fitted on the training set.
        scale: What they are then divided by, also a round constant.
        floor: See `Classifier`.
    """

    centre: float
    scale: float
    floor: float


SETTINGS = {
    "mnist": Settings(centre=0.1, scale=0.3, floor=0.1),
    "fashion-mnist": Settings(centre=0.3, scale=0.35, floor=0.3),
}


class Curves(NamedTuple):
    """What some runs logged under one key: ``values`` (runs, points) at ``updates`` (points,)."""

    updates: Tensor
    values: Tensor


class Classifier(pl.LightningModule):
    """Two convolutions and a linear layer, with 10,362 parameters.

    The worst-fitted examples have the largest gradients, so the trajectory reveals most about them.
    To even that out, each example's loss is divided by the size of its error.

    Args:
        floor: The least divisor, which keeps well-fitted examples from being scaled up without
            limit.
        steps: The number of updates, for the schedule.
    """

    def __init__(self, floor: float, steps: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 6, stride=2),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3),
            nn.ReLU(),
            nn.Flatten(),
            # This keeps the gradients' size steady through the run.
            nn.LayerNorm(512, elementwise_affine=False),
            nn.Linear(512, 10),
        ).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        """Logits (batch, 10), from images (batch, 1, 28, 28)."""
        return self.network(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean of the examples' cross-entropies, each divided by the size of its error."""
        images, labels = batch
        logits = self(images)
        losses = F.cross_entropy(logits, labels, reduction="none")  # (batch,)
        # The norm of each loss's gradient by its logits: (batch,).
        residuals = (logits.detach().softmax(1) - F.one_hot(labels, 10)).norm(dim=1)
        return (losses / residuals.clamp(min=self.hparams.floor)).mean()

    def validation_step(self, batch: list[Tensor]) -> None:
        """Log the test error."""
        images, labels = batch
        self.log("error/test", (self(images).argmax(1) != labels).float().mean())

    def configure_optimizers(self) -> dict:
        """Noisy Adam. The learning rate rises over a twentieth of the run, and falls to 0."""
        optimizer = NoisyOptimizer(
            self.parameters(), torch.optim.Adam, gradient_noise=0.024, lr=0.012, betas=(0.6, 0.99)
        )
        steps = self.hparams.steps

        def lr_factor(step: int) -> float:
            warm_up = min(1, 20 * (step + 1) / steps)
            return warm_up * (1 - step / steps)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lr_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(options: argparse.Namespace, folder: Path, train_set: list, test_set: list) -> None:
    """Make one run from the global seed, with its logs and its result in ``folder``."""
    callbacks = [LeaveOneOutBound(num_members=MEMBERS, hide_batches=True)]
    if options.cmi:
        callbacks.append(CMIBound(hide_batches=True))
    # The interval divides the number of updates, so that the last one is validated too.
    intervals = range(1, LONGEST_VALIDATION_INTERVAL + 1)
    val_interval = max(interval for interval in intervals if options.steps % interval == 0)
    trainer = pl.Trainer(
        callbacks=callbacks,
        logger=[
            logger(folder.parent, name="", version=folder.name)
            for logger in (CSVLogger, TensorBoardLogger)
        ],
        max_steps=options.steps,
        log_every_n_steps=10,
        val_check_interval=val_interval,
        check_val_every_n_epoch=None,
        devices=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    sampler = PoissonSampler(len(train_set), min(BATCH / len(train_set), 1))
    module = Classifier(SETTINGS[options.dataset].floor, options.steps)
    trainer.fit(module, DataLoader(train_set, batch_sampler=sampler), DataLoader(test_set, BATCH))


def read_curves(folders: list[Path], key: str) -> Curves:
    """What the runs in these folders logged under a key. They all logged at the same updates."""
    values = []
    for folder in folders:
        with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row[key]]
        updates = [int(row["step"]) + 1 for row in rows]
        values.append([float(row[key]) for row in rows])
    return Curves(torch.tensor(updates), torch.tensor(values, dtype=torch.float64))


def report(folders: list[Path]) -> None:
    """Print the pooled bound, the test error, and what a small held-out set would say."""
    pooled = pool_runs(folders)
    # Each run's last values: (runs,).
    bounds = read_curves(folders, "risk/bound").values[:, -1]
    upper_ends = read_curves(folders, "risk_high/bound").values[:, -1]
    errors = read_curves(folders, "error/test").values[:, -1]

    interval = f"{pooled['risk_low/bound']:.2%} to {pooled['risk_high/bound']:.2%}"
    spread = f"{bounds.std():.2%}" if len(folders) > 1 else "needs two runs"
    held_out = binomtest(round(float(errors.mean()) * MEMBERS), MEMBERS).proportion_ci()
    held_out_interval = f"{held_out.low:.2%} to {held_out.high:.2%}"
    rows = {
        "Estimated bound on the test error": f"{pooled['risk/bound']:.2%} ({interval})",
        "Measured test error": f"{errors.mean():.2%}",
        "Members' training error": f"{pooled['risk/train']:.2%}",
        "Spread of one run's estimate": spread,
        "Runs that read below their test error": str(int((bounds < errors).sum())),
        "One run's interval, on average": f"+/- {(upper_ends - bounds).mean():.2%}",
        f"Holding out {MEMBERS} examples instead": f"{held_out_interval} (Clopper-Pearson)",
    }
    if "bound/tv" in pooled:
        rows["Training error plus bound/tv"] = f"{pooled['risk/train'] + pooled['bound/tv']:.2%}"
    print(f"Over {len(folders)} run(s), with 95% intervals:")
    for label, text in rows.items():
        print(f"  {label:39}{text}")


def draw(folders: list[Path], title: str, path: Path) -> None:
    """Save a picture of the runs' estimates against the update, with the measured test error."""
    pooled = pool_runs(folders)
    bounds = read_curves(folders, "risk/bound")
    errors = read_curves(folders, "error/test")
    bound_percent = 100 * bounds.values  # (runs, points)
    error_percent = 100 * errors.values.mean(0)  # (validations,)

    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    run_lines = axes.plot(bounds.updates, bound_percent.T, color="C0", alpha=0.2, linewidth=0.8)
    run_lines[0].set_label("estimated bound, single runs")
    bold = {"color": "C0", "linewidth": 2.2}
    mean_label = "their mean, with its final 95% interval"
    axes.plot(bounds.updates, bound_percent.mean(0), label=mean_label, **bold)
    axes.vlines(
        bounds.updates[-1], 100 * pooled["risk_low/bound"], 100 * pooled["risk_high/bound"], **bold
    )
    axes.plot(
        errors.updates, error_percent, "ko--", markersize=4, label="measured test error, mean"
    )
    axes.set(title=title, xlabel="update", ylabel="error (%)", xlim=(0, None))
    lowest_estimate = float(bound_percent[:, -1].min())  # one run's can lie below 0
    axes.set_ylim(min(0, lowest_estimate), 5 + 1.5 * float(error_percent.max()))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=140)


def read_examples(options: argparse.Namespace, *, train: bool) -> list[tuple[Tensor, int]]:
    """One split, as a list of normalised images (1, 28, 28) with their labels."""
    images, labels = load(options.dataset, options.folder, train=train)
    settings = SETTINGS[options.dataset]
    images = (images / 255 - settings.centre) / settings.scale
    return list(zip(images, labels.tolist(), strict=True))


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    """The options in these arguments, or by default in the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dataset", choices=SETTINGS, default="mnist")
    parser.add_argument("--folder", help="where the IDX files are; by default they are downloaded")
    parser.add_argument(
        "--runs", type=int, default=10, help="how many seeds, from 1000 on (default: 10)"
    )
    parser.add_argument("--steps", type=int, default=270, help="updates per run (default: 270)")
    parser.add_argument(
        "--cmi", action="store_true", help="add CMIBound, with twins from the test file"
    )
    options = parser.parse_args(arguments)
    if min(options.runs, options.steps) < 1:
        parser.error("--runs and --steps must be at least 1")
    return options


def main(arguments: list[str] | None = None) -> None:
    """Make the runs that are not finished yet, and then report and draw them all."""
    options = parse_options(arguments)
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec|exists and is not empty)")

    train_set = read_examples(options, train=True)
    test_set = read_examples(options, train=False)
    suffix = "-cmi" if options.cmi else ""
    home = Path("runs", f"leave-one-out-{options.dataset}-{options.steps}{suffix}")
    folders = []
    for seed in range(FIRST_SEED, FIRST_SEED + options.runs):
        folder = home / f"seed_{seed}"
        folders.append(folder)
        is_finished = (folder / "leave_one_out_bound.json").exists()
        if not is_finished:
            pl.seed_everything(seed)
            train(options, folder, train_set, test_set)

    report(folders)
    dataset_name = options.dataset.title().replace("Mnist", "MNIST")
    draw(folders, f"{dataset_name}: a bound from the training set alone", home / "bound.png")
    print(f"The figure is {home / 'bound.png'}. For each run's curves: tensorboard --logdir {home}")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    main()
