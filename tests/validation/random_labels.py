"""Do the bounds stand above a known truth? With random labels the true 0-1 risk is exactly ½.

python -m tests.validation.random_labels [--cases NAME ...] [--scale 0.1]
"""

import argparse
import logging
import math
import sys
import time
import warnings
from dataclasses import dataclass, replace

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_cmi import CMIBound, LangevinDynamics, NoisyOptimizer, PoissonSampler, pool_runs
from tests.helpers.setups import QUIET

ROOTS_OF_MEANS = ("bound/cmi", "bound/negrea", "bound/li")
KNOWN_BATCHES = "diagnostics/tv_known_batches"


@dataclass(frozen=True)
class Case:
    """Logistic regression without bias, from zero, on normal inputs of mean squared length 1."""

    beta: float = 30.0
    adam_noise: float | None = None
    n: int = 16
    dimensions: int = 40
    steps: int = 40
    lr: float = 0.5
    batch_size: int | None = None
    hidden: bool = False
    dropout: float = 0.0
    clip: float | None = None
    clip_by: str = "norm"
    augment: bool = False
    data_sets: int = 120
    runs: int = 1


LARGER = {"n": 96, "dimensions": 240, "batch_size": 24, "hidden": True, "data_sets": 50}
CASES = {
    **{f"beta {beta}": Case(beta=beta, data_sets=30, runs=8) for beta in (2, 30, 300)},
    "minibatches": Case(batch_size=4),
    "dropout": Case(beta=100, dropout=0.3),
    "clipping by norm": Case(beta=100, batch_size=8, clip=0.1),
    "clipping by value": Case(beta=300, steps=20, clip=0.01, clip_by="value", data_sets=60),
    "augmentation": Case(beta=100, augment=True, data_sets=80),
    "noisy Adam": Case(adam_noise=0.25, lr=0.05, batch_size=8),
    "hidden batches": Case(beta=3000, **LARGER),
    "hidden batches, Adam, dropout, augmentation": Case(
        adam_noise=0.04, lr=0.05, dropout=0.3, augment=True, **LARGER
    ),
}


class Jittered(TensorDataset):
    """A dataset with augmentation."""

    def __getitem__(self, index):
        """The inputs with fresh noise, and the label."""
        x, y = super().__getitem__(index)
        return x + 0.7 * torch.randn_like(x) / math.sqrt(len(x)), y


class Logistic(pl.LightningModule):
    """The model and the optimizer of a `Case`."""

    def __init__(self, case):
        super().__init__()
        self.case, self.dropout = case, nn.Dropout(case.dropout) if case.dropout else nn.Identity()
        self.linear = nn.Linear(case.dimensions, 1, bias=False)
        nn.init.zeros_(self.linear.weight)

    def training_step(self, batch):
        """The batch's mean logistic loss."""
        return F.binary_cross_entropy_with_logits(
            self.linear(self.dropout(batch[0]))[:, 0], batch[1]
        )

    def mistakes(self, x, y):
        """Each example's 0-1 loss, of shape (examples,)."""
        return ((self.linear(x)[:, 0] > 0) != y.bool()).double()

    def configure_optimizers(self):
        """Noisy Adam if the case has a noise for it, and otherwise Langevin dynamics."""
        case = self.case
        if case.adam_noise:
            return NoisyOptimizer(
                self.parameters(), torch.optim.Adam, gradient_noise=case.adam_noise, lr=case.lr
            )
        return LangevinDynamics(self.parameters(), lr=case.lr, beta=case.beta)


def fit(case, train, held_out, seed):
    """Make one run.

    Returns:
        Its callback, its true gap, and each pair's Δ: the twin's final loss minus the member's.
    """
    if case.hidden:
        loader = DataLoader(train, batch_sampler=PoissonSampler(case.n, case.batch_size / case.n))
    else:
        loader = DataLoader(train, case.batch_size or case.n, shuffle=case.batch_size is not None)
    module, callback = Logistic(case), CMIBound(held_out, seed=seed, hide_batches=case.hidden)
    clipping = {"gradient_clip_val": case.clip, "gradient_clip_algorithm": case.clip_by}
    pl.Trainer(**QUIET, **clipping, callbacks=[callback], max_steps=case.steps).fit(module, loader)
    members, twins, pairs = (
        module.mistakes(*train.tensors),
        module.mistakes(*held_out.tensors),
        callback.pairs(),
    )
    return callback, 0.5 - members.mean(), twins[pairs["twin"]] - members[pairs["member"]]


def one_data_set(case, seed):
    """Everything that is averaged, for one draw of the data."""
    torch.manual_seed(seed)
    x, y = (
        torch.randn(2, case.n, case.dimensions) / math.sqrt(case.dimensions),
        torch.randint(2, (2, case.n)).float(),
    )
    train, held_out = map(Jittered if case.augment else TensorDataset, x, y)
    callbacks, gaps, deltas = zip(
        *(fit(case, train, held_out, seed) for _ in range(case.runs)), strict=True
    )
    llr = torch.stack([callback.pairs()["llr"] for callback in callbacks])
    row = {
        "gap": torch.stack(gaps).mean(),
        "delta": torch.stack(deltas),
        "llr": llr,
        **pool_runs(callbacks),
    }
    if case.hidden:
        row[KNOWN_BATCHES] = torch.stack(
            [callback.compute()[KNOWN_BATCHES] for callback in callbacks]
        ).mean()
    return row


def study(case, first_seed=0):
    """For each quantity, one row per data set."""
    rows = [one_data_set(case, first_seed + index) for index in range(case.data_sets)]
    return {
        key: torch.stack([torch.as_tensor(row[key], dtype=torch.float64) for row in rows])
        for key in rows[0]
    }


def mean_and_error(values):
    """Data sets are independent; the pairs and runs of one data set are not."""
    values = torch.as_tensor(values).reshape(len(values), -1).mean(1)
    return float(values.mean()), float(values.std() / math.sqrt(len(values)))


def estimate(results, key):
    """A key's value and standard error. The mean over data sets goes inside any root."""
    if key in ROOTS_OF_MEANS:
        square, error = mean_and_error(results[key] ** 2)
        return math.sqrt(square), error / (2 * math.sqrt(square))
    return mean_and_error(results[key])


def identities(delta, llr):
    """Two differences whose expectation is 0 if llr is the true log-likelihood ratio."""
    belief = torch.tanh(llr / 2)
    return {
        "Δ - Δ t": mean_and_error(delta * (1 - belief)),
        "t - t²": mean_and_error(belief * (1 - belief)),
    }


def violations(results):
    """The bounds below the true gap, and the identities that fail, beyond Monte Carlo error."""
    gap, gap_error = estimate(results, "gap")
    # Three standard errors, or more for few data sets.
    slack = stats.t.ppf(stats.norm.cdf(3), len(results["gap"]) - 1)
    bounds = {key: estimate(results, key) for key in results if key.startswith("bound/")}
    found = [
        key
        for key, (value, error) in bounds.items()
        if not gap - value <= slack * math.hypot(error, gap_error)
    ]
    differences = identities(results["delta"], results["llr"])
    return found + [
        name for name, (value, error) in differences.items() if not abs(value) <= slack * error
    ]


def main(arguments=None):
    """Print a row for each case, and fail if there is any violation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies the number of data sets"
    )
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec)")
    keys = ["gap", "bound/tv", KNOWN_BATCHES, "bound/cmi_per_pair", *ROOTS_OF_MEANS, "pathwise/cmi"]
    print("case", "data sets × runs", *keys, "Δ - Δ t", "t - t²", "CPU seconds", sep=" | ")
    failures = []
    for name in options.cases:
        case, start = CASES[name], time.process_time()
        case = replace(case, data_sets=max(2, round(case.data_sets * options.scale)))
        results = study(case, first_seed=100_000 * list(CASES).index(name))
        found = [estimate(results, key) if key in results else None for key in keys]
        found += identities(results["delta"], results["llr"]).values()
        cells = ["" if cell is None else "{:.3f} ± {:.3f}".format(*cell) for cell in found]
        seconds = round(time.process_time() - start)
        print(name, f"{case.data_sets} × {case.runs}", *cells, seconds, sep=" | ", flush=True)
        failures += [f"{name}: {violation}" for violation in violations(results)]
    if failures:
        sys.exit(f"Beyond Monte Carlo error: {'; '.join(failures)}")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    main()
