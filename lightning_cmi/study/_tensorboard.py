"""A study's curves for TensorBoard."""

import itertools
from pathlib import Path

from lightning_cmi.study._estimates import Row


def write_curves(rows: list[Row], notes: list[str], folder: Path) -> None:
    """Write one TensorBoard run for each n, with the epoch as the step, in place of the curves written before."""
    from torch.utils.tensorboard import SummaryWriter

    for n, rows_of_n in itertools.groupby(rows, lambda row: row["n"]):
        for stale in (folder / f"n{n}").glob("events.out.tfevents.*"):
            stale.unlink()
        with SummaryWriter(str(folder / f"n{n}")) as writer:
            for row in rows_of_n:
                group, _, name = row["key"].rpartition("/")
                # Final models of differing ages belong on no curve.
                group = ("final_" if row["epoch"] is None else "") + (group or "supersample")
                for suffix, column in (("", "value"), ("_low", "low"), ("_high", "high"), ("_floor", "floor")):
                    if row[column] is not None:
                        writer.add_scalar(f"{group}{suffix}/{name}", row[column], row["epoch"] or 0)
            overlay = ["^supersample/(?!train_loss|held_out_loss)", "^bound/(cmi|tv)$"]
            writer.add_custom_scalars({"Study": {"Bounds and gap": ["Multiline", overlay]}})
            for step, note in enumerate(notes):
                writer.add_text("notes", "    " + " ".join(note.split()), step)  # indented, so not read as Markdown
