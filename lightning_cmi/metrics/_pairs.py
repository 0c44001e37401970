"""One metric for each bound on the generalization gap. ``CMIBound`` logs them all.

Each follows some pairs of a training example (the member) and a held-out example (its twin), and
keeps a few sums per pair, however long the run. The docstrings use these symbols:

- δ, a pair's shift: the member's update minus the update with the twin in its place, in units of
  the noise's standard deviation.
- ε: the standard normal noise of the update.
- llr = Σ (½‖δ‖² - ⟨ε, δ⟩), over the steps: the log-likelihood ratio of member against twin.
- η/σ: the learning rate over the noise's standard deviation.
- g and w: an example's gradient, and its weight in the batch's loss.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_cmi.functional._bounds import (
    exposure,
    held_out_kl,
    information,
    li_bound,
    negrea_bound,
    trajectory_cmi_bound,
)
from lightning_cmi.functional._sums import (
    OPT_FAMILIES,
    OPT_SCALES,
    check_decision,
    decision_function,
    kl_grid_increment,
    kl_increment,
    llr_increment,
)
from lightning_cmi.metrics._keyed import Key, Sums
from lightning_cmi.metrics._pair_metric import LlrMetric, SeparableMetric


class TotalVariation(LlrMetric):
    """Estimates ``bound/tv``, the total-variation bound on the expected generalization gap.

    With δ a pair's shift and ε the noise of a step::

        llr = Σ over steps of (½‖δ‖² - ⟨ε, δ⟩)
        bound/tv = mean over pairs of |tanh(llr / 2)|

    ``update`` takes ``squared_shift`` (‖δ‖²) and ``noise_product`` (⟨ε, δ⟩), each of shape
    (num_pairs,), and 0 where the member was not in the batch. ``compute`` returns a scalar in
    [0, 1], and ``interval`` the two ends of its 95% interval.

    Args:
        num_pairs: How many pairs of member and twin this process follows.
        kwargs: Settings of torchmetrics' ``Metric``. Pass ``sync_on_compute=False`` if all
            processes follow the same pairs.

    Raises:
        ValueError: If ``num_pairs`` is below 1, or a term has another shape.

    Example:
        >>> metric = TotalVariation(num_pairs=1)
        >>> metric.update(squared_shift=torch.tensor([4.0]), noise_product=torch.tensor([0.0]))
        >>> round(metric.compute().item(), 4)
        0.7616
    """

    keys: Sequence[Key] = (
        Key(
            "bound/tv",
            "Total variation",
            lambda sums: exposure(sums.llr),
            ceiling=1.0,
            source="total variation",
            row=8,
        ),
        Key(
            "diagnostics/information",
            "Information",
            lambda sums: information(sums.llr),
            ceiling=math.log(2),
        ),
    )

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩, each of shape (num_pairs,)."""
        squared_shift = self._checked_term("squared_shift", squared_shift)
        noise_product = self._checked_term("noise_product", noise_product)
        self._add_to_llr(llr_increment(squared_shift, noise_product))


class HiddenTotalVariation(LlrMetric):
    """The keys of ``TotalVariation``, for a test that is not told which batches held the member."""

    keys = TotalVariation.keys
    _stored_as = {"llr": "hidden_llr", "sharing": "hidden_sharing"}  # noqa: RUF012

    def update(self, hidden_llr_increment: Tensor) -> None:
        """Add one step's increment of that test's ``llr``, (num_pairs,)."""
        self._add_to_llr(hidden_llr_increment)


class KnownTotalVariation(TotalVariation):
    """In a run with hidden batches, what ``bound/tv`` would be if they were not hidden."""

    keys = (
        replace(
            TotalVariation.keys[0], name="diagnostics/tv_known_batches", pooled=False, row=None
        ),
    )


class _DiscountedMetric(LlrMetric):
    """A metric that adds up ½‖δ‖² in ``kl``, discounted as a test grows sure of the member."""

    kl: Tensor

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩, each of shape (num_pairs,)."""
        squared_shift = self._checked_term("squared_shift", squared_shift)
        noise_product = self._checked_term("noise_product", noise_product)
        # `kl` comes first, since its discount needs `llr` as it stood before the step.
        self.kl = self.kl + self._kl_increment(squared_shift)
        self._add_to_llr(llr_increment(squared_shift, noise_product))

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        """What a step adds to ``kl``, in the shape of ``kl``."""
        raise NotImplementedError


class CMI(_DiscountedMetric):
    """Estimates ``bound/cmi``, after Theorem 4.2 of Haghifam et al. (2020).

    With δ a pair's shift, ε the noise of a step, and θ the decision function::

        llr = Σ over steps of (½‖δ‖² - ⟨ε, δ⟩)
        kl = Σ over steps of ½‖δ‖² θ(-llr before the step)²
        bound/cmi = √(2 · mean over pairs of kl)

    ``update`` takes ``squared_shift`` (‖δ‖²) and ``noise_product`` (⟨ε, δ⟩), each of shape
    (num_pairs,), and 0 where the member was not in the batch. ``compute`` returns a scalar, and
    ``interval`` the two ends of its 95% interval.

    Args:
        num_pairs: How many pairs of member and twin this process follows.
        decision: The name of θ: ``bayes``, ``erf``, ``tanh``, ``sign`` or ``half``.
        kwargs: Settings of torchmetrics' ``Metric``. Pass ``sync_on_compute=False`` if all
            processes follow the same pairs.

    Raises:
        ValueError: If ``num_pairs`` is below 1, ``decision`` is unknown, or a term has another
            shape.

    Example:
        >>> metric = CMI(num_pairs=1)
        >>> metric.update(squared_shift=torch.tensor([4.0]), noise_product=torch.tensor([0.0]))
        >>> metric.compute().item()
        1.0
    """

    keys = (
        Key(
            "bound/cmi",
            "CMI as a bound, {}",
            lambda sums: sums.kl,
            combine=trajectory_cmi_bound,
            source="Haghifam et al. 2020",
            row=6,
        ),
        Key("pathwise/cmi", "CMI, {}", lambda sums: (2 * sums.kl).sqrt(), row=3),
        Key(
            "diagnostics/squared_decision_error",
            "Squared error of the test",
            lambda sums: sums.error**2,
            pooled=False,
        ),
    )
    _per_pair = ("llr", "kl")

    def __init__(self, num_pairs: int, decision: str = "bayes", **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        self.decision = check_decision(decision)
        # Only the name of this state matters. Without it, one decision's saved sums would load
        # into another. A MetricCollection would also take two decisions for one metric, since
        # their sums agree after the first step.
        marker = f"decision_{decision}"
        self.add_state(marker, torch.zeros(1), dist_reduce_fx="sum", persistent=True)
        self._stored_as = {marker: None}

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_increment(squared_shift, self.llr, self.decision)

    def _sums(self, *, on_host: bool = False, as_nan: bool = False) -> Sums:
        """The states, and as ``error`` the test's belief in the twin, θ(-llr), (num_pairs,)."""
        sums = super()._sums(on_host=on_host, as_nan=as_nan)
        return Sums(**vars(sums), error=decision_function(-sums.llr, self.decision))


class OptimizedCMI(_DiscountedMetric):
    """Estimates ``pathwise/cmi_opt``: CMI-OPT of Haghifam et al. (2020), appendix G.2.

    It is not a bound. It keeps the ``kl`` of :class:`CMI` for many decision functions θ(x/a), with
    θ ``erf`` or ``tanh``, and a from 1/64 to 16 in steps of √2::

        θ, a = those with the lowest mean of √kl over the even pairs
        pathwise/cmi_opt = mean over the odd pairs of √(2 kl)

    ``update`` takes ``squared_shift`` (‖δ‖²) and ``noise_product`` (⟨ε, δ⟩), each of shape
    (num_pairs,), and 0 where the member was not in the batch. ``compute`` returns a scalar, and
    ``interval`` the two ends of its 95% interval.

    Args:
        num_pairs: How many pairs of member and twin this process follows.
        kwargs: Settings of torchmetrics' ``Metric``. Pass ``sync_on_compute=False`` if all
            processes follow the same pairs.

    Raises:
        ValueError: If a term has another shape, or ``compute`` has fewer than 2 pairs.

    Example:
        >>> metric = OptimizedCMI(num_pairs=2)
        >>> metric.update(squared_shift=torch.tensor([1.0, 4.0]), noise_product=torch.zeros(2))
        >>> round(metric.compute().item(), 4)
        1.0
    """

    key = Key("pathwise/cmi_opt", "CMI-OPT", lambda sums: (2 * held_out_kl(sums.kl)).sqrt(), row=4)
    _per_pair = ("llr",)
    _stored_as = {"kl": "kl_grid"}  # noqa: RUF012
    scales: Tensor  # the values of a, (scales,)

    def __init__(self, num_pairs: int, **kwargs: Any) -> None:
        super().__init__(num_pairs, **kwargs)
        num_decisions = len(OPT_FAMILIES) * len(OPT_SCALES)
        self._add_sum("kl", self.num_pairs, num_decisions)
        self.register_buffer(
            "scales", torch.tensor(OPT_SCALES, dtype=torch.float64), persistent=False
        )

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        """Its one key, or none for a single pair, which cannot be split in two halves."""
        return (self.key,) if len(self.kl) > 1 else ()

    def compute(self) -> Tensor:
        """The estimate over the steps so far, a scalar. It is NaN once any sum is not finite."""
        if not self.keys:
            raise ValueError("CMI-OPT splits the pairs in two halves. Follow at least 2 pairs.")
        return super().compute()

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_grid_increment(squared_shift, self.llr, self.scales)


class Li(SeparableMetric):
    """Estimates ``bound/li``, the gradient-norm bound of Li et al. (2020), Theorem 9.

    With g the member's gradient, w its weight in the batch's loss, and η/σ the learning rate over
    the noise's standard deviation::

        li = Σ over steps of ½‖(η/σ) w g‖²
        bound/li = √(8 · mean over pairs of li)

    ``update`` takes ``squared_gradient`` (‖(η/σ) w g‖²), of shape (num_pairs,), and 0 where the
    member was not in the batch. ``compute`` returns a scalar, and ``interval`` the two ends of its
    95% interval.

    Args:
        num_pairs: How many members this process follows.
        kwargs: Settings of torchmetrics' ``Metric``. Pass ``sync_on_compute=False`` if all
            processes follow the same members.

    Raises:
        ValueError: If ``num_pairs`` is below 1, or the term has another shape.

    Example:
        >>> metric = Li(num_pairs=1)
        >>> metric.update(squared_gradient=torch.tensor([1.0]))
        >>> metric.compute().item()
        2.0
    """

    keys = (
        Key(
            "bound/li",
            "Li et al.",
            lambda sums: sums.li,
            combine=li_bound,
            source="Li et al. 2020",
            row=2,
            needs_runs=True,
        ),
    )
    _per_pair = ("li",)
    li: Tensor

    def update(self, squared_gradient: Tensor) -> None:
        """Add one step: ‖(η/σ) w g‖², of shape (num_pairs,)."""
        squared_gradient = self._checked_term("squared_gradient", squared_gradient)
        self.li = self.li.add(squared_gradient, alpha=0.5)


class Negrea(SeparableMetric):
    """Estimates ``bound/negrea``, the gradient-incoherence bound of Negrea et al. (2019).

    With g the member's gradient, w its weight in the batch's loss, ḡ the mean gradient of the
    step's other examples, and η/σ the learning rate over the noise's standard deviation::

        negrea = Σ over steps of ½‖(η/σ) w (g - ḡ)‖²
        bound/negrea = √(½ · mean over pairs of negrea)

    ``update`` takes ``squared_incoherence`` (‖(η/σ) w (g - ḡ)‖²), of shape (num_pairs,), and 0
    where the member was not in the batch. ``compute`` returns a scalar, and ``interval`` the two
    ends of its 95% interval.

    Args:
        num_pairs: How many members this process follows.
        kwargs: Settings of torchmetrics' ``Metric``. Pass ``sync_on_compute=False`` if all
            processes follow the same members.

    Raises:
        ValueError: If ``num_pairs`` is below 1, or the term has another shape.

    Example:
        >>> metric = Negrea(num_pairs=1)
        >>> metric.update(squared_incoherence=torch.tensor([1.0]))
        >>> metric.compute().item()
        0.5
    """

    keys = (
        Key(
            "bound/negrea",
            "Negrea et al., as a bound",
            lambda sums: sums.negrea,
            combine=negrea_bound,
            source="Negrea et al. 2019",
            row=5,
            needs_runs=True,
        ),
        Key(
            "pathwise/negrea",
            "Negrea et al.",
            lambda sums: (sums.negrea / 2).sqrt(),
            row=1,
            needs_runs=True,
        ),
    )
    _per_pair = ("negrea",)
    negrea: Tensor

    def update(self, squared_incoherence: Tensor) -> None:
        """Add one step: ‖(η/σ) w (g - ḡ)‖², of shape (num_pairs,)."""
        squared_incoherence = self._checked_term("squared_incoherence", squared_incoherence)
        self.negrea = self.negrea.add(squared_incoherence, alpha=0.5)
