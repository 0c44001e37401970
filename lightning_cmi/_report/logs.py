"""Finding runs, and reading the curves that their loggers wrote."""

import csv
import glob
from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

from lightning_cmi._report.runs import STATE_FILES

#: For each key, its value at each logged step.
Curves = dict[str, dict[int, float]]


def find_runs(place: str) -> tuple[list[Path], list[Path]]:
    """The log folders in or below a folder, or all that a pattern matches: those of finished fits, and the others."""
    path = Path(place).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]
    if not matches:
        raise FileNotFoundError(f"{place} does not exist. Name a folder of logs, such as lightning_logs/version_0.")
    files = [file for match in matches for file in [match, *match.rglob("*")]]
    finished = {file.parent for file in files if file.name in STATE_FILES}
    if not finished:
        raise FileNotFoundError(
            f"Found no {' or '.join(STATE_FILES)} in or below {place}. CMIBound and LeaveOneOutBound write these into "
            "the logger's folder when a fit ends."
        )
    logged = {file.parent for file in files if file.name.startswith(("events.out.tfevents", "metrics.csv"))}
    return sorted(finished), sorted(folder for folder in logged if finished.isdisjoint([folder, *folder.parents]))


def read_curves(folder: Path, updates: int) -> Curves:
    """What TensorBoardLogger or CSVLogger wrote. Where a resumed run repeats a step, the later value counts."""
    curves: Curves = defaultdict(dict)
    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}, purge_orphaned_data=False).Reload()
    for key in events.Tags()[SCALARS]:
        curves[key] = {event.step: event.value for event in events.Scalars(key)}
    if (table := folder / "metrics.csv").is_file():
        for key, step, value in _read_csv(table):
            curves[key][step] = value
    kept = {key: {step: curve[step] for step in sorted(curve) if step <= updates} for key, curve in curves.items()}
    return {key: curve for key, curve in kept.items() if curve}


def _read_csv(path: Path) -> list[tuple[str, int, float]]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = [row for row in csv.DictReader(file) if any(row.values())]
        return [(key, int(row["step"]), float(cell)) for row in rows for key, cell in row.items() if cell]
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} is not as CSVLogger writes it, with commas, plain numbers and a `step` column ({error!r}). "
            "Restore the file, or move it away."
        ) from error
