"""What both callbacks do alike: keep a ledger across fits, checkpoints and processes, and report on time."""

from contextlib import ExitStack
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cmi._lightning import assumptions, checks, internals
from lightning_cmi._lightning.namespaces import Callback
from lightning_cmi._stored import Handover


class Watcher(Callback):
    """A subclass names its ledger's class, and makes the object that watches one fit."""

    _ledger_class: ClassVar[Any]

    def __init__(self) -> None:
        self._ledger: Any = None
        self._fit: Any = None
        self._stack = ExitStack()  # undoes whatever a fit has attached
        self._handover = Handover()
        self._resumed = self._after_lr_find = self._evaluating = False

    def compute(self) -> dict[str, Tensor]:
        """The current value of every logged key, as float64 scalars on the CPU."""
        return self._started().summary()

    def state_dict(self) -> dict[str, Any]:
        """The sums and what they belong to, as tensors and plain values, with a format version."""
        ledger = self._current()
        return {} if ledger is None else ledger.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._current() is not None and self._evaluating:
            return  # `trainer.test(ckpt_path="best")` must not take back the steps that led to choosing it
        self._ledger, self._resumed = self._ledger_class.from_state_dict(state_dict), True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = stage != "fit"
        if stage == "fit":
            self._close()
            if problem := checks.strategy_problem(trainer):  # such a strategy may not get as far as training
                checks.refuse(type(self).__name__, [problem])
            self._resumed = False
            self._after_lr_find |= assumptions.uses_lr_find(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        checks.refuse(type(self).__name__, [checks.lazy_problem(pl_module)])
        ledger, weights = self._current(), assumptions.weights_hash(pl_module)
        problem = checks.continuity_problem(trainer, type(self).__name__, ledger, self._resumed, weights)
        self._fit, self._module = self._start(trainer, ledger, problem), pl_module
        self._ledger = self._fit.ledger.to(pl_module.device)
        if ledger is None and weights in assumptions.finished_weights:
            self._fit.dashboard.warn(assumptions.PRETRAINED)
        if self._after_lr_find:
            self._fit.dashboard.warn(assumptions.LR_FIND)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_last_batch or (self._fit.dashboard.is_due() and not internals.is_accumulating(trainer)):
            self._fit.report()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.report()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.report()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.finish()
        self._close()
        if trainer.is_global_zero and internals.is_spawned(trainer):
            self._handover.leave(self.state_dict())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluating = False
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        self._current()
        of_one_fit = dict.fromkeys(("_fit", "_module", "_loaders", "log", "log_dict"))  # Lightning sets the last two
        return {**vars(self), **of_one_fit, "_stack": ExitStack()}

    def _start(self, trainer: Any, ledger: Any, problem: str | None) -> Any:
        raise NotImplementedError

    def _current(self) -> Any:
        if self._fit is not None:
            self._fit.settle()
        elif (state := self._handover.collect()) is not None:
            self._ledger = self._ledger_class.from_state_dict(state)
        return self._ledger

    def _started(self) -> Any:
        if (ledger := self._current()) is None:
            raise RuntimeError(f"{type(self).__name__} has not seen any training yet. Call `trainer.fit` first.")
        return ledger

    def _close(self) -> None:
        """Detach, and note where the weights stand, so that a later fit can be held to continue from there."""
        self._stack.close()
        if self._fit is not None:
            run = self._current().to(torch.device("cpu")).run
            run.weights = assumptions.weights_hash(self._module)
            if run.updates:
                assumptions.finished_weights.add(run.weights)
            self._fit = self._module = None
