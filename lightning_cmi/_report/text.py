"""Turns columns into the table of `lightning-cmi table`, as Markdown, LaTeX or CSV.

Markdown and LaTeX sort the rows into labelled groups, so that no diagnostic is taken for a bound,
and mark what is vacuous. Headings and keys that the user named are escaped, so that each format
shows them as plain text.
"""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

from lightning_cmi._report.columns import Column, RowName
from lightning_cmi._report.markup import (
    escape_latex,
    escape_markdown,
    latex_foot,
    latex_numbers,
    latex_row,
    latex_span,
    latex_table,
    markdown_note,
    markdown_table,
)
from lightning_cmi._report.words import (
    VACUOUS_LEGEND,
    VACUOUS_MARK,
    Group,
    group_of,
    heading_words,
    is_vacuous,
    key_words,
)

_ENOUGH_RUNS = 3
_FEW_RUNS = "A single run leaves out spread between runs: pool three or more."
#: What the legend says of the rows whose keys start like this.
_MEANINGS = {
    "bound/": "The gap is the test error minus the training error.",
    "pathwise/": "pathwise/* rows only serve to compare with Table 1 of Haghifam et al. (2020).",
    "risk/bound": (
        "risk/bound estimates a bound on the expected test error of the training with one example "
        "fewer. By chance, the estimate can lie below the measured errors."
    ),
}
CSV_HEADER = ["experiment", "key", "label", "value", "standard_error", "low", "high"]

#: A number has at least two decimals, as in the paper.
_MIN_DECIMALS = 2
#: A small number gets more decimals, until it has this many significant digits.
_PERCENT_DIGITS = 2
_OWN_KEY_DIGITS = 4


def markdown(columns: list[Column], *, intervals: bool) -> str:
    """Return the table with its legend and notes, as Markdown that is also aligned as plain text.

    With `intervals`, each number has its 95% interval in place of its standard error.
    """
    lines = [["", "Key", *(escape_markdown(column.name) for column in columns)]]
    for group, rows in _grouped_rows(columns).items():
        lines.append([f"**{group.value}**", "", *[""] * len(columns)])
        for row in rows:
            is_safe_as_code = re.fullmatch(r"[\w/.-]+", row.key)
            key = f"`{row.key}`" if is_safe_as_code else escape_markdown(row.key)
            cells = [_cell(column, row, intervals=intervals) for column in columns]
            lines.append([escape_markdown(_row_words(row, group)), key, *cells])
    lines.append(["**Counts**", "", *[""] * len(columns)])
    lines += [[label, "", *cells] for label, *cells in _size_lines(columns)]
    legend = "\n".join([*_foot(columns, intervals=intervals), *_advice(columns)])
    notes = map(markdown_note, _notes(columns, escape_markdown))
    return "\n\n".join([markdown_table(lines), legend, *notes])


def latex(columns: list[Column], *, intervals: bool) -> str:
    """Return a `tabular` for the booktabs package.

    Its foot explains the units and the marks. The advice and the notes for the author are comments.
    """
    width = 1 + len(columns)
    sections = [_latex_header([heading_words(column.name) for column in columns])]
    for group, rows in _grouped_rows(columns).items():
        lines = [latex_row([latex_span(rf"\emph{{{group.value}}}", width)])]
        for row in rows:
            cells = [_latex_cell(_cell(column, row, intervals=intervals)) for column in columns]
            lines.append(latex_row([rf"\quad {escape_latex(_row_words(row, group))}", *cells]))
        sections.append(lines)
    sizes = _size_lines(columns)
    sections.append([latex_row([label, *map(latex_numbers, cells)]) for label, *cells in sizes])
    return latex_table(
        comments=[*_advice(columns), *_notes(columns, escape=str)],
        alignment="l" + "r" * len(columns),
        sections=sections,
        foot=latex_foot(_foot(columns, intervals=intervals), width),
    )


def _latex_cell(cell: str) -> str:
    """A cell's numbers. An interval is short and in small print, so that a table fits its page."""
    return re.sub(r"\((\S+) to (\S+)\)", r"{\\scriptsize [\1, \2]}", latex_numbers(cell))


def _latex_header(headings: list[str]) -> list[str]:
    """The lines of the header. Neighbours such as "beta=10" and "beta=20" share one "beta"."""
    shared_cells = [""]
    own_cells = [""]
    rules = ""
    for start, alike in itertools.groupby(headings, key=lambda text: text.rpartition("=")[0]):
        neighbours = list(alike)
        if start and len(neighbours) > 1:
            first = len(own_cells) + 1  # LaTeX counts columns from 1.
            rules += rf"\cmidrule(lr){{{first}-{first + len(neighbours) - 1}}}"
            shared_cells.append(latex_span(escape_latex(start), len(neighbours), "c"))
            neighbours = [heading.rpartition("=")[2] for heading in neighbours]
        else:
            shared_cells += [""] * len(neighbours)
        own_cells += map(escape_latex, neighbours)
    if not rules:
        return [latex_row(own_cells)]
    return [latex_row(shared_cells), rules, latex_row(own_cells)]


def csv_lines(columns: list[Column]) -> list[list[Any]]:
    """Return a line under `CSV_HEADER` for each estimate. Nothing is in percent."""
    lines = []
    for column in columns:
        for row in _rows([column]):
            value, *error_and_ends = column.cells[row]
            spread = [None if math.isnan(number) else number for number in error_and_ends]
            lines.append([column.csv_name or column.name, row.key, row.label, value, *spread])
    return lines


def _foot(columns: list[Column], *, intervals: bool) -> list[str]:
    """What a reader needs to read the cells: their unit, their spread, and any mark."""
    spread = "with 95% intervals" if intervals else "± one standard error"
    lines = [f"In percent, {spread}."]
    if any(_is_marked(column, row) for column in columns for row in column.cells):
        lines.append(VACUOUS_LEGEND)
    return lines


def _advice(columns: list[Column]) -> list[str]:
    """What the author should know of the kinds of row that the table has."""
    keys = [row.key for row in _rows(columns)]
    lines = [
        meaning
        for start, meaning in _MEANINGS.items()
        if any(key.startswith(start) for key in keys)
    ]
    if any(len(column.folders) < _ENOUGH_RUNS for column in columns):
        lines.append(_FEW_RUNS)
    return lines


def _notes(columns: list[Column], escape: Callable[[str], str]) -> list[str]:
    """Each note once, with the escaped headings of the columns that it is about."""
    headings: dict[str, list[str]] = {}
    for column in columns:
        for note in [*column.notes, *column.row_notes.values()]:
            headings.setdefault(note, []).append(escape(column.name))
    return [f"Note on {'; '.join(names)}: {note}" for note, names in headings.items()]


def _size_lines(columns: list[Column]) -> list[list[str]]:
    """The foot of the table: each count's label, then its cells. "Updates" comes last."""
    labels = list(dict.fromkeys(label for column in columns for label in column.sizes))
    labels.sort(key=lambda label: label == "Updates")
    return [[label, *(column.sizes.get(label, "") for column in columns)] for label in labels]


def _rows(columns: list[Column]) -> list[RowName]:
    """The rows that any column has, in the table's order."""
    places = {row: column.places[row.key] for column in columns for row in column.cells}
    return sorted(places, key=lambda row: (places[row], row))


def _grouped_rows(columns: list[Column]) -> dict[Group, list[RowName]]:
    """The rows of each group that has any, in the table's order."""
    # A callback's key that the user names is an own key only for the columns without that callback.
    own_rows = {row for column in columns for row in column.cells if row.key in column.own_keys}
    groups: dict[Group, list[RowName]] = {group: [] for group in Group}
    for row in _rows(columns):
        groups[Group.OWN if row in own_rows else group_of(row.key)].append(row)
    return {group: rows for group, rows in groups.items() if rows}


def _row_words(row: RowName, group: Group) -> str:
    return row.label if group is Group.OWN else key_words(row.key, row.label)


def _is_marked(column: Column, row: RowName) -> bool:
    """Whether a cell is marked as vacuous. The unit of the user's own keys is unknown."""
    return row.key not in column.own_keys and is_vacuous(row.key, column.cells[row].value)


def _cell(column: Column, row: RowName, *, intervals: bool) -> str:
    """Such as "4.96 ± 0.12" or "4.96 (4.70 to 5.22)". It is empty if the column lacks the row."""
    if row not in column.cells:
        return ""
    mark = VACUOUS_MARK if _is_marked(column, row) else ""
    return _numbers(column, row, intervals=intervals) + mark


def _numbers(column: Column, row: RowName, *, intervals: bool) -> str:
    estimate = column.cells[row]
    if math.isnan(estimate.value):
        return "NaN"
    is_own_key = row.key in column.own_keys
    scale = 1 if is_own_key else 100
    digits = _OWN_KEY_DIGITS if is_own_key else _PERCENT_DIGITS
    decimals = _decimals(scale * estimate.value, digits)
    value, error, low, high = (f"{scale * number:.{decimals}f}" for number in estimate)
    if math.isnan(estimate.error):
        return value
    if not intervals:
        return f"{value} ± {error}"
    if math.isnan(estimate.low):
        return f"{value} (needs several runs)"
    return f"{value} ({low} to {high})"


def _decimals(value: float, digits: int) -> int:
    """How many decimals show `value` with at least this many significant digits."""
    if value == 0 or math.isinf(value):
        return _MIN_DECIMALS
    exponent = math.floor(math.log10(abs(value)))
    return max(_MIN_DECIMALS, digits - 1 - exponent)
