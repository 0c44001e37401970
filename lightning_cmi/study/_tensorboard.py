"""Writes the rows of a study's report as curves for TensorBoard, at the end of `Study.run`."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_cmi._base.files import write_file
from lightning_cmi.study._estimates import Row
from lightning_cmi.study._live import MAIN_LIVE_BOUNDS

_EVENT_FILES = "events.out.tfevents.*"
#: Each number of a row gets a curve, whose group has this suffix, as in `bound_low/cmi`.
_SUFFIXES = {"value": "", "low": "_low", "high": "_high", "floor": "_floor"}
#: Patterns for the curves that share one chart: the gap, and the bounds on it.
_SHARED_CHART = ["^supersample/(?!train_loss|held_out_loss)", f"^({'|'.join(MAIN_LIVE_BOUNDS)})$"]


def write_curves(rows: list[Row], notes: list[str], folder: Path) -> None:
    """Write one TensorBoard run for each n, with the epoch as the step. It replaces older ones."""
    for n, rows_of_n in itertools.groupby(rows, key=lambda row: row["n"]):
        run_folder = folder / f"n{n}"
        older_files = list(run_folder.glob(_EVENT_FILES))
        # A SummaryWriter cannot write atomically, so its finished file is copied into place.
        with TemporaryDirectory() as scratch:
            _write_events(rows_of_n, notes, scratch)
            for file in Path(scratch).glob(_EVENT_FILES):
                write_file(run_folder / file.name, file.read_bytes())
        for file in older_files:
            file.unlink()


def _write_events(rows: Iterable[Row], notes: list[str], folder: str) -> None:
    """Write the curves of one n, their shared chart and the notes, as an event file."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for row in rows:
            group, _, name = row["key"].rpartition("/")
            group = group or "supersample"
            step = row["epoch"]
            if step is None:  # Final models that ended at different epochs belong on no curve.
                group = f"final_{group}"
                step = 0
            for entry, suffix in _SUFFIXES.items():
                if row[entry] is not None:
                    writer.add_scalar(f"{group}{suffix}/{name}", row[entry], step)
        writer.add_custom_scalars({"Study": {"Bounds and gap": ["Multiline", _SHARED_CHART]}})
        for number, note in enumerate(notes):
            # TensorBoard shows an indented line as it is, and would read any other as Markdown.
            writer.add_text("notes", "    " + " ".join(note.split()), number)
