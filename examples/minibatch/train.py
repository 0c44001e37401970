"""Run one config on several seeds, and print its errors and its bound with hidden and with known batches.

python -m examples.minibatch.train --config examples/minibatch/configs/langevin-5.yaml
"""

import torch
from jsonargparse.typing import NonNegativeInt, PositiveInt

from examples.minibatch.command import run_command
from examples.minibatch.data import read_digits
from examples.minibatch.experiment import Settings, measure
from lightning_cmi import pool_runs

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
        first_seed: The first run's seed. The others count up from it. Choose settings on other seeds.
        folder: Where MNIST's files are. By default they are downloaded.
    """
    digits = read_digits(folder, settings.features)
    print("seed  train error  test error  bound/tv  known batches  ratio")
    states, runs = [], []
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
        for name, column in {
            "Test error": table[:, 1],
            "Measured gap": table[:, 1] - table[:, 0],
        }.items():
            print(
                f"{name}: {column.mean():.2%} with a standard error of {column.std() / num_runs**0.5:.2%}"
            )
    return runs


def _row(name: str, train_error: float, test_error: float, hidden: float, known: float) -> str:
    ratio = f"{hidden / known:.3f}" if known else "-"  # 0 until a member has been in a batch
    return f"{name:>4}  {train_error:11.2%}  {test_error:10.2%}  {hidden:8.5f}  {known:13.5f}  {ratio:>5}"


if __name__ == "__main__":
    run_command(train)
