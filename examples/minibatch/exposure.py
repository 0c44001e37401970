"""Find the most and the least exposed training digits, from ``CMIBound.pairs()``.

python -m examples.minibatch.exposure --config examples/minibatch/configs/exposure.yaml
"""

from pathlib import Path

import torch
from jsonargparse.typing import NonNegativeInt, PositiveInt
from matplotlib.figure import Figure
from torch import Tensor

from examples.minibatch.command import prepare_figure, run_command
from examples.minibatch.data import Digits, deal, read_digits
from examples.minibatch.experiment import Settings, fit
from lightning_cmi import CMIBound

ROWS, COLUMNS = 2, 12


def exposure(
    settings: Settings,
    num_runs: PositiveInt = 40,
    first_seed: NonNegativeInt = 0,
    folder: str | None = None,
    figure: Path = Path("exposure.png"),
) -> Tensor:
    """Follow every training example through several runs, each time with another twin, and draw the extremes.

    Args:
        settings: The training algorithm.
        num_runs: How many runs to make. Half of them choose the digits, and the other half measure them.
        first_seed: The first run's seed. The others count up from it.
        folder: Where MNIST's files are. By default they are downloaded.
        figure: Where to save the picture.
    """
    if num_runs < 2:
        raise ValueError(
            "One half of the runs chooses the digits and the other measures them. Raise `num_runs`."
        )
    prepare_figure(figure)
    train, held_out = deal(
        read_digits(folder, settings.features), settings.num_examples, seed=0
    )  # one for all runs
    if not 2 * ROWS * COLUMNS <= len(train) <= len(held_out):
        raise ValueError(
            f"Set `num_examples` between {2 * ROWS * COLUMNS}, to fill the picture, and {len(held_out)}, "
            "so that each example has a twin."
        )
    exposures = torch.empty(num_runs, len(train), dtype=torch.float64)
    for run in range(num_runs):
        # Each seed matches the members with other twins.
        callback = CMIBound(held_out.examples(), num_pairs=len(train))
        model = fit(settings, train, callback, first_seed + run)
        pairs = callback.pairs()
        exposures[run, pairs["member"]] = torch.tanh(pairs["llr"] / 2).abs()
        errors = f"train error {model.error(train):.2%}, test error {model.error(held_out):.2%}"
        print(
            f"seed {first_seed + run}: mean exposure {exposures[run].mean():.3f}, {errors}",
            flush=True,
        )

    # The extremes of a noisy ranking are extreme partly by luck, so their values come from other runs.
    choosing, measuring = (half.mean(0) for half in exposures.tensor_split(2))
    order = choosing.argsort(descending=True)
    groups = {
        "Most exposed": order[: ROWS * COLUMNS],
        "Least exposed": order.flip(0)[: ROWS * COLUMNS],
    }
    between_runs = torch.corrcoef(exposures)[~torch.eye(num_runs, dtype=torch.bool)].mean()
    between_halves = torch.corrcoef(torch.stack([choosing, measuring]))[0, 1]
    print(
        f"Correlation between two runs: {between_runs:.2f}. Between the two halves: {between_halves:.2f}."
    )
    print(f"All examples: {measuring.mean():.3f} in the measuring half")
    for name, chosen in groups.items():
        print(
            f"{name}: {measuring[chosen].mean():.3f} in the measuring half, at indices {chosen.tolist()}"
        )
    plot(train, groups, measuring).savefig(figure, dpi=110)
    print(f"Saved {figure}")
    return exposures


def plot(train: Digits, groups: dict[str, Tensor], exposures: Tensor) -> Figure:
    """Each group's digits, with their labels and exposures."""
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    for panel, (name, chosen) in zip(figure.subfigures(len(groups)), groups.items(), strict=True):
        panel.suptitle(f"{name} (label: exposure)")
        for axes, index in zip(panel.subplots(ROWS, COLUMNS).flat, chosen.tolist(), strict=True):
            axes.imshow(train.images[index, 0].numpy(), cmap="gray_r")
            axes.set_title(f"{train.labels[index]}: {exposures[index]:.2f}", fontsize=9, pad=2)
            axes.set_axis_off()
    return figure


if __name__ == "__main__":
    run_command(exposure)
