"""Refuses a user's key that cannot be stored beside ours.

MLflow's file store keeps the key ``a/b`` as the file ``b`` in the folder ``a``. So it cannot hold
both ``risk`` and ``risk/bound``, and whichever comes second fails with an error about a folder.
The callbacks wrap such a logger in ``setup``, so that the user gets an error about the key instead.
"""

import itertools
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.patches import patched

#: Gives the keys that a callback logs. It is a function, since they are not known in ``setup``.
OurKeys = Callable[[], Collection[str]]


def refuse_key_clashes(trainer: Any, our_keys: OurKeys, stack: UndoStack) -> None:
    """Until the stack is closed, check every key before it is written to an MLflow file store."""
    for logger in filter(internals.is_mlflow_file_store, trainer.loggers):
        written: set[str] = set()
        checked = partial(_log_metrics, logger.log_metrics, our_keys, written)
        stack.enter_context(patched(logger, log_metrics=checked))


def _log_metrics(
    real: Callable[..., None],
    our_keys: OurKeys,
    written: set[str],
    metrics: Mapping[str, Any],
    step: int | None = None,
) -> None:
    """Call the logger's ``real`` method. A new key first has all ``written`` keys checked."""
    if not written.issuperset(metrics):
        written.update(metrics)
        _refuse_first_clash(sorted(written), sorted(our_keys()))
    real(metrics, step=step)


def _refuse_first_clash(written_keys: list[str], our_keys: list[str]) -> None:
    for theirs, ours in itertools.product(written_keys, our_keys):
        if ours.startswith(f"{theirs}/") or theirs.startswith(f"{ours}/"):
            raise UnsupportedSetupError(
                f"You log `{theirs}`, and lightning-cmi logs `{ours}`. MLflow's file store cannot "
                "hold both, since one name would be a file and a folder. Rename your key, or give "
                "MLFlowLogger a database: `tracking_uri='sqlite:///mlflow.db'`."
            )
