"""Interrupts small fits at random, and checks each as the tests do.

python -m tests.validation.interrupts signals 400   # SIGINT from a timer, at a random moment
python -m tests.validation.interrupts lines 400     # KeyboardInterrupt raised at a random line of the package
"""

import collections
import contextlib
import logging
import os
import random
import signal
import sys
import time
import traceback
import warnings

import torch

from lightning_cmi._lightning import assumptions
from tests.helpers.interrupts import FITS, AtLine, Fit, raise_interrupt, undisturbed


def after_seconds(seconds):
    @contextlib.contextmanager
    def timer():
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    return timer


def moments(kind, mode, chance):
    """Endless ways to interrupt a fit. Lines are drawn by their place in the source, so that rare ones come too."""
    start = time.perf_counter()
    Fit(kind).run()
    seconds = time.perf_counter() - start
    Fit(kind).run(trace := AtLine())
    while True:
        if mode == "signals":
            yield after_seconds(chance.uniform(0, seconds))
        else:
            place = chance.choice(list(trace.runs))
            yield AtLine(place, raise_interrupt, skip=chance.randrange(trace.runs[place]))


def outcome(kind, moment):
    assumptions.finished_weights.clear()
    fit = Fit(kind)
    try:
        if not fit.run(moment):
            return "not interrupted"
        return "refuses to be read" if fit.check() is None else "right"
    except Exception:
        print(kind, getattr(moment, "place", ""), traceback.format_exc(limit=-2))
        torch.set_default_dtype(torch.float32)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        return "WRONG"


def main(mode, count, seed=0):
    chance = random.Random(seed)
    for kind in FITS:
        undisturbed(kind)
        ways = moments(kind, mode, chance)
        print(
            kind,
            dict(collections.Counter(outcome(kind, next(ways)) for _ in range(count // len(FITS)))),
            flush=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job starts with it ignored
    main(sys.argv[1], *map(int, sys.argv[2:]))
