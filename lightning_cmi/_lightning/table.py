"""The tables that a callback prints when a fit ends.

Each has the bounds with their intervals, what speaks against trusting them, and what to try next.
The advice on noise comes from ``advice.py``.
"""

import math
from collections.abc import Mapping

from lightning_cmi._base.run import Run
from lightning_cmi._lightning import advice
from lightning_cmi._lightning.default_loss import LossKind
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._diagnostics import Occurrences
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._leave_one_out import RISK

#: With fewer members than this, their mean is too far from normal for its interval to be trusted.
_FEW_MEMBERS = 30
#: Before this, a run's values depend too much on its start for one run's interval to cover.
_FEW_UPDATES = 30
#: An interval for an error says little if it is wider than this.
_WIDE = 0.2
_NO_INTERVAL = "needs several runs"
_POOL = (
    "One run cannot see how values vary with the start and the trajectory. "
    "Give three or more to `pool_runs`."
)
#: The keys' labels speak of an error, whatever the loss is. These lines say what that stands for.
_MEANING_OF_ERROR: dict[LossKind, list[str]] = {
    "error": [],
    "token error": ['"Error" here means an example\'s share of wrong tokens.'],
    "loss": ['"Error" here means the value of your `loss`.'],
}


def closing_table(metrics: RunMetrics, run: Run, batching: advice.Batching) -> str:
    """The table of ``CMIBound``: a row for each bound on the gap, and advice."""
    values = _values(metrics)
    num_trained = int(values[Occurrences.keys[0].name])
    lines = [
        "Estimated bounds on the expected generalization gap, "
        f"after {run.updates} updates ({len(run.member)} pairs)",
        f"  {'':36}{'estimate':>8}   95% interval",
        *_gap_rows(metrics, values, run),
        _POOL,
        *advice.on_gap_bounds(metrics, values, run, batching),
        *_on_untrained_members(run, num_trained, batching),
        *on_warnings(run),
    ]
    return "\n".join(lines)


def risk_table(
    metrics: RunMetrics, run: Run, batching: advice.Batching, loss_kind: LossKind = "error"
) -> str:
    """The table of ``LeaveOneOutBound``: the bound on the test error, the errors, and advice."""
    values = _values(metrics)
    lines = [
        "Estimated bound on the expected test error of this training with one example fewer, "
        f"after {run.updates} updates ({len(run.member)} members)",
        f"  {'':47}{'estimate':>9}   95% interval",
        *_risk_rows(metrics, values, run),
        *_MEANING_OF_ERROR[loss_kind],
        _POOL,
        *_on_risk(metrics, values, run, batching),
        *on_warnings(run),
    ]
    return "\n".join(lines)


def _values(metrics: RunMetrics) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.compute().items()}


def _gap_rows(metrics: RunMetrics, values: Mapping[str, float], run: Run) -> list[str]:
    """A row for each ``bound/`` key. Those of the user's own metrics have no source or interval."""
    built_in = {key.name: key for key in metrics.declared}
    rows = []
    for name, value in values.items():
        if not name.startswith("bound/"):
            continue
        key = built_in.get(name)
        source = key.source if key else ""
        if key and (key.needs_runs or run.updates < _FEW_UPDATES):
            interval = _NO_INTERVAL
        else:
            ends = [values[end] for end in interval_keys(name) if end in values]
            interval = " to ".join(f"{end:.3g}" for end in ends)
        remark = ""
        if advice.is_vacuous(name, value):
            remark = "vacuous"
        elif math.isnan(value):
            remark = "diverged"
        rows.append(f"  {name:13} {source:22}{value:8.3g}   {interval:20}{remark}".rstrip())
    return rows


def _on_untrained_members(run: Run, num_trained: int, batching: advice.Batching) -> list[str]:
    """A line on the members that no batch has held, if that matters."""
    if num_trained < _FEW_MEMBERS:
        line = (
            f"Only {num_trained} followed members were trained on: too few to trust these numbers. "
            f"{advice.for_more_members(run, num_trained)}"
        )
        return [line.strip()]
    num_untrained = len(run.member) - num_trained
    if not num_untrained:
        return []
    line = (
        f"{num_untrained} members were never trained on. "
        "They count as 0, since the gap is over the whole training set."
    )
    if batching.is_sequential:
        line += " For the gap on the examples in use, give the loader a `Subset` of exactly those."
    return [line]


def _risk_rows(metrics: RunMetrics, values: Mapping[str, float], run: Run) -> list[str]:
    """A row for each key. Only the bound's has an interval."""
    low, high = (values[end] for end in interval_keys(RISK.name))
    if math.isnan(low):
        interval = "diverged"
    elif run.updates < _FEW_UPDATES:
        interval = _NO_INTERVAL
    else:
        interval = f"{low:.3g} to {high:.3g}"
    rows = []
    for key in metrics.declared:
        row = f"  {key.name:14}{key.label:33}{values[key.name]:9.3g}"
        rows.append(f"{row}   {interval}" if key is RISK else row)
    return rows


def _on_risk(
    metrics: RunMetrics, values: Mapping[str, float], run: Run, batching: advice.Batching
) -> list[str]:
    """Lines on the most pressing of: too few members, too little noise, and a wide interval."""
    num_members = len(run.member)
    if num_members < _FEW_MEMBERS:
        return [
            f"Only {num_members} members were followed: too few to trust the interval. "
            "Raise `num_members`."
        ]
    if on_noise := advice.on_risk_bound(metrics, values, run, batching):
        return on_noise
    if run.updates < _FEW_UPDATES:  # then no interval is shown
        return []

    low, high = (values[end] for end in interval_keys(RISK.name))
    if high - low > _WIDE:
        verdict = "is too wide to say much"
    elif low <= 0:
        verdict = "reaches below 0"
    else:
        return []
    (sums,) = metrics.sums()
    variance_from_members, variance_from_noise = RISK.variances(sums)
    (training_size,) = run.sizes
    if variance_from_members > variance_from_noise and num_members < training_size:
        remedy = "raise `num_members`"
        on_hiding = []
    else:
        remedy = "add more noise"
        on_hiding = batching.hiding_lines(RISK.name)
    return [f"The interval {verdict}. To narrow it, {remedy}, or pool more runs.", *on_hiding]


def on_warnings(run: Run) -> list[str]:
    """A line that recalls the run's warnings, if it has given any."""
    if not run.warnings:
        return []
    return [f"{len(run.warnings)} warning(s) apply. Read them before you quote a number."]
