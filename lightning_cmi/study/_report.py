"""What a study found: as rows, a table, a CSV file and a figure."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_cmi._report.files import write_csv, write_figure
from lightning_cmi.functional._supersample_checks import MIN_RUNS
from lightning_cmi.study._design import RunKey
from lightning_cmi.study._estimates import COLUMNS, Row, estimate
from lightning_cmi.study._store import Folder, Run

SHOWN_FILES = 10
LEGEND = (
    "The rows below `gap` estimate bounds on its expectation. The floor is what an estimate reads with the masks\n"
    "permuted, where there is nothing to find; it falls as k2 grows."
)


@dataclass(frozen=True, repr=False)
class Report:
    """A study's estimates. Print it for a table of the final models.

    Attributes:
        rows: One dict for each n, epoch and key, with the entries ``n``, ``epoch`` (epochs trained; None if the runs
            ended at different ones), ``final``, ``k1``, ``k2``, ``key``, ``value``, ``low`` and ``high`` (a 95%
            interval, or None) and ``floor`` (the value with permuted masks, or None).
        notes: Runs that are missing or damaged, and assumptions that looked broken.
    """

    rows: list[Row]
    notes: list[str]

    def final(self, n: int | None = None) -> dict[str, float]:
        """Return each key's value for the final models. ``n`` can be left out if the study has only one."""
        sizes = sorted({row["n"] for row in self.rows})
        if n not in sizes and (n is not None or len(sizes) > 1):
            raise ValueError(f"Choose `n` among {sizes}.")
        return {
            row["key"]: row["value"] for row in self.rows if row["final"] and n in (None, row["n"])
        }

    def __repr__(self) -> str:
        parts = []
        for n, group in itertools.groupby(
            (row for row in self.rows if row["final"]), lambda row: row["n"]
        ):
            rows = list(group)
            when = "final models" if rows[0]["epoch"] is None else f"epoch {rows[0]['epoch']}"
            lines = [
                f"n = {n}, {when}, k1 x k2 = {rows[0]['k1']} x {rows[0]['k2']}",
                f"{'':22}{'value':>8}{'95% interval':>20}{'floor':>9}",
            ]
            for row in rows:
                interval = "" if row["low"] is None else f"[{row['low']:.4f}, {row['high']:.4f}]"
                floor = "" if row["floor"] is None else f"{row['floor']:.4f}"
                lines.append(f"{row['key']:22}{row['value']:8.4f}{interval:>20}{floor:>9}".rstrip())
            parts.append("\n".join(lines))
        return "\n\n".join([*parts, LEGEND, *(f"Note: {note}" for note in self.notes)])

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``rows``, with empty cells for None."""
        write_csv(path, COLUMNS, ([row[name] for name in COLUMNS] for row in self.rows))

    def write_figure(
        self,
        path: str | os.PathLike[str],
        *,
        against: str | None = None,
        bounds: Sequence[str] | None = None,
    ) -> None:
        """Draw the gap and some bounds, with intervals and floors. This needs matplotlib.

        Args:
            path: The file; its suffix picks the format.
            against: ``"n"``, or ``"epoch"`` with one panel for each n. By default n, unless only the epoch varies.
            bounds: The keys to draw, in place of a selection.
        """
        from lightning_cmi.study._figure import draw

        write_figure(path, draw(self.rows, against, bounds), dpi=150)


def read_report(folder: str | os.PathLike[str], *, lam: float | None = None) -> Report:
    """Estimate the bounds from the runs in a study's folder, which is only read.

    An unfinished study is reported on the largest complete block of runs, and the report's notes say so.

    Args:
        folder: The folder given to :meth:`Study.run`.
        lam: λ in (0, 1], to add the variance and sharpness bounds.
    """
    store = Folder(folder)
    rows: list[Row] = []
    notes: list[str] = []
    damaged: list[str] = []
    manifest = store.read_manifest()
    for n, plan in sorted((int(n), plan) for n, plan in manifest.plan.items()):
        keys = [[RunKey(n, i, j) for j in range(plan["k2"])] for i in range(plan["k1"])]
        found = dict(store.read_runs(manifest, itertools.chain(*keys)))
        sound = {key: run for key, run in found.items() if isinstance(run, Run)}
        damaged += [run for run in found.values() if isinstance(run, str)]
        block = _complete_block([[sound.get(key) for key in repeats] for repeats in keys])
        if missing := plan["k1"] * plan["k2"] - len(sound):
            used = (
                f"Reported on {len(block)} x {len(block[0])} runs"
                if block
                else "Too few are left to report on"
            )
            notes.append(
                f"n = {n}: {missing} of {plan['k1']} x {plan['k2']} runs are unfinished, failed or damaged. {used}. "
                "Start the study again to complete it."
            )
        if block:
            rows += estimate(n, block, lam)
            notes += [text for repeats in block for run in repeats for text in run.warnings]
    if len(damaged) > SHOWN_FILES:
        damaged[SHOWN_FILES:] = [f"{len(damaged) - SHOWN_FILES} more files are damaged."]
    if not rows:
        cause = f"No supersample in {store.path} has its first {MIN_RUNS} runs yet. Run the study to its end."
        raise ValueError("\n".join([cause, *damaged]))
    return Report(rows, [*dict.fromkeys(notes), *damaged])


def _complete_block(grid: list[list[Run | None]]) -> list[list[Run]]:
    """The most runs that supersamples can give in equal numbers from their first on. The bias depends on k2."""
    starts = [[run for run in itertools.takewhile(bool, repeats) if run] for repeats in grid]
    widths = sorted({len(start) for start in starts if len(start) >= MIN_RUNS})
    blocks = [[start[:k2] for start in starts if len(start) >= k2] for k2 in widths]
    return max(blocks, key=lambda block: len(block) * len(block[0]), default=[])
