"""How often does a 95% interval cover the value of many runs?

python -m tests.validation.coverage
"""

import argparse
import random

import torch

from lightning_cmi._base.run import Run
from lightning_cmi._report.pooling import estimates
from lightning_cmi.metrics._collection import RunMetrics, member_metrics, pair_metrics
from lightning_cmi.metrics._own import TERMS
from tests.validation.simulation import (
    Runs,
    Training,
    digits,
    normal_inputs,
    random_labels,
    sign_labels,
)

KEYS = ("risk/bound", "bound/tv", "bound/cmi", "bound/negrea", "bound/li")
QUICKSTART = Training(digits, (64, 32, 10), beta=1e4)
#: Each with its steps and its runs.
SETUPS = {
    "MLP, 5 steps": (QUICKSTART, 5, 200),
    "MLP, 30 steps": (QUICKSTART, 30, 200),
    "MLP, 300 steps": (QUICKSTART, 300, 100),
    "linear, hidden batches": (Training(digits, (64, 10), beta=2e3, rate=0.1), 100, 100),
    "random labels": (Training(normal_inputs(random_labels), (40, 1), beta=30), 40, 200),
    "sign labels": (Training(normal_inputs(sign_labels, 256, 256), (40, 1), beta=1e3), 30, 200),
}
#: How many runs are simulated together.
AT_ONCE = 10


def follow(training, steps, count):
    """Make some runs with both callbacks' metrics, at their default sizes.

    Returns:
        For each run, its readings by key.
    """
    runs = Runs(training, count)
    sizes = [min(default, runs.train[1].shape[1]) for default in (1024, 256)]
    settings = {"decision": "bayes", "hide_batches": training.rate < 1}
    collections = [(RunMetrics(), RunMetrics()) for _ in range(count)]
    for both in collections:
        for metrics, make, size in zip(both, (member_metrics, pair_metrics), sizes, strict=True):
            metrics.restart(
                [x for x in make(Run(0, settings, [], list(range(size)))) if x.keys[0].name in KEYS]
            )
    for _ in range(steps):
        found = runs.step(*sizes)
        for k, both in enumerate(collections):
            for metrics, terms in zip(both, found, strict=True):
                metrics.update(**{name: terms[name][k] for name in TERMS if name in terms})
    for (members, _), errors in zip(collections, runs.errors(*runs.train), strict=True):
        members["risk/bound"].set_loss(errors[: sizes[0]])
    return [
        {x.key.name: x for one in both for x in one.readings() if x.key.name in KEYS}
        for both in collections
    ]


def coverage(runs, choices, change=lambda reading: reading):
    """For each key, the share of intervals that hold the value of the runs they did not use.

    Beside it stands their median width, over that of ± 1.96 times the estimates' real spread. Each
    of ``choices`` lists the runs that one interval pools, after ``change`` has acted on their
    readings.
    """
    made = [
        estimates([[{name: change(x) for name, x in runs[k].items()}] for k in chosen])
        for chosen in choices
    ]
    for name in KEYS:
        key = runs[0][name].key
        means = torch.stack([key.values(run[name].sums).mean() for run in runs])
        truth = key.of_means(
            torch.stack([(means.sum() - means[x].sum()) / (len(runs) - len(x)) for x in choices])
        )
        value, low, high = torch.tensor([(x[key].value, x[key].low, x[key].high) for x in made]).T
        width = (high - low).median() / (3.92 * value.std())
        yield f"{100 * ((low <= truth) & (truth <= high)).double().mean():.1f} ({width:.1f})"


def main(arguments=None):
    """Print the table of coverages."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--scale", type=float, default=1, help="a factor on the numbers of runs")
    options = parser.parse_args(arguments)
    print("Percent covered (width)", "runs in all", *KEYS, sep=" | ")
    for name in options.setups:
        training, steps, count = SETUPS[name]
        torch.manual_seed(list(SETUPS).index(name))
        runs = [
            x
            for _ in range(round(options.scale * count / AT_ONCE))
            for x in follow(training, steps, AT_ONCE)
        ]
        singles, rng = [[k] for k in range(len(runs))], random.Random(0)
        rows = {
            "1 run": coverage(runs, singles),
            "1 run, independent pairs": coverage(
                runs, singles, lambda reading: reading._replace(widening=1)
            ),
            "3 runs": coverage(
                runs, [rng.sample(range(len(runs)), 3) for _ in range(2 * len(runs))]
            ),
        }
        for row, cells in rows.items():
            print(f"{name}, {row}", len(runs), *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
