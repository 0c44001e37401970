"""Keeps the sums and the weights in agreement when an update is interrupted."""

from collections.abc import Callable, Sequence
from typing import Any

from lightning_cmi._base.interrupts import interruptible, interrupts_held
from lightning_cmi._base.undo import UndoStack
from lightning_cmi._lightning import internals
from lightning_cmi._lightning.unoptimized import optimized
from lightning_cmi.metrics._collection import RunMetrics

CUT_SHORT = (
    "An interrupt or an error came in the middle of an update, so the sums and the weights may no "
    "longer cover the same steps. Resume from an earlier checkpoint with `ckpt_path`, or start from "
    "scratch with a new callback."
)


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
        self._trainer, self._metrics, self._on_cut_short = trainer, metrics, on_cut_short
        #: The counters before the running update. None if no update is under way.
        self._before: list[int] | None = None

    def attach(self, stack: UndoStack) -> None:
        """Guard the updates until the stack is closed. Call it after the callbacks have set their hooks."""
        optimizer = self._trainer.optimizers[0]
        stepping = getattr(optimizer, "original_optimizer", optimizer)  # Opacus's calls no hooks
        stack.callback(stepping.register_step_post_hook(self._update_ends).remove)
        stack.enter_context(internals.optimizer_step_wrapped(self._trainer, self._optimizer_step))

    def _optimizer_step(
        self, real: Callable[..., None], batch_index: int, closure: Callable[[], Any]
    ) -> None:
        def forward_and_backward() -> Any:
            with interruptible():
                loss = closure()
            self._before = self._counters()
            return loss

        with interrupts_held():
            try:
                real(batch_index, forward_and_backward)
                self._update_ends()  # also if a GradScaler has skipped the step
            finally:
                if self._before is not None and self._before != self._counters():
                    self._on_cut_short()
                self._before = None

    def _update_ends(self, *hook_arguments: Any) -> None:
        self._before = None

    def _counters(self) -> list[int]:
        """Numbers that rise as soon as a sum or a weight is written to. None is on the device."""
        counters = [param._version for param in optimized(self._trainer.optimizers[0])]
        for collection in self._metrics:
            counters.append(collection.updates)
            counters += [metric.update_count for metric in collection.values(copy_state=False)]
        return counters
