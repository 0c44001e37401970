"""Decides at which reports the members are evaluated, so that this costs a fixed share of training at most."""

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
        keys: The keys that a report would log.
        batch_size: The examples in one training batch.
        cost: The examples in one evaluation.
    """

    def __init__(self, trainer: Any, keys: Collection[str], batch_size: int, cost: int) -> None:
        self._trainer, self._keys = trainer, keys
        self._batch_size, self._cost = batch_size, cost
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
        self._seen, self._is_waived = 0, False
        return True

    def _is_about_to_be_read(self) -> bool:
        """Whether a checkpoint, early stopping or a scheduler would otherwise act on an old value."""
        trainer = self._trainer
        schedulers = [x for x in trainer.lr_scheduler_configs if x.monitor in self._keys]
        callbacks = [x for x in trainer.callbacks if self._is_reader(x)]
        if trainer.is_last_batch or trainer.validating:
            return bool(schedulers or callbacks)
        checkpoints = [x for x in callbacks if x in trainer.checkpoint_callbacks]
        intervals = [internals.checkpoint_interval(checkpoint) for checkpoint in checkpoints]
        is_saving = any(every and trainer.global_step % every == 0 for every in intervals)
        return is_saving or any(config.interval == "step" for config in schedulers)

    def _is_reader(self, callback: Any) -> bool:
        monitor, filename = (str(getattr(callback, name, "")) for name in ("monitor", "filename"))
        return any(key == monitor or key in filename for key in self._keys)
