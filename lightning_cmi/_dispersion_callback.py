"""The GradientDispersion callback. It is wiring only."""

from typing import Any

from torch.utils.data import Dataset

from lightning_cmi._dispersion_ledger import DispersionLedger, DispersionRun
from lightning_cmi._lightning import checks
from lightning_cmi._lightning.dispersion_fit import DispersionFit
from lightning_cmi._lightning.watcher import Watcher
from lightning_cmi._settings import count_setting, real_setting, seed_setting


class GradientDispersion(Watcher):
    """Logs the results that rest on how far the applied gradient G lies from a held-out mean gradient c.

    With V = ‖G - c‖², n training examples and d parameters:

    - For :class:`LangevinDynamics` and :class:`NoisyOptimizer`, ``bound/dispersion`` is
      √((d/4n) Σ ln(1 + η²V/(dσ²))). With ``domain_kl``, ``bound/domain_adaptation`` is
      √(Σ η²V/σ² / 4n) + √(domain_kl/2).
    - For plain ``torch.optim.SGD``, ``diagnostics/trajectory_flatness`` is (3/2)(R² (T/n) Σ η²V · tr H)^(1/3), at the
      end of a fit of T steps. It is not a bound.

    These are Theorems 7, 10 and 8 of Wang's 2023 tutorial. Each step costs a pass over the twins.

    Args:
        twins: Held-out examples, as for :class:`CMIBound`.
        num_twins: How many of them make up c.
        domain_kl: KL(source ‖ target) in nats, if the model is meant for another domain than it is trained on.
        subgaussian: R, the training loss's subgaussian constant. A loss in [0, 1] has ½.
        num_probes: How many Hessian-vector products, each on one training batch, estimate tr H.
        seed: Chooses the twins and the probes. None follows ``seed_everything``.
    """

    _ledger_class = DispersionLedger

    def __init__(
        self,
        twins: Dataset | None = None,
        *,
        num_twins: int = 256,
        domain_kl: float | None = None,
        subgaussian: float = 0.5,
        num_probes: int = 64,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._twins, self._seed = checks.check_twins(twins), seed_setting(seed)
        self._settings = DispersionRun(
            num_twins=count_setting("num_twins", num_twins),
            domain_kl=None if domain_kl is None else real_setting("domain_kl", domain_kl),
            subgaussian=real_setting("subgaussian", subgaussian),
            num_probes=count_setting("num_probes", num_probes),
        )

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._fit.batch_starts(batch, batch_idx)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._fit.find_centre()

    def _start(self, trainer: Any, ledger: DispersionLedger | None, problem: str | None) -> DispersionFit:
        return DispersionFit(trainer, self._twins, self._settings, self._seed, ledger, problem, self._stack)
