"""Every use of Lightning's private attributes, each in a small function.

A new version of Lightning may break these. So no other file touches such attributes, and each
function has a test in ``tests/lightning/test_internals.py``.
"""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.loggers.logger import DummyLogger
from torch.utils.data import DataLoader

from lightning_cmi._base.files import write_file
from lightning_cmi._lightning.namespaces import classes
from lightning_cmi._lightning.patches import patched


class _MutedLogger(DummyLogger):
    """A logger that writes nothing, but has the name and the folders of a real one."""

    def __init__(self, real: Any) -> None:
        super().__init__()
        self._real = real

    name = property(lambda self: self._real.name)
    version = property(lambda self: self._real.version)
    root_dir = property(lambda self: self._real.root_dir)
    log_dir = property(lambda self: self._real.log_dir)
    save_dir = property(lambda self: self._real.save_dir)


def validation_loaders(trainer: Any) -> list[Any]:
    """The validation loaders, also before Lightning has asked for them."""
    loaders = trainer.val_dataloaders
    source = trainer.fit_loop.epoch_loop.val_loop._data_source
    if loaders is None and source.is_defined():
        loaders = source.dataloader()
    loaders = getattr(loaders, "flattened", loaders)  # in case it is a CombinedLoader
    found: list[Any] = []
    apply_to_collection(loaders, DataLoader, found.append)
    return found


def training_iterators(trainer: Any) -> list[Any]:
    """The list that holds the running iterator of each training loader."""
    return trainer.fit_loop._combined_loader._iterator.iterators


def is_accumulating(trainer: Any) -> bool:
    """Whether more micro-batches follow the current one before the update."""
    return trainer.fit_loop._should_accumulate()


def before_transfer(module: Any, batch: Any) -> Any:
    """Run ``on_before_batch_transfer``: the module's or the data module's, as Lightning chooses."""
    return module._on_before_batch_transfer(batch, dataloader_idx=0)


def logged_in_training(trainer: Any) -> set[str]:
    """The keys that training hooks have logged."""
    names = {result.meta.name for result in trainer.fit_loop.epoch_loop._results.values()}
    return {name + suffix for name in names for suffix in ("", "_step", "_epoch")}


def checkpoint_interval(checkpoint: Any) -> int:
    """A ModelCheckpoint's ``every_n_train_steps``, or 0."""
    return checkpoint._every_n_train_steps


def save_checkpoint_alone(trainer: Any, path: str) -> None:
    """Save a checkpoint without waiting for the other processes, which may never get here."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint()
    if type(trainer.strategy.checkpoint_io) in classes("plugins.TorchCheckpointIO"):
        # Write the bytes that this plugin would write. The plugin cuts a path off at a `::`.
        content = io.BytesIO()
        torch.save(checkpoint, content)
        write_file(path, content.getvalue())
    else:
        trainer.strategy.save_checkpoint(checkpoint, path)


def is_mlflow_file_store(logger: Any) -> bool:
    """Whether a logger is MLflow's, and writes to a folder, not to a database or a server."""
    if not isinstance(logger, classes("loggers.MLFlowLogger")):
        return False
    uri = str(logger._tracking_uri)
    is_plain_path = "://" not in uri and not uri.startswith("databricks")
    return is_plain_path or uri.startswith("file:")


def is_spawned(trainer: Any) -> bool:
    """Whether this process was started by ``ddp_spawn`` or ``ddp_fork``, and ends with the fit."""
    return isinstance(
        trainer.strategy.launcher, classes("strategies.launchers._MultiProcessingLauncher")
    )


def has_communication_hook(strategy: Any) -> bool:
    """Whether DDP compresses or otherwise changes gradients in transit."""
    return getattr(strategy, "_ddp_comm_hook", None) is not None


def optimizer_step_wrapped(
    trainer: Any, wrapper: Callable[..., None]
) -> AbstractContextManager[None]:
    """Inside, each update goes through ``wrapper(real, batch_index, closure)``.

    ``real(batch_index, closure)`` runs the module's ``optimizer_step``, and counts the step.
    """
    loop = trainer.fit_loop.epoch_loop.automatic_optimization
    return patched(loop, _optimizer_step=partial(wrapper, loop._optimizer_step))


def loggers_muted(trainer: Any) -> AbstractContextManager[None]:
    """Inside, the module's ``logger`` and its ``experiment`` accept anything and write nothing."""
    return patched(trainer, _loggers=[_MutedLogger(logger) for logger in trainer.loggers])
