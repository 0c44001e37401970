"""The tables that end a fit."""

import math

from lightning_cmi._base.run import Run
from lightning_cmi._lightning import advice
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._diagnostics import Occurrences
from lightning_cmi.metrics._keyed import interval_keys
from lightning_cmi.metrics._leave_one_out import RISK

_FEW_MEMBERS = 30
#: Before this, a run's values depend too much on its start for one run's interval to cover.
_FEW_UPDATES = 30
#: An interval for an error says little if it is wider than this.
_WIDE = 0.2
_NO_INTERVAL = "needs several runs"
_POOL = "One run cannot see how values vary with the start and the trajectory. Give three or more to `pool_runs`."


def closing_table(metrics: RunMetrics, run: Run, batching: advice.Batching) -> str:
    """Each bound with its interval, what speaks against trusting them, and what to try next."""
    values = {key: float(value) for key, value in metrics.compute().items()}
    trained, count = int(values[Occurrences.keys[0].name]), len(run.member)
    lines = [
        f"Estimated bounds on the expected generalization gap, after {run.updates} updates ({count} pairs)"
    ]
    lines.append(f"  {'':36}{'estimate':>8}   95% interval")
    sources = {key.name: key.source for key in metrics.declared}
    need_runs = {
        key.name for key in metrics.declared if key.needs_runs or run.updates < _FEW_UPDATES
    }
    for key in [key for key in values if key.startswith("bound/")]:
        interval = " to ".join(f"{values[end]:.3g}" for end in interval_keys(key) if end in values)
        interval = _NO_INTERVAL if key in need_runs else interval
        remark = (
            "vacuous"
            if advice.is_vacuous(key, values[key])
            else "diverged"
            if math.isnan(values[key])
            else ""
        )
        lines.append(
            f"  {key:13} {sources.get(key, ''):22}{values[key]:8.3g}   {interval:20}{remark}".rstrip()
        )
    lines.append(_POOL)
    lines += advice.on_gap_bounds(metrics, values, run, batching)
    if trained < _FEW_MEMBERS:
        remedies = advice.for_more_members(run, trained)
        lines.append(
            f"Only {trained} followed members were trained on: too few to trust these numbers. {remedies}".strip()
        )
    elif trained < count:
        lines.append(
            f"{count - trained} members were never trained on. They count as 0, since the gap is over the whole "
            "training set."
        )
        if batching.is_sequential:
            lines[-1] += (
                " For the gap on the examples in use, give the loader a `Subset` of exactly those."
            )
    return _with_warnings(lines, run)


def risk_table(metrics: RunMetrics, run: Run, batching: advice.Batching) -> str:
    """The bound on the test error with its interval, the errors beside it, and what would narrow the interval."""
    values, count = {key: float(value) for key, value in metrics.compute().items()}, len(run.member)
    low, high = (values[end] for end in interval_keys(RISK.name))
    is_early = run.updates < _FEW_UPDATES
    lines = [
        "Estimated bound on the expected test error of this training with one example fewer, "
        f"after {run.updates} updates ({count} members)",
        f"  {'':47}{'estimate':>9}   95% interval",
    ]
    interval = (
        "diverged" if math.isnan(low) else _NO_INTERVAL if is_early else f"{low:.3g} to {high:.3g}"
    )
    for key in metrics.declared:
        lines.append(
            f"  {key.name:14}{key.label:33}{values[key.name]:9.3g}   {interval * (key is RISK)}".rstrip()
        )
    lines.append(_POOL)
    if count < _FEW_MEMBERS:
        lines.append(
            f"Only {count} members were followed: too few to trust the interval. Raise `num_members`."
        )
    elif on_noise := advice.on_risk_bound(metrics, values, run, batching):
        lines += on_noise
    elif not is_early and (low <= 0 or high - low > _WIDE):
        of_members, of_noise = RISK.variances(metrics.sums()[0])
        remedy = (
            "raise `num_members`"
            if of_members > of_noise and count < run.sizes[0]
            else "add more noise"
        )
        verdict = "is too wide to say much" if high - low > _WIDE else "reaches below 0"
        lines.append(f"The interval {verdict}. To narrow it, {remedy}, or pool more runs.")
        lines += (
            [batching.hiding.format(RISK.name)]
            if remedy == "add more noise" and batching.hiding
            else []
        )
    return _with_warnings(lines, run)


def _with_warnings(lines: list[str], run: Run) -> str:
    warned = f"{len(run.warnings)} warning(s) apply. Read them before you quote a number."
    return "\n".join([*lines, warned] if run.warnings else lines)
