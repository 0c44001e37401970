"""Saves a checkpoint of a run that a refusal stops part-way, so that its training is not lost.

The callbacks call this from ``on_exception``.
"""

from pickle import PicklingError
from typing import Any

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._lightning import internals

#: How the added sentence begins. An error that holds it has been dealt with.
_SENTENCE_START = "\nThe training so far"
#: What a disk, a path, or an object that cannot be pickled makes a checkpoint fail with.
_SAVING_ERRORS = (OSError, ValueError, PicklingError, AttributeError, TypeError, RuntimeError)


def save_training(trainer: Any, error: BaseException) -> None:
    """If ``error`` is a refusal after the first update, write a checkpoint.

    The error's message then says how to go on from that checkpoint, or why it could not be written.
    However saving fails, the error that the user gets is still the refusal.
    """
    is_late_refusal = isinstance(error, UnsupportedSetupError) and trainer.global_step > 0
    is_dealt_with = is_late_refusal and _SENTENCE_START in str(error)
    if not is_late_refusal or is_dealt_with or not trainer.is_global_zero:
        return
    outcome = None
    try:
        path = _checkpoint_path(trainer)
        internals.save_checkpoint_alone(trainer, path)
        outcome = (
            "is not lost. To go on with it, take the callback out and pass "
            f"`ckpt_path={path!r}` to `fit`."
        )
    except _SAVING_ERRORS as failure:
        outcome = f"could not be saved. {type(failure).__name__}: {failure}"
    finally:
        if outcome is None:
            # Another error is on its way out, as from the user's `on_save_checkpoint`. The refusal
            # takes its place, and Python prints that error above it.
            _add_outcome(error, "could not be saved, for the reason above.")
            raise error
    _add_outcome(error, outcome)


def _add_outcome(error: BaseException, outcome: str) -> None:
    error.args = (f"{error}{_SENTENCE_START} {outcome}",)


def _checkpoint_path(trainer: Any) -> str:
    """A file beside the other checkpoints, or else in a logger's folder or the Trainer's."""
    # `trainer.log_dir` is not among these, since it waits for the other processes.
    folders = [
        getattr(trainer.checkpoint_callback, "dirpath", None),
        *(logger.log_dir for logger in trainer.loggers),
    ]
    folder = next(filter(None, folders), trainer.default_root_dir)
    return f"{folder}/stopped-step={trainer.global_step}.ckpt"
