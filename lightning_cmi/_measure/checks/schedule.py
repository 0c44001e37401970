"""When each check runs. Steps are counted from 1, and only those in which a pair is measured."""

from dataclasses import dataclass

#: So many steps are checked in every way, and wait for the device.
_FIRST_STEPS = 3
_FULL_ROW_CHECKS_AT_FIRST = 8
_FULL_ROW_CHECK_INTERVAL = 16
_EARLY_AUDITS = (16, 64)
_AUDIT_INTERVAL = 256
_CARRYING_CHECKS = (1, 16)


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


def due_at(count: int, *, has_new_graph: bool = False) -> Due:
    """What is due at the ``count``-th measured step.

    A step whose autograd graph is new is checked as the first ones are, since what earlier checks
    found need not hold for it.
    """
    is_first = count <= _FIRST_STEPS
    is_new = is_first or has_new_graph
    is_early = count <= _FULL_ROW_CHECKS_AT_FIRST
    return Due(
        wait=is_new,
        copy_weights=is_first,
        full_row_check=is_new or is_early or count % _FULL_ROW_CHECK_INTERVAL == 0,
        audit=is_new or count in _EARLY_AUDITS or count % _AUDIT_INTERVAL == 0,
        carrying_check=count in _CARRYING_CHECKS,
    )
