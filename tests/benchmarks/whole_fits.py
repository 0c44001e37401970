"""Times whole fits of 200 updates, as a first trial is: with the callback's start and reports."""

import logging
import warnings

import numpy as np

from lightning_cmi import CMIBound
from tests.benchmarks.turns import now
from tests.benchmarks.workloads import CNN, MLP

UPDATES = 200
#: Each with its workload, and how often it is timed with and without the callback.
WHOLE_FITS = {"mlp-fit": (MLP, 8), "cnn-fit": (CNN, 2)}


def seconds(workload, *, watched, updates=UPDATES):
    """The time of one ``Trainer.fit``. Its data and weights are the same every time."""
    module, loader, held_out = workload.build()
    callbacks = [CMIBound(held_out, num_pairs=256)] if watched else []
    start = now()
    workload.fit(module, loader, callbacks, max_steps=updates)
    return now() - start


def print_whole_fit(name):
    """Time one of ``WHOLE_FITS``, without the callback and with it in turn, and print a line."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    workload, repeats = WHOLE_FITS[name]
    seconds(workload, watched=True, updates=2)  # imports and the like
    times = [[seconds(workload, watched=x) for x in (False, True)] for _ in range(repeats)]
    plain, watched = np.array(times).T
    error = (watched / plain).std(ddof=1) / repeats**0.5
    print(
        f"{name:20} ratio {watched.mean() / plain.mean():.3f} ± {error:.3f}"
        f"   plain fit {plain.mean():.1f} s",
        flush=True,
    )
