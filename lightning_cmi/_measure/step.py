"""What an engine is given: one update as it was recorded, and the means to run its training step again."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._measure.calibration.plan import Reading
from lightning_cmi._measure.comparisons.weighting import Clipping
from lightning_cmi._optim.base import Update
from lightning_cmi._state.randomness import Streams

#: What code raises when it is given a batch of a size or form that it was not written for.
_BAD_BATCH = (
    RuntimeError,
    ValueError,
    TypeError,
    LookupError,
    AssertionError,
    ArithmeticError,
    AttributeError,
)


class NeedsReplay(Exception):
    """The layer-wise engine cannot serve this step. The message completes "because ..."."""


class BatchRejected(NeedsReplay):
    """The user's own code fails on a side batch of ``size`` examples, also without us."""

    def __init__(self, error: Exception, size: int, real_size: int) -> None:
        self._cause, self._is_shorter = f"{type(error).__name__}: {error}", size < real_size
        super().__init__(f"the training step fails on a side batch of {size} ({self._cause})")

    @property
    def advice(self) -> str:
        """For the user, if this was the real batch after a swap, which even replay needs."""
        if self._is_shorter:
            return (
                f"The training step fails on a batch with one example fewer ({self._cause}). "
                "Let it take batches of any size."
            )
        return (
            f"The training step fails with a twin in the batch ({self._cause}). Twins must have the form of training "
            "examples: pass `twins=`, a held-out dataset with the training transforms."
        )


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One real call of the training step."""

    indices: Sequence[int]
    examples: Sequence[Any]  # before collation; empty where no side pass can need them
    context: Any  # whatever the runner needs to run it again
    member_rows: Sequence[int] = ()
    loss: Tensor | None = None  # weighted as the runner's; None if the step returned None
    reading: Reading | None = None  # what was read from the real pass
    has_drawn: bool = False  # whether the training step drew from one of torch's generators
    is_plainly_made: bool = True  # by the default ``collate_fn``, and without a hook of the user's

    @property
    def size(self) -> int:
        return len(self.indices)


@dataclass(frozen=True)
class Step:
    """One update, as this process saw it. Lists of tensors follow ``update.params``."""

    number: int  # from 1, in this fit
    update: Update
    micro_batches: list[MicroBatch]
    raw: list[Tensor]  # the gradient as the backward passes left it, over all processes
    final: list[Tensor]  # G
    clipping: Clipping
    has_hooks: bool  # user code runs between the backward pass and the update
    is_edited: bool  # the gradient is known to be changed, other than by ``clipping``
    world_size: int
    rate: float | None  # of Poisson sampling, if a test is not told the batches

    @property
    def is_one_pass(self) -> bool:
        """Whether ``raw`` comes from a single micro-batch."""
        return self.world_size == 1 and len(self.micro_batches) == 1


class Runner(Protocol):
    """Runs the user's training step on the side."""

    module: nn.Module
    streams: Streams
    #: What losses are multiplied by before a backward pass, against underflow.
    scale: Tensor | float

    @property
    def weight(self) -> float:
        """What a micro-batch's loss is multiplied by on its way into G: 1/(accumulation factor × processes)."""

    def isolated(self, *, copy_weights: bool) -> AbstractContextManager[None]:
        """Whatever the side passes inside do to the module and the random streams is undone afterwards."""

    def collate(self, micro: MicroBatch, examples: Sequence[Any]) -> Any:
        """What the ``collate_fn`` makes of some examples, with the random state that ``micro`` had."""

    def make_batch(self, micro: MicroBatch, examples: Sequence[Any], rewind: bool = True) -> Any:
        """Go back to the module's state before ``micro``, and make a batch as it was made."""

    def loss(self, micro: MicroBatch, batch: Any) -> Tensor | None:
        """The loss times ``weight``, with the random state that ``micro`` had."""

    def edit_gradient(self, params: list[Tensor], raw: list[Tensor]) -> list[Tensor]:
        """What clipping and the module's hooks make of a gradient."""


def side_loss(
    runner: Runner,
    micro: MicroBatch,
    examples: Sequence[Any],
    mode: Any = None,
    rewind: bool = True,
) -> Tensor | None:
    """The loss of other examples than the real ones, under a dispatch ``mode`` of ours if one is given.

    An error counts as the user's code rejecting these examples only if it comes again without the mode, and does not
    come with the real examples. Every other error surfaces as it is.
    """

    def run(chosen: Sequence[Any]) -> Tensor | None:
        return runner.loss(micro, runner.make_batch(micro, chosen, rewind))

    try:
        with mode or nullcontext():
            return run(examples)
    except (UnsupportedSetupError, torch.OutOfMemoryError):
        raise
    except _BAD_BATCH as error:
        run(micro.examples)
        try:
            run(examples)
        except type(error):
            raise BatchRejected(error, len(examples), micro.size) from error
        raise
