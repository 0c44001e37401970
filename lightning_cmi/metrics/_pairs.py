"""One metric per bound. Each keeps a few sums per pair, however long the run."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_cmi._precision import wide_dtype
from lightning_cmi._settings import count_setting
from lightning_cmi.functional._bounds import ESTIMATORS, held_out_kl
from lightning_cmi.functional._sums import (
    OPT_FAMILIES,
    OPT_SCALES,
    check_decision,
    kl_grid_increment,
    kl_increment,
    llr_increment,
)


class _PairMetric(Metric):
    """``update`` takes one step, as one number per pair: 0 for a pair whose member was not in the batch.

    Across processes the pairs are joined, so each process follows ``num_pairs`` pairs of its own. If all follow the
    same pairs, pass ``sync_on_compute=False``. Do not hand these metrics to Lightning's ``log``, which would reset them
    every epoch: log ``compute()``.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = True
    _key: ClassVar[str]

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_pairs = count_setting("num_pairs", num_pairs)

    def _add_sum(self, name: str, *shape: int) -> None:
        zeros = torch.zeros(self.num_pairs, *shape, dtype=torch.float64)
        self.add_state(name, zeros, dist_reduce_fx=_join, persistent=True)

    def _per_pair(self, name: str, values: Tensor) -> Tensor:
        if values.shape != (self.num_pairs,):
            raise ValueError(
                f"`{name}` has shape {tuple(values.shape)}. Pass one number per pair, shape ({self.num_pairs},), "
                "with 0 for members that were not in the batch."
            )
        return values.detach().to(wide_dtype(values.device))

    def _sums(self) -> Tensor:
        return getattr(self, ESTIMATORS[self._key].source)

    def _sums_or_nan(self) -> Tensor:
        """One pair that has diverged spoils all, also where the estimator would clamp it or leave it out."""
        is_finite = torch.stack([getattr(self, name).isfinite().all() for name in self._defaults]).all()
        return torch.where(is_finite, self._sums(), math.nan)

    def compute(self) -> Tensor:
        """The estimate over the steps so far. It is NaN once any sum is not finite."""
        return ESTIMATORS[self._key](self._sums_or_nan())

    def interval(self) -> Tensor:
        """The two ends of the estimate's 95% interval, for this run."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            return ESTIMATORS[self._key].interval(self._sums_or_nan(), getattr(self, "llr", None))

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current value with its interval, or values from ``compute``. Returns the figure and the axes."""
        import matplotlib.pyplot as plt

        ax = plt.subplots()[1] if ax is None else ax
        shown = self.compute() if val is None else val
        values = shown.reshape(-1).tolist() if isinstance(shown, Tensor) else [float(value) for value in shown]
        (line,) = ax.plot(values, marker="o" if len(values) <= 30 else None, label=self._key)
        if val is None:
            ax.vlines(0, *self.interval().tolist(), color=line.get_color())
        ax.xaxis.set_major_locator(plt.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        ax.xaxis.set_visible(len(values) > 1)
        ax.update_datalim([(0, 0)])
        ax.autoscale_view()
        ax.set(xlabel="Step", ylabel="Estimate")
        ax.grid(True, alpha=0.3)
        ax.legend()
        return ax.figure, ax

    def _apply(self, fn: Callable[[Tensor], Tensor], exclude_state: Sequence[str] = "") -> Any:
        """Follow a model to its device, but not to its dtype."""
        device = fn(torch.zeros((), dtype=torch.float32, device=self.device)).device
        return super()._apply(lambda tensor: tensor.to(device, wide_dtype(device)), exclude_state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Torchmetrics would take any shape from any device, and keep the value that it computed last."""
        for name in self._defaults:
            if (saved := state_dict.get(prefix + name)) is not None:
                own = getattr(self, name)
                if saved.shape != own.shape:
                    raise ValueError(
                        f"The saved `{name}` has shape {tuple(saved.shape)}, not {tuple(own.shape)}. "
                        "Load it into a metric of the same class and `num_pairs`."
                    )
                state_dict[prefix + name] = saved.to(own, copy=True)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._computed, self._update_count = None, max(self._update_count, 1)


def _join(per_process: Tensor) -> Tensor:
    return per_process.flatten(0, 1)


class TotalVariation(_PairMetric):
    """``bound/tv``: mean ``|tanh(llr/2)|``.

    >>> metric = TotalVariation(num_pairs=1)
    >>> metric.update(squared_shift=torch.tensor([4.0]), noise_product=torch.tensor([0.0]))
    >>> round(metric.compute().item(), 4)
    0.7616
    """

    _key = "bound/tv"
    llr: Tensor

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("llr")

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩ per pair."""
        squared_shift = self._per_pair("squared_shift", squared_shift)
        self.llr = self.llr + llr_increment(squared_shift, self._per_pair("noise_product", noise_product))


class _DiscountedMetric(_PairMetric):
    llr: Tensor
    kl: Tensor

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩ per pair."""
        squared_shift = self._per_pair("squared_shift", squared_shift)
        noise_product = self._per_pair("noise_product", noise_product)
        self.kl = self.kl + self._kl_increment(squared_shift)
        self.llr = self.llr + llr_increment(squared_shift, noise_product)

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        raise NotImplementedError


class CMI(_DiscountedMetric):
    """``bound/cmi``: √(2 mean kl), after Theorem 4.2 of Haghifam et al. (2020).

    >>> metric = CMI(num_pairs=1)
    >>> metric.update(squared_shift=torch.tensor([4.0]), noise_product=torch.tensor([0.0]))
    >>> metric.compute().item()
    1.0
    """

    _key = "bound/cmi"

    def __init__(self, num_pairs: int, decision: str = "bayes", **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self.decision = check_decision(decision)
        self._add_sum("llr")
        self._add_sum("kl")
        # Only its name matters. Without it a MetricCollection would take two decisions for one metric, since their
        # sums agree after the first step, and one decision's saved sums would load into another.
        self.add_state(f"decision_{decision}", torch.zeros(1), dist_reduce_fx="sum", persistent=True)

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_increment(squared_shift, self.llr, self.decision)


class OptimizedCMI(_DiscountedMetric):
    """``pathwise/cmi_opt``: CMI-OPT of Haghifam et al. (2020), appendix G.2. It is not a bound.

    It keeps ``kl`` for θ(x/a), with θ ``erf`` or ``tanh`` and a from 1/64 to 16 in steps of √2. The even pairs
    choose θ and a, and the odd pairs give the value, mean √(2 kl).
    """

    _key = "pathwise/cmi_opt"

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("llr")
        self._add_sum("kl", len(OPT_FAMILIES) * len(OPT_SCALES))
        self.scales: Tensor
        self.register_buffer("scales", torch.tensor(OPT_SCALES, dtype=torch.float64), persistent=False)

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_grid_increment(squared_shift, self.llr, self.scales)

    def _sums(self) -> Tensor:
        if len(self.kl) < 2:
            raise ValueError("CMI-OPT splits the pairs in two halves. Follow at least 2 pairs.")
        return held_out_kl(self.kl)


class _BaselineMetric(_PairMetric):
    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum(ESTIMATORS[self._key].source)


class Li(_BaselineMetric):
    """``bound/li``: Li et al. (2020), Theorem 9.

    >>> Li(num_pairs=1)(torch.tensor([1.0])).item()
    2.0
    """

    _key = "bound/li"
    li: Tensor

    def update(self, squared_gradient: Tensor) -> None:
        """Add one step: ‖(η/σ) w g_member‖² per pair."""
        self.li = self.li + self._per_pair("squared_gradient", squared_gradient) / 2


class Negrea(_BaselineMetric):
    """``bound/negrea``: Negrea et al. (2019).

    >>> Negrea(num_pairs=1)(torch.tensor([1.0])).item()
    0.5
    """

    _key = "bound/negrea"
    negrea: Tensor

    def update(self, squared_incoherence: Tensor) -> None:
        """Add one step: ‖(η/σ) w (g_member - mean gradient of the step's other examples)‖² per pair."""
        self.negrea = self.negrea + self._per_pair("squared_incoherence", squared_incoherence) / 2
