"""Train on MNIST with Opacus at several ε, and set what the runs reveal beside what (ε, δ) allows.

pip install opacus && python -m examples.private
"""

import math
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from jsonargparse.typing import PositiveFloat, PositiveInt
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from opacus.data_loader import DPDataLoader
from scipy.stats import sem, t
from torch import Tensor, nn

from examples.minibatch.command import prepare_figure, run_command
from examples.minibatch.data import Digits, deal, read_digits
from lightning_cmi import LeaveOneOutBound, pool_runs

DELTA = 1e-5
STEPS_PER_EPOCH = 30
KEYS = ("risk/tv", "risk/bound", "test/error")


class PrivateClassifier(pl.LightningModule):
    """An ordinary Opacus run, of a linear classifier on fixed features. Nothing in it knows of the callback."""

    def __init__(self, num_features: int, noise_multiplier: float) -> None:
        super().__init__()
        self.linear, self.noise_multiplier = (
            nn.Linear(num_features, 10, bias=False),
            noise_multiplier,
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.trainer.fit_loop.setup_data()
        _, optimizer, _ = PrivacyEngine().make_private(
            module=self.linear,
            optimizer=torch.optim.SGD(self.parameters(), lr=30, momentum=0.9),
            data_loader=self.trainer.train_dataloader,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=0.3,
        )
        return optimizer


def run(
    digits: Digits, noise_multiplier: float, epochs: int, num_members: int, seed: int
) -> tuple[dict, float]:
    """The callback's state after one run on a fresh deal of the images, and that run's test error."""
    pl.seed_everything(seed, verbose=False)
    train, test = deal(digits, len(digits) * 60 // 66, seed)
    model = PrivateClassifier(train.features.shape[1], noise_multiplier)
    bound = LeaveOneOutBound(num_members=num_members, hide_batches=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        callbacks=[bound], max_epochs=epochs, devices=1, enable_progress_bar=False, **quiet
    )
    trainer.fit(model, DPDataLoader(train.examples(), sample_rate=1 / STEPS_PER_EPOCH))
    return bound.state_dict(), float((model(test.features).argmax(1) != test.labels).float().mean())


def worst_advantage(epsilon: float) -> float:
    """The largest advantage of any membership test on any example, under (ε, δ)-privacy."""
    return math.tanh(epsilon / 2) + DELTA * (1 - math.tanh(epsilon / 2))


def sweep(
    epsilons: tuple[PositiveFloat, ...] = (0.25, 1.0, 4.0, 16.0),
    num_runs: PositiveInt = 6,
    epochs: PositiveInt = 4,
    num_members: PositiveInt = 1024,
    folder: str | None = None,
    figure: Path = Path("opacus.png"),
) -> list[dict[str, float]]:
    """Train on MNIST with Opacus at several ε, and set what the runs reveal beside what (ε, δ) allows.

    Args:
        epsilons: The privacy budgets, such as [1,8].
        num_runs: How many runs to pool for each, at least 2. Every run has a seed of its own.
        epochs: Passes over the training set. Below three, too many members are never drawn.
        num_members: How many training examples each run follows.
        folder: Where MNIST's files are. By default they are downloaded.
        figure: Where to save the picture.
    """
    if not epsilons or num_runs < 2:
        raise ValueError(
            "An interval needs at least one ε and two runs. Try `--epsilons [1,8] --num_runs 2`."
        )
    prepare_figure(figure)
    # These logs are for study, and are not released with a model.
    warnings.filterwarnings(
        "ignore", ".*(Secure RNG|Full backward hook|Optimal order|privacy guarantee does not)"
    )
    digits, rows = read_digits(folder, "edges"), []
    print("     ε  worst case", *(f"{key + ' (95% interval)':>26}" for key in KEYS))
    for place, epsilon in enumerate(sorted(epsilons)):
        budget = {
            "target_epsilon": epsilon,
            "target_delta": DELTA,
            "epsilon_tolerance": epsilon / 100,
        }
        noise = get_noise_multiplier(
            **budget, sample_rate=1 / STEPS_PER_EPOCH, epochs=epochs, accountant="prv"
        )
        seeds = range(place * num_runs, (place + 1) * num_runs)
        states, errors = zip(
            *(run(digits, noise, epochs, num_members, seed) for seed in seeds), strict=True
        )
        error, width = sum(errors) / num_runs, t.ppf(0.975, num_runs - 1) * sem(errors)
        row = {
            "test/error": error,
            "test_low/error": error - width,
            "test_high/error": error + width,
        }
        rows.append(row := row | pool_runs(states) | {"epsilon": epsilon})
        texts = [
            f"{'{:.2%} ({:.2%} to {:.2%})'.format(*with_interval(row, key)):>26}" for key in KEYS
        ]
        print(f"{epsilon:6g}  {worst_advantage(epsilon):10.1%}", *texts, flush=True)
    plot(rows).savefig(figure, dpi=130)
    print(f"Saved {figure}")
    return rows


def with_interval(row: dict[str, float], key: str) -> list[float]:
    """A value, and the ends of its interval."""
    return [row[key.replace("/", f"{end}/")] for end in ("", "_low", "_high")]


def plot(rows: list[dict[str, float]]) -> Figure:
    """The membership advantage on the left, and the error on the right."""
    figure, epsilons = (
        Figure(figsize=(9, 3.8), layout="constrained"),
        [row["epsilon"] for row in rows],
    )
    left, right = figure.subplots(1, 2)
    curves = [
        (left, "risk/tv", "risk/tv, an average", "C0", 1.0),
        (right, "risk/bound", "risk/bound", "C0", 1.04),
        (right, "test/error", "test error", "C1", 0.96),
    ]
    for axes, key, label, colour, offset in curves:
        value, low, high = torch.tensor([with_interval(row, key) for row in rows]).T
        places = [epsilon * offset for epsilon in epsilons]
        axes.errorbar(
            places,
            value,
            [value - low, high - value],
            fmt="o-",
            color=colour,
            capsize=3,
            label=label,
        )
    between = torch.logspace(math.log10(epsilons[0]), math.log10(epsilons[-1]), 100).tolist()
    left.plot(between, list(map(worst_advantage, between)), "k--", label="worst case under (ε, δ)")
    left.set(title="Advantage of a membership test", ylim=(0, 1.03))
    right.set(title="Error", ylim=(0, None))
    left.legend(loc="center right")
    right.legend(loc="lower left")
    for axes in (left, right):
        axes.set(xscale="log", xlabel=f"ε, at δ = {DELTA:f}".rstrip("0"))
        axes.set_xticks(epsilons, [f"{epsilon:g}" for epsilon in epsilons])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.3)
    return figure


if __name__ == "__main__":
    run_command(sweep)
