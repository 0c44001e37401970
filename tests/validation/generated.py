"""Is any value silently wrong, or any separable step stopped, in trainings generated from a seed?

python -m tests.validation.generated [--count 5000] [--first_seed 0] [--workers 2] [--device cuda]

With `--certificate`, `RiskCertificate` watches those for which it has an oracle.

Of the default 5,000 seeds, two are known to be wrong. In both, a coupling lasts a few steps and
spares the checked examples:

- 36 takes a maximum over padding behind a frozen body, in its last step.
- 717 has a hinge loss, and drops the examples below the batch's median score.

With `--certificate`, three seeds with a replayed sum differ from the oracle in how they scale it.
Their stand-ins still read only the other folds, so those certificates hold:

- In 1014 and 2288, a fold leaves one row, which does not show that the loss is a sum.
- In 459, a part of a sum over the hardest examples is taken for a penalty.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.helpers import device
from tests.helpers.generated.outcome import outcome_of
from tests.helpers.generated.recipe import draw_recipe, with_folds


def start_worker(chosen_device):
    """Make a worker process quiet and single-threaded, and choose its device."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    device.chosen = chosen_device
    if chosen_device == "cuda":  # training must be bit-identical with and without the callback
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(mode=True, warn_only=True)


def run(recipe):
    """The outcome of one training. If it crashes, its seed is printed."""
    try:
        return outcome_of(recipe)
    except BaseException:
        print(f"seed {recipe.seed} has crashed", flush=True)
        raise


def main():
    """Print each fault and a tally of the outcomes, and fail if there was a fault."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--device", choices=["cuda", "mps"])
    parser.add_argument("--certificate", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.count)
    recipes = [draw_recipe(seed) for seed in seeds]
    if options.certificate:
        recipes = [with_folds(recipe) for recipe in recipes if recipe.has_fold_oracle]
    tally = Counter()
    faults = 0
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, start_worker, (options.device,)) as executor:
        for recipe, outcome in zip(recipes, executor.map(run, recipes, chunksize=5), strict=True):
            kind = "coupled" if recipe.may_stop else "separable"
            reading = "deferred" if recipe.is_deferred else "at once"
            tally[kind, reading, outcome.result, outcome.engine or "no engine"] += 1
            if outcome.result == "wrong" or (outcome.result == "stopped" and not recipe.may_stop):
                faults += 1
                habits = {name: sorted(steps) for name, steps in recipe.habits.items()}
                print(
                    f"seed {recipe.seed}, {reading}: {outcome.result}, {outcome.detail[:90]}",
                    recipe.averages,
                    habits,
                    flush=True,
                )
    for key, count in sorted(tally.items()):
        print(f"{count:6}", ", ".join(key))
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
