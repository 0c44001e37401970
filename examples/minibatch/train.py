"""Run one config on several seeds, and print its errors and its bound.

The bound is given twice: for a test from which the batches are hidden, and for one that knows them.

    python -m examples.minibatch.train --config examples/minibatch/configs/langevin-5.yaml
"""

import torch
from jsonargparse.typing import NonNegativeInt, PositiveInt

from examples.minibatch.command import run_command
from examples.minibatch.data import read_digits
from examples.minibatch.experiment import Settings, measure
from lightning_cmi import pool_runs

#: The columns of the table.
KEYS = ("error/train", "error/test", "bound/tv", "diagnostics/tv_known_batches")


def train(
    settings: Settings,
    num_pairs: PositiveInt = 512,
    num_runs: PositiveInt = 40,
    first_seed: NonNegativeInt = 0,
    folder: str | None = None,
) -> list[dict[str, float]]:
    """Run one config on several seeds.

    Args:
        settings: The training algorithm.
        num_pairs: How many pairs each run follows.
        num_runs: How many runs to make.
        first_seed: The first run's seed. The others count up from it. Choose settings on other
            seeds.
        folder: Where MNIST's files are. By default they are downloaded.

    Returns:
        Each run's values, by their keys.
    """
    digits = read_digits(folder, settings.features)
    print("seed  train error  test error  bound/tv  known batches  ratio")
    states = []
    runs = []
    for seed in range(first_seed, first_seed + num_runs):
        state, values = measure(settings, digits, num_pairs, seed)
        print(_row(str(seed), *(values[key] for key in KEYS)), flush=True)
        states.append(state)
        runs.append(values)
    table = torch.tensor([[run[key] for key in KEYS] for run in runs], dtype=torch.float64)
    print(_row("mean", *table.mean(0).tolist()))
    pooled = pool_runs(states)
    print(
        f"95% interval of bound/tv: [{pooled['bound_low/tv']:.5f}, {pooled['bound_high/tv']:.5f}]"
    )
    if num_runs > 1:
        train_errors, test_errors, *_ = table.T  # (runs,)
        _print_mean("Test error", test_errors)
        _print_mean("Measured gap", test_errors - train_errors)
    return runs


def _print_mean(name: str, values: torch.Tensor) -> None:
    """Print the mean of the runs' values, with its standard error."""
    standard_error = values.std() / len(values) ** 0.5
    print(f"{name}: {values.mean():.2%} with a standard error of {standard_error:.2%}")


def _row(name: str, train_error: float, test_error: float, hidden: float, known: float) -> str:
    """One line of the table. ``hidden`` and ``known`` are the bound for the two kinds of test."""
    ratio = f"{hidden / known:.3f}" if known else "-"  # 0 until a member has been in a batch
    errors = f"{train_error:11.2%}  {test_error:10.2%}"
    return f"{name:>4}  {errors}  {hidden:8.5f}  {known:13.5f}  {ratio:>5}"


if __name__ == "__main__":
    run_command(train)
