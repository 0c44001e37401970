"""Times a workload with and without the callback.

Step time drifts within seconds on a shared machine. So two processes take turns, a few steps each,
on one core.
"""

import logging
import multiprocessing
import os
import resource
import time
import warnings
from dataclasses import astuple, dataclass
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch

from tests.benchmarks.workloads import WORKLOADS

# What the parent tells a training process that waits for its turn.
_GO_ON = True
_STOP = False
#: By default glibc hands freed memory back, in a pattern that differs between processes by a tenth
#: of a CNN's step. These variables stop that.
KEEP_FREED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def use_one_core():
    """Pin this process to one thread, on the same core as every other process that calls this."""
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def now():
    """The time in seconds, once the GPU has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Turns(pl.Callback):
    """Times everything between two turns: loading, the step, the callback and logging."""

    def __init__(self, pipe, warm_up, turn):
        self.pipe = pipe
        self.warm_up = warm_up
        self.turn = turn
        self.start = None

    def on_train_batch_start(self, trainer, *_):
        """At the end of a turn, send its time and wait. If told to stop, send the peak memory."""
        done = trainer.global_step - self.warm_up
        if done >= 0 and done % self.turn == 0:
            self.pipe.send(None if self.start is None else now() - self.start)
            if self.pipe.recv() == _STOP:
                self.pipe.send(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
                trainer.should_stop = True
            self.start = now()


def train(name, watched, pipe):
    """One timed process: train the workload, in the turns that come through the pipe."""
    use_one_core()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    workload = WORKLOADS[name]
    module, loader, held_out = workload.build()
    callbacks = [Turns(pipe, workload.warm_up, workload.turn)]
    if watched:
        callbacks += workload.callbacks(held_out)
    workload.fit(module, loader, callbacks)


@dataclass
class Comparison:
    """What the callback costs.

    Attributes:
        plain: Seconds per step without the callback.
        watched: Seconds per step with it.
        error: The standard error of their ratio.
        memory: The extra peak memory, in MB.
    """

    plain: float
    watched: float
    error: float
    memory: float


def compare(name, *, watched=True):
    """The `Comparison` of a workload. Unless ``watched``, neither process has the callback.

    Two copies of one process can differ by several percent, so short steps are timed in several
    fresh pairs.
    """
    found = [_one_pair(name, watched) for _ in range(WORKLOADS[name].repeats)]
    if len(found) == 1:
        return found[0]
    plain, other, _, memory = np.array([astuple(one) for one in found]).T
    return Comparison(
        plain.mean(), other.mean(), (other / plain).std(ddof=1) / len(found) ** 0.5, memory.mean()
    )


def _one_pair(name, watched):
    """The `Comparison` from one fresh pair of processes."""
    context, workload = multiprocessing.get_context("spawn"), WORKLOADS[name]
    pipes, processes = [], []
    for flag in (False, watched):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=train, args=(name, flag, theirs), daemon=True))
        with mock.patch.dict(os.environ, KEEP_FREED if workload.keeps_freed_memory else {}):
            processes[-1].start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    times = np.zeros((workload.steps // workload.turn, 2))
    for row in times:
        for side, pipe in enumerate(pipes):
            pipe.send(_GO_ON)
            row[side] = pipe.recv() / workload.turn
    peaks = []
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(_STOP)
        peaks.append(pipe.recv())
        process.join()
    plain, other = times.mean(0)
    error = (times[:, 1] - other / plain * times[:, 0]).std() / plain / len(times) ** 0.5
    return Comparison(plain, other, error, peaks[1] - peaks[0])
