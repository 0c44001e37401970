"""Keeps the training of a run that a refusal stops part-way."""

from typing import Any

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._lightning import internals

_SAVED = "\nThe training so far is not lost."


def save_training(trainer: Any, error: BaseException) -> None:
    """Write a checkpoint, and add to the error how to go on from it."""
    is_late_refusal = isinstance(error, UnsupportedSetupError) and trainer.global_step > 0
    if is_late_refusal and trainer.is_global_zero and _SAVED not in str(error):
        # Not `trainer.log_dir`, which waits for the other processes.
        folders = [getattr(trainer.checkpoint_callback, "dirpath", None), *(x.log_dir for x in trainer.loggers)]
        folder = next(filter(None, folders), trainer.default_root_dir)
        path = f"{folder}/stopped-step={trainer.global_step}.ckpt"
        internals.save_checkpoint_alone(trainer, path)
        error.args = (
            f"{error}{_SAVED} To go on with it, take the callback out and pass `ckpt_path={path!r}` to `fit`.",
        )
