"""Interrupts small fits at random, and checks each as the tests do.

The first command sends SIGINT from a timer, at a random moment. The second raises KeyboardInterrupt
at a random line of the package.

    python -m tests.validation.interrupts signals 400
    python -m tests.validation.interrupts lines 400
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
    """What makes a context in which this process gets SIGINT after so many seconds."""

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
    """Yield endless ways to interrupt a fit.

    Lines are drawn by their place in the source, so that rarely run ones come too.
    """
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
    """Interrupt one fit, and say in a few words how it was left."""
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
    """Share ``count`` interrupts among the kinds of fit, and print each kind's outcomes."""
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
    # A background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main(sys.argv[1], *map(int, sys.argv[2:]))
