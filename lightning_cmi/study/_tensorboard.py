"""A study's curves for TensorBoard."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from lightning_cmi._base.files import write_file
from lightning_cmi.study._estimates import Row

_EVENT_FILES = "events.out.tfevents.*"


def write_curves(rows: list[Row], notes: list[str], folder: Path) -> None:
    """Write one TensorBoard run for each n, with the epoch as the step, in place of the curves written before."""
    for n, rows_of_n in itertools.groupby(rows, lambda row: row["n"]):
        run = folder / f"n{n}"
        stale = list(run.glob(_EVENT_FILES))
        with TemporaryDirectory() as scratch:  # a SummaryWriter cannot write atomically
            _write_events(rows_of_n, notes, scratch)
            for events in Path(scratch).glob(_EVENT_FILES):
                write_file(run / events.name, events.read_bytes())
        for events in stale:
            events.unlink()


def _write_events(rows: Iterable[Row], notes: list[str], folder: str) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(folder) as writer:
        for row in rows:
            group, _, name = row["key"].rpartition("/")
            # Final models of differing ages belong on no curve.
            group = ("final_" if row["epoch"] is None else "") + (group or "supersample")
            for suffix, column in (
                ("", "value"),
                ("_low", "low"),
                ("_high", "high"),
                ("_floor", "floor"),
            ):
                if row[column] is not None:
                    writer.add_scalar(f"{group}{suffix}/{name}", row[column], row["epoch"] or 0)
        overlay = ["^supersample/(?!train_loss|held_out_loss)", "^bound/(cmi|tv)$"]
        writer.add_custom_scalars({"Study": {"Bounds and gap": ["Multiline", overlay]}})
        for step, note in enumerate(notes):
            writer.add_text(
                "notes", "    " + " ".join(note.split()), step
            )  # indented, so not read as Markdown
