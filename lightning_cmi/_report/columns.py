"""Gathers all that is reported on one experiment: its estimates, its curves and its notes.

`lightning-cmi table` calls `read_column` for each experiment that `folders` found. The `Column`
becomes a column of the table in `text`, a row of panels in `figure`, and a point in `tradeoff`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_cmi._base.stored import CMI_BOUND
from lightning_cmi._report.folders import Experiment
from lightning_cmi._report.logs import Curve, Curves, read_curves
from lightning_cmi._report.pooling import PATHWISE, Estimate, estimates
from lightning_cmi._report.runs import Finished, Readings, by_kind, group_runs
from lightning_cmi._report.settings import Settings
from lightning_cmi.functional._intervals import standard_error, student_reach
from lightning_cmi.functional._sums import OPT_FAMILIES, OPT_SCALES
from lightning_cmi.metrics._keyed import Key, Sums
from lightning_cmi.metrics._pairs import CMI, OptimizedCMI

#: CMI-OPT sums `kl` for a grid of decision functions, whichever function the run itself used.
#: These are the family and the scale under which that grid holds the two that a table shows.
_FAMILY_AND_SCALE = {"erf": ("erf", 1.0), "bayes": ("tanh", 2.0)}
#: The errors and the gap, which the user measures and logs, each with its label.
_MEASURED = {"error/train": "Training error", "error/test": "Test error", "gap": "Measured gap"}
#: The measured rows come before those of the bounds, whose places `Key.row` counts from 1.
_MEASURED_PLACES = {"error/train": -3, "error/test": -2, "gap": -1}
#: The rows of the user's own keys come after those of all bounds.
_FIRST_OWN_PLACE = 100


class RowName(NamedTuple):
    """Names a row of the table. One key can have a row for each decision function."""

    key: str
    label: str


@dataclass
class Column:
    """All that is reported on one experiment.

    Attributes:
        name: The heading.
        decision: The runs' decision function, or "" if their callback has none.
        sizes: The counts at the foot of the table, such as "Runs", as text.
        settings: What the runs have in common.
        own_keys: The user's own keys that have a row. Their unit is unknown.
        cells: The estimate in each row.
        places: For each key, a number by which its rows are sorted.
        curves: For each key that all runs logged, its mean over the runs.
        notes: Remarks on the whole column.
        row_notes: Remarks on one row, by its key.
    """

    name: str
    decision: str
    sizes: dict[str, str]
    settings: Settings
    own_keys: Sequence[str] = ()
    cells: dict[RowName, Estimate] = field(default_factory=dict)
    places: dict[str, int] = field(default_factory=_MEASURED_PLACES.copy)
    curves: Curves = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    row_notes: dict[str, str] = field(default_factory=dict)


def read_column(
    name: str, experiment: Experiment, logged_as: dict[str, str], own_keys: Sequence[str] = ()
) -> Column:
    """Pool an experiment's runs, read their logs, and return its column.

    Args:
        name: The heading.
        experiment: The fits of one setting.
        logged_as: The names under which the user logged `gap`, `error/train` and `error/test`.
        own_keys: Other logged keys, each of which gets a row.
    """
    folders = {one: folder for folder, fit in experiment.fits.items() for one in fit}
    runs_by_kind = by_kind(list(folders))
    groups_by_kind = [group_runs(of_kind) for of_kind in runs_by_kind]
    # A fit's callbacks share its logs, so the runs of one kind are enough to read them.
    runs = runs_by_kind[0]
    first = runs[0]

    column = Column(
        name=name,
        decision=first.run.settings.get("decision", ""),
        sizes=_sizes(len(experiment.fits), runs_by_kind),
        settings=experiment.settings,
    )
    column.notes += experiment.notes
    column.notes += dict.fromkeys(warning for one in folders for warning in one.run.warnings)
    for groups in groups_by_kind:
        _add_bounds(column, groups)

    column.own_keys = [key for key in dict.fromkeys(own_keys) if key not in column.places]
    for place, key in enumerate(column.own_keys, start=_FIRST_OWN_PLACE):
        column.places[key] = place

    logs = {
        one: _with_our_names(read_curves(folders[one], one.run.updates), logged_as) for one in runs
    }
    for key in _MEASURED:
        is_named_by_user = logged_as[key] != key
        is_usual = first.kind is CMI_BOUND and key != "error/test"
        is_logged = any(key in log for log in logs.values())
        if is_named_by_user or is_usual or is_logged:
            _add_last_value(column, key, logged_as[key], groups_by_kind[0], logs)
    for key in column.own_keys:
        _add_last_value(column, key, key, groups_by_kind[0], logs)

    for key in set.intersection(*map(set, logs.values())):
        is_root = key in first.readings and first.readings[key].key.is_root
        column.curves[key] = _mean_curve([log[key] for log in logs.values()], is_root=is_root)
    return column


def _sizes(num_fits: int, runs_by_kind: list[list[Finished]]) -> dict[str, str]:
    """The counts at the foot of the table, by their labels."""
    sizes = {"Runs": str(num_fits)}
    for runs in runs_by_kind:
        followed = "Pairs" if runs[0].kind is CMI_BOUND else "Members"
        sizes[f"{followed} per run"] = _span([len(one.run.member) for one in runs])
    sizes["Updates"] = _span([one.run.updates for one in runs_by_kind[0]])
    return sizes


def _span(counts: list[int]) -> str:
    """Such as "5 to 9", or "5" if all counts are equal."""
    least, most = min(counts), max(counts)
    return str(least) if least == most else f"{least} to {most}"


def _add_bounds(column: Column, groups: list[list[Finished]]) -> None:
    """Add the rows of what the runs logged, and CMI's rows under two fixed decision functions.

    Those are `pathwise/cmi` under "erf", which is the paper's CMI row, and CMI's other keys under
    "bayes", which gives the best bound.
    """
    is_single_run = sum(map(len, groups)) == 1

    def add(key: Key, estimate: Estimate, decision: str) -> None:
        if key.row is None:
            return
        if key.needs_runs and is_single_run:
            estimate = estimate._replace(low=math.nan, high=math.nan)
        column.places[key.name] = key.row
        column.cells.setdefault(RowName(key.name, key.label.format(decision)), estimate)

    as_logged = [[one.readings for one in group] for group in groups]
    for key, estimate in estimates(as_logged).items():
        add(key, estimate, column.decision)
    for decision in _FAMILY_AND_SCALE:
        readings = [[_with_decision(one.readings, decision) for one in group] for group in groups]
        for key, estimate in estimates(readings).items():
            wanted = "erf" if key is PATHWISE else "bayes"
            if decision == wanted:
                add(key, estimate, decision)


def _with_decision(readings: Readings, decision: str) -> Readings:
    """One run's readings of CMI's keys under another decision function, from CMI-OPT's grid."""
    grid = readings.get(OptimizedCMI.key.name)
    if grid is None:  # Only CMIBound has the grid, and only with two pairs or more.
        return {}
    family, scale = _FAMILY_AND_SCALE[decision]
    index = OPT_FAMILIES.index(family) * len(OPT_SCALES) + OPT_SCALES.index(scale)
    sums = Sums(kl=grid.sums.kl[:, index])  # (pairs, families × scales) -> (pairs,)
    return {key.name: readings[key.name]._replace(sums=sums) for key in CMI.keys if key.pooled}


def _with_our_names(curves: Curves, logged_as: dict[str, str]) -> Curves:
    """One run's curves, with the errors and the gap under the names that the table uses.

    If no gap was logged, it is the test error minus the training error.
    """
    renamed = {key: curve for key, curve in curves.items() if key not in logged_as}
    for key, logged_name in logged_as.items():
        if logged_name in curves:
            renamed[key] = curves[logged_name]
    train = renamed.get("error/train", {})
    test = renamed.get("error/test", {})
    gap = {step: test[step] - train[step] for step in test if step in train}
    if gap and "gap" not in renamed:
        renamed["gap"] = gap
    return renamed


def _add_last_value(
    column: Column,
    key: str,
    logged_name: str,
    groups: list[list[Finished]],
    logs: dict[Finished, Curves],
) -> None:
    """Add a row with the mean of each run's last logged value, or a note on why there is none."""
    missing = sum(key not in log for log in logs.values())
    if missing:
        column.row_notes[key] = (
            f"`{logged_name}` is not in the logs of {missing} of {len(logs)} runs, so its row is "
            "empty."
        )
        return
    last_step = {one: max(log[key]) for one, log in logs.items()}
    # Steps count from 0, so a run's last update has the step `updates - 1`.
    updates_since = max(one.run.updates - 1 - step for one, step in last_step.items())
    if updates_since > 0:
        column.row_notes[key] = (
            f"`{logged_name}` was last logged up to {updates_since} updates before the end."
        )

    by_group = [  # each (runs in the group,)
        torch.tensor([logs[one][key][last_step[one]] for one in group], dtype=torch.float64)
        for group in groups
    ]
    # The runs of a group are not independent, so several groups give one value each.
    means = torch.stack([group.mean() for group in by_group])  # (groups,)
    values = means if len(groups) > 1 else by_group[0]
    mean = float(values.mean())
    reach = float(student_reach(values))
    column.cells[RowName(key, _MEASURED.get(key, key))] = Estimate(
        value=mean, error=float(standard_error(values)), low=mean - reach, high=mean + reach
    )


def _mean_curve(curves: list[Curve], *, is_root: bool) -> Curve:
    """The mean over runs, at the steps that all of them logged.

    If the key `is_root` of a mean, the runs are averaged under the root, as pooling does.
    """
    steps = sorted(set.intersection(*map(set, curves)))
    values = [[curve[step] for step in steps] for curve in curves]
    table = torch.tensor(values, dtype=torch.float64)  # (runs, steps)
    power = 2 if is_root else 1
    means = table.pow(power).mean(dim=0).pow(1 / power)  # (steps,)
    return dict(zip(steps, means.tolist(), strict=True))
