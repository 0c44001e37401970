"""Reads a study's folder into a `Report`, which gives a table, a CSV file and a figure.

This is the last stage of `Study.run`, and all of `lightning-cmi report`. It picks the runs to use,
and `_estimates` turns them into rows.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lightning_cmi._report.files import write_csv, write_figure
from lightning_cmi._report.words import Group
from lightning_cmi.functional._supersample_checks import MIN_RUNS
from lightning_cmi.study._design import RunKey
from lightning_cmi.study._estimates import COLUMNS, Row, estimate
from lightning_cmi.study._store import Folder, Run
from lightning_cmi.study._words import MEASURED, is_vacuous

#: The notes name this many damaged files, and only count the others.
_MOST_NAMED_FILES = 10
_LEGEND = (
    "The floor is what an estimate reads with the masks permuted, where there is nothing to find.\n"
    "It falls as k2 grows."
)
_VACUOUS_LEGEND = "A vacuous bound is 1 or more, which no gap can exceed."


@dataclass(frozen=True, repr=False)
class Report:
    """The results of a study: the measured losses and gap, and estimates of the bounds.

    :meth:`Study.run` and :func:`read_report` return a report. Print it for a table of the final
    models, with one line for each key. ``train_loss``, ``held_out_loss`` and their difference,
    ``gap``, are measured. Every other key is an estimate of a bound on the expected gap.
    :doc:`/studies` explains the keys, their intervals and their floors.

    Args:
        rows: One dict for each n, epoch and key, with these entries:

            - ``n``: the size of the training set;
            - ``epoch``: the epochs trained, or None if the runs ended at different ones;
            - ``final``: whether the row is about the final models;
            - ``k1`` and ``k2``: how many supersamples, and how many runs on each, were used;
            - ``key`` and ``value``: what was estimated, and the estimate;
            - ``low`` and ``high``: its 95% interval, or None;
            - ``floor``: what the estimate reads with the masks permuted over the runs, where there
              is nothing to find, or None. It shows the estimate's upward bias.
        notes: Sentences on missing or damaged runs, and on assumptions that looked broken.

    Example:
        >>> from lightning_cmi.study import Report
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

        Returns:
            The values by their keys, such as ``{"gap": 0.04, "f_cmi": 0.11}``.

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
        has_vacuous = any(map(is_vacuous, final_rows))
        legend = f"{_LEGEND}\n{_VACUOUS_LEGEND}" if has_vacuous else _LEGEND
        notes = [f"Note: {note}" for note in self.notes]
        return "\n\n".join([*tables, legend, *notes])

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write ``rows`` to a CSV file, with empty cells for None.

        Args:
            path: The file. Missing folders above it are made.
        """
        write_csv(path, COLUMNS, ([row[name] for name in COLUMNS] for row in self.rows))

    def write_figure(
        self,
        path: str | os.PathLike[str],
        *,
        against: str | None = None,
        bounds: Sequence[str] | None = None,
    ) -> None:
        """Draw the measured gap and some bounds, as a figure for a paper. This needs matplotlib.

        The figure has no caption of its own. Its bands are 95% intervals, and each dotted line is
        the floor of the estimate in the same colour. A bound in the grey area is vacuous.

        Args:
            path: The file. Its suffix picks the format, such as ``.pdf`` or ``.png``.
            against: What the x axis shows: ``"n"``, or ``"epoch"`` for one panel for each n. By
                default it is n, unless only the epoch varies.
            bounds: The keys to draw. By default they are ``f_cmi``, ``ld_cmi``, ``binary_kl``,
                ``weighted``, ``bound/cmi`` and ``bound/tv``, as far as the report has them.

        Raises:
            ValueError: If the report lacks one of ``bounds``, or if ``against`` is ``"epoch"`` and
                the study ran without ``every_n_epochs``.
        """
        from lightning_cmi.study._figure import draw

        write_figure(path, draw(self.rows, against, bounds), dpi=200)


def read_report(folder: str | os.PathLike[str], *, lam: float | None = None) -> Report:
    r"""Return the report of the study in a folder, without training.

    The folder is only read, so this also works while the study runs. An unfinished study is
    reported on its largest complete block of runs, in which each supersample has equally many.
    The report's notes then say so.

    Args:
        folder: The folder that was given to :meth:`Study.run`.
        lam: A :math:`\lambda \in (0, 1]`, to add the bounds ``variance`` and ``sharpness``. They
            need the 0-1 loss.

    Returns:
        The same :class:`Report` that :meth:`Study.run` returns.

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
    heading = None
    for row in rows:
        group = Group.MEASURED if row["key"] in MEASURED else Group.GAP_BOUND
        if group.value != heading:
            heading = group.value
            lines.append(f"{heading}:")
        interval = "" if row["low"] is None else f"[{row['low']:.4f}, {row['high']:.4f}]"
        floor = "" if row["floor"] is None else f"{row['floor']:.4f}"
        mark = "  vacuous" if is_vacuous(row) else ""
        lines.append(f"  {row['key']:20}{row['value']:8.4f}{interval:>20}{floor:>9}{mark}".rstrip())
    return "\n".join(lines)
