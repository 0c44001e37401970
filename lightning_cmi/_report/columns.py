"""Gathers all that is reported on one experiment: its estimates, its curves and its notes.

`lightning-cmi table` calls `read_column` for each experiment that `folders` found. The `Column`
becomes a column of the table in `text`, a row of panels in `figure`, and a point in `tradeoff`.
`read_plain_column` does the same for runs without a callback, which are a line in both figures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_cmi._base.stored import CMI_BOUND
from lightning_cmi._report.curves import MeanCurve, mean_curve
from lightning_cmi._report.folders import Experiment
from lightning_cmi._report.logs import Curves, read_curves
from lightning_cmi._report.plain import PlainExperiment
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
MEASURED = {"error/train": "Training error", "error/test": "Test error", "gap": "Measured gap"}
_ERRORS = ("error/train", "error/test")
#: The measured rows come before those of the bounds, whose places `Key.row` counts from 1.
_MEASURED_PLACES = {"error/train": -3, "error/test": -2, "gap": -1}
#: The rows of the user's own keys come after those of all bounds.
_FIRST_OWN_PLACE = 100


class RowName(NamedTuple):
    """Names a row of the table. One key can have a row for each decision function."""

    key: str
    label: str


class _Log(NamedTuple):
    """One run's `curves` under the table's names, and its number of `updates`."""

    curves: Curves
    updates: int


@dataclass
class Column:
    """All that is reported on one experiment.

    Attributes:
        name: The heading.
        decision: The runs' decision function, or "" if their callback has none.
        sizes: The counts at the foot of the table, such as "Runs", as text.
        settings: What the runs have in common.
        folders: The runs' log folders.
        fewest_updates: The number of updates of the shortest run.
        has_bounds: Whether the runs had a callback.
        csv_name: What the CSV file calls the experiment, if not by its heading.
        own_keys: The user's own keys that have a row. Their unit is unknown.
        cells: The estimate in each row.
        places: For each key, a number by which its rows are sorted.
        curves: For each key that all runs logged, its mean over the runs, with a band.
        notes: Remarks on the whole column.
        row_notes: Remarks on one row, by its key.
    """

    name: str
    decision: str
    sizes: dict[str, str]
    settings: Settings
    folders: list[Path]
    fewest_updates: int
    has_bounds: bool = True
    csv_name: str = ""
    own_keys: Sequence[str] = ()
    cells: dict[RowName, Estimate] = field(default_factory=dict)
    places: dict[str, int] = field(default_factory=_MEASURED_PLACES.copy)
    curves: dict[str, MeanCurve] = field(default_factory=dict)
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
        folders=list(experiment.fits),
        fewest_updates=min(one.run.updates for one in runs),
    )
    column.notes += experiment.notes
    column.notes += dict.fromkeys(warning for one in folders for warning in one.run.warnings)
    for groups in groups_by_kind:
        _add_bounds(column, groups)

    def log(one: Finished) -> _Log:
        curves = read_curves(folders[one], one.run.updates)
        return _Log(_with_our_names(curves, logged_as), one.run.updates)

    logs = [[log(one) for one in group] for group in groups_by_kind[0]]
    usual_keys = ("error/train", "gap") if first.kind is CMI_BOUND else ()
    _add_logged_rows(column, logs, logged_as, own_keys, usual_keys)
    readings = [reading for of_kind in runs_by_kind for reading in of_kind[0].readings.values()]
    _add_curves(column, logs, {reading.key.name: reading.key for reading in readings})
    return column


def read_plain_column(
    name: str, experiment: PlainExperiment, logged_as: dict[str, str], own_keys: Sequence[str] = ()
) -> Column:
    """Return the column of runs without a callback. The arguments are those of `read_column`."""
    fits = experiment.fits
    updates = _span([fit.updates for fit in fits])
    if not all(fit.has_exact_updates for fit in fits):
        updates = f"about {updates}"
    column = Column(
        name=name,
        decision="",
        sizes={"Runs": str(len(fits)), "Updates": updates},
        settings=experiment.settings,
        folders=[fit.folder for fit in fits],
        fewest_updates=min(fit.updates for fit in fits),
        has_bounds=False,
        notes=list(experiment.notes),
    )
    logs = [[_Log(_with_our_names(fit.curves, logged_as), fit.updates)] for fit in fits]
    _add_logged_rows(column, logs, logged_as, own_keys, usual_keys=())
    _add_curves(column, logs, keys={})
    return column


def _add_logged_rows(
    column: Column,
    groups: list[list[_Log]],
    logged_as: dict[str, str],
    own_keys: Sequence[str],
    usual_keys: Sequence[str],
) -> None:
    """Add the rows of the errors, the gap and the user's own keys, from each group's logs.

    A measured key that no run logged gets a note only if the user named it, or if it is usual.
    """
    column.own_keys = [key for key in dict.fromkeys(own_keys) if key not in column.places]
    for place, key in enumerate(column.own_keys, start=_FIRST_OWN_PLACE):
        column.places[key] = place
    for key in MEASURED:
        is_named_by_user = logged_as[key] != key
        is_logged = any(key in log.curves for group in groups for log in group)
        if is_named_by_user or is_logged or key in usual_keys:
            _add_last_value(column, key, logged_as[key], groups)
    for key in column.own_keys:
        _add_last_value(column, key, key, groups)


def _add_curves(column: Column, groups: list[list[_Log]], keys: dict[str, Key]) -> None:
    """Add the mean of each curve that all runs logged. `keys` defines the callbacks' own."""
    curves = [[log.curves for log in group] for group in groups]
    for name in set.intersection(*(set(one) for group in curves for one in group)):
        curve = mean_curve(name, curves, keys.get(name))
        if curve.steps:
            column.curves[name] = curve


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


def _add_last_value(column: Column, key: str, logged_name: str, groups: list[list[_Log]]) -> None:
    """Add a row with the mean of each run's last logged value, or a note on why there is none."""
    logs = [log for group in groups for log in group]
    missing = sum(key not in log.curves for log in logs)
    if missing:
        column.row_notes[key] = (
            f"`{logged_name}` is not in the logs of {missing} of {len(logs)} runs, so its row is "
            "empty."
        )
        return
    # Steps count from 0, so a run's last update has the step `updates - 1`.
    updates_since = max(log.updates - 1 - max(log.curves[key]) for log in logs)
    if updates_since > 0:
        column.row_notes[key] = (
            f"`{logged_name}` was last logged up to {updates_since} updates before the end."
        )

    def last_value(log: _Log) -> float:
        curve = log.curves[key]
        return curve[max(curve)]

    by_group = [  # each (runs in the group,)
        torch.tensor(list(map(last_value, group)), dtype=torch.float64) for group in groups
    ]
    # The runs of a group are not independent, so several groups give one value each.
    means = torch.stack([group.mean() for group in by_group])  # (groups,)
    values = means if len(groups) > 1 else by_group[0]
    mean = float(values.mean())
    reach = float(student_reach(values))
    low = mean - reach
    if key in _ERRORS and low < 0:  # with two runs, Student's interval is that wide
        low = 0.0
    column.cells[RowName(key, MEASURED.get(key, key))] = Estimate(
        value=mean, error=float(standard_error(values)), low=low, high=mean + reach
    )
