"""Bound the test error of a small CNN from its training set alone, and set the result beside the measured error.

python -m examples.leave_one_out [--dataset fashion-mnist]

The test file serves only for that comparison. A run takes about a minute on one core, and finished runs are kept.
"""

import argparse
import csv
import logging
import warnings
from pathlib import Path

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

#: The pixels' centre and scale, which are round constants and not fitted, and the floor of `Classifier`.
SETTINGS = {"mnist": (0.1, 0.3, 0.1), "fashion-mnist": (0.3, 0.35, 0.3)}
BATCH, MEMBERS = 1100, 1024


class Classifier(pl.LightningModule):
    """Two convolutions and a linear layer, with 10,362 parameters."""

    def __init__(self, floor: float, steps: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            *(
                nn.Conv2d(1, 16, 6, stride=2),
                nn.MaxPool2d(2),
                nn.ReLU(),
                nn.Conv2d(16, 32, 3),
                nn.ReLU(),
            ),
            nn.Flatten(),
            nn.LayerNorm(
                512, elementwise_affine=False
            ),  # keeps the gradients' size steady through the run
            nn.Linear(512, 10),
        ).to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        logits = self(images)
        # The worst-fitted examples have the largest gradients, and so give themselves away. This evens them out.
        residual = (logits.detach().softmax(1) - F.one_hot(labels, 10)).norm(dim=1)
        return (
            F.cross_entropy(logits, labels, reduction="none")
            / residual.clamp(min=self.hparams.floor)
        ).mean()

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("error/test", (self(batch[0]).argmax(1) != batch[1]).float().mean())

    def configure_optimizers(self) -> dict:
        optimizer = NoisyOptimizer(
            self.parameters(), torch.optim.Adam, gradient_noise=0.024, lr=0.012, betas=(0.6, 0.99)
        )
        steps = self.hparams.steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: min(1, 20 * (t + 1) / steps) * (1 - t / steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(options: argparse.Namespace, folder: Path, train_set: list, test_set: list) -> None:
    """One run, from the global seed."""
    callbacks = [LeaveOneOutBound(num_members=MEMBERS, hide_batches=True)]
    callbacks += [CMIBound(hide_batches=True)] if options.cmi else []
    trainer = pl.Trainer(
        callbacks=callbacks,
        logger=[
            logger(folder.parent, name="", version=folder.name)
            for logger in (CSVLogger, TensorBoardLogger)
        ],
        max_steps=options.steps,
        log_every_n_steps=10,
        val_check_interval=max(every for every in range(1, 31) if options.steps % every == 0),
        check_val_every_n_epoch=None,
        devices=1,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    sampler = PoissonSampler(len(train_set), min(BATCH / len(train_set), 1))
    module = Classifier(SETTINGS[options.dataset][2], options.steps)
    trainer.fit(module, DataLoader(train_set, batch_sampler=sampler), DataLoader(test_set, BATCH))


def curve(folder: Path, key: str) -> Tensor:
    """Two rows: the updates made so far, and what was logged then."""
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        points = [
            (int(row["step"]) + 1, float(row[key])) for row in csv.DictReader(file) if row[key]
        ]
    return torch.tensor(points, dtype=torch.float64).T


def report(folders: list[Path]) -> None:
    """The pooled bound, beside the test error and beside what a small held-out set would say."""
    pooled, keys = pool_runs(folders), ("risk/bound", "risk_high/bound", "error/test")
    bounds, highs, errors = (
        torch.stack([curve(folder, key)[1, -1] for folder in folders]) for key in keys
    )
    low, high = pooled["risk_low/bound"], pooled["risk_high/bound"]
    exact = binomtest(round(float(errors.mean()) * MEMBERS), MEMBERS).proportion_ci()
    rows = {
        "Estimated bound on the test error": f"{pooled['risk/bound']:.2%} ({low:.2%} to {high:.2%})",
        "Measured test error": f"{errors.mean():.2%}",
        "Members' training error": f"{pooled['risk/train']:.2%}",
        "Spread of one run's estimate": f"{bounds.std():.2%}"
        if len(folders) > 1
        else "needs two runs",
        "Runs that read below their test error": str(int((bounds < errors).sum())),
        "One run's interval, on average": f"+/- {(highs - bounds).mean():.2%}",
        f"Holding out {MEMBERS} examples instead": f"{exact.low:.2%} to {exact.high:.2%} (Clopper-Pearson)",
    }
    if "bound/tv" in pooled:
        rows["Training error plus bound/tv"] = f"{pooled['risk/train'] + pooled['bound/tv']:.2%}"
    print(
        f"Over {len(folders)} run(s), with 95% intervals:",
        *(f"  {k:39}{x}" for k, x in rows.items()),
        sep="\n",
    )


def draw(folders: list[Path], title: str, path: Path) -> None:
    """The runs' estimates and their mean against the update, with the measured test error."""
    bounds, errors = (
        torch.stack([curve(x, key) for x in folders]) for key in ("risk/bound", "error/test")
    )
    steps, percent, pooled = bounds[0, 0], 100 * bounds[:, 1], pool_runs(folders)
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, percent.T, color="C0", alpha=0.2, linewidth=0.8)[0].set_label(
        "estimated bound, single runs"
    )
    axes.plot(
        steps,
        percent.mean(0),
        color="C0",
        linewidth=2.2,
        label="their mean, with its final 95% interval",
    )
    axes.vlines(
        steps[-1],
        100 * pooled["risk_low/bound"],
        100 * pooled["risk_high/bound"],
        color="C0",
        linewidth=2.2,
    )
    axes.plot(
        errors[0, 0],
        100 * errors[:, 1].mean(0),
        "ko--",
        markersize=4,
        label="measured test error, mean",
    )
    axes.set(title=title, xlabel="update", ylabel="error (%)", xlim=(0, None))
    axes.set_ylim(min(0, float(percent[:, -1].min())), 5 + 150 * float(errors[:, 1].mean(0).max()))
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=140)


def main(arguments: list[str] | None = None) -> None:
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
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec|exists and is not empty)")

    centre, scale, _ = SETTINGS[options.dataset]
    splits = (load(options.dataset, options.folder, is_train) for is_train in (True, False))
    train_set, test_set = (
        list(zip((x / 255 - centre) / scale, y.tolist(), strict=True)) for x, y in splits
    )
    home = Path("runs", f"leave-one-out-{options.dataset}-{options.steps}{'-cmi' * options.cmi}")
    folders = {seed: home / f"seed_{seed}" for seed in range(1000, 1000 + options.runs)}
    for seed, folder in folders.items():
        if not (folder / "leave_one_out_bound.json").exists():
            pl.seed_everything(seed)
            train(options, folder, train_set, test_set)
    report(list(folders.values()))
    title = (
        f"{options.dataset.title().replace('Mnist', 'MNIST')}: a bound from the training set alone"
    )
    draw(list(folders.values()), title, home / "bound.png")
    print(f"The figure is {home / 'bound.png'}. For each run's curves: tensorboard --logdir {home}")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    main()
