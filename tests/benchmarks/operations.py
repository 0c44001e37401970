"""Counts what a step would cost a GPU besides its arithmetic: kernel launches, and waits.

It runs on the CPU, with the checks deferred as on an accelerator. Each of torch's operations stands
for one launch, and each read of a tensor's values for one wait.
"""

import logging
import warnings
from contextlib import ExitStack
from dataclasses import replace

import pytorch_lightning as pl

from tests.benchmarks.workloads import WORKLOADS
from tests.helpers.accelerator import deferred_checks
from tests.helpers.reads import Reads

NAMES = ("mlp", "mlp-left-out", "mlp-hidden", "cnn", "cnn-certificate", "bert-2000")
#: The steps that are counted: 32 without a report, and then Lightning's first logging step.
FIRST, REPORT = 17, 49


class Counts(pl.Callback):
    """Counts the ordinary steps together, and the step that reports by itself."""

    def __init__(self):
        self.steps, self.report, self.stack = Reads(), Reads(), ExitStack()

    def on_train_batch_start(self, trainer, *_):
        """Go on to the next stretch, or stop."""
        trainer.should_stop = trainer.global_step > REPORT
        if trainer.global_step in (FIRST, REPORT, REPORT + 1):
            self.stack.close()
        if reads := {FIRST: self.steps, REPORT: self.report}.get(trainer.global_step):
            self.stack.enter_context(reads.counting())


def count(workload, *, watched):
    """Operations and waits per ordinary step, and the waits of a step that reports."""
    module, loader, held_out = workload.build()
    counts = Counts()
    callbacks = [counts, *(workload.callbacks(held_out) if watched else [])]
    on_cpu = replace(workload, trainer={"accelerator": "cpu"})
    with deferred_checks():
        on_cpu.fit(module, loader, callbacks)
    num_steps = REPORT - FIRST
    per_step = counts.steps.num_operations / num_steps, counts.steps.counts.total() / num_steps
    return *per_step, counts.report.counts.total()


def print_operations():
    """Print a line for each of ``NAMES``."""
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    for name in NAMES:
        plain, watched = (count(WORKLOADS[name], watched=x) for x in (False, True))
        operations, waits, report = (more - less for less, more in zip(plain, watched, strict=True))
        print(
            f"{name:20} {plain[0]:.0f} operations per step, and {operations:.0f} more; "
            f"{waits:g} more waits per step, and {report} more at a report",
            flush=True,
        )
