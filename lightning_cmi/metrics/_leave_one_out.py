"""The sums of the leave-one-out bound: three numbers per member, and one for the run."""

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
from lightning_cmi.metrics._pairs import PairMetric

#: Stands for a loss that has not been measured at the current weights.
_UNKNOWN = -1.0


class _RiskKey(Key):
    """Its values can have either sign and no heavy tail, so its intervals are normal ones."""

    @property
    def has_interval(self) -> bool:
        return True

    def variances(self, sums: Sums) -> Tensor:
        """Those of one run's estimate: from the choice of members, and from their shared noise."""
        return risk_variances(self.values(sums), sums.squared_control.mean())

    def independent_ends(self, values: Tensor) -> Tensor:
        return normal_interval(values.mean(), standard_error(values))

    def run_error(self, sums: Sums) -> Tensor:
        return self.variances(sums).sum().sqrt()

    def run_ends(self, sums: Sums, widening: float) -> Tensor:
        return normal_interval(self.values(sums).mean(), self.run_error(sums))


RISK = _RiskKey(
    "risk/bound",
    "Leave-one-out bound",
    lambda s: member_risks(s.llr, s.loss, s.control),
    floor=-math.inf,
    source="leave one out",
    row=12,
)
_TRAIN = Key("risk/train", "Members' training error", lambda s: s.loss, ceiling=1.0, row=10)
_HELD_OUT = Key("risk/held_out", "Held-out error", lambda s: s.held_out, ceiling=1.0, row=11)
RISK_TV = Key(
    "risk/tv",
    "Total variation, member left out",
    lambda s: membership_advantage(s.llr),
    ceiling=1.0,
    row=13,
)
#: The keys that are errors, and so share a chart.
ERRORS = (RISK, _TRAIN, _HELD_OUT)


class LeftOutMetric(PairMetric):
    """What the metrics for known and for hidden batches share."""

    _per_pair = ("llr", "variance", "control")
    llr: Tensor
    variance: Tensor
    control: Tensor
    squared_control: Tensor
    loss: Tensor
    held_out: Tensor

    def __init__(self, num_members: int, **kwargs: Any) -> None:
        super().__init__(
            count_setting("num_members", num_members), compute_with_cache=False, **kwargs
        )
        self._add_sum("squared_control", 1)
        self._add_sum("loss", self.num_pairs, start=_UNKNOWN)
        self._add_sum("held_out", 1, start=_UNKNOWN)
        #: A callback's way to bring the losses up to date. It is called before the sums are read.
        self._refresh: Callable[[], None] | None = None

    @property
    def keys(self) -> Sequence[Key]:  # type: ignore[override]
        return (RISK, _TRAIN, *[_HELD_OUT] * bool((self.held_out != _UNKNOWN).all()), RISK_TV)

    def set_loss(self, loss: Tensor) -> None:
        """Give each member's loss, in [0, 1], at the current weights and in eval mode. It holds until ``update``."""
        loss = transfer(self._term("loss", loss), self.llr.device, self.llr.dtype)
        if bool(((loss < 0) | (loss > 1)).any()):
            raise ValueError("`loss` must lie in [0, 1]. Use the 0-1 loss, or rescale.")
        self.loss = loss

    def _set_held_out(self, mean: Tensor | None) -> None:
        """A NaN among the validation examples leaves this key out, and must not spoil the bound."""
        self.held_out = self.llr.new_full(
            (1,), _UNKNOWN if mean is None or mean.isnan() else float(mean)
        )

    def _forget_loss(self) -> None:
        self.loss = torch.full_like(self.loss, _UNKNOWN)

    def _add(self, increment: Tensor, variance: Tensor, control: Tensor) -> None:
        self.llr, self.variance, self.control = (
            self.llr + increment,
            self.variance + variance,
            self.control + control,
        )
        self.squared_control = self.squared_control + control.mean().square()
        self._forget_loss()

    def _sums(self, on_host: bool = False, diverged: bool = False) -> Sums:
        if self._refresh is not None and not diverged:
            self._refresh()
        sums = super()._sums(on_host, diverged)
        if bool((sums.loss == _UNKNOWN).any()):
            raise RuntimeError(
                "The members' loss at the current weights is not known. In a loop of your own, call `set_loss` after "
                "the last `update`. After a fit that failed, resume it, or load a checkpoint of it."
            )
        return sums

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_refresh": None}


class LeaveOneOut(LeftOutMetric):
    """``risk/bound``, for known batches. Here δ compares a step with the same step without the member.

    Call ``set_loss`` before ``compute``.

    >>> metric = LeaveOneOut(num_members=2)
    >>> metric.update(squared_shift=torch.tensor([0.01, 0.0]), noise_product=torch.tensor([0.1, 0.0]))
    >>> metric.set_loss(torch.tensor([1.0, 0.0]))
    >>> round(metric.compute().item(), 2)
    0.55
    """

    def update(self, squared_shift: Tensor, noise_product: Tensor) -> None:
        """Add one step: ‖δ‖² and ⟨ε, δ⟩ per member."""
        terms = (
            self._term("squared_shift", squared_shift),
            self._term("noise_product", noise_product),
        )
        self._add(
            llr_increment(*terms), terms[0], control_increment(*terms, self.llr, self.variance)
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """One step alone has no value, since that needs the loss after it."""
        raise TypeError(
            "LeaveOneOut cannot be called. Use `update`, then `set_loss` and `compute`."
        )


class HiddenLeaveOneOut(LeftOutMetric):
    """The same, for a test that is not told the batches."""

    def update(self, hidden_llr_increment: Tensor) -> None:
        control = hidden_control_increment(hidden_llr_increment, self.llr, self.variance)
        self._add(hidden_llr_increment, hidden_llr_increment.square(), control)
