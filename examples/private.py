"""Train on MNIST with Opacus at several ε, and set what runs reveal beside what (ε, δ) allows.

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
from scipy import stats
from torch import Tensor, nn

from examples.minibatch.command import prepare_figure, run_command
from examples.minibatch.data import NUM_KEPT, NUM_TEST, Digits, deal, read_digits
from lightning_cmi import LeaveOneOutBound, pool_runs

DELTA = 1e-5  # the δ of (ε, δ)-privacy
STEPS_PER_EPOCH = 30  # each example joins each batch with a probability of one over this
#: The columns of the table.
KEYS = ("risk/tv", "risk/bound", "test/error")


class PrivateClassifier(pl.LightningModule):
    """A linear classifier on fixed features, in an ordinary Opacus run.

    Nothing in it knows of the callback.
    """

    def __init__(self, num_features: int, noise_multiplier: float) -> None:
        super().__init__()
        self.linear = nn.Linear(num_features, 10, bias=False)
        self.noise_multiplier = noise_multiplier

    def forward(self, features: Tensor) -> Tensor:
        """Logits (batch, 10), from features (batch, num_features)."""
        return self.linear(features)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        """The mean cross-entropy of a batch of features and labels."""
        features, labels = batch
        return F.cross_entropy(self(features), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """DP-SGD with momentum."""
        self.trainer.fit_loop.setup_data()  # Opacus needs the loader before Lightning makes it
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
    """Train on a fresh split of the images, and return the callback's state and the test error."""
    pl.seed_everything(seed, verbose=False)
    num_train = len(digits) * (NUM_KEPT - NUM_TEST) // NUM_KEPT
    train, test = deal(digits, num_train, seed)
    model = PrivateClassifier(train.features.shape[1], noise_multiplier)
    bound = LeaveOneOutBound(num_members=num_members, hide_batches=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = pl.Trainer(
        callbacks=[bound], max_epochs=epochs, devices=1, enable_progress_bar=False, **quiet
    )
    trainer.fit(model, DPDataLoader(train.examples(), sample_rate=1 / STEPS_PER_EPOCH))
    is_wrong = model(test.features).argmax(1) != test.labels
    return bound.state_dict(), float(is_wrong.float().mean())


def pooled_values(
    digits: Digits, epsilon: float, epochs: int, num_members: int, seeds: range
) -> dict[str, float]:
    """Make a run for each seed at this ε, and pool the callback's values and the test errors."""
    noise_multiplier = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=DELTA,
        epsilon_tolerance=epsilon / 100,
        sample_rate=1 / STEPS_PER_EPOCH,
        epochs=epochs,
        accountant="prv",
    )
    runs = [run(digits, noise_multiplier, epochs, num_members, seed) for seed in seeds]
    states, errors = zip(*runs, strict=True)
    error = sum(errors) / len(errors)
    half_width = stats.t.ppf(0.975, len(errors) - 1) * stats.sem(errors)
    return {
        "test/error": error,
        "test_low/error": error - half_width,
        "test_high/error": error + half_width,
        **pool_runs(states),
        "epsilon": epsilon,
    }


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
    """Train with Opacus at several ε, and set what the runs reveal beside what (ε, δ) allows.

    Args:
        epsilons: The privacy budgets, such as [1,8].
        num_runs: How many runs to pool for each, at least 2. Every run has a seed of its own.
        epochs: Passes over the training set. Below three, too many members are never drawn.
        num_members: How many training examples each run follows.
        folder: Where MNIST's files are. By default they are downloaded.
        figure: Where to save the picture.

    Returns:
        For each ε, in rising order, the pooled values by their keys.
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
    digits = read_digits(folder, "edges")
    print("     ε  worst case", *(f"{key + ' (95% interval)':>26}" for key in KEYS))
    rows = []
    for place, epsilon in enumerate(sorted(epsilons)):
        seeds = range(place * num_runs, (place + 1) * num_runs)
        row = pooled_values(digits, epsilon, epochs, num_members, seeds)
        rows.append(row)
        cells = ["{:.2%} ({:.2%} to {:.2%})".format(*with_interval(row, key)) for key in KEYS]
        columns = " ".join(f"{cell:>26}" for cell in cells)
        print(f"{epsilon:6g}  {worst_advantage(epsilon):10.1%} {columns}", flush=True)
    plot(rows).savefig(figure, dpi=130)
    print(f"Saved {figure}")
    return rows


def with_interval(row: dict[str, float], key: str) -> list[float]:
    """A key's value, and the low and the high end of its interval."""
    return [row[key.replace("/", f"{end}/")] for end in ("", "_low", "_high")]


def plot(rows: list[dict[str, float]]) -> Figure:
    """A figure against ε, of the membership advantage on the left and the error on the right."""
    epsilons = [row["epsilon"] for row in rows]
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    # The last number moves a curve sideways, so that the error bars do not overlap.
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
            torch.stack([value - low, high - value]).numpy(),
            fmt="o-",
            color=colour,
            capsize=3,
            label=label,
        )
    fine_epsilons = torch.logspace(math.log10(epsilons[0]), math.log10(epsilons[-1]), 100).tolist()
    left.plot(
        fine_epsilons,
        list(map(worst_advantage, fine_epsilons)),
        "k--",
        label="worst case under (ε, δ)",
    )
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
