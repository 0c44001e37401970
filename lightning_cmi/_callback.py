"""The CMIBound callback. It is wiring only."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_cmi._engines.auto import ENGINES
from lightning_cmi._ledger import Ledger
from lightning_cmi._lightning import assumptions, checks
from lightning_cmi._lightning.fit import Fit
from lightning_cmi._lightning.start import Settings
from lightning_cmi._lightning.watched_loaders import WatchedLoaders
from lightning_cmi._lightning.watcher import Watcher
from lightning_cmi._settings import count_setting, seed_setting
from lightning_cmi.functional._sums import check_decision


class CMIBound(Watcher):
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

    _ledger_class = Ledger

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
        super().__init__()
        if engine not in ENGINES:
            raise ValueError(f"`engine` is {engine!r}. Choose one of: {', '.join(ENGINES)}.")
        if hide_batches and engine == "replay":
            raise ValueError("`hide_batches=True` needs each example's own gradient. Use `engine='auto'`.")
        count, decision = count_setting("num_pairs", num_pairs), check_decision(decision)
        self._settings = Settings(checks.check_twins(twins), count, decision, engine, seed_setting(seed), hide_batches)

    def pairs(self) -> dict[str, Tensor]:
        """One entry per pair: ``member`` and ``twin`` (indices into their datasets), ``llr`` and ``kl``.

        With ``hide_batches``, ``llr`` is that of the test which is not told the batches.
        """
        ledger = self._started()
        indices = {"member": torch.tensor(ledger.run.member), "twin": torch.tensor(ledger.run.twin)}
        return indices | {name: values for name, values in ledger.sums().items() if name in ("llr", "kl")}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._loaders = WatchedLoaders(trainer, self._stack, self._used_draws)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.epoch_starts()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fit.recorder.batch_starts(batch_idx)

    def on_before_zero_grad(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._fit.recorder.gradients_zeroed():
            self._fit.dashboard.warn(assumptions.SKIPPED_STEP)

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        self._fit.recorder.backward_starts()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._fit.recorder.keep_raw_gradient()  # in case the last micro-batch had no backward pass

    def _start(self, trainer: Any, ledger: Ledger | None, problem: str | None) -> Fit:
        return Fit(trainer, self._settings, ledger, problem, self._loaders, self._stack)

    def _used_draws(self) -> int:
        ledger = self._current()
        return 0 if ledger is None else ledger.run.draws
