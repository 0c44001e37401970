"""The one next step that ends a fit, and the words for its remedies.

Each table (``gap_table.py``, ``risk_table.py``, ``certificate_table.py``) has at most one ``Need``,
and ``conclusion`` chooses among those of a fit. A remedy is named only if it can help that run.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from lightning_fabric.utilities.data import sized_len
from torch.utils.data import SequentialSampler

from lightning_cmi._base.run import NOISE_LEVELS, Run
from lightning_cmi._lightning import problems
from lightning_cmi._lightning.constant_prediction import VersusConstant


class Topic(IntEnum):
    """What a need is about, the most pressing first. Each topic would want another noise."""

    DIVERGENCE = 0
    CERTIFICATE = 1
    TEST_ERROR = 2
    GAP = 3


class Need(NamedTuple):
    """What one table asks of the next run.

    Attributes:
        topic: What it is about.
        reason: A sentence on what is wrong.
        remedy: What to do, to follow "Next: ".
        remarks: Further lines, which belong to this remedy.
        lacks_noise: Whether the run gives its examples away, so that less noise is no remedy.
    """

    topic: Topic
    reason: str
    remedy: str
    remarks: Sequence[str] = ()
    lacks_noise: bool = False


DIVERGED = Need(Topic.DIVERGENCE, "Training has diverged.", "lower the learning rate")


class Batching(NamedTuple):
    """What the advice needs to know of a fit's batches."""

    #: What to change in order to hide the batches. It is empty if they are hidden already, or if
    #: hiding them would not work or not help.
    hiding: str
    #: Whether every epoch goes through the examples in the same order.
    is_sequential: bool

    def hiding_lines(self) -> list[str]:
        """The line on hiding the batches in place of adding noise, if there is one."""
        return [f"Hidden batches would help too: pass {self.hiding}."] if self.hiding else []


def conclusion(needs: Sequence[Need], versus: VersusConstant | None) -> list[str]:
    """The last lines of a fit, with at most one next step.

    A model that has learned nothing comes before all needs: more noise would only lower its bounds.
    """
    if versus is not None and versus.is_better is False:
        remedy = to_fit_better(lacks_noise=any(need.lacks_noise for need in needs))
        return [
            "The model does no better than a constant prediction, within sampling error.",
            f"Its error on a sample of {versus.num_labels:,} training labels is "
            f"{versus.error:.1%}. Always giving the most frequent label has "
            f"{versus.constant_error:.1%}.",
            f"Next: {remedy}.",
        ]
    if not needs:
        return []
    need = min(needs, key=lambda one: one.topic)
    return [need.reason, f"Next: {need.remedy}.", *need.remarks]


def to_fit_better(*, lacks_noise: bool) -> str:
    """The remedy for a training error that is too high."""
    if lacks_noise:
        return "train longer, or tune the learning rate"
    return "use less noise, train longer, or tune the learning rate"


def more_noise(run: Run, factor: float) -> str:
    """Advice to multiply the noise by ``factor``, with the optimizer's setting that does so."""
    factor = float(f"{factor:.2g}")
    advice = f"try {factor:g} times the noise"
    settings = run.training or {}
    has_several_groups = "lr[1]" in settings  # then each group has a setting of its own
    if has_several_groups:
        return advice
    for name in NOISE_LEVELS:
        level = settings.get(name)
        if isinstance(level, int | float):
            power = -2 if name == "beta" else 1  # the noise is proportional to 1/√β
            advice += f" (`{name}={level * factor**power:.3g}`)"
    return advice


def batching(trainer: Any, engine: str, *, hide_batches: bool) -> Batching:
    """Describe the batches of a fit. ``engine`` is the name of the one that ran last."""
    hiding = "" if hide_batches else _to_hide(trainer, engine)
    sampler = getattr(trainer.train_dataloader.batch_sampler, "sampler", None)
    return Batching(hiding, is_sequential=isinstance(sampler, SequentialSampler))


def _to_hide(trainer: Any, engine: str) -> str:
    """``Batching.hiding``, for a fit whose batches are not hidden."""
    batches_per_epoch = sized_len(trainer.train_dataloader) or math.inf
    is_full_batch = batches_per_epoch <= trainer.accumulate_grad_batches
    if is_full_batch or engine == "replay":
        return ""
    if problems.hiding_problem(trainer):
        return "`hide_batches=True`, with one `PoissonSampler` batch an update"
    return "`hide_batches=True`"
