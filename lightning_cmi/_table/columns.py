"""One experiment's runs, pooled into a column of the table and a row of the figure."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from lightning_cmi._ledger import Ledger
from lightning_cmi._pooling import (
    PER_PAIR,
    Estimate,
    estimates,
    group_runs,
    load_ledger,
    standard_error,
    student_quantile,
    unequal_lengths,
)
from lightning_cmi._stored import STATE_FILE
from lightning_cmi._table.logs import Curves, find_runs, read_curves
from lightning_cmi.functional._sums import OPT_FAMILIES, OPT_SCALES

#: The family and scale under which CMI-OPT's grid holds these decision functions, whichever one a run used.
_IN_GRID = {"erf": ("erf", 1.0), "bayes": ("tanh", 2.0)}
_ROOTS_OF_MEANS = ("bound/cmi", "bound/negrea", "bound/li")
_OURS = ("bound/", "pathwise/", "diagnostics/")
#: The rows in order. ``{}`` stands for the decision function.
ROWS = {
    "error/train": "Training error",
    "gap": "Measured gap",
    "pathwise/negrea": "Negrea et al.",
    "bound/li": "Li et al.",
    "pathwise/cmi": "CMI, {}",
    "pathwise/cmi_opt": "CMI-OPT",
    "bound/negrea": "Negrea et al., as a bound",
    "bound/cmi": "CMI as a bound, {}",
    PER_PAIR: "Theorem 4.2, {}",
    "bound/tv": "Total variation",
}


@dataclass
class Column:
    """``cells`` is indexed by key and label. ``curves`` holds the mean of each curve over the runs."""

    name: str
    decision: str
    sizes: dict[str, str]
    cells: dict[tuple[str, str], Estimate] = field(default_factory=dict)
    curves: Curves = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_column(name: str, place: str, measured: dict[str, str]) -> Column:
    """Pool the runs at ``place``. ``measured`` has the user's own names for ``gap`` and the two errors."""
    folders, unfinished = find_runs(place)
    ledgers = [load_ledger(folder) for folder in folders]
    try:
        groups = group_runs(ledgers)
    except ValueError as error:
        raise ValueError(f"{place} holds {len(folders)} runs. {error} For a column each, name each folder.") from error
    runs = [ledger.run for ledger in ledgers]
    sizes = {
        "Runs": str(len(runs)),
        "Pairs per run": _span([len(run.member) for run in runs]),
        "Updates": _span([run.updates for run in runs]),
    }
    column = Column(name, runs[0].decision, sizes)
    column.notes += filter(None, [unequal_lengths(ledgers), _unequal_settings(folders)])
    if unfinished:
        column.notes.append(f"Left out, having no {STATE_FILE}: {', '.join(map(str, unfinished))}")
    column.notes += dict.fromkeys(warning for run in runs for warning in run.warnings)
    _add_bounds(column, groups)

    logs = {x: _rename(read_curves(path, x.run.updates), measured) for path, x in zip(folders, ledgers, strict=True)}
    for key in ("error/train", "gap"):
        _add_measured(column, key, measured[key], groups, logs)
    for key in set.intersection(*map(set, logs.values())):
        column.curves[key] = _mean_curve([log[key] for log in logs.values()], 2 if key in _ROOTS_OF_MEANS else 1)
    return column


def _add_bounds(column: Column, groups: list[list[Ledger]]) -> None:
    """What the runs logged, then the paper's CMI row and the best bound, whichever decision function they used."""
    for key, found in estimates([[ledger.sums() for ledger in group] for group in groups]).items():
        if key in ROWS:
            column.cells[key, ROWS[key].format(column.decision)] = found
    for decision, keys in {"erf": ["pathwise/cmi"], "bayes": ["bound/cmi", PER_PAIR]}.items():
        others = estimates([[_with_decision(ledger.sums(), decision) for ledger in group] for group in groups])
        for key in others.keys() & keys:
            column.cells.setdefault((key, ROWS[key].format(decision)), others[key])


def _with_decision(sums: dict[str, Tensor], decision: str) -> dict[str, Tensor]:
    family, scale = _IN_GRID[decision]
    place = OPT_FAMILIES.index(family) * len(OPT_SCALES) + OPT_SCALES.index(scale)
    return {**sums, "kl": sums["kl_grid"][:, place]}


def _rename(curves: Curves, measured: dict[str, str]) -> Curves:
    kept = {key: curve for key, curve in curves.items() if key.startswith(_OURS)}
    kept.update({key: curves[own] for key, own in measured.items() if own in curves})
    train, test = kept.get("error/train", {}), kept.get("error/test", {})
    if "gap" not in kept and (gap := {step: test[step] - train[step] for step in test if step in train}):
        kept["gap"] = gap
    return kept


def _add_measured(column: Column, key: str, own: str, groups: list[list[Ledger]], logs: dict[Ledger, Curves]) -> None:
    if missing := sum(key not in log for log in logs.values()):
        column.notes.append(f"`{own}` is not in the logs of {missing} of {len(logs)} runs, so its row is empty.")
        return
    if (early := max(ledger.run.updates - 1 - max(log[key]) for ledger, log in logs.items())) > 0:
        column.notes.append(f"`{own}` was last logged up to {early} updates before the end.")
    last = [torch.tensor([logs[x][key][max(logs[x][key])] for x in group], dtype=torch.float64) for group in groups]
    values = torch.stack([group.mean() for group in last]) if len(last) > 1 else last[0]
    mean, error = float(values.mean()), float(standard_error(values))
    reach = error * student_quantile(len(values)) if len(values) > 1 else math.nan
    column.cells[key, ROWS[key]] = Estimate(mean, error, mean - reach, mean + reach)


def _mean_curve(curves: list[dict[int, float]], power: int) -> dict[int, float]:
    steps = sorted(set.intersection(*map(set, curves)))
    table = torch.tensor([[curve[step] for step in steps] for curve in curves], dtype=torch.float64)
    return dict(zip(steps, table.pow(power).mean(0).pow(1 / power).tolist(), strict=True))


def _unequal_settings(folders: list[Path]) -> str | None:
    if len({file.read_bytes() for folder in folders if (file := folder / "hparams.yaml").is_file()}) > 1:
        return "The runs differ in their hparams.yaml. Pool only runs of one algorithm."
    return None


def _span(counts: list[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
