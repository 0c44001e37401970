"""The GradientDispersion callback. It is wiring only."""

from collections.abc import Sequence, Sized
from typing import Any

import torch
from pytorch_lightning.utilities.data import extract_batch_size
from torch import Tensor
from torch.utils.data import BatchSampler, Dataset

from lightning_cmi._base.arguments import cap_setting, count_setting, real_setting, seed_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._base.stored import DISPERSION
from lightning_cmi._callbacks.base import Fit, Start, WatchingCallback
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.twins import choose_twins
from lightning_cmi._lightning import assumptions, sources
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._measure.dispersion import DispersionEngine
from lightning_cmi._optim.base import NoiseOptimizer
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._dispersion import Dispersion
from lightning_cmi.metrics._keyed import KeyedMetric


class GradientDispersion(WatchingCallback):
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

    _format = DISPERSION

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
        super().__init__(RunMetrics(), seed_setting(seed))
        self._twins, self._num_probes = (
            sources.check_twins(twins),
            count_setting("num_probes", num_probes),
        )
        self._settings: dict[str, Any] = {
            "num_twins": cap_setting("num_twins", num_twins),
            "domain_kl": None if domain_kl is None else real_setting("domain_kl", domain_kl),
            "subgaussian": real_setting("subgaussian", subgaussian),
        }

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        sampler = trainer.train_dataloader.batch_sampler
        if type(sampler) is BatchSampler and isinstance(
            sampler.sampler, Sized
        ):  # a batch may be laid out time first
            size = min(sampler.batch_size, len(sampler.sampler) - batch_idx * sampler.batch_size)
        else:
            size = extract_batch_size(batch)
        is_first = batch_idx % trainer.accumulate_grad_batches == 0
        self._pipeline.note_batch(size, self._runner.context(batch_idx), is_first)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        params = list(_rates(trainer.optimizers[0]))
        self._runner.unoptimized.before_update(
            sum(p.requires_grad for p in pl_module.parameters()) - len(params)
        )
        self._warn_of_skipped_step()
        self._pipeline.find_centre(params, self._metrics.updates)

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        optimizer = trainer.optimizers[0] if trainer.optimizers else None
        held_out, problem = sources.held_out_source(trainer, self._twins, ranks)
        problems = [_optimizer_problem(optimizer, self._settings["domain_kl"]), problem]
        if train is None or held_out is None:
            return Start(problems)
        count = self._settings["num_twins"]
        twins = choose_twins(Sample.choose(train, count, seed, "members"), held_out, count, seed)
        samples = Sample(train, []), twins
        settings = {**self._settings, "is_noisy": isinstance(optimizer, NoiseOptimizer)}
        run = Run(seed, settings, [sample.fingerprint for sample in samples])
        return Start([*problems, *twins.problems], run, samples, twins.warnings, twins.note)

    def _our_metrics(self, run: Run) -> list[KeyedMetric]:
        return [
            Dispersion(
                run.sizes[0],
                *(run.settings[name] for name in ("is_noisy", "domain_kl", "subgaussian")),
            )
        ]

    def _attach(self, fit: Fit, samples: Sequence[Sample]) -> None:
        assert self._run is not None
        self._runner, optimizer = LightningRunner(fit.trainer), fit.trainer.optimizers[0]
        self._pipeline = DispersionEngine(
            self._runner, samples[0].source, samples[1], self._run.seed, fit.ranks.world_size
        )
        if isinstance(optimizer, NoiseOptimizer):
            handle = optimizer.register_observer(
                lambda update: self._on_update(dict(zip(update.params, update.gains, strict=True)))
            )
        else:
            handle = optimizer.register_step_post_hook(self._after_sgd_step)
        self._stack.callback(handle.remove)

    def _after_sgd_step(self, optimizer: Any, *_: Any) -> None:
        """A GradScaler calls a fused optimizer even after an overflow, and leaves the skipping to its kernel."""
        self._on_update(_rates(optimizer), getattr(optimizer, "found_inf", None))

    def _on_update(self, gains: dict[Tensor, float], found_inf: Tensor | None = None) -> None:
        self._metrics.update(**self._pipeline.measure(gains, found_inf))

    def _warn_of_skipped_step(self) -> None:
        """Only a noisy optimizer gives bounds, whose conditions a skipped step breaks."""
        assert self._fit is not None and self._run is not None
        if self._pipeline.awaits_update and self._run.settings["is_noisy"]:
            self._fit.dashboard.warn(assumptions.SKIPPED_STEP)

    def _progress(self) -> dict[str, Any]:
        return {"problem": self._runner.problem()}

    def _finish(self, fit: Fit) -> None:
        """For plain SGD, add the flatness of the final weights."""
        self._warn_of_skipped_step()
        optimizer, (metric,) = fit.trainer.optimizers[0], self._metrics.values()
        if (
            not isinstance(optimizer, NoiseOptimizer)
            and self._metrics.updates
            and isinstance(metric, Dispersion)
        ):
            try:
                metric.set_hessian_trace(
                    self._pipeline.hessian_trace(
                        list(_rates(optimizer)), self._num_probes, self._metrics.updates
                    )
                )
                fit.reported = -1
            except (
                UnsupportedSetupError,
                LookupError,
                RuntimeError,
            ) as error:  # training is done, and must not be lost
                cause = f"{type(error).__name__}: {error}"
                fit.dashboard.warn(
                    f"{self._name} leaves out the flatness of the final weights ({cause})",
                    UserWarning,
                )
        self._report()


def _rates(optimizer: Any) -> dict[Tensor, float]:
    return {
        p: float(group["lr"])
        for group in optimizer.param_groups
        for p in group["params"]
        if p.requires_grad
    }


def _optimizer_problem(optimizer: Any, domain_kl: float | None) -> str | None:
    if isinstance(optimizer, NoiseOptimizer):
        return None
    if type(optimizer) is not torch.optim.SGD or any(
        group["momentum"] for group in optimizer.param_groups
    ):
        return (
            f"The optimizer is {type(optimizer).__name__}, with momentum or other state. Use `LangevinDynamics`, "
            "`NoisyOptimizer`, or `torch.optim.SGD` without momentum."
        )
    if domain_kl is not None:
        return "The domain-adaptation bound needs noise. Use `LangevinDynamics`, or leave `domain_kl` out."
    return None
