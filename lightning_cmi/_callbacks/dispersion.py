"""The ``GradientDispersion`` callback.

It follows no members, so it does not use the pipeline of the other callbacks. This file hands
Lightning's hooks to a ``DispersionEngine``, and that engine's terms to the ``Dispersion`` metric.
``base.py`` logs the values.
"""

from collections.abc import Sized
from dataclasses import dataclass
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
from lightning_cmi._callbacks.base import WatchingCallback
from lightning_cmi._callbacks.fit import Fit, Start
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.twins import choose_twins
from lightning_cmi._lightning import assumptions, sources
from lightning_cmi._lightning.runner import LightningRunner
from lightning_cmi._measure.dispersion import DispersionEngine
from lightning_cmi._optim.base import NoiseOptimizer, Update
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._dispersion import Dispersion
from lightning_cmi.metrics._keyed import KeyedMetric


@dataclass(kw_only=True)
class _DispersionFit(Fit):
    """The fit of a ``GradientDispersion``.

    Attributes:
        runner: Runs the user's training step on the side.
        engine: Measures the dispersion of each update.
    """

    runner: LightningRunner
    engine: DispersionEngine


class GradientDispersion(WatchingCallback):
    r"""Logs the generalization results of Wang (2023) that rest on the gradients' dispersion.

    The dispersion of a step says how far its gradient :math:`G` lies from a typical one:

    .. math::
        V = \|G - c\|^2

    Here :math:`c` is what :math:`G` would be if each example in the batch had the mean gradient of
    some held-out examples, called the twins. Finding :math:`c` costs a pass over the twins at every
    step, and needs a loss that is a mean or a sum over the examples.

    Let :math:`n` be the number of training examples, :math:`d` that of parameters, and :math:`T`
    that of steps. Let :math:`\eta` be the learning rate, and :math:`\sigma` the standard deviation
    of the noise. All sums are over the steps. With :class:`LangevinDynamics` or
    :class:`NoisyOptimizer`, the callback logs an estimate of a bound on the expected generalization
    gap, for a loss in [0, 1] (Theorem 7 of Wang's tutorial):

    .. math::
        \text{bound/dispersion}
        = \sqrt{\frac{d}{4n} \sum \ln\left(1 + \frac{\eta^2 V}{d \sigma^2}\right)}

    Given ``domain_kl``, it also logs ``bound/domain_adaptation``. That is an estimate of a bound on
    the expected error in the target domain minus the training error (Theorem 10):

    .. math::
        \sqrt{\frac{1}{4n} \sum \frac{\eta^2 V}{\sigma^2}}
        + \sqrt{\frac{\mathrm{KL}(\text{source} \| \text{target})}{2}}

    Plain :class:`torch.optim.SGD` adds no noise, and so gets no bound. At the end of its fit, the
    callback logs ``diagnostics/trajectory_flatness`` instead (Theorem 8), where :math:`H` is the
    Hessian of the training loss at the final weights:

    .. math::
        \frac{3}{2} \left(\frac{R^2 T}{n} \, \mathrm{tr}(H) \sum \eta^2 V\right)^{1/3}

    All logged values are scalars, and none has an interval. Training itself is untouched.

    Args:
        twins: A map-style dataset of held-out examples, with the training transforms. By default
            the twins come from the validation loader.
        num_twins: How many held-out examples make up :math:`c`. More twins lower the bounds, and
            cost more time. The number is cut down to the size of the held-out set.
        domain_kl: The KL divergence from the training (source) domain to the target domain, in
            nats. The callback cannot check it. None leaves ``bound/domain_adaptation`` out.
        subgaussian: :math:`R`, the subgaussian constant of the training loss. Only the flatness
            uses it. A loss in [0, 1] has 0.5.
        num_probes: How many Hessian-vector products, each on one training batch, go into the
            estimate of :math:`\mathrm{tr}(H)`. At most 100,000.
        seed: Chooses the twins and the probes. None follows ``seed_everything``.

    Raises:
        ValueError: If an argument is out of its range.
        UnsupportedSetupError: From ``fit``, if the values cannot be exact for the training.

    Example:
        >>> import pytorch_lightning as pl
        >>> import torch
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> from lightning_cmi import GradientDispersion, LangevinDynamics
        >>> class Classifier(pl.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(4, 2)
        ...     def training_step(self, batch):
        ...         inputs, labels = batch
        ...         return torch.nn.functional.cross_entropy(self.layer(inputs), labels)
        ...     def configure_optimizers(self):
        ...         return LangevinDynamics(self.parameters(), lr=0.1, beta=100)
        >>> train = TensorDataset(torch.randn(16, 4), torch.arange(16) % 2)
        >>> held_out = TensorDataset(torch.randn(16, 4), torch.arange(16) % 2)
        >>> bound = GradientDispersion(held_out)
        >>> trainer = pl.Trainer(callbacks=[bound], max_epochs=1, accelerator="cpu", barebones=True)
        >>> trainer.fit(Classifier(), DataLoader(train, batch_size=8))
        >>> sorted(bound.compute())
        ['bound/dispersion', 'diagnostics/gradient_dispersion']
    """

    _format = DISPERSION
    _running_fit: _DispersionFit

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
        self._twins = sources.check_twins(twins)
        self._num_probes = count_setting("num_probes", num_probes)
        self._settings: dict[str, Any] = {
            "num_twins": cap_setting("num_twins", num_twins),
            "domain_kl": None if domain_kl is None else real_setting("domain_kl", domain_kl),
            "subgaussian": real_setting("subgaussian", subgaussian),
        }

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        """Tell the engine how many examples this micro-batch has."""
        fit = self._running_fit
        size = _batch_size(trainer.train_dataloader, batch, batch_idx)
        starts_step = batch_idx % trainer.accumulate_grad_batches == 0
        fit.engine.note_batch(size, fit.runner.context(batch_idx), is_first=starts_step)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        """Have the engine compute c, while the weights are still those of the step."""
        fit = self._running_fit
        params = list(_learning_rates(trainer.optimizers[0]))
        num_trainable = sum(param.requires_grad for param in pl_module.parameters())
        fit.runner.unoptimized.before_update(num_trainable - len(params))
        self._warn_of_skipped_step()
        fit.engine.find_centre(params, self._metrics.updates)

    @property
    def _pipeline(self) -> DispersionEngine:
        """What measures each update. For this callback, that is the engine alone."""
        return self._running_fit.engine

    def _start(self, trainer: Any, ranks: Ranks, train: Source | None, seed: int) -> Start:
        optimizer = trainer.optimizers[0] if trainer.optimizers else None
        held_out, held_out_problem = sources.held_out_source(trainer, self._twins, ranks)
        problems = [_optimizer_problem(optimizer, self._settings["domain_kl"]), held_out_problem]
        if train is None or held_out is None:
            return Start(problems)
        num_twins = self._settings["num_twins"]
        # These training examples are not followed. The twins are only checked against them.
        training_examples = Sample.choose(train, num_twins, seed, "members")
        twins = choose_twins(training_examples, held_out, num_twins, seed)
        samples = [Sample(train, []), twins]
        settings = {**self._settings, "is_noisy": isinstance(optimizer, NoiseOptimizer)}
        run = Run(seed, settings, data=[sample.fingerprint for sample in samples])
        return Start([*problems, *twins.problems], run, samples, twins.warnings, twins.note)

    def _built_in_metrics(self, run: Run) -> list[KeyedMetric]:
        num_training_examples, _ = run.sizes
        metric = Dispersion(
            num_training_examples,
            is_noisy=run.settings["is_noisy"],
            domain_kl=run.settings["domain_kl"],
            subgaussian=run.settings["subgaussian"],
        )
        return [metric]

    def _attach(self, fit: Fit, start: Start) -> _DispersionFit:
        assert self._run is not None
        train, twins = start.samples
        runner = LightningRunner(fit.trainer)
        engine = DispersionEngine(runner, train.source, twins, self._run.seed, fit.ranks.world_size)
        optimizer = fit.trainer.optimizers[0]
        if isinstance(optimizer, NoiseOptimizer):
            handle = optimizer.register_observer(self._on_noisy_update)
        else:
            handle = optimizer.register_step_post_hook(self._after_sgd_step)
        self._stack.callback(handle.remove)
        return _DispersionFit(**vars(fit), runner=runner, engine=engine)

    def _on_noisy_update(self, update: Update) -> None:
        """Add an update of a noisy optimizer, whose dispersion is scaled by each gain η/σ."""
        gains = dict(zip(update.params, update.gains, strict=True))
        self._metrics.update(**self._pipeline.measure(gains))

    def _after_sgd_step(self, optimizer: Any, *hook_arguments: Any) -> None:
        """Add an update of plain SGD, whose dispersion is scaled by each learning rate."""
        # A GradScaler calls a fused optimizer even after an overflow. It then sets `found_inf`, a
        # scalar on the device, and leaves the skipping to the optimizer's kernel.
        found_inf = getattr(optimizer, "found_inf", None)
        self._metrics.update(**self._pipeline.measure(_learning_rates(optimizer), found_inf))

    def _warn_of_skipped_step(self) -> None:
        """Warn if the last step was not applied. That matters only for bounds, which need noise."""
        assert self._run is not None
        fit = self._running_fit
        if fit.engine.awaits_update and self._run.settings["is_noisy"]:
            fit.dashboard.warn(assumptions.SKIPPED_STEP)

    def _progress(self) -> dict[str, Any]:
        return {"problem": self._running_fit.runner.problem()}

    def _finish(self) -> None:
        self._warn_of_skipped_step()
        fit = self._running_fit
        is_plain_sgd = not isinstance(fit.trainer.optimizers[0], NoiseOptimizer)
        if is_plain_sgd and self._metrics.updates:
            self._measure_hessian_trace(fit)
        self._report()

    def _measure_hessian_trace(self, fit: _DispersionFit) -> None:
        """Give the metric tr H at the final weights, or warn that it cannot be measured."""
        (metric,) = self._metrics.values()
        assert isinstance(metric, Dispersion)
        params = list(_learning_rates(fit.trainer.optimizers[0]))
        try:
            trace = fit.engine.hessian_trace(params, self._num_probes, self._metrics.updates)
        except (UnsupportedSetupError, LookupError, RuntimeError) as error:
            # Training is done, and must not be lost for the sake of a diagnostic.
            cause = f"{type(error).__name__}: {error}"
            fit.dashboard.warn(
                f"{self._name} leaves out the flatness of the final weights ({cause})", UserWarning
            )
        else:
            metric.set_hessian_trace(trace)
            fit.reported_updates = None  # there are two more keys to report


def _batch_size(loader: Any, batch: Any, batch_idx: int) -> int:
    """The number of examples in a training batch.

    It comes from the sampler where that can tell, since a batch may be laid out time first.
    """
    batch_sampler = loader.batch_sampler
    if type(batch_sampler) is BatchSampler and isinstance(batch_sampler.sampler, Sized):
        remaining = len(batch_sampler.sampler) - batch_idx * batch_sampler.batch_size
        return min(batch_sampler.batch_size, remaining)
    return extract_batch_size(batch)


def _learning_rates(optimizer: Any) -> dict[Tensor, float]:
    """The learning rate of each trainable parameter of an optimizer."""
    return {
        param: float(group["lr"])
        for group in optimizer.param_groups
        for param in group["params"]
        if param.requires_grad
    }


def _optimizer_problem(optimizer: Any, domain_kl: float | None) -> str | None:
    """Why the theorems do not cover this optimizer, if they do not."""
    if isinstance(optimizer, NoiseOptimizer):
        return None
    is_sgd = type(optimizer) is torch.optim.SGD
    if not is_sgd or any(group["momentum"] for group in optimizer.param_groups):
        return (
            f"The optimizer is {type(optimizer).__name__}, with momentum or other state. Use "
            "`LangevinDynamics`, `NoisyOptimizer`, or `torch.optim.SGD` without momentum."
        )
    if domain_kl is not None:
        return (
            "The domain-adaptation bound needs noise. "
            "Use `LangevinDynamics`, or leave `domain_kl` out."
        )
    return None
