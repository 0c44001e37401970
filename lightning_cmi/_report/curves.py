"""Averages the curves that several runs logged for one key, and gives the mean a 95% band.

`columns` calls `mean_curve`, and `figure` draws the result. The band follows the rules of
`pooling`. It is worked out from each run's logged value and interval, since the values of single
pairs are stored only for the end of a run. So its last point can differ from the table.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_cmi._report.logs import Curves
from lightning_cmi.functional._intervals import student_reach
from lightning_cmi.metrics._keyed import Key, interval_keys


class MeanCurve(NamedTuple):
    """At each of the `steps`, the mean over runs and the ends of its 95% interval, or NaN."""

    steps: list[int]
    values: list[float]
    low: list[float]
    high: list[float]


def mean_curve(name: str, groups: Sequence[Sequence[Curves]], key: Key | None) -> MeanCurve:
    """Return the mean of one key at the steps at which all runs logged it.

    Args:
        name: The key in the logs.
        groups: Each run's logs, by group. The runs of a group share their data and pairs.
        key: The key's definition, unless the user logged it. A key that is the root of a mean is
            averaged under the root, as pooling does.
    """
    runs = [log for group in groups for log in group]
    steps = sorted(set.intersection(*(set(log[name]) for log in runs)))
    if not steps:
        return MeanCurve([], [], [], [])
    power = 2 if key and key.is_root else 1

    def read(logged_name: str, group: Sequence[Curves]) -> Tensor:
        """The values under the root, (runs in the group, steps). They are NaN where missing."""
        rows = [[log.get(logged_name, {}).get(step, math.nan) for step in steps] for log in group]
        return torch.tensor(rows, dtype=torch.float64) ** power

    def group_means(logged_name: str) -> Tensor:
        return torch.stack([read(logged_name, group).mean(dim=0) for group in groups])

    means = group_means(name)  # (groups, steps)
    # How far the logged intervals, which cover the choice of pairs, reach below and above the mean.
    reach = torch.full((2, len(steps)), math.nan, dtype=torch.float64)
    if key and key.has_interval and (len(runs) > 1 or not key.needs_runs):
        ends = torch.stack([group_means(end) for end in interval_keys(name)])  # (2, groups, steps)
        reach = (ends - means).norm(dim=1) / len(groups)
    if len(groups) > 1:
        reach = reach.fmax(_student_reaches(means))
    elif len(runs) > 1:
        reach = reach.nan_to_num().hypot(_student_reaches(read(name, groups[0])))

    mean = means.mean(dim=0)  # (steps,)
    band = torch.stack([mean - reach[0], mean + reach[1]])
    if key:
        band = band.clamp(key.floor, key.ceiling)
    low, high = band.pow(1 / power).tolist()
    return MeanCurve(steps, mean.pow(1 / power).tolist(), low, high)


def _student_reaches(values: Tensor) -> Tensor:
    """Half the width of Student's interval at each step, from values of shape (runs, steps)."""
    # The reach is a fixed multiple of the standard deviation, so one quantile serves all steps.
    any_values = torch.arange(len(values), dtype=torch.float64)
    return values.std(dim=0) * float(student_reach(any_values) / any_values.std())
