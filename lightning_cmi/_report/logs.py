"""Reading the curves that a run's logger wrote."""

import csv
import re
from collections import defaultdict
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

_NUMBER = re.compile(r"[-+]?([\d.,]+(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
#: For each key, its value at each logged step.
Curves = dict[str, dict[int, float]]


def read_curves(folder: Path, updates: int) -> Curves:
    """What TensorBoardLogger or CSVLogger wrote. Where a resumed run repeats a step, the later value counts."""
    curves: Curves = defaultdict(dict)
    events = EventAccumulator(
        str(folder), size_guidance={SCALARS: 0}, purge_orphaned_data=False
    ).Reload()
    for key in events.Tags()[SCALARS]:
        curves[key] = {event.step: event.value for event in events.Scalars(key)}
    if (table := folder / "metrics.csv").is_file():
        for key, step, value in _read_csv(table):
            curves[key][step] = value
    kept = {
        key: {step: curve[step] for step in sorted(curve) if step <= updates}
        for key, curve in curves.items()
    }
    return {key: curve for key, curve in kept.items() if curve}


def _read_csv(path: Path) -> list[tuple[str, int, float]]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            lines = [
                [cell.strip() for cell in line]
                for line in csv.reader(file)
                if "".join(line).strip()
            ]
        rows = [dict(zip(lines[0], line, strict=True)) for line in lines[1:]]
        numeric = {
            key for row in rows for key, cell in row.items() if _NUMBER.fullmatch(cell)
        }  # the rest are remarks
        steps = [int(float(row["step"])) for row in rows]
        return [
            (key, step, float(cell))
            for step, row in zip(steps, rows, strict=True)
            for key, cell in row.items()
            if cell and key in numeric
        ]
    except (KeyError, OverflowError, ValueError, csv.Error) as error:
        raise ValueError(
            f"{path} is not as CSVLogger writes it, with commas, plain numbers and a `step` column ({error!r}). "
            "Restore the file, or move it away."
        ) from error
