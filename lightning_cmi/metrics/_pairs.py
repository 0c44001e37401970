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
    r"""Estimates the total-variation bound on the expected generalization gap, ``bound/tv``.

    The metric follows :math:`m` pairs of a training example (the *member*) and a held-out example
    (its *twin*). For each pair it adds up the evidence :math:`\mathrm{llr}` that the member was
    trained on, and not the twin:

    .. math::

        \mathrm{llr} = \sum_{\text{steps}}
        \left( \frac{1}{2} \|\delta\|^2 - \langle \varepsilon, \delta \rangle \right), \qquad
        \text{bound/tv} = \frac{1}{m} \sum_{\text{pairs}}
        \left| \tanh\,\frac{\mathrm{llr}}{2} \right|

    Here :math:`\varepsilon` is a step's standard normal noise. The *shift* :math:`\delta` says how
    differently the step would have moved with the twin, in units of the noise, as
    :func:`~lightning_cmi.functional.llr_increment` defines it. The result lies in [0, 1], and is
    usually the lowest of the bounds on the gap.

    Args:
        num_pairs: How many pairs this process follows, from 1 to 10⁶.
        **kwargs: Settings of :class:`torchmetrics.Metric`. Pass ``sync_on_compute=False`` if all
            processes follow the same pairs.

    Raises:
        ValueError: If ``num_pairs`` is out of its range, or ``update`` gets another shape.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import TotalVariation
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
        r"""Add one training step. Both terms are 0 for a member that was not in the batch.

        Args:
            squared_shift: :math:`\|\delta\|^2` for each pair, of shape (num_pairs,).
            noise_product: :math:`\langle \varepsilon, \delta \rangle`, in the same shape.
        """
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
        r"""Add one training step. Both terms are 0 for a member that was not in the batch.

        Args:
            squared_shift: :math:`\|\delta\|^2` for each pair, of shape (num_pairs,).
            noise_product: :math:`\langle \varepsilon, \delta \rangle`, in the same shape.
        """
        squared_shift = self._checked_term("squared_shift", squared_shift)
        noise_product = self._checked_term("noise_product", noise_product)
        # `kl` comes first, since its discount needs `llr` as it stood before the step.
        self.kl = self.kl + self._kl_increment(squared_shift)
        self._add_to_llr(llr_increment(squared_shift, noise_product))

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        """What a step adds to ``kl``, in the shape of ``kl``."""
        raise NotImplementedError


class CMI(_DiscountedMetric):
    r"""Estimates the conditional mutual information bound on the expected gap, ``bound/cmi``.

    The bound is Theorem 4.2 of Haghifam et al. (2020), with the mean moved inside the root. The
    metric follows :math:`m` pairs of a training example (the *member*) and a held-out example (its
    *twin*). A step counts for less once a test can already tell which of the two is trained on:

    .. math::

        \mathrm{kl} = \sum_{\text{steps}} \frac{1}{2} \|\delta\|^2 \, \theta({-\mathrm{llr}})^2,
        \qquad \text{bound/cmi} = \sqrt{\frac{2}{m} \sum_{\text{pairs}} \mathrm{kl}}

    The shift :math:`\delta` and the evidence :math:`\mathrm{llr}` are those of
    :class:`TotalVariation`, with :math:`\mathrm{llr}` as it stood before the step. :math:`\theta`
    is the test's :func:`~lightning_cmi.functional.decision_function`.

    Args:
        num_pairs: How many pairs this process follows, from 1 to 10⁶.
        decision: The name of :math:`\theta`: ``"bayes"``, ``"erf"``, ``"tanh"``, ``"sign"`` or
            ``"half"``.
        **kwargs: Settings of :class:`torchmetrics.Metric`. Pass ``sync_on_compute=False`` if all
            processes follow the same pairs.

    Raises:
        ValueError: If ``num_pairs`` is out of its range, ``decision`` is unknown, or ``update``
            gets another shape.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import CMI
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
    r"""Computes the diagnostic ``pathwise/cmi_opt``, the CMI-OPT of Haghifam et al. (2020).

    **It is not a bound.** It serves to compare with that paper's Table 1, and follows its appendix
    G.2. The metric keeps the :math:`\mathrm{kl}` of :class:`CMI` for many decision functions
    :math:`\theta(x / a)`, with :math:`\theta` ``"erf"`` or ``"tanh"``, and :math:`a` from 1/64 to
    16 in steps of :math:`\sqrt{2}`. The pairs with an even index choose the function with the
    lowest mean of :math:`\sqrt{\mathrm{kl}}`. The :math:`m` pairs with an odd index then give the
    value:

    .. math:: \frac{1}{m} \sum_{\text{odd pairs}} \sqrt{2 \, \mathrm{kl}}

    Args:
        num_pairs: How many pairs of a training example (the member) and a held-out example this
            process follows, at most 10⁶.
        **kwargs: Settings of :class:`torchmetrics.Metric`. Pass ``sync_on_compute=False`` if all
            processes follow the same pairs.

    Raises:
        ValueError: If ``num_pairs`` is out of its range, ``update`` gets another shape, or
            ``compute`` has fewer than 2 pairs.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import OptimizedCMI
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
        """Return the value over the steps so far, a scalar. It is NaN if a sum is not finite."""
        if not self.keys:
            raise ValueError("CMI-OPT splits the pairs in two halves. Follow at least 2 pairs.")
        return super().compute()

    def _kl_increment(self, squared_shift: Tensor) -> Tensor:
        return kl_grid_increment(squared_shift, self.llr, self.scales)


class Li(SeparableMetric):
    r"""Estimates the gradient-norm bound of Li et al. (2020) on the expected gap, ``bound/li``.

    The bound is their Theorem 9. The metric follows :math:`m` training examples (the *members*):

    .. math::

        \mathrm{li} = \sum_{\text{steps}} \frac{1}{2} \left\| \frac{\eta}{\sigma} w g \right\|^2,
        \qquad \text{bound/li} = \sqrt{\frac{8}{m} \sum_{\text{members}} \mathrm{li}}

    Here :math:`g` is the member's gradient, and :math:`w` its weight in the batch's loss, such as 1
    over the batch size. :math:`\eta` is the learning rate, and :math:`\sigma` the standard
    deviation of the noise.

    This metric cannot see how far the members share their noise. So outside a callback, its
    ``interval`` takes them to be independent.

    Args:
        num_pairs: How many members this process follows, from 1 to 10⁶.
        **kwargs: Settings of :class:`torchmetrics.Metric`. Pass ``sync_on_compute=False`` if all
            processes follow the same members.

    Raises:
        ValueError: If ``num_pairs`` is out of its range, or ``update`` gets another shape.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import Li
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
        r"""Add one training step.

        Args:
            squared_gradient: :math:`\|(\eta / \sigma) \, w g\|^2` for each member, of
                shape (num_pairs,). It is 0 for a member that was not in the batch.
        """
        squared_gradient = self._checked_term("squared_gradient", squared_gradient)
        self.li = self.li.add(squared_gradient, alpha=0.5)


class Negrea(SeparableMetric):
    r"""Estimates the bound of Negrea et al. (2019) on the expected gap, ``bound/negrea``.

    The bound grows with the *incoherence* of the gradients: how far one example's lies from those
    of the others. The metric follows :math:`m` training examples (the *members*):

    .. math::

        \mathrm{negrea} = \sum_{\text{steps}} \frac{1}{2}
        \left\| \frac{\eta}{\sigma} w (g - \bar{g}) \right\|^2, \qquad
        \text{bound/negrea} = \sqrt{\frac{1}{2m} \sum_{\text{members}} \mathrm{negrea}}

    Here :math:`g` is the member's gradient, :math:`w` its weight in the batch's loss, and
    :math:`\bar{g}` the mean gradient of the step's other examples. :math:`\eta` is the learning
    rate, and :math:`\sigma` the standard deviation of the noise.

    This metric cannot see how far the members share their noise. So outside a callback, its
    ``interval`` takes them to be independent.

    Args:
        num_pairs: How many members this process follows, from 1 to 10⁶.
        **kwargs: Settings of :class:`torchmetrics.Metric`. Pass ``sync_on_compute=False`` if all
            processes follow the same members.

    Raises:
        ValueError: If ``num_pairs`` is out of its range, or ``update`` gets another shape.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import Negrea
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
        r"""Add one training step.

        Args:
            squared_incoherence: :math:`\|(\eta / \sigma) \, w (g - \bar{g})\|^2` for each member,
                of shape (num_pairs,). It is 0 for a member that was not in the batch.
        """
        squared_incoherence = self._checked_term("squared_incoherence", squared_incoherence)
        self.negrea = self.negrea.add(squared_incoherence, alpha=0.5)
