"""Evaluates the members of ``LeaveOneOutBound``, and some validation examples beside them.

The callback hands the losses to its metric.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import Tensor

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._data.batches import FixedBatches
from lightning_cmi._data.contents import leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import shared_examples
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import internals, sources
from lightning_cmi._lightning.evaluator import Evaluator, Loss
from lightning_cmi._lightning.progress import Advance, progress_bar
from lightning_cmi._state.randomness import Streams


class Losses(NamedTuple):
    """One evaluation, in float64 on the host. An example whose scores are NaN has the loss NaN."""

    #: Each member's loss, (num_members,).
    members: Tensor
    #: The mean loss of some validation examples, a scalar. None if there are none.
    held_out: Tensor | None


class MemberLosses(Evaluator):
    """Evaluates the members, and as many validation examples, during one fit.

    Every process evaluates all members, so reading a value needs no exchange between processes.
    The arguments are those of ``Evaluator``, with the members as its sample.

    Attributes:
        cost: The number of examples in one evaluation.
    """

    def __init__(
        self, trainer: Any, ranks: Ranks, members: Sample, loss: Loss | None, seed: int
    ) -> None:
        super().__init__(trainer, members, loss, seed)
        self._held_out = _held_out_batches(trainer, ranks, members, self._nominal_size, self._seed)
        self.cost = self.batches.num_examples
        if self._held_out:
            self.cost += self._held_out.num_examples

    def measure(self) -> Losses:
        """Evaluate the members and the validation examples at the current weights."""
        held_out = None
        with self._progress_bar(self.cost) as advance, self._side_pass():
            with self._tallying():
                members = self._all_losses(_counted(self.batches, advance))
            if self._held_out:
                held_out = self._all_losses(_counted(self._held_out, advance)).mean()
        return Losses(members, held_out)

    def try_out(self) -> Tensor:
        """Before training: each member's loss, (num_members,).

        One batch of the validation examples runs too, so that a loss which cannot take them fails
        before the first update.
        """
        with self._progress_bar(self.batches.num_examples) as advance, self._side_pass():
            members = self._all_losses(_counted(self.batches, advance))
            if self._held_out:
                self._batch_losses(*next(iter(self._held_out)))
        return members

    def _progress_bar(self, total: int) -> AbstractContextManager[Advance]:
        return progress_bar(self._trainer, "Evaluating the members", total)


def _counted(batches: FixedBatches, advance: Advance) -> Iterator[tuple[Any, int]]:
    """The batches with their sizes. Each advances the progress bar once it is done."""
    for batch, size in batches:
        yield batch, size
        advance(size)


def _held_out_batches(
    trainer: Any, ranks: Ranks, members: Sample, size: int, seed: int
) -> FixedBatches | None:
    """As many validation examples as there are members, for ``risk/held_out``.

    It is None unless there is exactly one validation loader, whose examples are not the training
    set's but have the same form.
    """
    if not trainer.limit_val_batches:
        return None
    found = sources.validation_sources(trainer, ranks)
    if len(found) != 1:
        return None
    (source,) = found
    if source is None or not len(source.indices):
        return None
    if shared_examples(source, members.source) or _form(source) != _form(members.source):
        return None
    with Streams().forked():  # the user's `val_dataloader` may draw random numbers
        (loader,) = internals.validation_loaders(trainer)
    held_out = Sample.choose(source, len(members.indices), seed, "held out")
    return FixedBatches(held_out, loader.collate_fn, size, seed)


def _form(source: Source) -> list[int]:
    """The number of dimensions of each tensor in a source's first example."""
    (example,) = source.draw(source.indices[:1], seed=0)
    return [leaf.ndim for leaf in leaves(example)]
