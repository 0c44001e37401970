"""The members' loss at the current weights, and that of some validation examples, from passes that leave no trace."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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

Loss = Callable[[Any, Any], Any]
_UNKNOWN_BATCH_SIZE = 32


class MemberLosses:
    """Every process evaluates all members, so reading a value needs no exchange. ``loss=None`` is the 0-1 loss."""

    def __init__(
        self, trainer: Any, ranks: Ranks, members: Sample, loss: Loss | None, seed: int
    ) -> None:
        self._trainer, self._module, self._loss = trainer, trainer.lightning_module, loss
        self._runner, self._seed, self._passes = (
            LightningRunner(trainer),
            derive_seed("evaluation", seed),
            0,
        )
        size = _batch_size(trainer.train_dataloader)
        self.batches = FixedBatches(members, trainer.train_dataloader.collate_fn, size, self._seed)
        self._source, self._held_out = (
            members.source,
            _held_out_batches(trainer, ranks, members, size, self._seed),
        )
        #: The examples in one training batch, and those in one evaluation.
        self.batch_size = min(size, len(members.source.indices))
        self.cost = self.batches.num_examples + (
            self._held_out.num_examples if self._held_out else 0
        )

    def measure(self) -> tuple[Tensor, Tensor | None]:
        """Each member's loss, and the mean loss of the validation examples if there are any. NaN if it has diverged."""
        with self._side_pass():
            members = torch.cat([self._score(*batch) for batch in self.batches])
            held_out = [self._score(*batch) for batch in self._held_out or ()]
        return members, torch.cat(held_out).mean() if held_out else None

    def is_augmented(self) -> bool:
        """Whether the dataset, the ``collate_fn`` or a transfer hook is random, even for an evaluation."""
        digests = set()
        with self._side_pass():
            for seed in range(4 * self._runner.transforms_batches):
                self._runner.streams.seed(seed)
                digests.add(
                    digest(transferred(self._trainer, self._module, next(iter(self.batches))[0]))
                )
        return self._source.is_random or self.batches.is_random or len(digests) > 1

    def depends_on_batch(self) -> bool:
        """Whether some examples' loss, or the last scores that a layer gives them, change with the rest of a batch."""
        *batches, size = self.batches.in_other_company()
        one, other = (
            [x[: (size + 1) // 2] for x in self._traced(batch, size)] for batch in batches
        )
        return not all(map(_is_close, one, other))

    def _traced(self, batch: Any, size: int) -> list[Tensor]:
        """The 0-1 loss alone would hide any change that flips no label."""
        scores: list[Tensor] = []

        def keep(layer: Any, inputs: Any, output: Any) -> None:
            if (
                isinstance(output, Tensor)
                and output.is_floating_point()
                and output.shape[:-1] == (size,)
            ):
                scores[:] = [output.clone()]

        with self._side_pass(), ExitStack() as hooks:
            for layer in self._module.modules():
                if not isinstance(layer, torch.jit.ScriptModule):
                    hooks.enter_context(layer.register_forward_hook(keep))
            loss = self._score(batch, size)
        return [loss.to(scores[0].dtype if scores else torch.float32), *scores]

    @contextmanager
    def _side_pass(self) -> Iterator[None]:
        self._passes += 1
        with (
            self._runner.isolated(copy_weights=self._passes == 1),
            evaluating(self._trainer, self._module),
        ):
            self._runner.streams.seed(self._seed)
            with torch.compiler.set_stance(
                "force_eager"
            ):  # eval mode would recompile the user's code
                yield

    def _score(self, batch: Any, size: int) -> Tensor:
        batch = transferred(self._trainer, self._module, batch)
        with self._trainer.precision_plugin.val_step_context():
            if self._loss is None:
                scores = class_scores(self._module, batch)
                return mistakes(scores.argmax(1), batch, size).masked_fill(
                    scores.isnan().any(1).cpu(), math.nan
                )
            loss = per_example(
                self._loss(self._module, batch), size, "`loss`", " Do not reduce it."
            ).double()
        if len(outside := loss[(loss < 0) | (loss > 1)]):
            raise UnsupportedSetupError(
                f"`loss` must lie in [0, 1], but gave {float(outside[0]):g}. Use the 0-1 loss, or clamp and rescale."
            )
        return loss


def _is_close(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape:  # a width that follows the padding
        return True
    rounding = max(torch.finfo(one.dtype).eps ** 0.5, 1e-3) * float(one.abs().max())
    return not bool(((one - other).abs() > rounding).any())


def _batch_size(loader: Any) -> int:
    """What fits in training also fits in eval mode."""
    sampler = loader.batch_sampler
    if size := getattr(sampler, "batch_size", None):
        return int(size)
    return (
        math.ceil(len(loader.dataset) / batches)
        if (batches := sized_len(sampler))
        else _UNKNOWN_BATCH_SIZE
    )


def _held_out_batches(
    trainer: Any, ranks: Ranks, members: Sample, size: int, seed: int
) -> FixedBatches | None:
    """As many examples as there are members, if the one validation loader holds others of the same form."""
    found = sources.validation_sources(trainer, ranks) if trainer.limit_val_batches else []
    if len(found) != 1 or (source := found[0]) is None or not len(source.indices):
        return None
    if shared_examples(source, members.source) or _form(source) != _form(members.source):
        return None
    with Streams().forked():
        (loader,) = internals.validation_loaders(trainer)
    return FixedBatches(
        Sample.choose(source, len(members.indices), seed, "held out"), loader.collate_fn, size, seed
    )


def _form(source: Source) -> list[int]:
    return [leaf.ndim for leaf in leaves(source.draw(source.indices[:1], 0)[0])]
