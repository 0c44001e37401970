"""When each check runs. Steps are counted from 1, and only those in which a pair is measured.

Most checks take a few rows. Two run whole batches several times: the audit, and the check for
carried examples. Once the training step is known, those two are held to a *budget*, a share of the
examples that training has seen. A check that falls due waits until the budget can pay for it.
"""

from dataclasses import dataclass
from enum import Enum

#: So many steps wait for the device.
_FIRST_STEPS = 3
_FULL_ROW_CHECKS_AT_FIRST = 8
_FULL_ROW_CHECK_INTERVAL = 16
#: These audits are outside the budget. By the third step, the first update has moved the layers
#: that start at zero, even after a warm-up from a learning rate of 0.
_FIRST_AUDITS = (1, 3)
_EARLY_AUDITS = (16, 64)
_AUDIT_INTERVAL = 256
_LATER_CARRYING_CHECK = 16

#: Examples that the two checks may run, for each that training has seen.
_SHARE = 1 / 8


class _Budgeted(Enum):
    """The two checks. A value is the cost, in forward and backward passes over an update."""

    AUDIT = 3
    CARRYING_CHECK = 2


@dataclass(frozen=True)
class Due:
    """What is due at one step, besides the checks that every measured step gets.

    Attributes:
        wait: Read the verdicts at once, on an accelerator too, so that a failure can still be
            mended by measuring this very step in another way.
        copy_weights: Keep a copy of the weights, to notice a training step that writes to them.
        full_row_check: Compare three rows in all layers, in place of one row in the last layers.
        audit: Run the whole step again, measure how far rounding moves its gradient, and compare
            one pair's terms with a replay.
        carrying_check: See whether the training step hands its examples on to later steps.
    """

    wait: bool
    copy_weights: bool
    full_row_check: bool
    audit: bool
    carrying_check: bool


def is_audit_due(count: int) -> bool:
    """Whether an audit falls due at the ``count``-th step, whether or not it can be paid for."""
    return count in _FIRST_AUDITS or count in _EARLY_AUDITS or count % _AUDIT_INTERVAL == 0


class Schedule:
    """Says what is due at each measured step of one fit, and keeps the budget."""

    def __init__(self) -> None:
        self._count = 0
        self._spent = 0  # in passes over one update's examples
        self._waiting: list[_Budgeted] = []  # the checks that have fallen due, the oldest first

    def advance(self, num_updates: int, *, has_new_graph: bool) -> Due:
        """What is due at the next measured step, which is the fit's update ``num_updates``.

        A step whose autograd graph is new is checked as the first one is, whatever that costs.
        What earlier checks found need not hold for it.
        """
        self._count += 1
        count = self._count
        if count == _LATER_CARRYING_CHECK:
            self._waiting.append(_Budgeted.CARRYING_CHECK)
        if is_audit_due(count) and count not in _FIRST_AUDITS:
            self._waiting.append(_Budgeted.AUDIT)
        paid = self._pay(num_updates)

        is_first = count <= _FIRST_STEPS
        is_early = count <= _FULL_ROW_CHECKS_AT_FIRST
        is_new = count == 1 or has_new_graph
        return Due(
            wait=is_first or is_new,
            copy_weights=is_first,
            full_row_check=is_new or is_early or count % _FULL_ROW_CHECK_INTERVAL == 0,
            audit=is_new or count in _FIRST_AUDITS or _Budgeted.AUDIT in paid,
            carrying_check=is_new or _Budgeted.CARRYING_CHECK in paid,
        )

    def _pay(self, num_updates: int) -> list[_Budgeted]:
        """The waiting checks that the budget can pay for now. They wait no longer."""
        paid = []
        while self._waiting and self._spent + self._waiting[0].value <= _SHARE * num_updates:
            self._spent += self._waiting[0].value
            paid.append(self._waiting.pop(0))
        return paid
