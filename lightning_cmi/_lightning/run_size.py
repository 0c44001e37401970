"""How many members a callback follows by default, given how much training is planned.

Each member costs a side pass or some evaluations, however short the run is. So a short run follows
fewer of them.
"""

import math
from typing import Any, NamedTuple

from lightning_fabric.utilities.data import sized_len

from lightning_cmi._data.loaders import poisson_rate

#: With fewer, an interval would be too wide to be of use.
_FEWEST = 64


class Default(NamedTuple):
    """A callback's most members by default, and the examples that training is to see for each."""

    most: int
    examples_each: int


#: A pair is the dearer of the two, since its twin takes a forward and a backward pass.
PAIRS = Default(most=256, examples_each=32)
MEMBERS = Default(most=1024, examples_each=16)


def default_count(trainer: Any, default: Default) -> int:
    """The number of members for a new run: the most, halved until the planned training affords it.

    It depends on the settings alone, so runs that differ in their seeds get the same number.
    """
    affordable = _planned_examples(trainer) / default.examples_each
    count = default.most
    while count > max(affordable, _FEWEST):
        count //= 2
    return count


def batches_per_update(trainer: Any) -> int:
    """How many batches one process accumulates for an update. An epoch's end cuts that short."""
    return max(1, min(trainer.accumulate_grad_batches, trainer.num_training_batches))


def _planned_examples(trainer: Any) -> float:
    """How many examples all processes are to train on, with repeats. Infinite if that is open."""
    updates = trainer.estimated_stepping_batches
    if updates < 0:
        return math.inf
    return updates * batches_per_update(trainer) * _examples_per_batch(trainer)


def _examples_per_batch(trainer: Any) -> float:
    """The examples in one batch of each process together, on average if that varies."""
    loader = trainer.train_dataloader
    if rate := poisson_rate(loader):
        return rate * len(loader.dataset)
    if size := getattr(loader.batch_sampler, "batch_size", None):
        return min(size * trainer.world_size, len(loader.dataset))
    if num_batches := sized_len(loader):
        return len(loader.dataset) / num_batches
    return math.inf
