"""Reads a study's folder into a `Report`, which gives a table, a CSV file and a figure.

This is the last stage of `Study.run`, and all of `lightning-cmi report`. It picks the runs to use,
and `_estimates` turns them into rows.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_cmi._report.files import write_csv, write_figure
from lightning_cmi.functional._supersample_checks import MIN_RUNS
from lightning_cmi.study._design import RunKey
from lightning_cmi.study._estimates import COLUMNS, Row, estimate
from lightning_cmi.study._store import Folder, Run

#: The notes name this many damaged files, and only count the others.
_MOST_NAMED_FILES = 10
_LEGEND = (
    "The rows below `gap` estimate bounds on its expectation. The floor is what an estimate reads "
    "with the masks\npermuted, where there is nothing to find; it falls as k2 grows."
)


@dataclass(frozen=True, repr=False)
class Report:
    """A study's estimates of the losses, the gap and the bounds.

    :meth:`Study.run` and :func:`read_report` return one. Print it for a table of the final models.

    Args:
        rows: One dict for each n, epoch and key, with these entries:

            - ``n``: the size of the training set;
            - ``epoch``: the epochs trained, or None if the runs ended at different ones;
            - ``final``: whether the row is about the final models;
            - ``k1`` and ``k2``: how many supersamples, and how many runs on each, were used;
            - ``key`` and ``value``: what was estimated, and the estimate;
            - ``low`` and ``high``: its 95% interval, or None;
            - ``floor``: the value with permuted masks, or None.
        notes: Sentences on missing or damaged runs, and on assumptions that looked broken.

    Example:
        >>> row = {"n": 100, "epoch": 3, "final": True, "k1": 4, "k2": 30, "key": "f_cmi"}
        >>> row |= {"value": 0.21, "low": 0.18, "high": 0.24, "floor": 0.12}
        >>> Report(rows=[row], notes=[]).final()
        {'f_cmi': 0.21}
    """

    rows: list[Row]
    notes: list[str]

    def final(self, n: int | None = None) -> dict[str, float]:
        """Return each key's value for the final models.

        Args:
            n: The size of the training set. It can be left out if the study has only one.

        Raises:
            ValueError: If the study lacks this size, or has several and none is given.
        """
        sizes = sorted({row["n"] for row in self.rows})
        is_ambiguous = n is None and len(sizes) > 1
        is_unknown = n is not None and n not in sizes
        if is_ambiguous or is_unknown:
            raise ValueError(f"Choose `n` among {sizes}.")
        rows = [row for row in self.rows if n is None or row["n"] == n]
        return {row["key"]: row["value"] for row in rows if row["final"]}

    def __repr__(self) -> str:
        final_rows = [row for row in self.rows if row["final"]]
        by_size = itertools.groupby(final_rows, key=lambda row: row["n"])
        tables = [_table(list(rows)) for _, rows in by_size]
        notes = [f"Note: {note}" for note in self.notes]
        return "\n\n".join([*tables, _LEGEND, *notes])

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``rows`` to a CSV file, with empty cells for None."""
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
            path: The file. Its suffix picks the format.
            against: ``"n"``, or ``"epoch"`` for one panel for each n. By default it is n, unless
                only the epoch varies.
            bounds: The keys to draw. By default a selection.
        """
        from lightning_cmi.study._figure import draw

        write_figure(path, draw(self.rows, against, bounds), dpi=150)


def read_report(folder: str | os.PathLike[str], *, lam: float | None = None) -> Report:
    """Estimate the bounds from the runs in a study's folder, which is only read.

    An unfinished study is reported on the largest complete block of runs, and the report's notes
    say so.

    Args:
        folder: The folder given to :meth:`Study.run`.
        lam: λ in (0, 1], to add the variance and sharpness bounds.

    Raises:
        FileNotFoundError: If the folder holds no study.
        ValueError: If it has too few runs to report on.
    """
    store = Folder(folder)
    manifest = store.read_manifest()
    rows: list[Row] = []
    notes: list[str] = []
    damaged: list[str] = []
    for size in sorted(manifest.plan, key=int):
        n = int(size)
        k1 = manifest.plan[size]["k1"]
        k2 = manifest.plan[size]["k2"]
        keys = [
            [RunKey(n, supersample, repeat) for repeat in range(k2)] for supersample in range(k1)
        ]
        runs = {}
        for key, found in store.read_runs(manifest, itertools.chain(*keys)):
            if isinstance(found, Run):
                runs[key] = found
            else:
                damaged.append(found.message)
        block = _complete_block(keys, runs)
        if missing := k1 * k2 - len(runs):
            notes.append(
                f"n = {n}: {missing} of {k1} x {k2} runs are unfinished, failed or damaged. "
                f"{_what_was_used(block)}. Start the study again to complete it."
            )
        if block:
            rows += estimate(n, block, lam)
            notes += [text for repeats in block for run in repeats for text in run.warnings]

    if len(damaged) > _MOST_NAMED_FILES:
        others = len(damaged) - _MOST_NAMED_FILES
        damaged = [*damaged[:_MOST_NAMED_FILES], f"{others} more files are damaged."]
    if not rows:
        cause = (
            f"No supersample in {store.path} has its first {MIN_RUNS} runs yet. Run the study to "
            "its end."
        )
        raise ValueError("\n".join([cause, *damaged]))
    return Report(rows, [*dict.fromkeys(notes), *damaged])


def _complete_block(keys: list[list[RunKey]], runs: Mapping[RunKey, Run]) -> list[list[Run]]:
    """The largest block of runs in which each supersample has its first k2 runs, for one k2.

    The estimates' bias depends on k2, so all supersamples must give equally many runs.

    Args:
        keys: For each supersample, the keys of its planned runs.
        runs: The runs that are stored.
    """
    leading = [  # each supersample's runs before its first missing one
        [runs[key] for key in itertools.takewhile(lambda key: key in runs, repeats)]
        for repeats in keys
    ]
    possible_k2 = sorted({len(repeats) for repeats in leading if len(repeats) >= MIN_RUNS})
    blocks = [[repeats[:k2] for repeats in leading if len(repeats) >= k2] for k2 in possible_k2]
    return max(blocks, key=lambda block: sum(map(len, block)), default=[])


def _what_was_used(block: list[list[Run]]) -> str:
    if not block:
        return "Too few are left to report on"
    return f"Reported on {len(block)} x {len(block[0])} runs"


def _table(rows: list[Row]) -> str:
    """The rows of one n at one epoch, as aligned text."""
    first = rows[0]
    when = "final models" if first["epoch"] is None else f"epoch {first['epoch']}"
    lines = [
        f"n = {first['n']}, {when}, k1 x k2 = {first['k1']} x {first['k2']}",
        f"{'':22}{'value':>8}{'95% interval':>20}{'floor':>9}",
    ]
    for row in rows:
        interval = "" if row["low"] is None else f"[{row['low']:.4f}, {row['high']:.4f}]"
        floor = "" if row["floor"] is None else f"{row['floor']:.4f}"
        lines.append(f"{row['key']:22}{row['value']:8.4f}{interval:>20}{floor:>9}".rstrip())
    return "\n".join(lines)
