"""The table, as Markdown and as CSV."""

import math
import re

from lightning_cmi._report.columns import Column
from lightning_cmi._report.files import write_csv
from lightning_cmi._report.pooling import Estimate

_LEGEND = "In percent, {}. A single run leaves out spread between runs: pool three or more."
#: What the rows are, by the start of their keys.
_MEANINGS = {
    "bound/": "bound/* rows estimate bounds on the expected gap. pathwise/* rows are the paper's estimators, and not "
    "bounds.",
    "risk/": "risk/bound estimates a bound on the expected test error of the training with one example fewer.",
}


def markdown(columns: list[Column], intervals: bool) -> str:
    """A table that is also aligned as plain text, with its legend and notes."""
    lines = [["", "Key", *(_plain(column.name) for column in columns)]]
    for key, label in _rows(columns):
        lines.append([label, f"`{key}`", *(_cell(column.cells.get((key, label)), intervals) for column in columns)])
    sizes = sorted({label: None for column in columns for label in column.sizes}, key=lambda label: label == "Updates")
    lines += [[label, "", *(column.sizes.get(label, "") for column in columns)] for label in sizes]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    legend = _LEGEND.format("with 95% intervals" if intervals else "± one standard error")
    legend += "".join(f"\n{x}" for start, x in _MEANINGS.items() if any(k.startswith(start) for k, _ in _rows(columns)))
    return "\n\n".join([table, legend, *(f"Note on {_plain(x.name)}: {note}" for x in columns for note in x.notes)])


def write_table(columns: list[Column], path: str) -> None:
    """As CSV, with one line for each number, as a fraction."""
    cells = [(column.name, row, column.cells[row]) for column in columns for row in _rows([column])]
    lines = [
        [name, *row, value, *(None if math.isnan(x) else x for x in spread)] for name, row, (value, *spread) in cells
    ]
    write_csv(path, ["experiment", "key", "label", "value", "standard_error", "low", "high"], lines)


def _plain(name: str) -> str:
    """On one line, with Markdown's marks escaped. An underscore inside a word is none."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))


def _rows(columns: list[Column]) -> list[tuple[str, str]]:
    places = {row: column.rows[row[0]] for column in columns for row in column.cells}
    return sorted(places, key=lambda row: (places[row], row))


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
    if intervals and math.isnan(low):
        return f"{value:.{decimals}f} (needs several runs)"
    spread = f"({low:.{decimals}f} to {high:.{decimals}f})" if intervals else f"± {error:.{decimals}f}"
    return f"{value:.{decimals}f} {spread}"
