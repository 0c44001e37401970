"""The table that ``CMIBound`` prints when a fit ends.

It has a row for each bound on the gap. Only the headline, ``bound/tv``, leads to advice: the other
rows bound the same gap, so a run loses nothing if they are vacuous.
"""

import math
from collections.abc import Mapping

from lightning_cmi._base.run import Run
from lightning_cmi._lightning import advice, table
from lightning_cmi._lightning.advice import Batching, Need, Topic
from lightning_cmi.functional._noise import noise_factor
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._diagnostics import Occurrences
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._pairs import TotalVariation

_TV = TotalVariation.keys[0].name
#: The value to which the advised noise should bring it.
_TARGET = 0.5
_QUOTE = (
    f"The number to quote is `{_TV}`. It is an estimate of a bound on test error minus training "
    "error, on average over data sets and runs. It is no certificate for this one model."
)
_VACUOUS = "Vacuous means that a row says nothing, since no gap is above 1."
_BASELINES = "The baselines get no interval, since one run cannot measure how much they vary."


def gap_table(metrics: RunMetrics, run: Run, batching: Batching) -> table.Table:
    """The table of ``CMIBound``, with what it asks of the next run."""
    values = table.values_of(metrics)
    bounds = {name: value for name, value in values.items() if name.startswith("bound/")}
    lines = [
        "Estimated bounds on the expected generalization gap, "
        f"after {run.updates} updates ({len(run.member)} pairs)",
        f"  {'':45}{'estimate':>9}   95% interval",
        *(_row(name, metrics, values, run) for name in bounds),
    ]
    if math.isnan(values[_TV]):
        return table.Table([*lines, *table.on_warnings(run)], advice.DIVERGED)

    lines.append(_QUOTE)
    if any(_is_vacuous(name, value) for name, value in bounds.items()):
        lines.append(_VACUOUS)
    has_baselines = any(key.needs_runs and key.name in bounds for key in metrics.declared)
    if has_baselines and run.updates >= table.FEW_UPDATES:
        lines.append(_BASELINES)
    num_trained = int(values[Occurrences.keys[0].name])
    lines += [
        table.on_intervals(run),
        *_on_untrained_members(run, num_trained, batching),
        *table.on_warnings(run),
    ]
    need = _for_members(run, num_trained) or _for_noise(metrics, values[_TV], run, batching)
    return table.Table(lines, need)


def _is_vacuous(name: str, value: float) -> bool:
    """Whether a bound on the gap says nothing of a loss in [0, 1]."""
    return value >= (table.SATURATED if name == _TV else 1)


def _row(name: str, metrics: RunMetrics, values: Mapping[str, float], run: Run) -> str:
    """The row of a ``bound/`` key. One of the user's own metrics has no source or interval."""
    key = next((one for one in metrics.declared if one.name == name), None)
    source = key.source if key else ""
    if key and key.needs_runs:
        source += ", baseline"
    value = values[name]
    if math.isnan(value):
        interval = "diverged"
    elif key and (key.needs_runs or run.updates < table.FEW_UPDATES):
        interval = table.NO_INTERVAL
    else:
        ends = [values[end] for end in interval_keys(name) if end in values]
        interval = " to ".join(f"{end:.3g}" for end in ends)
    remark = "vacuous" if _is_vacuous(name, value) else ""
    return f"  {name:13} {source:31}{value:9.3g}   {interval:19} {remark}".rstrip()


def _on_untrained_members(run: Run, num_trained: int, batching: Batching) -> list[str]:
    """A line on the members that no batch has held, if that matters."""
    if num_trained < table.FEW_MEMBERS:
        return [
            f"Only {num_trained} followed examples were trained on: too few to trust these numbers."
        ]
    num_untrained = len(run.member) - num_trained
    if not num_untrained:
        return []
    line = (
        f"{num_untrained} followed examples were never trained on. "
        "They count as 0, since the gap is over the whole training set."
    )
    if batching.is_sequential:
        line += " For the gap on the examples in use, give the loader a `Subset` of exactly those."
    return [line]


def _for_members(run: Run, num_trained: int) -> Need | None:
    """The need for more members that are trained on, if there are too few and could be more."""
    num_pairs = len(run.member)
    training_size, held_out_size = run.sizes
    remedies = []
    if num_trained < num_pairs:
        remedies.append("train longer")
    if num_pairs < training_size:
        remedies.append("raise `num_pairs`" if num_pairs < held_out_size else "hold out more twins")
    if num_trained >= table.FEW_MEMBERS or not remedies:
        return None
    reason = f"`{_TV}` needs at least {table.FEW_MEMBERS} followed examples that are trained on."
    return Need(Topic.GAP, reason, ", or ".join(remedies))


def _for_noise(metrics: RunMetrics, bound: float, run: Run, batching: Batching) -> Need | None:
    """The need for more noise, if the headline is near 1."""
    if bound <= table.GIVEN_AWAY:
        return None
    verdict = "is vacuous" if _is_vacuous(_TV, bound) else "says little"
    more_noise = advice.more_noise(run, noise_factor(metrics.llr, _TARGET))
    return Need(
        Topic.GAP,
        f"`{_TV}` {verdict}, because the noise is too weak to hide single examples.",
        f"{more_noise} to bring it to about {_TARGET}, or use `find_noise`",
        batching.hiding_lines(),
        lacks_noise=True,
    )
