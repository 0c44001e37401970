"""Find the most and the least exposed training digits, from ``CMIBound.pairs()``.

An example's exposure is |tanh(llr/2)|: how sure the best test is, from 0 to 1, whether training
used that example or its twin. ``bound/tv`` is the mean exposure.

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

# The grid in which each of the two groups of digits is drawn.
ROWS = 2
COLUMNS = 12
GROUP_SIZE = ROWS * COLUMNS


def exposure(
    settings: Settings,
    num_runs: PositiveInt = 40,
    first_seed: NonNegativeInt = 0,
    folder: str | None = None,
    figure: Path = Path("exposure.png"),
) -> Tensor:
    """Follow every training example through several runs, and draw the extremes.

    Args:
        settings: The training algorithm.
        num_runs: How many runs to make, each with other twins. Half of them choose the digits, and
            the other half measure them.
        first_seed: The first run's seed. The others count up from it.
        folder: Where MNIST's files are. By default they are downloaded.
        figure: Where to save the picture.

    Returns:
        The exposures, of shape (runs, examples).
    """
    if num_runs < 2:
        raise ValueError(
            "One half of the runs chooses the digits and the other measures them. Raise `num_runs`."
        )
    prepare_figure(figure)
    digits = read_digits(folder, settings.features)
    train, held_out = deal(digits, settings.num_examples, seed=0)  # one deal for all runs
    if not 2 * GROUP_SIZE <= len(train) <= len(held_out):
        raise ValueError(
            f"Set `num_examples` between {2 * GROUP_SIZE}, to fill the picture, and "
            f"{len(held_out)}, so that each example has a twin."
        )
    seeds = range(first_seed, first_seed + num_runs)
    exposures = torch.stack([one_run(settings, train, held_out, seed) for seed in seeds])

    # The extremes of a noisy ranking are partly luck, so their values come from other runs.
    choosing, measuring = (half.mean(0) for half in exposures.tensor_split(2))  # (examples,)
    order = choosing.argsort(descending=True)
    groups = {"Most exposed": order[:GROUP_SIZE], "Least exposed": order.flip(0)[:GROUP_SIZE]}
    is_other_run = ~torch.eye(num_runs, dtype=torch.bool)
    between_runs = torch.corrcoef(exposures)[is_other_run].mean()
    between_halves = torch.corrcoef(torch.stack([choosing, measuring]))[0, 1]
    print(
        f"Correlation between two runs: {between_runs:.2f}. "
        f"Between the two halves: {between_halves:.2f}."
    )
    print(f"All examples: {measuring.mean():.3f} in the measuring half")
    for name, chosen in groups.items():
        mean = measuring[chosen].mean()
        print(f"{name}: {mean:.3f} in the measuring half, at indices {chosen.tolist()}")
    plot(train, groups, measuring).savefig(figure, dpi=110)
    print(f"Saved {figure}")
    return exposures


def one_run(settings: Settings, train: Digits, held_out: Digits, seed: int) -> Tensor:
    """Train once, print a line, and return each training example's exposure: (examples,)."""
    # Each seed matches the members with other twins.
    callback = CMIBound(held_out.examples(), num_pairs=len(train))
    model = fit(settings, train, callback, seed)
    pairs = callback.pairs()
    exposures = torch.empty(len(train), dtype=torch.float64)
    exposures[pairs["member"]] = torch.tanh(pairs["llr"] / 2).abs()
    errors = f"train error {model.error(train):.2%}, test error {model.error(held_out):.2%}"
    print(f"seed {seed}: mean exposure {exposures.mean():.3f}, {errors}", flush=True)
    return exposures


def plot(train: Digits, groups: dict[str, Tensor], exposures: Tensor) -> Figure:
    """A figure of the digits at each group's indices, with their labels and exposures."""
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
