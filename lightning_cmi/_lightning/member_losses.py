"""Evaluates the members of ``LeaveOneOutBound`` at the current weights.

The callback hands the losses to its metric. Every evaluation is a side pass in eval mode: the
module's state and the random streams are put back afterwards, so training does not notice it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from lightning_fabric.utilities.data import sized_len
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.batches import FixedBatches
from lightning_cmi._data.contents import digest, leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import shared_examples
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning import internals, sources
from lightning_cmi._lightning.evaluation import (
    class_scores,
    evaluating,
    mistakes,
    per_example,
    transferred,
)
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._state.randomness import Streams

#: The user's loss: a function of (module, batch) that gives one value per example.
Loss = Callable[[Any, Any], Any]
#: The batch size where the sampler does not tell one. It is small, so that it fits in memory.
_DEFAULT_BATCH_SIZE = 32
#: How many seeds a transfer hook is tried with. A random one may give two seeds the same batch.
_TRANSFER_TRIALS = 4
#: Scores that differ by less than this share are equal in any dtype. Kernels may round as in TF32.
_MIN_RTOL = 1e-3


class Losses(NamedTuple):
    """One evaluation, in float64 on the host. An example whose scores are NaN has the loss NaN."""

    #: Each member's loss, (num_members,).
    members: Tensor
    #: The mean loss of some validation examples, a scalar. None if there are none.
    held_out: Tensor | None


class MemberLosses:
    """Evaluates the members, and as many validation examples, during one fit.

    Every process evaluates all members, so reading a value needs no exchange between processes.

    Args:
        trainer: The fit's Trainer.
        ranks: The processes of the fit.
        members: The members, with the evaluation transforms.
        loss: The user's loss, or None for the 0-1 loss.
        seed: The run's seed. It fixes whatever is random in an evaluation.

    Attributes:
        batches: The members, in batches.
        batch_size: The number of examples in one training batch.
        cost: The number of examples in one evaluation.
    """

    def __init__(
        self, trainer: Any, ranks: Ranks, members: Sample, loss: Loss | None, seed: int
    ) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._loss = loss
        self._source = members.source
        self._runner = LightningRunner(trainer)
        self._seed = derive_seed("evaluation", seed)
        self._is_first_pass = True
        loader = trainer.train_dataloader
        size = _batch_size(loader)  # what fits in training also fits in eval mode
        self.batches = FixedBatches(members, loader.collate_fn, size, self._seed)
        self._held_out = _held_out_batches(trainer, ranks, members, size, self._seed)
        self.batch_size = min(size, len(members.source.indices))
        self.cost = self.batches.num_examples
        if self._held_out:
            self.cost += self._held_out.num_examples

    def measure(self) -> Losses:
        """Evaluate the members and the validation examples at the current weights."""
        held_out = None
        with self._side_pass():
            members = self._all_losses(self.batches)
            if self._held_out:
                held_out = self._all_losses(self._held_out).mean()
        return Losses(members, held_out)

    def is_augmented(self) -> bool:
        """Whether the dataset, the ``collate_fn`` or a transfer hook is random in an evaluation."""
        is_transfer_random = False
        with self._side_pass():
            if self._runner.transforms_batches:
                digests = {self._transferred_digest(seed) for seed in range(_TRANSFER_TRIALS)}
                is_transfer_random = len(digests) > 1
        return self._source.is_random or self.batches.is_random or is_transfer_random

    def depends_on_batch(self) -> bool:
        """Whether an example's loss or scores change with the rest of its batch.

        It evaluates two batches that have the same first half, and compares that half.
        """
        batch, changed_batch, size = self.batches.in_other_company()
        half = (size + 1) // 2
        outputs = self._losses_and_scores(batch, size)
        changed_outputs = self._losses_and_scores(changed_batch, size)
        return not all(
            _is_close(output[:half], changed[:half])
            for output, changed in zip(outputs, changed_outputs, strict=False)
        )

    def _transferred_digest(self, seed: int) -> bytes:
        """A hash of the first batch, after the transfer hooks have run with this seed."""
        self._runner.streams.seed(seed)
        batch, _ = next(iter(self.batches))
        return digest(transferred(self._trainer, self._module, batch))

    def _losses_and_scores(self, batch: Any, size: int) -> list[Tensor]:
        """A batch's losses, (size,), and the last output of shape (size, width) of any layer.

        The 0-1 loss alone would hide any change that flips no label. If no layer has such an
        output, the list holds only the losses.
        """
        scores: Tensor | None = None

        def keep_scores(layer: Any, inputs: Any, output: Any) -> None:
            nonlocal scores
            is_real_tensor = isinstance(output, Tensor) and output.is_floating_point()
            if is_real_tensor and output.shape[:-1] == (size,):
                scores = output.clone()

        with self._side_pass(), ExitStack() as hooks:
            for layer in self._module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):  # those take no hooks
                    hooks.enter_context(layer.register_forward_hook(keep_scores))
            losses = self._batch_losses(batch, size)
        # The losses get the dtype that they were computed in, since it sets the tolerance.
        if scores is None:
            return [losses.float()]
        return [losses.to(scores.dtype), scores]

    @contextmanager
    def _side_pass(self) -> Iterator[None]:
        """Inside, the module is in eval mode with seeded random streams, and leaves no trace."""
        copy_weights = self._is_first_pass
        self._is_first_pass = False
        with (
            self._runner.isolated(copy_weights=copy_weights),
            evaluating(self._trainer, self._module),
        ):
            self._runner.streams.seed(self._seed)
            # Eval mode would otherwise recompile the user's code.
            with torch.compiler.set_stance("force_eager"):
                yield

    def _all_losses(self, batches: FixedBatches) -> Tensor:
        """The loss of each example of some batches, (examples,)."""
        return torch.cat([self._batch_losses(batch, size) for batch, size in batches])

    def _batch_losses(self, batch: Any, size: int) -> Tensor:
        """The loss of each example of a collated batch, (size,), in float64 on the host."""
        batch = transferred(self._trainer, self._module, batch)
        with self._trainer.precision_plugin.val_step_context():
            if self._loss is None:
                scores = class_scores(self._module, batch)  # (size, classes)
                has_nan = scores.isnan().any(1).cpu()
                return mistakes(scores.argmax(1), batch, size).masked_fill(has_nan, math.nan)
            returned = self._loss(self._module, batch)
            losses = per_example(returned, size, "`loss`", " Do not reduce it.").double()
        outside = losses[(losses < 0) | (losses > 1)]
        if len(outside):
            raise UnsupportedSetupError(
                f"`loss` must lie in [0, 1], but gave {float(outside[0]):g}. "
                "Use the 0-1 loss, or clamp and rescale."
            )
        return losses


def _is_close(one: Tensor, other: Tensor) -> bool:
    """Whether two outputs for the same examples differ by no more than rounding."""
    if one.shape != other.shape:  # their width follows the padding, so they cannot be compared
        return True
    rtol = max(torch.finfo(one.dtype).eps ** 0.5, _MIN_RTOL)
    tolerance = rtol * float(one.abs().max())
    return not ((one - other).abs() > tolerance).any()


def _batch_size(loader: Any) -> int:
    """The number of examples in a batch of the loader, on average if it varies."""
    sampler = loader.batch_sampler
    if size := getattr(sampler, "batch_size", None):
        return int(size)
    if num_batches := sized_len(sampler):
        return math.ceil(len(loader.dataset) / num_batches)
    return _DEFAULT_BATCH_SIZE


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
