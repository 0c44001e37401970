"""Reads the curves that a run's TensorBoardLogger or CSVLogger wrote.

`columns` takes from them the errors that the user logged, and the curves of the figure.
"""

import csv
import math
import re
from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

#: One key's value at each logged step.
Curve = dict[int, float]
#: The curve of each key.
Curves = dict[str, Curve]
#: A cell that is meant as a number. It also matches "0,5", so that a file that a spreadsheet saved
#: with decimal commas is refused, and its numbers are not skipped as text.
_NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)


def read_curves(folder: Path, updates: float = math.inf) -> Curves:
    """Return the curves in a log folder, in the order of their steps, up to the step `updates`.

    Where a resumed run logged a step again, the later value counts.
    """
    curves: Curves = defaultdict(dict)
    # A size of 0 keeps every value. By default TensorBoard keeps a sample.
    events = EventAccumulator(str(folder), size_guidance={SCALARS: 0}, purge_orphaned_data=False)
    events.Reload()
    for key in events.Tags()[SCALARS]:
        curves[key] = {event.step: event.value for event in events.Scalars(key)}
    csv_file = folder / "metrics.csv"
    if csv_file.is_file():
        for key, step, value in _read_csv(csv_file):
            curves[key][step] = value
    trimmed = {
        key: {step: curve[step] for step in sorted(curve) if step <= updates}
        for key, curve in curves.items()
    }
    return {key: curve for key, curve in trimmed.items() if curve}


def _read_csv(path: Path) -> list[tuple[str, int, float]]:
    """The (key, step, value) of each number in a CSVLogger's file."""
    try:
        rows = _read_rows(path)
        # A column without any number holds the user's remarks.
        keys = {key for row in rows for key, cell in row.items() if _NUMBER.fullmatch(cell)}
        values = []
        for row in rows:
            step = int(float(row["step"]))
            values += [(key, step, float(row[key])) for key in row if key in keys and row[key]]
    except (KeyError, OverflowError, ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} is not as CSVLogger writes it, with commas, plain numbers and a `step` column "
            f"({error!r}). Restore the file, or move it away."
        ) from error
    return values


def _read_rows(path: Path) -> list[dict[str, str]]:
    """Each line's cells under the names in the header. Blank lines are skipped."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        lines = [[cell.strip() for cell in line] for line in csv.reader(file)]
    lines = [line for line in lines if any(line)]
    if not lines:
        return []
    header, *body = lines
    return [dict(zip(header, line, strict=True)) for line in body]
