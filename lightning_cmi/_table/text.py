"""The table, as Markdown and as CSV."""

import csv
import math
import re
from pathlib import Path

from lightning_cmi._pooling import Estimate
from lightning_cmi._table.columns import ROWS, Column

_LEGEND = (
    "In percent, {}. A single run leaves out spread between runs: pool three or more.\n"
    "bound/* rows estimate bounds on the expected gap. pathwise/* rows are the paper's estimators, and not bounds."
)


def markdown(columns: list[Column], intervals: bool) -> str:
    """A table that is also aligned as plain text, with its legend and notes."""
    lines = [["", "Key", *(_plain(column.name) for column in columns)]]
    for key, label in _rows(columns):
        lines.append([label, f"`{key}`", *(_cell(column.cells.get((key, label)), intervals) for column in columns)])
    lines += [[label, "", *(column.sizes[label] for column in columns)] for label in columns[0].sizes]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    legend = _LEGEND.format("with 95% intervals" if intervals else "± one standard error")
    return "\n\n".join([table, legend, *(f"Note on {_plain(x.name)}: {note}" for x in columns for note in x.notes)])


def write_csv(columns: list[Column], path: Path) -> None:
    """One line for each number, as a fraction."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["experiment", "key", "label", "value", "standard_error", "low", "high"])
        for column in columns:
            # A spreadsheet would run a name such as "=1+1" as a formula.
            name = f"'{column.name}" if column.name.lstrip().startswith(("=", "+", "-", "@")) else column.name
            for row in _rows([column]):
                value, *spread = column.cells[row]
                writer.writerow([name, *row, value, *("" if math.isnan(number) else number for number in spread)])


def _plain(name: str) -> str:
    """On one line, with Markdown's marks escaped. An underscore inside a word is none."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))


def _rows(columns: list[Column]) -> list[tuple[str, str]]:
    return sorted({row for column in columns for row in column.cells}, key=lambda row: (list(ROWS).index(row[0]), row))


def _cell(found: Estimate | None, intervals: bool) -> str:
    if found is None:
        return ""
    value, error, low, high = (100 * number for number in found)
    if math.isnan(value):
        return "NaN"
    # Two decimals as in the paper, and more where they would leave fewer than two digits.
    decimals = max(2, 1 - math.floor(math.log10(abs(value)))) if 0 < abs(value) < math.inf else 2
    if math.isnan(error):
        return f"{value:.{decimals}f}"
    spread = f"({low:.{decimals}f} to {high:.{decimals}f})" if intervals else f"± {error:.{decimals}f}"
    return f"{value:.{decimals}f} {spread}"
