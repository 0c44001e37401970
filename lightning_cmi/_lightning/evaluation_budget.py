"""Decides at which reports ``LeaveOneOutBound`` evaluates its members.

Each logged value needs an evaluation. The budget keeps their cost to a fixed share of training.
"""

from collections.abc import Collection
from typing import Any

from lightning_cmi._lightning import internals

#: Evaluated examples per trained one. A forward pass is a third of a step, so this adds a sixth.
_SHARE = 0.5


class EvaluationBudget:
    """Allows a report once training has seen enough examples since the last one.

    It counts batches at their nominal size, so runs with other seeds report at the same steps. The
    first report, the last one, and those that Lightning acts on are always allowed.

    Args:
        trainer: The fit's Trainer.
        keys: The keys that a report would log.
        batch_size: The examples in one training batch.
        cost: The examples in one evaluation.
    """

    def __init__(self, trainer: Any, keys: Collection[str], batch_size: int, cost: int) -> None:
        self._trainer = trainer
        self._keys = keys
        self._batch_size = batch_size
        self._cost = cost
        self._seen = 0  # training examples since the last report
        self._is_waived = True

    def add_batch(self) -> None:
        """Count one training batch."""
        self._seen += self._batch_size

    def waive(self) -> None:
        """Allow the next report, whatever it costs."""
        self._is_waived = True

    def spend(self) -> bool:
        """Whether to report now. If so, the count starts again."""
        trainer = self._trainer
        is_last_step = (
            trainer.should_stop or trainer.global_step == trainer.estimated_stepping_batches
        )
        is_affordable = _SHARE * self._seen >= self._cost
        if not (self._is_waived or is_affordable or is_last_step or self._is_about_to_be_read()):
            return False
        self._seen = 0
        self._is_waived = False
        return True

    def _is_about_to_be_read(self) -> bool:
        """Whether a checkpoint, early stopping or a scheduler is about to act on our values."""
        trainer = self._trainer
        schedulers = [
            config for config in trainer.lr_scheduler_configs if config.monitor in self._keys
        ]
        callbacks = [callback for callback in trainer.callbacks if self._is_reader(callback)]
        if trainer.is_last_batch or trainer.validating:
            return bool(schedulers or callbacks)
        # Within an epoch, only those read that act every so many steps.
        checkpoints = [
            callback for callback in callbacks if callback in trainer.checkpoint_callbacks
        ]
        intervals = [internals.checkpoint_interval(checkpoint) for checkpoint in checkpoints]
        is_saving = any(every and trainer.global_step % every == 0 for every in intervals)
        return is_saving or any(config.interval == "step" for config in schedulers)

    def _is_reader(self, callback: Any) -> bool:
        """Whether a callback monitors one of our keys, or puts its value into a file name."""
        monitor = str(getattr(callback, "monitor", ""))
        filename = str(getattr(callback, "filename", ""))
        return any(key == monitor or key in filename for key in self._keys)
