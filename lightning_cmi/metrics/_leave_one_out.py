"""The metrics of the leave-one-out bound on the test error. ``LeaveOneOutBound`` logs them.

They follow some training examples (the members). Their sums come from each update, as for the
other bounds. A value also needs each member's loss at the current weights. The callback, or the
user's own loop, hands a metric those losses with ``set_loss``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_cmi._base.arguments import count_setting
from lightning_cmi._base.tensors import transfer
from lightning_cmi.functional._intervals import normal_interval, standard_error
from lightning_cmi.functional._leave_one_out import (
    control_increment,
    hidden_control_increment,
    member_risks,
    membership_advantage,
    risk_variances,
)
from lightning_cmi.functional._sums import llr_increment
from lightning_cmi.metrics._keyed import Key, Sums
from lightning_cmi.metrics._pair_metric import PairMetric

#: Stands for a loss that has not been measured at the current weights. NaN would mean divergence.
_UNKNOWN = -1.0
_NO_LOSS = (
    "The members' loss at the current weights is not known, since every update outdates it. In a "
    "loop of your own, call `set_loss` after the last `update`. After a fit that failed, resume "
    "it, or load a checkpoint of it."
)


class _RiskKey(Key):
    """The key of the bound. Its values have either sign and no heavy tail, so it is near normal."""

    @property
    def has_interval(self) -> bool:
        return True

    def variances(self, sums: Sums) -> Tensor:
        """The variance of one run's estimate, (2,): from the choice of members, and from noise."""
        return risk_variances(self.values(sums), sums.squared_control.mean())

    def independent_ends(self, values: Tensor) -> Tensor:
        return normal_interval(values.mean(), standard_error(values))

    def run_error(self, sums: Sums) -> Tensor:
        return self.variances(sums).sum().sqrt()

    def run_ends(self, sums: Sums, widening: float) -> Tensor:
        """It ignores ``widening``, since ``variances`` already allows for the shared noise."""
        return normal_interval(self.values(sums).mean(), self.run_error(sums))


RISK = _RiskKey(
    "risk/bound",
    "Leave-one-out bound",
    lambda sums: member_risks(sums.llr, sums.loss, sums.control),
    floor=-math.inf,
    source="leave one out",
    row=12,
)
_TRAIN = Key("risk/train", "Members' training error", lambda sums: sums.loss, ceiling=1.0, row=10)
_HELD_OUT = Key("risk/held_out", "Held-out error", lambda sums: sums.held_out, ceiling=1.0, row=11)
RISK_TV = Key(
    "risk/tv",
    "Total variation, member left out",
    lambda sums: membership_advantage(sums.llr),
    ceiling=1.0,
    row=13,
)
#: The keys that are errors, and so share a chart.
ERRORS = (RISK, _TRAIN, _HELD_OUT)


class LeftOutMetric(PairMetric):
    """The base of the two leave-one-out metrics, for known and for hidden batches.

    Attributes:
        llr: The log-likelihood ratio of the run with a member against the run without, (members,).
        variance: The variance that ``llr`` has gathered so far, (members,).
        control: A control variate, (members,). Its mean is 0, and it cancels much of the noise.
        squared_control: The sum over steps of the control's squared mean increment, (1,). It
            measures how far the members share their noise.
        loss: The members' loss at the current weights, (members,). Each update makes it unknown.
        held_out: The mean loss of some validation examples, (1,), if a callback has measured it.
    """

    _per_pair = ("llr", "variance", "control")
    llr: Tensor
    variance: Tensor
    control: Tensor
    squared_control: Tensor
    loss: Tensor
    held_out: Tensor
    #: None, unless the user has taken the metric out of a running callback. They may then read it
    #: at any later step, so the callback has to be told to hand over that step's losses.
    _notify_of_reading: Callable[[], None] | None = None

    def __init__(self, num_members: int, **kwargs: Any) -> None:
        num_members = count_setting("num_members", num_members)
        # A cached value would outlive `set_loss`.
        super().__init__(num_members, compute_with_cache=False, **kwargs)
        self._add_sum("squared_control", 1)
        self._add_sum("loss", num_members, start=_UNKNOWN)
        self._add_sum("held_out", 1, start=_UNKNOWN)

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        """The logged keys. The held-out error is among them only if it is known."""
        if (self.held_out != _UNKNOWN).all():
            return (RISK, _TRAIN, _HELD_OUT, RISK_TV)
        return (RISK, _TRAIN, RISK_TV)

    def set_loss(self, loss: Tensor) -> None:
        """Give the members' loss at the current weights. It holds until the next ``update``.

        Args:
            loss: Each member's loss in eval mode, in [0, 1], of shape (num_members,).

        Raises:
            ValueError: If it has another shape, or a value outside [0, 1].
        """
        loss = transfer(self._checked_term("loss", loss), self.llr.device, self.llr.dtype)
        if ((loss < 0) | (loss > 1)).any():
            raise ValueError("`loss` must lie in [0, 1]. Use the 0-1 loss, or rescale.")
        self.loss = loss

    def _set_held_out(self, mean_loss: Tensor | None) -> None:
        """Give the mean loss of the validation examples, a scalar, or None if there are none."""
        # A NaN among those examples only leaves their key out. It must not make the bound NaN.
        if mean_loss is None or mean_loss.isnan():
            self.held_out = self.llr.new_full((1,), _UNKNOWN)
        else:
            self.held_out = self.llr.new_full((1,), float(mean_loss))

    def _add_step(self, *, llr: Tensor, variance: Tensor, control: Tensor) -> None:
        """Add one step's increments, each (members,), to the sums of the same names."""
        self.llr = self.llr + llr
        self.variance = self.variance + variance
        self.control = self.control + control
        self.squared_control = self.squared_control + control.mean().square()
        self._forget_loss()

    def _note_update_without_terms(self) -> None:
        self._forget_loss()

    def _forget_loss(self) -> None:
        self.loss = torch.full_like(self.loss, _UNKNOWN)

    def _sums(self, *, on_host: bool = False, as_nan: bool = False) -> Sums:
        if self._notify_of_reading is not None:
            self._notify_of_reading()
        sums = super()._sums(on_host=on_host, as_nan=as_nan)
        if (sums.loss == _UNKNOWN).any():
            raise RuntimeError(_NO_LOSS)
        return sums

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no callback."""
        return {**super().__getstate__(), "_notify_of_reading": None}


class LeaveOneOut(LeftOutMetric):
    r"""Estimates the leave-one-out bound on the expected test error, ``risk/bound``.

    The bound is for the same training with one example fewer. The metric follows :math:`m` training
    examples (the *members*). For each it adds up the evidence :math:`\mathrm{llr}` that the member
    was trained on, and not left out:

    .. math::

        \mathrm{llr} = \sum_{\text{steps}}
        \left( \frac{1}{2} \|\delta\|^2 - \langle \varepsilon, \delta \rangle \right)

    .. math::

        \text{risk/bound} = \frac{1}{m} \sum_{\text{members}}
        \left( 1 - \min(e^{-\mathrm{llr}}, 10) \, (1 - \ell) + \sum_{\text{steps}} H \right)

    Here :math:`\varepsilon` is a step's standard normal noise. The *shift* :math:`\delta` says how
    differently the step would have moved without the member, in units of the noise. :math:`\ell` is
    the member's loss at the current weights. The term :math:`H` of
    :func:`~lightning_cmi.functional.control_increment` has the mean 0, and lowers the variance.

    Call :meth:`update` at every step. After the last one call :meth:`set_loss`, and then
    :meth:`compute`.

    Args:
        num_members: How many training examples this process follows, from 1 to 10⁶.
        **kwargs: Settings of :class:`torchmetrics.Metric`. Pass ``sync_on_compute=False`` if all
            processes follow the same members.

    Raises:
        ValueError: If ``num_members`` is out of its range, or ``update`` gets another shape.
        RuntimeError: If a value is read with no ``set_loss`` since the last ``update``.

    Example:
        >>> import torch
        >>> from lightning_cmi.metrics import LeaveOneOut
        >>> metric = LeaveOneOut(num_members=2)
        >>> metric.update(
        ...     squared_shift=torch.tensor([0.01, 0.0]), noise_product=torch.tensor([0.1, 0.0])
        ... )
        >>> metric.set_loss(torch.tensor([1.0, 0.0]))
        >>> round(metric.compute().item(), 2)
        0.55
    """

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        r"""Add one training step. Both terms are 0 for a member that was not in the batch.

        Args:
            squared_shift: :math:`\|\delta\|^2` for each member, of shape (num_members,).
            noise_product: :math:`\langle \varepsilon, \delta \rangle`, in the same shape.
        """
        squared_shift = self._checked_term("squared_shift", squared_shift)
        noise_product = self._checked_term("noise_product", noise_product)
        self._add_step(
            llr=llr_increment(squared_shift, noise_product),
            variance=squared_shift,
            control=control_increment(squared_shift, noise_product, self.llr, self.variance),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Raise, since the value of a step needs the loss after it."""
        raise TypeError(
            "LeaveOneOut cannot be called. Use `update`, then `set_loss` and `compute`."
        )


class HiddenLeaveOneOut(LeftOutMetric):
    """The keys of ``LeaveOneOut``, for a test that is not told which batches held the member."""

    def update(self, hidden_llr_increment: Tensor) -> None:
        """Add one step's increment of that test's ``llr``, (num_members,)."""
        self._add_step(
            llr=hidden_llr_increment,
            variance=hidden_llr_increment.square(),
            control=hidden_control_increment(hidden_llr_increment, self.llr, self.variance),
        )
