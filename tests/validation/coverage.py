"""How often does a 95% interval cover the many-run value, on the quick start's digits MLP?

python -m tests.validation.coverage FOLDER [--runs 200]
"""

import argparse
import logging
import random
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from examples.quickstart import Classifier, digits
from lightning_cmi import CMIBound
from lightning_cmi._base.stored import write_json
from lightning_cmi._report.pooling import estimates
from lightning_cmi._report.runs import load_runs
from lightning_cmi.functional._intervals import standard_error
from lightning_cmi.metrics import CMI, Li, Negrea, TotalVariation
from lightning_cmi.metrics._keyed import Sums
from tests.helpers.setups import QUIET

BOUNDS = [metric.keys[0].name for metric in (CMI, TotalVariation, Negrea, Li)]


class Keeper(pl.Callback):
    """Writes the sums after each step that has a file."""

    def __init__(self, bound, files):
        self.bound, self.files = bound, files

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step in self.files:
            write_json(self.bound.state_dict(), str(self.files[trainer.global_step]))


def train(seed, files):
    """One run, with a fresh split, start and noise."""
    torch.manual_seed(seed)
    members, held_out = ([(x, int(y)) for x, y in part] for part in digits())  # lists load faster
    bound = CMIBound(held_out)
    trainer = pl.Trainer(**QUIET, callbacks=[bound, Keeper(bound, files)], max_epochs=1, limit_val_batches=0)
    full_batches = [list(range(len(members)))] * max(files)  # in one epoch, which saves the reports
    trainer.fit(Classifier(), DataLoader(members, batch_sampler=full_batches))


def pooled(runs):
    """The product's estimates, from the sums of runs that share nothing."""
    return {key.name: found for key, found in estimates([[readings] for readings in runs]).items()}


def over_pairs(key, sums):
    """The interval that takes the pairs to be independent."""
    return sums[key].key.interval(sums[key].sums, None).tolist()


def normal_interval(key, sums):
    """The mean ± 1.96 standard errors, for comparison."""
    estimator = sums[key].key
    values = estimator.values(sums[key].sums)
    return estimator.of_means(
        (values.mean() + standard_error(values) * torch.tensor([-1.96, 1.96])).clamp_min(0)
    ).tolist()


def quarter(reading, start):
    sums = Sums(**{name: values[start::4] for name, values in vars(reading.sums).items()})
    return reading._replace(sums=sums, llr=getattr(sums, "llr", None))


def trials(runs):
    """For each way of making an interval: its name, and a list of (the runs used, each bound's two ends)."""

    def ends(used):
        return {key: (found.low, found.high) for key, found in pooled(used).items()}

    count, rng = len(runs[0]["bound/cmi"].sums.kl), random.Random(0)
    yield f"1 run, {count} pairs", [([i], ends([sums])) for i, sums in enumerate(runs)]
    tails = [([i], {key: over_pairs(key, sums) for key in BOUNDS}) for i, sums in enumerate(runs)]
    yield f"1 run, {count} pairs, without the allowance for shared noise", tails
    normal = [([i], {key: normal_interval(key, sums) for key in BOUNDS}) for i, sums in enumerate(runs)]
    yield f"1 run, {count} pairs, normal interval", normal
    quarters = [(i, {key: quarter(sums[key], j) for key in BOUNDS}) for i, sums in enumerate(runs) for j in range(4)]
    yield f"1 run, {count // 4} pairs", [([i], ends([sums])) for i, sums in quarters]
    for size in (size for size in (2, 3, 10) if size < len(runs)):
        choices = [rng.sample(range(len(runs)), size) for _ in range(3 * len(runs))]
        yield f"{size} runs pooled", [(chosen, ends([runs[i] for i in chosen])) for chosen in choices]


def report(step, runs):
    """Each interval is held against the value from all the runs that it did not use."""
    print(f"\nAfter {step} steps: covered (interval too low, too high), median width over the value")
    print("", *BOUNDS, sep=" | ")
    found = pooled(runs)
    print(f"{len(runs)} runs", *(f"{found[key].value:.3f} ± {found[key].error:.3f}" for key in BOUNDS), sep=" | ")
    sums = {key: torch.stack([run[key].key.values(run[key].sums) for run in runs]) for key in BOUNDS}
    for name, made in trials(runs):
        others = [[i for i in range(len(runs)) if i not in used] for used, _ in made]
        cells = []
        for key in BOUNDS:
            truth = torch.stack([runs[0][key].key.combine(sums[key][rest].flatten()) for rest in others])
            low, high = torch.tensor([ends[key] for _, ends in made]).T
            under, over = (high < truth).double().mean(), (low > truth).double().mean()
            cells.append(f"{1 - under - over:.1%} ({under:.1%}, {over:.1%}), {((high - low) / truth).median():.2f}")
        print(name, *cells, sep=" | ")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps each run's sums; runs found there are not repeated")
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first_seed", type=int, default=100)
    parser.add_argument("--steps", type=int, nargs="+", default=[30, 300])
    options = parser.parse_args(arguments)
    warnings.filterwarnings("ignore", ".*(many workers|logging interval|LeafSpec|no `val_dataloader`)")
    options.folder.mkdir(parents=True, exist_ok=True)
    seeds = range(options.first_seed, options.first_seed + options.runs)
    runs = [{step: options.folder / f"seed_{seed}_step_{step}.json" for step in options.steps} for seed in seeds]
    for seed, files in zip(seeds, runs, strict=True):
        if not all(path.exists() for path in files.values()):
            train(seed, files)
    for step in options.steps:
        report(step, [load_runs(files[step])[0].readings for files in runs])


if __name__ == "__main__":
    logging.disable(logging.INFO)
    main()
