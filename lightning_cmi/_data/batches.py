"""Batches of the examples that are evaluated again and again, fetched and collated only once.

``LeaveOneOutBound`` needs each member's loss at every report. ``_lightning/evaluator.py`` runs the
model on these batches to get them.
"""

import copy
import math
from collections.abc import Callable, Iterator
from itertools import cycle, islice, pairwise
from typing import Any

from lightning_cmi._data.appearance import example_length
from lightning_cmi._data.collator import Collator
from lightning_cmi._data.contents import digest
from lightning_cmi._data.sample import Sample

#: Under how many seeds one batch is collated, to see whether the ``collate_fn`` is random.
_NUM_TRIAL_DRAWS = 4
#: So many examples are enough to show that a model has changed.
_FEW = 4


class FixedBatches:
    """A sample's examples in their order, in batches that are kept on the host.

    Any augmentation is drawn once. One draw serves every step, since training does not depend on
    it.

    Args:
        sample: The examples.
        collate_fn: The loader's.
        size: The most examples that a batch may hold.
        seed: For the augmentation, in the dataset and in the ``collate_fn``.

    Attributes:
        num_examples: How many examples all batches hold together.
        is_random: Whether collating twice can give two results.
        are_single: Whether each example has a batch of its own. That is so if the ``collate_fn``
            may mix or reorder examples, because a row could then not be matched with its example.
    """

    def __init__(
        self, sample: Sample, collate_fn: Callable[[Any], Any], size: int, seed: int
    ) -> None:
        self._collator = Collator(collate_fn, sample.source.dataset)
        self._seed = seed
        examples = sample.draw(range(len(sample.indices)), seed)
        self.num_examples = len(examples)
        is_custom = not self._collator.is_default
        self.is_random = is_custom and self._collates_randomly(examples[:size])
        self.are_single = self.is_random or (is_custom and self._reorders(examples))

        num_batches = len(examples) if self.are_single else math.ceil(len(examples) / size)
        edges = [len(examples) * number // num_batches for number in range(num_batches + 1)]
        groups = [examples[start:stop] for start, stop in pairwise(edges)]
        self._batches = [
            (self._collate(group, draw), len(group)) for draw, group in enumerate(groups)
        ]
        self._first_few = groups[0][:_FEW]
        self._trial_examples = _short_then_long(examples, count=len(groups[0]))

    def __iter__(self) -> Iterator[tuple[Any, int]]:
        """Yield each batch with its size. The batch is a copy, since hooks may edit it in place."""
        return ((copy.deepcopy(batch), size) for batch, size in self._batches)

    def first_few(self) -> tuple[Any, int]:
        """A new batch of the first few examples, with its size."""
        return self._collate(self._first_few), len(self._first_few)

    def in_other_company(self) -> tuple[Any, Any, int]:
        """Make two batches that show whether an example's loss depends on the rest of its batch.

        Returns:
            A batch, the same with its later half replaced by copies of its first example, and the
            size of each. If examples differ in length, the second batch needs less padding.
        """
        examples = self._trial_examples
        num_replaced = len(examples) // 2
        altered = examples[: len(examples) - num_replaced] + [examples[0]] * num_replaced
        return self._collate(examples), self._collate(altered), len(examples)

    def _collate(self, examples: list[Any], draw: int = 0) -> Any:
        return self._collator.seeded(examples, self._seed + draw)

    def _collates_randomly(self, examples: list[Any]) -> bool:
        outcomes = {digest(self._collate(examples, draw)) for draw in range(_NUM_TRIAL_DRAWS)}
        return len(outcomes) > 1

    def _reorders(self, examples: list[Any]) -> bool:
        """Whether two different examples give the same batch in either order, as under sorting."""
        for first, second in pairwise(examples):
            if digest(first) == digest(second):
                continue
            if digest(self._collate([first, second])) == digest(self._collate([second, first])):
                return True
        return False


def _short_then_long(examples: list[Any], count: int) -> list[Any]:
    """A batch of ``count`` examples, whose longest ones are all in its later half.

    If all examples are equally long, it has the first ones.
    """
    ascending = sorted(examples, key=example_length)
    longest = example_length(ascending[-1])
    shorter = [example for example in ascending if example_length(example) < longest]
    if not shorter:
        return examples[:count]
    num_long = count // 2
    return [*islice(cycle(shorter), count - num_long), *ascending[len(ascending) - num_long :]]
