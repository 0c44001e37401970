"""What to try after a run that proves too little. Only what can help that run is said."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning_fabric.utilities.data import sized_len
from torch.utils.data import SequentialSampler

from lightning_cmi._base.run import NOISE_LEVELS, Run
from lightning_cmi._lightning import problems
from lightning_cmi.functional._noise import noise_factor
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._leave_one_out import RISK, RISK_TV
from lightning_cmi.metrics._pairs import TotalVariation

_TV = TotalVariation.keys[0].name
#: A total variation never passes 1, so it is vacuous from here on.
_SATURATED = 0.99


class Batching(NamedTuple):
    """What the advice needs to know of a fit's batches."""

    #: A sentence on whether hiding the batches would apply, with ``{}`` for the key. Empty if they are hidden.
    hiding: str
    #: Whether every epoch goes through the examples in the same order.
    is_sequential: bool


def batching(trainer: Any, hide_batches: bool, engine: str) -> Batching:
    """``engine`` is the one that ran last."""
    if hide_batches:
        hiding = ""
    elif (sized_len(trainer.train_dataloader) or math.inf) <= trainer.accumulate_grad_batches:
        hiding = "Hiding the batches does not apply, since every update uses every example."
    elif engine == "replay":
        hiding = "Hiding the batches does not apply while the step needs the replay engine."
    else:
        hiding = "Hiding the batches would lower `{}`: pass `hide_batches=True`"
        hiding += (
            ", with one `PoissonSampler` batch an update."
            if problems.hiding_problem(trainer)
            else "."
        )
    sampler = getattr(trainer.train_dataloader.batch_sampler, "sampler", None)
    return Batching(hiding, isinstance(sampler, SequentialSampler))


def is_vacuous(key: str, value: float) -> bool:
    """Whether a bound says nothing of a loss in [0, 1]."""
    return value >= (_SATURATED if key == _TV else 1)


def on_gap_bounds(
    metrics: RunMetrics, values: Mapping[str, float], run: Run, batches: Batching
) -> list[str]:
    """The noise that would bring the tightest vacuous bound to about 0.5."""
    bounds = (
        x
        for x in metrics.readings()
        if x.key.has_interval and is_vacuous(x.key.name, values[x.key.name])
    )
    if (first := next(bounds, None)) is None:
        return []
    if (name := first.key.name) == _TV:
        factor, rest = noise_factor(first.sums.llr, 0.5), ", or let `find_noise` search."
    else:  # the others fall in proportion to the noise, once their discount has let go
        factor = max(
            2 * values[name], noise_factor(first.sums.llr, 0.4) if hasattr(first.sums, "llr") else 0
        )
        rest = f". Or quote `{_TV}`, which bounds the same gap."
    line = f"`{name}` is vacuous. To bring it to about 0.5, {_more_noise(run, factor)}{rest}"
    return list(filter(None, [line, batches.hiding.format(_TV)]))


def on_risk_bound(
    metrics: RunMetrics, values: Mapping[str, float], run: Run, batches: Batching
) -> list[str]:
    """Where the members are given away, the bound is close to 1 whatever the error is."""
    if not values[RISK_TV.name] > (0.5 if values[RISK.name] >= 1 else 0.9):
        return []
    tip = _more_noise(run, noise_factor(metrics.llr, 0.2))
    verdict = "is vacuous" if values[RISK.name] >= _SATURATED else "says little"
    line = f"`{RISK.name}` {verdict}, since the run gives its members away. Next, {tip}, or let `find_noise` search."
    return list(filter(None, [line, batches.hiding.format(RISK.name)]))


def for_more_members(run: Run, trained: int) -> str:
    """What would raise the number of members that are trained on, if anything."""
    count, (train, held_out) = len(run.member), run.sizes
    remedies = ["train longer"] * (trained < count)
    if count < train:
        remedies.append("raise `num_pairs`" if count < held_out else "hold out more twins")
    return f"For more, {' or '.join(remedies)}." if remedies else ""


def _more_noise(run: Run, factor: float) -> str:
    factor, settings = float(f"{factor:.2g}"), run.training or {}
    levels = {name: x for name in NOISE_LEVELS if isinstance(x := settings.get(name), int | float)}
    hints = [
        f" (`{name}={x * factor ** (-2 if name == 'beta' else 1):.3g}`)"
        for name, x in levels.items()
    ]
    return f"try {factor:g} times the noise{'' if 'lr[1]' in settings else ''.join(hints)}"
