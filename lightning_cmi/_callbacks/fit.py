"""The two records that a callback makes when training starts.

``Start`` is what the callback finds when it checks the set-up. If that shows no problem, it makes a
``Fit``, which holds everything that it needs only until the fit ends.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_cmi._base.ranks import Ranks
from lightning_cmi._base.run import Run
from lightning_cmi._data.sample import Sample
from lightning_cmi._lightning.assumptions import Assumptions
from lightning_cmi._lightning.dashboard import Dashboard
from lightning_cmi._state.modes import TorchModes


@dataclass(frozen=True)
class Start:
    """The outcome of checking a set-up, and of choosing the examples to follow.

    Attributes:
        problems: The reasons to refuse the set-up. A check that has passed leaves None.
        run: What the sums of this fit would belong to. None if a problem came before the choice.
        samples: The chosen examples: first of the training set, then of any held-out set.
        warnings: The conditions of the bounds that look broken, again with None for the others.
        note: Something to tell the user that is no warning.
    """

    problems: Sequence[str | None]
    run: Run | None = None
    samples: Sequence[Sample] = ()
    warnings: Sequence[str | None] = ()
    note: str | None = None


@dataclass(kw_only=True)
class Fit:
    """All that a callback holds from ``on_train_start`` until the end of one fit.

    The callback then drops this object, and with it every reference to the Trainer and the model.
    It is left out when the callback is pickled. Each kind of callback adds fields in a subclass.

    Attributes:
        trainer: Lightning's Trainer.
        ranks: The processes of the fit.
        dashboard: Takes the values and the messages.
        assumptions: Watches the conditions of the bounds.
        modes: Torch's global modes when training began.
        reported_updates: The number of updates at the last report, or None if a report is owed.
        is_cut_short: Whether an update was cut short, so that the sums and weights may disagree.
    """

    trainer: Any
    ranks: Ranks
    dashboard: Dashboard
    assumptions: Assumptions
    modes: TorchModes
    reported_updates: int | None = None
    is_cut_short: bool = False
