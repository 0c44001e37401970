"""One metric per bound. Each keeps a few sums per pair, however long the run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_cmi._base.arguments import count_setting
from lightning_cmi._base.tensors import transfer, wide_dtype
from lightning_cmi.functional._bounds import (
    exposure,
    held_out_kl,
    information,
    li_bound,
    negrea_bound,
    trajectory_cmi_bound,
)
from lightning_cmi.functional._intervals import sharing_increment
from lightning_cmi.functional._sums import (
    OPT_FAMILIES,
    OPT_SCALES,
    check_decision,
    decision_function,
    kl_grid_increment,
    kl_increment,
    llr_increment,
)
from lightning_cmi.metrics._keyed import Key, KeyedMetric, Sums, has_diverged, widening


class PairMetric(KeyedMetric):
    """``update`` takes one step, as one number per pair: 0 for a pair whose member was not in the batch.

    Across processes the pairs are joined, so each process follows ``num_pairs`` pairs of its own. If all follow the
    same pairs, pass ``sync_on_compute=False``. Do not hand these metrics to Lightning's ``log``, which would reset them
    every epoch: log ``compute()``.
    """

    #: The states with one number per pair.
    _per_pair: ClassVar[tuple[str, ...]] = ()

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_pairs = count_setting("num_pairs", num_pairs)
        for name in self._per_pair:
            self._add_sum(name, self.num_pairs)

    def _term(self, name: str, values: Tensor) -> Tensor:
        if values.shape != (self.num_pairs,):
            raise ValueError(
                f"`{name}` has shape {tuple(values.shape)}. Pass one number per pair, shape ({self.num_pairs},), "
                "with 0 for members that were not in the batch."
            )
        is_ready = values.dtype == torch.float64 and not values.requires_grad
        return values if is_ready else values.detach().to(wide_dtype(values.device))

    def interval(self) -> Tensor:
        """The two ends of the estimate's 95% interval, for this run. In a callback they are the logged ones."""
        with self.sync_context(self.dist_sync_fn, should_sync=self.sync_on_compute):
            of_run = self._of_run or [self]
            sums = self._sums(on_host=True, diverged=has_diverged(of_run))
            factor = widening(sums, [other._sums(on_host=True) for other in of_run])
            ends = self.keys[0].interval(sums, factor)
        return transfer(ends, self.device, wide_dtype(self.device))

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current value with its interval, or values from ``compute``. Returns the figure and the axes."""
        import matplotlib.pyplot as plt

        ax = plt.subplots()[1] if ax is None else ax
        shown = self.compute() if val is None else val
        values = (
            shown.reshape(-1).tolist()
            if isinstance(shown, Tensor)
            else [float(value) for value in shown]
        )
        (line,) = ax.plot(
            values, marker="o" if len(values) <= 30 else None, label=self.keys[0].name
        )
        if val is None:
            ax.vlines(0, *self.interval().tolist(), color=line.get_color())
        ax.xaxis.set_major_locator(
            plt.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
        )
        ax.xaxis.set_visible(len(values) > 1)
        ax.update_datalim([(0, 0)])
        ax.autoscale_view()
        ax.set(xlabel="Step", ylabel="Estimate")
        ax.grid(True, alpha=0.3)
        ax.legend()
        return ax.figure, ax


class LlrMetric(PairMetric):
    """Keeps each pair's ``llr``, and two sums that measure how far the pairs share their noise."""

    _per_pair: ClassVar[tuple[str, ...]] = ("llr",)
    _newer = ("sharing",)
    llr: Tensor
    sharing: Tensor

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("sharing", 1, 2)
        self._leaders: list[LlrMetric] = []  # a list, so that it is no submodule

    def _follow(self, leader: "LlrMetric") -> None:
        """Save work: take ``sharing`` from a metric with the same ``llr`` that is always updated first."""
        self._leaders = [leader]

    def _add_to_llr(self, increment: Tensor) -> None:
        llr = self.llr + increment
        self.sharing = (
            self._leaders[0].sharing
            if self._leaders
            else self.sharing + sharing_increment(self.llr, llr)
        )
        self.llr = llr


class TotalVariation(LlrMetric):
    """``bound/tv``: mean ``|tanh(llr/2)|``.

    >>> metric = TotalVariation(num_pairs=1)
    >>> metric.update(squared_shift=torch.tensor([4.0]), noise_product=torch.tensor([0.0]))
    >>> round(metric.compute().item(), 4)
    0.7616
    """

    keys: Sequence[Key] = (
        Key(
            "bound/tv",
            "Total variation",
            lambda s: exposure(s.llr),
            ceiling=1.0,
            source="total variation",
            row=8,
        ),
        Key(
            "diagnostics/information",
            "Information",
            lambda s: information(s.llr),
            ceiling=math.log(2),
        ),
    )

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩ per pair."""
        squared_shift = self._term("squared_shift", squared_shift)
        self._add_to_llr(llr_increment(squared_shift, self._term("noise_product", noise_product)))


class HiddenTotalVariation(LlrMetric):
    """The keys of ``TotalVariation``, for a test that is not told the batches."""

    keys = TotalVariation.keys
    _stored_as = {"llr": "hidden_llr", "sharing": "hidden_sharing"}  # noqa: RUF012

    def update(self, hidden_llr_increment: Tensor) -> None:
        self._add_to_llr(hidden_llr_increment)


class KnownTotalVariation(TotalVariation):
    """What ``bound/tv`` would be if the batches were not hidden."""

    keys = (
        replace(
            TotalVariation.keys[0], name="diagnostics/tv_known_batches", pooled=False, row=None
        ),
    )


class _DiscountedMetric(LlrMetric):
    kl: Tensor

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩ per pair."""
        squared_shift = self._term("squared_shift", squared_shift)
        noise_product = self._term("noise_product", noise_product)
        self.kl = self.kl + self._kl_increment(squared_shift)
        self._add_to_llr(llr_increment(squared_shift, noise_product))

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        raise NotImplementedError


class CMI(_DiscountedMetric):
    """``bound/cmi``: √(2 mean kl), after Theorem 4.2 of Haghifam et al. (2020).

    >>> metric = CMI(num_pairs=1)
    >>> metric.update(squared_shift=torch.tensor([4.0]), noise_product=torch.tensor([0.0]))
    >>> metric.compute().item()
    1.0
    """

    keys = (
        Key(
            "bound/cmi",
            "CMI as a bound, {}",
            lambda s: s.kl,
            trajectory_cmi_bound,
            source="Haghifam et al. 2020",
            row=6,
        ),
        Key("pathwise/cmi", "CMI, {}", lambda s: (2 * s.kl).sqrt(), row=3),
        Key(
            "diagnostics/squared_decision_error",
            "Squared error of the test",
            lambda s: s.error**2,
            pooled=False,
        ),
    )
    _per_pair = ("llr", "kl")

    def __init__(self, num_pairs: int, decision: str = "bayes", **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self.decision = check_decision(decision)
        # Only its name matters. Without it a MetricCollection would take two decisions for one metric, since their
        # sums agree after the first step, and one decision's saved sums would load into another.
        self.add_state(
            f"decision_{decision}", torch.zeros(1), dist_reduce_fx="sum", persistent=True
        )
        self._stored_as = {f"decision_{decision}": None}

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_increment(squared_shift, self.llr, self.decision)

    def _sums(self, on_host: bool = False, diverged: bool = False) -> Sums:
        sums = super()._sums(on_host, diverged)
        return Sums(**vars(sums), error=decision_function(-sums.llr, self.decision))


class OptimizedCMI(_DiscountedMetric):
    """``pathwise/cmi_opt``: CMI-OPT of Haghifam et al. (2020), appendix G.2. It is not a bound.

    It keeps ``kl`` for θ(x/a), with θ ``erf`` or ``tanh`` and a from 1/64 to 16 in steps of √2. The even pairs
    choose θ and a, and the odd pairs give the value, mean √(2 kl).
    """

    _per_pair, _stored_as = ("llr",), {"kl": "kl_grid"}
    key = Key("pathwise/cmi_opt", "CMI-OPT", lambda s: (2 * held_out_kl(s.kl)).sqrt(), row=4)

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("kl", self.num_pairs, len(OPT_FAMILIES) * len(OPT_SCALES))
        self.scales: Tensor
        self.register_buffer(
            "scales", torch.tensor(OPT_SCALES, dtype=torch.float64), persistent=False
        )

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        return (self.key,) if len(self.kl) > 1 else ()

    def compute(self) -> Tensor:
        """The estimate over the steps so far. It is NaN once any sum is not finite."""
        if not self.keys:
            raise ValueError("CMI-OPT splits the pairs in two halves. Follow at least 2 pairs.")
        return super().compute()

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_grid_increment(squared_shift, self.llr, self.scales)


class SeparableMetric(PairMetric):
    """Needs each member's own gradient. In a callback it is NaN once a step of the run had none to give."""

    def _sums(self, on_host: bool = False, diverged: bool = False) -> Sums:
        counts = [
            vars(other)["inseparable"] for other in self._of_run if "inseparable" in other._counts
        ]
        return super()._sums(on_host, diverged or any(count.any() for count in counts))


class Li(SeparableMetric):
    """``bound/li``: Li et al. (2020), Theorem 9.

    >>> Li(num_pairs=1)(torch.tensor([1.0])).item()
    2.0
    """

    keys = (
        Key(
            "bound/li",
            "Li et al.",
            lambda s: s.li,
            li_bound,
            source="Li et al. 2020",
            row=2,
            needs_runs=True,
        ),
    )
    _per_pair = ("li",)
    li: Tensor

    def update(self, squared_gradient: Tensor) -> None:
        """Add one step: ‖(η/σ) w g_member‖² per pair."""
        self.li = self.li.add(self._term("squared_gradient", squared_gradient), alpha=0.5)


class Negrea(SeparableMetric):
    """``bound/negrea``: Negrea et al. (2019).

    >>> Negrea(num_pairs=1)(torch.tensor([1.0])).item()
    0.5
    """

    keys = (
        Key(
            "bound/negrea",
            "Negrea et al., as a bound",
            lambda s: s.negrea,
            negrea_bound,
            source="Negrea et al. 2019",
            row=5,
            needs_runs=True,
        ),
        Key(
            "pathwise/negrea",
            "Negrea et al.",
            lambda s: (s.negrea / 2).sqrt(),
            row=1,
            needs_runs=True,
        ),
    )
    _per_pair = ("negrea",)
    negrea: Tensor

    def update(self, squared_incoherence: Tensor) -> None:
        """Add one step: ‖(η/σ) w (g_member - mean gradient of the step's other examples)‖² per pair."""
        self.negrea = self.negrea.add(
            self._term("squared_incoherence", squared_incoherence), alpha=0.5
        )
