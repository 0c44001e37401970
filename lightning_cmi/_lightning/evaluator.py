"""Evaluates training examples at the current weights, and checks that this means what it should.

``member_losses.py`` builds on it for ``LeaveOneOutBound``, and ``training_loss.py`` for
``RiskCertificate``. Every evaluation is a side pass in eval mode: the module's state and the random
streams are put back afterwards, so training does not notice it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning_fabric.utilities.data import sized_len
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.batches import FixedBatches
from lightning_cmi._data.contents import digest
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning.constant_prediction import Tally
from lightning_cmi._lightning.default_loss import DefaultLoss, LossKind
from lightning_cmi._lightning.evaluation import evaluating, per_example, transferred
from lightning_cmi._lightning.patches import patched
from lightning_cmi._lightning.runner import LightningRunner, loss_of
from lightning_cmi._lightning.scoring import NO_FORWARD, scoring_model
from lightning_cmi._lightning.table import Task
from lightning_cmi._state.activations import watching_outputs

#: The user's loss: a function of (module, batch) that gives one value per example.
Loss = Callable[[Any, Any], Any]
#: The batch size where the sampler does not tell one. It is small, so that it fits in memory.
_DEFAULT_BATCH_SIZE = 32
#: How many seeds a transfer hook is tried with. A random one may give two seeds the same batch.
_TRANSFER_TRIALS = 4
#: Scores that differ by less than this share are equal in any dtype. Kernels may round as in TF32.
_MIN_RTOL = 1e-3

_NOT_A_NUMBER = (
    "At the starting weights, an example's loss or scores are NaN. "
    "Check the data, `forward` and `loss`."
)


def check_loss(loss: Any) -> Loss | None:
    """Return a callback's ``loss`` argument, or raise a TypeError if it is no function."""
    if loss is not None and not callable(loss):
        raise TypeError(
            f"`loss` is {loss!r}. Pass a function of (module, batch), or None for the 0-1 loss."
        )
    return loss


def forward_problem(module: Any, loss: Loss | None) -> str | None:
    """The problem with the default loss on a module that has no ``forward``."""
    return NO_FORWARD if loss is None and scoring_model(module) is None else None


def nan_problem(losses: Tensor) -> str | None:
    """The problem with some losses at the starting weights, (examples,), if one is NaN."""
    return _NOT_A_NUMBER if losses.isnan().any() else None


class Evaluator:
    """Gives the losses of examples at the module's current weights, during one fit.

    Args:
        trainer: The fit's Trainer.
        sample: Some training examples, with the evaluation transforms. The checks run on them.
        loss: The user's loss, or None for the default, which ``default_loss.py`` describes.
        seed: The run's seed. It fixes whatever is random in an evaluation.

    Attributes:
        batches: The sample, in batches.
        batch_size: The number of examples in one training batch.
    """

    def __init__(self, trainer: Any, sample: Sample, loss: Loss | None, seed: int) -> None:
        self._trainer = trainer
        self._module = trainer.lightning_module
        self._loss = DefaultLoss(self._module, self._training_loss) if loss is None else loss
        self._source = sample.source
        self._runner = LightningRunner(trainer)
        self._seed = derive_seed("evaluation", seed)
        self._is_first_pass = True
        self._tally = Tally()
        loader = trainer.train_dataloader
        self._nominal_size = nominal_batch_size(loader)  # what fits in training fits in eval mode
        self.batches = FixedBatches(sample, loader.collate_fn, self._nominal_size, self._seed)
        self.batch_size = min(self._nominal_size, len(sample.source.indices))

    @property
    def loss_kind(self) -> LossKind:
        """What the loss is, once a batch has been evaluated."""
        return self._loss.kind if isinstance(self._loss, DefaultLoss) else "loss"

    @property
    def task(self) -> Task:
        """What the latest full evaluation has shown of the loss and the labels."""
        versus = self._tally.result()
        if versus and versus.constant_error == 0:
            # The examples have missed a rare class, so they do not show how well a constant does.
            return Task(self.loss_kind)
        return Task(self.loss_kind, versus)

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
        half_dtypes: list[torch.dtype] = []

        def keep_scores(output: Tensor) -> None:
            nonlocal scores
            if output.shape[:-1] == (size,):
                scores = output.clone()
            if output.dtype.itemsize < 4:
                half_dtypes.append(output.dtype)

        with self._side_pass(), watching_outputs(self._module, keep_scores):
            losses = self._batch_losses(batch, size)
        # The losses get the dtype that they were computed in, since it sets the tolerance.
        if scores is None:
            return [losses.to(half_dtypes[-1] if half_dtypes else torch.float32)]
        # In half precision, the rounding that comes with other padding can flip a near tie.
        if half_dtypes and self.loss_kind == "error":
            return [scores]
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

    def _tallying(self) -> AbstractContextManager[None]:
        """Inside, the default loss's predictions are counted afresh, for ``task``."""
        self._tally = Tally()
        if isinstance(self._loss, DefaultLoss):
            return patched(self._loss, tally=self._tally)
        return nullcontext()

    def _training_loss(self, batch: Any) -> Tensor | None:
        """The loss that ``training_step`` returns for a transferred batch."""
        return loss_of(self._module.training_step(batch, *self._runner.context(0).arguments))

    def _all_losses(self, batches: Iterable[tuple[Any, int]]) -> Tensor:
        """The loss of each example of some batches, each given with its size: (examples,)."""
        return torch.cat([self._batch_losses(batch, size) for batch, size in batches])

    def _batch_losses(self, batch: Any, size: int) -> Tensor:
        """The loss of each example of a collated batch, (size,), in float64 on the host."""
        batch = transferred(self._trainer, self._module, batch)
        with self._trainer.precision_plugin.val_step_context():
            if isinstance(self._loss, DefaultLoss):
                return self._loss(batch, size)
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


def nominal_batch_size(loader: Any) -> int:
    """The number of examples in a batch of the loader, on average if it varies."""
    sampler = loader.batch_sampler
    if size := getattr(sampler, "batch_size", None):
        return int(size)
    if num_batches := sized_len(sampler):
        return math.ceil(len(loader.dataset) / num_batches)
    return _DEFAULT_BATCH_SIZE
