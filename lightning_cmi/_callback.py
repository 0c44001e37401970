"""The CMIBound callback. It is wiring only."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_cmi._engines.auto import ENGINES
from lightning_cmi._ledger import Ledger
from lightning_cmi._lightning import assumptions, checks, internals
from lightning_cmi._lightning.fit import Fit
from lightning_cmi._lightning.namespaces import Callback
from lightning_cmi._lightning.start import Settings
from lightning_cmi._lightning.table import closing_table
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._settings import count_setting, seed_setting
from lightning_cmi._stored import STATE_FILE, Handover, write_state
from lightning_cmi.functional._sums import check_decision


class CMIBound(Callback):
    """Logs estimates of bounds on the expected generalization gap, while the model trains.

    It follows ``num_pairs`` training examples (members), each with a held-out example (its twin), and adds up how far
    each update would have moved had the twin stood in the member's place. Training itself is untouched. The optimizer
    must be :class:`LangevinDynamics` or :class:`NoisyOptimizer`.

    One callback belongs to one model: fitting again, or resuming from a checkpoint, continues its sums.

    Args:
        twins: A map-style dataset of held-out examples, with the training transforms. By default they come from the
            validation loader.
        num_pairs: How many pairs to follow, at most as many as either dataset has examples.
        decision: The decision function θ of ``bound/cmi``: ``bayes``, ``erf``, ``tanh``, ``sign`` or ``half``.
        engine: ``auto`` takes the fastest engine that is exact. ``layerwise``, ``per_example`` or ``replay`` insists
            on one, and refuses where it would not be exact.
        seed: Chooses the pairs and the twins' augmentation. None follows ``seed_everything``.
        hide_batches: With a :class:`PoissonSampler`, do not tell the test which batches held the member. That lowers
            ``bound/tv`` and ``diagnostics/information``, and costs a side pass over all pairs at every step.
    """

    def __init__(
        self,
        twins: Dataset | None = None,
        *,
        num_pairs: int = 256,
        decision: str = "bayes",
        engine: str = "auto",
        seed: int | None = None,
        hide_batches: bool = False,
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"`engine` is {engine!r}. Choose one of: {', '.join(ENGINES)}.")
        if hide_batches and engine == "replay":
            raise ValueError("`hide_batches=True` needs each example's own gradient. Use `engine='auto'`.")
        count, decision = count_setting("num_pairs", num_pairs), check_decision(decision)
        self._settings = Settings(checks.check_twins(twins), count, decision, engine, seed_setting(seed), hide_batches)
        self._ledger: Ledger | None = None
        self._handover = Handover()
        self._resumed = self._after_lr_find = False
        self._stack: ExitStack | None = None
        self._loaders: WatchedLoaders | None = None
        self._fit: Fit | None = None

    def compute(self) -> dict[str, Tensor]:
        """The current value of every logged key, as float64 scalars on the CPU."""
        return self._started().summary()

    def pairs(self) -> dict[str, Tensor]:
        """One entry per pair: ``member`` and ``twin`` (indices into their datasets), ``llr`` and ``kl``.

        With ``hide_batches``, ``llr`` is that of the test which is not told the batches.
        """
        ledger = self._started()
        indices = {"member": torch.tensor(ledger.run.member), "twin": torch.tensor(ledger.run.twin)}
        return indices | {name: values for name, values in ledger.sums().items() if name in ("llr", "kl")}

    def state_dict(self) -> dict[str, Any]:
        """The sums and what they belong to, as tensors and plain values. :func:`pool_runs` takes these."""
        ledger = self._current()
        return {} if ledger is None else ledger.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._handover.collect()
        self._ledger, self._resumed = Ledger.from_state_dict(state_dict), True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()
            if problem := checks.strategy_problem(trainer):  # such a strategy may not get as far as training
                checks.refuse("CMIBound", [problem])
            self._resumed, self._stack = False, ExitStack()
            self._after_lr_find |= assumptions.uses_lr_find(trainer)
            self._loaders = WatchedLoaders(trainer, self._stack, self._used_draws)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        assert self._loaders is not None and self._stack is not None
        self._fit = Fit(trainer, self._settings, self._current(), self._resumed, self._loaders, self._stack)
        self._ledger = self._fit.ledger
        if self._after_lr_find:
            self._fit.dashboard.warn(assumptions.LR_FIND)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._running.epoch_starts()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._running.recorder.batch_starts(batch_idx)

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._running.recorder.gradients_zeroed():
            self._running.dashboard.warn(assumptions.SKIPPED_STEP)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._running.recorder.backward_starts()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._running.recorder.keep_raw_gradient()  # in case the last micro-batch had no backward pass

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_last_batch or (self._running.dashboard.is_due() and not internals.is_accumulating(trainer)):
            self._running.report()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.report()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._running.report()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        fit = self._running
        fit.report()
        fit.dashboard.say(closing_table({key: float(value) for key, value in self.compute().items()}, fit.ledger.run))
        self._close()
        if trainer.is_global_zero and (folder := trainer.logger and trainer.logger.log_dir):
            write_state(self.state_dict(), f"{folder}/{STATE_FILE}")
        if trainer.is_global_zero and internals.is_spawned(trainer):
            self._handover.leave(self.state_dict())

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_ledger": self._current(), "_stack": None, "_loaders": None, "_fit": None}

    @property
    def _running(self) -> Fit:
        assert self._fit is not None
        return self._fit

    def _current(self) -> Ledger | None:
        if self._fit is not None:
            self._fit.settle()
        elif (state := self._handover.collect()) is not None:
            self._ledger = Ledger.from_state_dict(state)
        return self._ledger

    def _started(self) -> Ledger:
        if (ledger := self._current()) is None:
            raise RuntimeError("CMIBound has not seen any training yet. Call `trainer.fit` first.")
        return ledger

    def _used_draws(self) -> int:
        ledger = self._current()
        return 0 if ledger is None else ledger.run.draws

    def _close(self) -> None:
        fit, stack = self._fit, self._stack
        self._fit = self._stack = self._loaders = None
        if stack is not None:
            stack.close()
        if fit is not None:
            fit.close()
