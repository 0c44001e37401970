"""Writes the rows of a study's report as curves for TensorBoard, at the end of `Study.run`."""

import itertools
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lightning_cmi._base.files import write_file
from lightning_cmi._lightning.charts import GAP, Line, tensorboard_category
from lightning_cmi.study._estimates import Row
from lightning_cmi.study._words import MEASURED, NAMES

_EVENT_FILES = "events.out.tfevents.*"
#: Each number of a row gets a curve, whose group has this suffix, as in `bound_low/cmi`.
_SUFFIXES = {"value": "", "low": "_low", "high": "_high", "floor": "_floor"}
#: The group of the keys that have none of their own.
_GROUP = "supersample"


def write_curves(rows: list[Row], notes: list[str], folder: Path) -> None:
    """Write one TensorBoard run for each n, with the epoch as the step. It replaces older ones."""
    for n, rows_of_n in itertools.groupby(rows, key=lambda row: row["n"]):
        run_folder = folder / f"n{n}"
        older_files = list(run_folder.glob(_EVENT_FILES))
        # A SummaryWriter cannot write atomically, so its finished file is copied into place.
        with TemporaryDirectory() as scratch:
            _write_events(list(rows_of_n), notes, scratch)
            for file in Path(scratch).glob(_EVENT_FILES):
                write_file(run_folder / file.name, file.read_bytes())
        for file in older_files:
            file.unlink()


def _write_events(rows: list[Row], notes: list[str], folder: str) -> None:
    """Write the curves of one n, their charts and the notes, as an event file."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for row in rows:
            group, _, name = row["key"].rpartition("/")
            group = group or _GROUP
            step = row["epoch"]
            if step is None:  # Final models that ended at different epochs belong on no curve.
                group = f"final_{group}"
                step = 0
            for entry, suffix in _SUFFIXES.items():
                if row[entry] is not None:
                    writer.add_scalar(f"{group}{suffix}/{name}", row[entry], step)
        writer.add_custom_scalars(_layout(rows))
        for number, note in enumerate(notes):
            # TensorBoard shows an indented line as it is, and would read any other as Markdown.
            writer.add_text("notes", "    " + " ".join(note.split()), number)


def _layout(rows: list[Row]) -> dict[str, Any]:
    """A chart for each key that has a name in words. Each n is a run, and so has its own colour."""
    has_band = {row["key"]: row["low"] is not None for row in rows if row["epoch"] is not None}
    measured: list[Line] = []
    bounds: list[Line] = []
    for key, words in NAMES.items():
        if key in has_band:
            tag = key if "/" in key else f"{_GROUP}/{key}"
            lines = measured if key in MEASURED else bounds
            lines.append(Line(tag, words, has_band=has_band[key]))
    return {"Measured": tensorboard_category(measured), GAP.title: tensorboard_category(bounds)}
