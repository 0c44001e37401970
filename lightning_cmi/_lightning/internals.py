"""All contact with Lightning's private parts. Each function has a test of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.loggers.logger import DummyLogger
from torch.utils.data import DataLoader

from lightning_cmi._lightning.namespaces import classes


class _Muted(DummyLogger):
    """Writes nothing, but knows its logger's name and folders."""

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
    loaders = getattr(loaders, "flattened", loaders)
    found: list[Any] = []
    apply_to_collection(loaders, DataLoader, found.append)
    return found


def is_accumulating(trainer: Any) -> bool:
    """Whether more micro-batches follow the current one before the update."""
    return trainer.fit_loop._should_accumulate()


def before_transfer(module: Any, batch: Any) -> Any:
    """Run the ``on_before_batch_transfer`` hook of the module or of the data module, as Lightning chooses."""
    return module._on_before_batch_transfer(batch, dataloader_idx=0)


def logged_in_training(trainer: Any) -> set[str]:
    """The keys that training hooks have logged."""
    names = {result.meta.name for result in trainer.fit_loop.epoch_loop._results.values()}
    return {name + suffix for name in names for suffix in ("", "_step", "_epoch")}


def checkpoint_interval(checkpoint: Any) -> int:
    """A ModelCheckpoint's ``every_n_train_steps``, or 0."""
    return checkpoint._every_n_train_steps


def save_checkpoint_alone(trainer: Any, path: str) -> None:
    """As ``trainer.save_checkpoint``, without waiting for the other processes, which may not be coming."""
    trainer.strategy.save_checkpoint(trainer._checkpoint_connector.dump_checkpoint(), path)


def is_spawned(trainer: Any) -> bool:
    """Whether this process was started by ``ddp_spawn`` or ``ddp_fork``, and ends with the fit."""
    return isinstance(trainer.strategy.launcher, classes("strategies.launchers._MultiProcessingLauncher"))


def has_communication_hook(strategy: Any) -> bool:
    """Whether DDP compresses or otherwise changes gradients in transit."""
    return getattr(strategy, "_ddp_comm_hook", None) is not None


@contextmanager
def loggers_muted(trainer: Any) -> Iterator[None]:
    """``self.logger`` and its ``experiment`` accept anything and write nothing."""
    loggers = trainer.loggers
    trainer.loggers = [_Muted(logger) for logger in loggers]
    try:
        yield
    finally:
        trainer.loggers = loggers
