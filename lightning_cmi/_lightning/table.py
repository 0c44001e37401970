"""The table that ends a fit."""

import math
from collections.abc import Mapping

from lightning_cmi._ledger import Run
from lightning_cmi.functional._bounds import interval_keys

_FEW_MEMBERS = 30
_NAMES = {
    "bound/tv": "total variation",
    "bound/cmi": "Haghifam et al. 2020",
    "bound/negrea": "Negrea et al. 2019",
    "bound/li": "Li et al. 2020",
}


def closing_table(values: Mapping[str, float], run: Run) -> str:
    """Each bound with its interval, and what speaks against trusting them."""
    trained, count = int(values["diagnostics/members_trained"]), len(run.member)
    lines = [f"Estimated bounds on the expected generalization gap, after {run.updates} updates ({count} pairs)"]
    lines.append(f"  {'':36}{'estimate':>8}   95% interval")
    for key, name in _NAMES.items():
        if key in values:
            low, high = (values[end] for end in interval_keys(key))
            remark = "vacuous" if values[key] > 1 else "diverged" if math.isnan(values[key]) else ""
            lines.append(f"  {key:14}{name:22}{values[key]:8.3g}   {f'{low:.3g} to {high:.3g}':20}{remark}".rstrip())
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
