"""Conditions of the bounds that can be seen to be broken."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.examples import Source
from lightning_cmi._data.held_out import shared_examples
from lightning_cmi._data.loaders import is_weighted
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.namespaces import classes
from lightning_cmi._lightning.sources import validation_sources

LR_FIND = (
    "`lr_find` chose the learning rate from the training data, which the bounds do not account for. "
    "Choose it on other data, and set it by hand."
)
SKIPPED_STEP = (
    "A batch was trained on, but its update was not applied. A GradScaler skips a step after an overflow, and when "
    "`training_step` returns None. Which steps get noise then depends on the data, which the bounds do not account "
    "for. Use `precision='bf16-mixed'` or '32-true'."
)
PRETRAINED = (
    "These weights come from an earlier fit, whose steps this callback has not counted. If that fit saw the same data, "
    "the bounds read too low. Keep one callback for both fits."
)
CARRIED = (
    "The training step keeps something of its examples that later steps train on, as replay buffers and memory banks "
    "do. The bounds count an example only in the steps whose batch holds it, so they read too low. Draw every example "
    "that a step uses from the DataLoader."
)
_WEIGHTED = (
    "The training loader has a weighted sampler. If the weights come from the data, as class weights do, the batch "
    "order reveals something that the bounds do not count. Sample uniformly, and weight the loss with fixed weights."
)
_FOR_BATCH_NORM = "Call `lightning_cmi.replace_batch_norm(module)` before `fit`, or keep a pretrained BatchNorm in eval mode."
_FOR_OTHER_BUFFERS = (
    "If it depends on the training data, fill it from other data, and keep it fixed in training."
)
#: Hashes of the weights with which watched fits of this process have ended.
finished_weights: set[int | None] = set()


def weights_hash(module: nn.Module) -> int:
    """A hash of the first few values of every parameter."""
    return derive_seed([p.detach().flatten()[:16].tolist() for p in module.parameters()])


def has_diverged(module: nn.Module) -> bool:
    """Whether a trainable weight is not finite."""
    sums = [p.detach().sum() for p in module.parameters() if p.requires_grad]
    return bool(sums) and not bool(torch.stack(sums).isfinite().all())


def uses_lr_find(trainer: Any) -> bool:
    """Whether this fit belongs to, or starts with, a learning-rate search."""
    return any(
        isinstance(callback, classes("callbacks.LearningRateFinder"))
        for callback in trainer.callbacks
    )


def averaging_warning(trainer: Any) -> str | None:
    """Lightning's averaging callbacks replace the weights at the end of the fit. Older versions have only one."""
    for callback in trainer.callbacks:
        if any(
            base.__name__ in ("StochasticWeightAveraging", "WeightAveraging")
            for base in type(callback).__mro__
        ):
            return (
                f"{type(callback).__name__} ends the fit with an average of the weights, but the logged errors and "
                "their bound are those of the weights that the optimizer holds. Do not quote them for the average."
            )
    return None


class Assumptions:
    """Looks at one fit, whose bounds use the examples of ``sources``, and are logged under ``keys``."""

    def __init__(
        self, trainer: Any, sources: Sequence[Source], keys: Collection[str], ranks: Ranks
    ) -> None:
        self._trainer, self._keys = trainer, keys
        self._buffers = {name: buffer.clone() for name, buffer in self._named_buffers()}
        stoppers = [
            c for c in trainer.callbacks if isinstance(c, classes("callbacks.EarlyStopping"))
        ]
        self._monitors = [("EarlyStopping", stopper.monitor) for stopper in stoppers]
        self._monitors += [
            ("ReduceLROnPlateau", config.monitor)
            for config in trainer.lr_scheduler_configs
            if config.reduce_on_plateau
        ]
        validation = filter(None, validation_sources(trainer, ranks) if self._monitors else [])
        self._validates_on_ours = any(
            ours.validates or shared_examples(x, ours) for x in validation for ours in sources
        )
        self._known = [_WEIGHTED] if is_weighted(trainer.train_dataloader) else []

    def broken(self) -> Iterator[str]:
        """A message for each condition that looks broken now."""
        yield from self._known
        for owner, key in self._monitors:
            if (
                self._validates_on_ours
                or key in self._keys
                or key in internals.logged_in_training(self._trainer)
            ):
                yield (
                    f"{owner} watches `{key}`, which depends on the training set or on the twins' set. The bounds "
                    "assume a schedule and a stopping time that depend on neither. Let it watch a third split, and "
                    "pass other held-out examples as `twins=`."
                )
        if changed := [
            name for name, buffer in self._named_buffers() if self._has_changed(name, buffer)
        ]:
            self._buffers = {}
            layer = self._trainer.lightning_module.get_submodule(changed[0].rpartition(".")[0])
            remedy = (
                _FOR_BATCH_NORM
                if isinstance(layer, nn.modules.batchnorm._BatchNorm)
                else _FOR_OTHER_BUFFERS
            )
            yield (
                f"Training changes buffers, such as `{changed[0]}`. They reach the model without noise, and the bounds "
                f"cover the noised weights only. {remedy}"
            )

    def _has_changed(self, name: str, buffer: Tensor) -> bool:
        return name in self._buffers and not torch.equal(
            buffer.nan_to_num(), self._buffers[name].nan_to_num()
        )

    def _named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        for prefix, module in self._trainer.lightning_module.named_modules():
            if not isinstance(module, Metric):
                yield from (
                    (name, b)
                    for name, b in module.named_buffers(prefix, recurse=False)
                    if not b.is_sparse
                )
