"""How ``CMIBound``, ``LeaveOneOutBound`` and ``RiskCertificate`` end a fit together.

Each prints its own table, which names what that callback needs of the next run. The last one to
end adds the conclusion for them all: whether the model has learned anything, and one next step.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from lightning_cmi._callbacks.handover import Handover
from lightning_cmi._callbacks.shifts import ShiftCallback
from lightning_cmi._lightning import advice, internals
from lightning_cmi._lightning.constant_prediction import VersusConstant
from lightning_cmi._lightning.patches import patch_until_closed
from lightning_cmi._lightning.step_predictions import compare_with_constant
from lightning_cmi._lightning.table import Table, as_text
from lightning_cmi.metrics._collection import RunMetrics


class ClosingCallback(ShiftCallback):
    """A callback that ends a fit with a table. Its ``_finish`` calls ``_print_table``."""

    #: Whether its values depend on the last weights. It then waits for all ``on_train_end`` hooks,
    #: since those may still change the weights.
    _ends_after_all_hooks: ClassVar[bool] = False

    def __init__(
        self, metrics: RunMetrics, engine: str, seed: int | None, *, hide_batches: bool
    ) -> None:
        super().__init__(metrics, engine, seed, hide_batches=hide_batches)
        #: The table of the latest fit that has ended normally.
        self._table: Table | None = None
        #: Whether that fit's model beats a constant prediction. None if that is not known.
        self._beats_constant: bool | None = None
        #: Brings that back from a spawned process. It is no part of the stored state.
        self._verdict_handover = Handover()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """End the fit, now or after all other ``on_train_end`` hooks."""
        if not self._ends_after_all_hooks:
            self._end(trainer)
            return
        waiting = [one for one in _closing_callbacks(trainer) if one._ends_after_all_hooks]
        # Lightning calls the strategy's hook after all the others. If it were patched earlier than
        # now, another of our callbacks would undo the patch when it ends.
        if self is waiting[0]:
            last_hook = partial(_end_all, waiting, trainer, trainer.strategy.on_train_end)
            patch_until_closed(self._stack, trainer.strategy, on_train_end=last_hook)

    def _end(self, trainer: Any) -> None:
        super().on_train_end(trainer, trainer.lightning_module)  # this calls `_finish`

    def _print_table(self, table: Table) -> None:
        """Print this callback's table, and the conclusion if all the others have printed theirs."""
        fit = self._running_fit
        self._table = table
        # `plot` marks the level from which the table calls a bound on the error vacuous.
        own_versus = table.versus_constant
        self._history.trivial_error = own_versus.constant_error if own_versus else None
        callbacks = _closing_callbacks(fit.trainer)
        conclusion = [""]  # only a gap before the next table
        if all(callback._fit is None for callback in callbacks if callback is not self):
            tables = [callback._table for callback in callbacks if callback._table]
            versus = self._versus_constant(tables)
            for callback in callbacks:
                callback._keep_verdict(fit.trainer, versus)
            needs = [one.need for one in tables if one.need]
            lines = advice.conclusion(needs, versus)
            conclusion = ["", *lines] if lines else []
        fit.dashboard.say(as_text([*table.lines, *conclusion]))

    def _versus_constant(self, tables: list[Table]) -> VersusConstant | None:
        """The comparison from the largest evaluation of the default loss, or from a side pass."""
        if self._metrics.diverged:
            return None
        evaluated = [table.versus_constant for table in tables if table.versus_constant]
        if evaluated:
            return max(evaluated, key=lambda versus: versus.num_labels)
        fit = self._running_fit
        train, seed = fit.pipeline.training_set, self._valid_run().seed
        return compare_with_constant(fit.trainer, train, seed, fit.dashboard.say)

    def _keep_verdict(self, trainer: Any, versus: VersusConstant | None) -> None:
        self._beats_constant = versus.is_better if versus else None
        if trainer.is_global_zero and internals.is_spawned(trainer):
            self._verdict_handover.leave({"beats_constant": self._beats_constant})


def beats_constant(trainer: Any) -> bool | None:
    """After a fit, whether its model does better than a constant prediction. None if not known."""
    callbacks = _closing_callbacks(trainer)
    if not callbacks:
        return None
    first = callbacks[0]  # they all have the same verdict
    if (left := first._verdict_handover.collect()) is not None:
        first._beats_constant = left["beats_constant"]
    return first._beats_constant


def _end_all(
    callbacks: list[ClosingCallback], trainer: Any, strategy_hook: Callable[[], None]
) -> None:
    strategy_hook()
    for callback in callbacks:
        callback._end(trainer)


def _closing_callbacks(trainer: Any) -> list[ClosingCallback]:
    return [one for one in getattr(trainer, "callbacks", ()) if isinstance(one, ClosingCallback)]
