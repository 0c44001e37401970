"""The table that ends a fit."""

import math

from lightning_cmi._base.run import Run
from lightning_cmi.metrics._collection import RunMetrics
from lightning_cmi.metrics._diagnostics import Occurrences
from lightning_cmi.metrics._keyed import interval_keys

_FEW_MEMBERS = 30


def closing_table(metrics: RunMetrics, run: Run) -> str:
    """Each bound with its interval, and what speaks against trusting them."""
    values = {key: float(value) for key, value in metrics.compute().items()}
    trained, count = int(values[Occurrences.keys[0].name]), len(run.member)
    lines = [f"Estimated bounds on the expected generalization gap, after {run.updates} updates ({count} pairs)"]
    lines.append(f"  {'':36}{'estimate':>8}   95% interval")
    sources = {key.name: key.source for key in metrics.declared}
    for key in [key for key in values if key.startswith("bound/")]:
        interval = " to ".join(f"{values[end]:.3g}" for end in interval_keys(key) if end in values)
        remark = "vacuous" if values[key] > 1 else "diverged" if math.isnan(values[key]) else ""
        lines.append(f"  {key:13} {sources.get(key, ''):22}{values[key]:8.3g}   {interval:20}{remark}".rstrip())
    if trained < _FEW_MEMBERS:
        lines.append(
            f"Only {trained} followed members were trained on: too few to trust these numbers. "
            "Train longer, or raise `num_pairs`."
        )
    elif trained < count:
        lines.append(
            f"{count - trained} members were never trained on. They count as 0, since the gap is over the whole "
            "training set. For the gap on the examples in use, give the loader a `Subset` of exactly those."
        )
    if run.warnings:
        lines.append(f"{len(run.warnings)} warning(s) apply. Read them before you quote a number.")
    return "\n".join(lines)
