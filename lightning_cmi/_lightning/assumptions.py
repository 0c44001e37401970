"""Warnings for the conditions of the bounds that can be seen to be broken.

The logged numbers stay exact under these conditions, but need no longer bound the gap. So the
callbacks warn, and do not refuse. What they do refuse is in ``problems.py``. A certificate is
quoted as a fact, so ``RiskCertificate`` refuses these too: see ``certificate_conditions.py``.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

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
    "`lr_find` chose the learning rate from the training data, which the bounds do not account "
    "for. Choose it on other data, and set it by hand."
)
SKIPPED_STEP = (
    "A batch was trained on, but its update was not applied. A GradScaler skips a step after an "
    "overflow, and when `training_step` returns None. Which steps get noise then depends on the "
    "data, which the bounds do not account for. Use `precision='bf16-mixed'` or '32-true'."
)
PRETRAINED = (
    "These weights come from an earlier fit, whose steps this callback has not counted. If that "
    "fit saw the same data, the bounds read too low. Keep one callback for both fits. If it saw "
    "other data, run it without our callbacks."
)
CARRIED = (
    "The training step keeps something of its examples that later steps train on, as replay "
    "buffers and memory banks do. The bounds count an example only in the steps whose batch holds "
    "it, so they read too low. Draw every example that a step uses from the DataLoader."
)
_WEIGHTED = (
    "The training loader has a weighted sampler. If the weights come from the data, as class "
    "weights do, the batch order reveals something that the bounds do not count. Sample uniformly, "
    "and weight the loss with fixed weights."
)
_FOR_BATCH_NORM = (
    "Call `lightning_cmi.replace_batch_norm(module)` before `fit`, or keep a pretrained BatchNorm "
    "in eval mode."
)
_FOR_OTHER_BUFFERS = (
    "If it depends on the training data, fill it from other data, and keep it fixed in training."
)
#: Lightning's callbacks that average the weights, by name, since older versions lack the second.
_AVERAGING_CALLBACKS = ("StochasticWeightAveraging", "WeightAveraging")
#: How many values of each parameter are hashed. The noise moves them all, so a few are enough.
_HASHED_VALUES = 16
#: Hashes of the weights with which watched fits of this process have ended.
finished_weights: set[int | None] = set()


def weights_hash(module: nn.Module) -> int:
    """A hash of the first few values of every parameter. It waits for the device."""
    return derive_seed([_first_values(param.detach()) for param in module.parameters()])


def _first_values(weight: Tensor) -> list[float]:
    if not weight.is_contiguous():  # flattening would copy all of it, and these lie in its corner
        weight = weight[(slice(_HASHED_VALUES),) * weight.ndim]
    return weight.flatten()[:_HASHED_VALUES].tolist()


def has_diverged(module: nn.Module) -> bool:
    """Whether a trainable weight is not finite. It waits for the device."""
    totals = [param.detach().sum() for param in module.parameters() if param.requires_grad]
    if not totals:
        return False
    return not torch.stack(totals).isfinite().all()


def uses_lr_find(trainer: Any) -> bool:
    """Whether this fit belongs to, or starts with, a learning-rate search."""
    finders = classes("callbacks.LearningRateFinder")
    return any(isinstance(callback, finders) for callback in trainer.callbacks)


def averaging_callback(trainer: Any) -> str | None:
    """The name of a callback that replaces the weights by their average when the fit ends."""
    for callback in trainer.callbacks:
        if any(base.__name__ in _AVERAGING_CALLBACKS for base in type(callback).__mro__):
            return type(callback).__name__
    return None


def averaging_warning(trainer: Any) -> str | None:
    """The warning for such a callback."""
    if (name := averaging_callback(trainer)) is None:
        return None
    return (
        f"{name} ends the fit with an average of the weights. Only the final errors and their "
        "bound are for that average. Earlier ones are for the weights that the optimizer holds."
    )


class _Monitor(NamedTuple):
    """Something that steers the training, and the logged key by which it does so."""

    owner: str
    key: str


class Assumptions:
    """Watches one fit for conditions that may break while it runs. Each report asks ``broken``.

    Args:
        trainer: The fit's Trainer.
        sources: The sets of examples that the bounds use: the training set, and any twins' set.
        keys: The keys that the bounds are logged under.
        ranks: The processes of the fit.
    """

    def __init__(
        self, trainer: Any, sources: Sequence[Source], keys: Collection[str], ranks: Ranks
    ) -> None:
        self._trainer = trainer
        self._keys = keys
        self._first_buffers = {name: buffer.clone() for name, buffer in self._named_buffers()}
        self._monitors = _monitors(trainer)
        self._validates_on_sources = False
        if self._monitors:  # otherwise it does not matter, and comparing data sets takes time
            self._validates_on_sources = _validates_on(trainer, sources, ranks)
        self._has_weighted_sampler = is_weighted(trainer.train_dataloader)

    def broken(self) -> Iterator[str]:
        """A message for each condition that looks broken now."""
        if self._has_weighted_sampler:
            yield _WEIGHTED
        for owner, key in self._monitors:
            if self._depends_on_sources(key) and (message := self._on_monitor(owner, key)):
                yield message
        if changed := self._first_changed_buffer():
            self._first_buffers = {}  # one warning is enough, so no buffer is compared again
            yield self._buffer_warning(changed)

    def _on_monitor(self, owner: str, key: str) -> str | None:
        """The message for something that steers the training by the examples of the bounds."""
        return (
            f"{owner} watches `{key}`, which is computed on training examples, or on the twins of "
            "CMIBound, which by default come from the validation set. The bounds assume that "
            "neither steers the schedule or the stopping time. Let it watch the validation set, "
            "and pass a third split as `twins=`."
        )

    def _depends_on_sources(self, key: str) -> bool:
        """Whether a logged value depends on the examples that the bounds use."""
        if self._validates_on_sources or key in self._keys:
            return True
        return key in internals.logged_in_training(self._trainer)

    def _first_changed_buffer(self) -> str | None:
        """The name of the first buffer that training has changed, if any."""
        for name, buffer in self._named_buffers():
            first = self._first_buffers.get(name)
            if first is None or torch.equal(buffer.nan_to_num(), first.nan_to_num()):
                continue
            # An average of many copies of a constant is rounded.
            is_averaged = averaging_callback(self._trainer) and buffer.shape == first.shape
            if not (is_averaged and torch.allclose(buffer, first, equal_nan=True)):
                return name
        return None

    def _buffer_warning(self, name: str) -> str:
        layer_name, _, _ = name.rpartition(".")
        layer = self._trainer.lightning_module.get_submodule(layer_name)
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        remedy = _FOR_BATCH_NORM if is_batch_norm else _FOR_OTHER_BUFFERS
        return (
            f"Training changes buffers, such as `{name}`. They reach the model without noise, and "
            f"the bounds cover the noised weights only. {remedy}"
        )

    def _named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The model's dense buffers. Those of torchmetrics are left out: they predict nothing."""
        for prefix, module in self._trainer.lightning_module.named_modules():
            if isinstance(module, Metric):
                continue
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if not buffer.is_sparse:
                    yield name, buffer


def _monitors(trainer: Any) -> list[_Monitor]:
    """The early stoppers and the schedulers that read a logged key."""
    monitors = []
    for callback in trainer.callbacks:
        if isinstance(callback, classes("callbacks.EarlyStopping")):
            monitors.append(_Monitor("EarlyStopping", callback.monitor))
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau:
            monitors.append(_Monitor("ReduceLROnPlateau", config.monitor))
    return monitors


def _validates_on(trainer: Any, sources: Sequence[Source], ranks: Ranks) -> bool:
    """Whether a validation loader holds any example of these sources."""
    return any(
        source.validates or shared_examples(validation, source)
        for validation in filter(None, validation_sources(trainer, ranks))
        for source in sources
    )
