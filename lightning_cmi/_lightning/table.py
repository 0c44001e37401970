"""What the tables at the end of a fit have in common.

``gap_table.py``, ``risk_table.py`` and ``certificate_table.py`` each make a ``Table``: the numbers,
which of them to quote, and what speaks against trusting them. The next step is no part of its
lines, since a fit with several tables gets only one (``advice.py``).
"""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from lightning_cmi._base.run import Run
from lightning_cmi._lightning.advice import Need
from lightning_cmi._lightning.constant_prediction import VersusConstant
from lightning_cmi._lightning.default_loss import LossKind
from lightning_cmi.metrics._collection import RunMetrics

#: With fewer members than this, their mean is too far from normal for its interval to be trusted.
FEW_MEMBERS = 30
#: Before this, a run's values depend too much on its start for one run's interval to cover.
FEW_UPDATES = 30
#: A bound that saturates at 1, as a total variation does, counts as vacuous from here on.
SATURATED = 0.99
#: Above this total variation, a run gives nearly all its members away, and its bounds say little.
GIVEN_AWAY = 0.9
NO_INTERVAL = "none"
_WIDTH = 100


class Table(NamedTuple):
    """One callback's account of a fit.

    Attributes:
        lines: What it prints. A line of prose may be of any length.
        need: What it asks of the next run, if anything.
        versus_constant: The comparison with a constant prediction, if its evaluation has made one.
    """

    lines: Sequence[str]
    need: Need | None = None
    versus_constant: VersusConstant | None = None


class Task(NamedTuple):
    """What an evaluation has shown of the loss and the labels.

    Attributes:
        loss_kind: What the loss is, and so what the risk is called.
        versus_constant: The comparison with a constant prediction. Only the default loss makes one.
    """

    loss_kind: LossKind
    versus_constant: VersusConstant | None = None

    @property
    def trivial_risk(self) -> float:
        """The risk that takes no training: that of the constant prediction, or else one half."""
        return self.versus_constant.constant_error if self.versus_constant else 0.5

    def mark(self, bound: float) -> str:
        """The remark beside a bound on the risk, if it is not below the trivial one."""
        if not bound >= self.trivial_risk:  # also for NaN
            return ""
        return "vacuous" if self.versus_constant or bound >= SATURATED else "may be vacuous"

    def on_vacuous(self, bound: float) -> list[str]:
        """The line that explains ``mark``, if there is one."""
        if not self.mark(bound):
            return []
        if self.versus_constant is None:
            return ["A bound of 50% or more says nothing if a coin flip would reach that loss."]
        return [
            "Vacuous means that it says nothing: always giving the most frequent label has "
            f"{self.trivial_risk:.1%} error on the {self.versus_constant.num_labels:,} training "
            "labels that this callback has evaluated."
        ]

    def is_unlearned(self, train_loss: float) -> bool:
        """Whether the training loss is known to be so high that no bound could say anything."""
        return self.versus_constant is not None and train_loss >= self.trivial_risk


def as_text(lines: Sequence[str]) -> str:
    """The lines as one message, with long prose wrapped. Rows, which are indented, stay whole."""
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in lines)


def values_of(metrics: RunMetrics) -> dict[str, float]:
    """The value of every logged key."""
    return {name: float(value) for name, value in metrics.compute().items()}


def on_intervals(run: Run) -> str:
    """A line on why the table has no interval, or on what its intervals leave out."""
    if run.updates < FEW_UPDATES:
        return (
            f"There is no interval before {FEW_UPDATES} updates: until then the values depend too "
            "much on the starting weights, which one run cannot vary. `pool_runs` makes an "
            "interval from three or more runs."
        )
    return (
        "One run's interval leaves out how runs differ. For a paper, give three or more to "
        "`pool_runs`."
    )


def on_warnings(run: Run) -> list[str]:
    """Lines that repeat the run's warnings, if it has given any, since they have scrolled away."""
    if not run.warnings:
        return []
    heading = f"{len(run.warnings)} warning(s) apply. Read them before you quote a number:"
    return [heading, *(f"- {warning}" for warning in run.warnings)]
