"""Keeps the sums and the weights in agreement when an update is interrupted.

The last of a Trainer's ``WatchingCallback``s attaches one guard when training starts.
"""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_cmi._base.interrupts import interruptible, interrupts_held
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.unoptimized import optimized
from lightning_cmi.metrics._collection import RunMetrics

CUT_SHORT = (
    "An interrupt or an error came in the middle of an update, so the sums and the weights may no "
    "longer cover the same steps. Resume from an earlier checkpoint with `ckpt_path`, or start "
    "from scratch with a new callback."
)


def call_after_updates(trainer: Any, hook: Callable[..., None], stack: UndoStack) -> None:
    """Until the stack is closed, have the optimizer call ``hook`` once it has moved the weights."""
    optimizer = trainer.optimizers[0]
    # Opacus's optimizer calls no hooks, but the one that it wraps does.
    inner_optimizer = getattr(optimizer, "original_optimizer", optimizer)
    handle = inner_optimizer.register_step_post_hook(hook)
    stack.callback(handle.remove)


class UpdateGuard:
    """Wraps each of a Trainer's updates, for all our callbacks together.

    An update adds to the sums and moves the weights, one after the other. So Ctrl-C is held back
    from the end of the backward pass until Lightning has counted the step. An exception cannot be
    held back. If one comes once either has begun to change, and before the optimizer has finished,
    the guard calls ``on_cut_short``.
    """

    def __init__(
        self, trainer: Any, metrics: Sequence[RunMetrics], on_cut_short: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._metrics = metrics
        self._on_cut_short = on_cut_short
        #: The counters before the running update. None if no update is under way.
        self._counters_before: list[int] | None = None

    def attach(self, stack: UndoStack) -> None:
        """Guard the updates until the stack is closed. The callbacks must be attached already."""
        call_after_updates(self._trainer, self._update_ends, stack)
        stack.enter_context(internals.optimizer_step_wrapped(self._trainer, self._optimizer_step))

    def _optimizer_step(
        self, lightning_step: Callable[..., None], batch_index: int, closure: Callable[[], Any]
    ) -> None:
        """Run one of Lightning's updates. Only its ``closure`` can be interrupted."""

        def forward_and_backward() -> Any:
            with interruptible():
                loss = closure()
            self._counters_before = self._counters()
            return loss

        with interrupts_held():
            try:
                lightning_step(batch_index, forward_and_backward)
                self._update_ends()  # also if a GradScaler has skipped the step
            finally:
                is_unfinished = self._counters_before is not None
                if is_unfinished and self._counters_before != self._counters():
                    self._on_cut_short()
                self._counters_before = None

    def _update_ends(self, *hook_arguments: Any) -> None:
        self._counters_before = None

    def _counters(self) -> list[int]:
        """Numbers that rise as soon as a sum or a weight is written to. All are on the host."""
        counters = [param._version for param in optimized(self._trainer.optimizers[0])]
        for collection in self._metrics:
            counters.append(collection.updates)
            counters += [metric.update_count for metric in collection.values(copy_state=False)]
        return counters
