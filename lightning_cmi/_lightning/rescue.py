"""Keeps the training of a run that a refusal stops part-way."""

from pickle import PicklingError
from typing import Any

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._lightning import internals

_TRAINING = "\nThe training so far"
#: What a disk, a path, or an object that cannot be pickled makes a checkpoint fail with.
_SAVING_ERRORS = (OSError, ValueError, PicklingError, AttributeError, TypeError, RuntimeError)


def save_training(trainer: Any, error: BaseException) -> None:
    """Write a checkpoint, and add to the error how to go on from it, or why it could not be written.

    However saving fails, the error that the user gets is still the refusal.
    """
    is_late_refusal = isinstance(error, UnsupportedSetupError) and trainer.global_step > 0
    if not is_late_refusal or not trainer.is_global_zero or _TRAINING in str(error):
        return
    outcome = None
    try:
        path = _checkpoint_path(trainer)
        internals.save_checkpoint_alone(trainer, path)
        outcome = f"is not lost. To go on with it, take the callback out and pass `ckpt_path={path!r}` to `fit`."
    except _SAVING_ERRORS as failure:
        outcome = f"could not be saved. {type(failure).__name__}: {failure}"
    finally:
        error.args = (
            f"{error}{_TRAINING} {outcome or 'could not be saved, for the reason above.'}",
        )
        if outcome is None:  # any other error, as from the user's `on_save_checkpoint`
            raise error


def _checkpoint_path(trainer: Any) -> str:
    # Not `trainer.log_dir`, which waits for the other processes.
    folders = [
        getattr(trainer.checkpoint_callback, "dirpath", None),
        *(x.log_dir for x in trainer.loggers),
    ]
    folder = next(filter(None, folders), trainer.default_root_dir)
    return f"{folder}/stopped-step={trainer.global_step}.ckpt"
