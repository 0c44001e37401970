"""One experiment's runs, pooled into a column of the table and a row of the figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lightning_cmi._base.stored import CMI_BOUND
from lightning_cmi._report.folders import Experiment
from lightning_cmi._report.logs import Curves, read_curves
from lightning_cmi._report.pooling import PATHWISE, Estimate, estimates
from lightning_cmi._report.runs import Finished, Readings, by_kind, group_runs
from lightning_cmi._report.settings import Settings
from lightning_cmi.functional._intervals import standard_error, student_reach
from lightning_cmi.functional._sums import OPT_FAMILIES, OPT_SCALES
from lightning_cmi.metrics._keyed import Key, Sums
from lightning_cmi.metrics._pairs import CMI, OptimizedCMI

#: The family and scale under which CMI-OPT's grid holds these decision functions, whichever one a run used.
_IN_GRID = {"erf": ("erf", 1.0), "bayes": ("tanh", 2.0)}
_MEASURED = {"error/train": "Training error", "error/test": "Test error", "gap": "Measured gap"}


@dataclass
class Column:
    """``cells`` is indexed by key and label, ``rows`` has each key's place, and ``curves`` are means over runs."""

    name: str
    decision: str
    sizes: dict[str, str]
    settings: Settings
    #: The user's own keys, whose unit is unknown.
    logged: Sequence[str] = ()
    cells: dict[tuple[str, str], Estimate] = field(default_factory=dict)
    rows: dict[str, int] = field(
        default_factory=lambda: dict(zip(_MEASURED, (-3, -2, -1), strict=True))
    )
    curves: Curves = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    #: Those about one row, by its key.
    row_notes: dict[str, str] = field(default_factory=dict)


def read_column(
    name: str, experiment: Experiment, measured: dict[str, str], logged: Sequence[str] = ()
) -> Column:
    """``measured`` has the user's own names for ``gap`` and the two errors. Each key of ``logged`` gets a row too."""
    loaded = {one: folder for folder, fit in experiment.fits.items() for one in fit}
    kinds = by_kind(list(loaded))
    grouped = [group_runs(of_kind) for of_kind in kinds]
    finished, sizes = kinds[0], {"Runs": str(len(experiment.fits))}
    for of_kind in kinds:
        followed = "Pairs" if of_kind[0].kind is CMI_BOUND else "Members"
        sizes[f"{followed} per run"] = _span([len(one.run.member) for one in of_kind])
    sizes["Updates"] = _span([one.run.updates for one in finished])
    column = Column(name, finished[0].run.settings.get("decision", ""), sizes, experiment.settings)
    column.notes += [
        *experiment.notes,
        *dict.fromkeys(warning for one in loaded for warning in one.run.warnings),
    ]
    for groups in grouped:
        _add_bounds(column, groups)

    logs = {one: _rename(read_curves(loaded[one], one.run.updates), measured) for one in finished}
    column.logged = [key for key in dict.fromkeys(logged) if key not in column.rows]
    column.rows |= {key: 100 + k for k, key in enumerate(column.logged)}
    for key in _MEASURED:
        is_expected = measured[key] != key or (
            finished[0].kind is CMI_BOUND and key != "error/test"
        )
        if is_expected or any(key in log for log in logs.values()):
            _add_measured(column, key, measured[key], grouped[0], logs)
    for key in column.logged:
        _add_measured(column, key, key, grouped[0], logs)
    for key in set.intersection(*map(set, logs.values())):
        is_root = key in (readings := finished[0].readings) and readings[key].key.is_root
        column.curves[key] = _mean_curve([log[key] for log in logs.values()], 2 if is_root else 1)
    return column


def _add_bounds(column: Column, groups: list[list[Finished]]) -> None:
    """What the runs logged, then the paper's CMI row and the best bound, whichever decision function they used."""

    def add(found: dict[Key, Estimate], decision: str) -> None:
        for key, estimate in found.items():
            if key.needs_runs and sum(map(len, groups)) == 1:
                estimate = estimate._replace(low=math.nan, high=math.nan)
            if key.row is not None:
                column.rows[key.name] = key.row
                column.cells.setdefault((key.name, key.label.format(decision)), estimate)

    add(estimates([[one.readings for one in group] for group in groups]), column.decision)
    for decision in _IN_GRID:
        found = estimates(
            [[_with_decision(one.readings, decision) for one in group] for group in groups]
        )
        add(
            {key: x for key, x in found.items() if (key is PATHWISE) == (decision == "erf")},
            decision,
        )


def _with_decision(readings: Readings, decision: str) -> Readings:
    """CMI's keys under another decision function. With a single pair there is no grid to take them from."""
    family, scale = _IN_GRID[decision]
    if (grid := readings.get(OptimizedCMI.key.name)) is None:
        return {}
    kl = grid.sums.kl[:, OPT_FAMILIES.index(family) * len(OPT_SCALES) + OPT_SCALES.index(scale)]
    return {
        key.name: readings[key.name]._replace(sums=Sums(kl=kl)) for key in CMI.keys if key.pooled
    }


def _rename(curves: Curves, measured: dict[str, str]) -> Curves:
    kept = {key: curve for key, curve in curves.items() if key not in measured}
    kept.update({key: curves[own] for key, own in measured.items() if own in curves})
    train, test = kept.get("error/train", {}), kept.get("error/test", {})
    if "gap" not in kept and (
        gap := {step: test[step] - train[step] for step in test if step in train}
    ):
        kept["gap"] = gap
    return kept


def _add_measured(
    column: Column, key: str, own: str, groups: list[list[Finished]], logs: dict[Finished, Curves]
) -> None:
    if missing := sum(key not in log for log in logs.values()):
        column.row_notes[key] = (
            f"`{own}` is not in the logs of {missing} of {len(logs)} runs, so its row is empty."
        )
        return
    if (early := max(one.run.updates - 1 - max(log[key]) for one, log in logs.items())) > 0:
        column.row_notes[key] = f"`{own}` was last logged up to {early} updates before the end."
    last = [
        torch.tensor([logs[x][key][max(logs[x][key])] for x in group], dtype=torch.float64)
        for group in groups
    ]
    values = torch.stack([group.mean() for group in last]) if len(last) > 1 else last[0]
    mean, error = float(values.mean()), float(standard_error(values))
    reach = float(student_reach(values))
    column.cells[key, _MEASURED.get(key, key)] = Estimate(mean, error, mean - reach, mean + reach)


def _mean_curve(curves: list[dict[int, float]], power: int) -> dict[int, float]:
    steps = sorted(set.intersection(*map(set, curves)))
    table = torch.tensor([[curve[step] for step in steps] for curve in curves], dtype=torch.float64)
    return dict(zip(steps, table.pow(power).mean(0).pow(1 / power).tolist(), strict=True))


def _span(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
