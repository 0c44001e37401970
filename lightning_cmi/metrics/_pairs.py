"""One metric per bound. Each keeps a few sums per pair, however long the run."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_cmi._precision import wide_dtype
from lightning_cmi._settings import count_setting
from lightning_cmi.functional._bounds import ESTIMATORS, held_out_kl
from lightning_cmi.functional._sums import OPT_FAMILIES, OPT_SCALES, check_decision, kl_increment, llr_increment


class _PairMetric(Metric):
    """``update`` takes one step, as one number per pair: 0 for a pair whose member was not in the batch.

    Across processes the pairs are joined, so each process follows pairs of its own. Do not hand these metrics to
    Lightning's ``log``, which would reset them every epoch: log ``compute()``.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = True
    plot_lower_bound = 0.0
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

    def compute(self) -> Tensor:
        """The estimate over the steps so far."""
        return ESTIMATORS[self._key](self._sums())

    def interval(self) -> Tensor:
        """The two ends of the estimate's 95% interval over pairs."""
        with self.sync_context(should_sync=self.sync_on_compute):
            return ESTIMATORS[self._key].interval(self._sums())

    def plot(self, val: Tensor | Sequence[Tensor] | None = None, ax: Any = None) -> Any:
        """Plot the current value, or a list of values from ``compute``. Returns matplotlib's figure and axes."""
        return self._plot(val, ax)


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
    plot_upper_bound = 1.0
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

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_increment(squared_shift, self.llr, self.decision)


class OptimizedCMI(_DiscountedMetric):
    """``pathwise/cmi_opt``: CMI-OPT of Haghifam et al. (2020), appendix G.2. It is not a bound.

    It keeps ``kl`` for θ(x/a), with θ ``erf`` or ``tanh`` and a from 1/64 to 16 in steps of √2. The even pairs
    choose θ and a, and the odd pairs give the value, mean √(2 kl).
    """

    _key = "pathwise/cmi"

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum("llr")
        self._add_sum("kl", len(OPT_FAMILIES) * len(OPT_SCALES))
        self.scales: Tensor
        self.register_buffer("scales", torch.tensor(OPT_SCALES, dtype=torch.float64), persistent=False)

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        scaled = self.llr[:, None] / self.scales
        return torch.cat([kl_increment(squared_shift[:, None], scaled, family) for family in OPT_FAMILIES], 1)

    def _sums(self) -> Tensor:
        if len(self.kl) < 2:
            raise ValueError("CMI-OPT splits the pairs in two halves. Follow at least 2 pairs.")
        return held_out_kl(self.kl)


class _BaselineMetric(_PairMetric):
    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self._add_sum(ESTIMATORS[self._key].source)

    def update(self, squared_norm: Tensor) -> None:
        """Add one step: the squared norm that the class names, per member."""
        setattr(self, ESTIMATORS[self._key].source, self._sums() + self._per_pair("squared_norm", squared_norm) / 2)


class Li(_BaselineMetric):
    """``bound/li``: Li et al. (2020), Theorem 9. Update it with ‖(η/σ) w g_member‖².

    >>> Li(num_pairs=1)(torch.tensor([1.0])).item()
    2.0
    """

    _key = "bound/li"
    li: Tensor


class Negrea(_BaselineMetric):
    """``bound/negrea``: Negrea et al. (2019). Update it with ‖(η/σ) w (g_member - mean of the others)‖².

    >>> Negrea(num_pairs=1)(torch.tensor([1.0])).item()
    0.5
    """

    _key = "bound/negrea"
    negrea: Tensor
