"""The table, as Markdown, LaTeX and CSV. Whatever a user named stays text in each."""

import math
import re
from collections.abc import Callable

from lightning_cmi._report.columns import Column
from lightning_cmi._report.files import write_csv, write_text

_LEGEND = "In percent, {}. A single run leaves out spread between runs: pool three or more."
#: What the rows are, by the start of their keys.
_MEANINGS = {
    "bound/": "bound/* rows estimate bounds on the expected gap. pathwise/* rows are the paper's estimators, and not "
    "bounds.",
    "risk/": "risk/bound estimates a bound on the expected test error of the training with one example fewer.",
}
_IN_LATEX = {mark: rf"\{mark}" for mark in "&%$#_{}"} | {mark: f"{{{mark}}}" for mark in "[]*"}
_IN_LATEX |= {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
}
_IN_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "`": r"\textasciigrave{}"}


def markdown(columns: list[Column], intervals: bool) -> str:
    """A table that is also aligned as plain text, with its legend and notes."""
    lines = [["", "Key", *(_plain(column.name) for column in columns)]]
    for key, label in _rows(columns):
        code = f"`{key}`" if re.fullmatch(r"[\w/.-]+", key) else _plain(key)
        lines.append(
            [_plain(label), code, *(_cell(column, key, label, intervals) for column in columns)]
        )
    lines += [[label, "", *cells] for label, *cells in _sizes(columns)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    notes = _notes(columns, _plain)
    return "\n\n".join(
        [
            table,
            _legend(columns, intervals),
            *(re.sub(r"(?<!\\)[<\[]", r"\\\g<0>", x) for x in notes),
        ]
    )


def write_latex(columns: list[Column], intervals: bool, path: str) -> None:
    """A ``tabular`` for the booktabs package, with the legend and the notes as comments."""

    def line(cells: list[str]) -> str:
        return " & ".join(cells) + r" \\"

    lines = [rf"\begin{{tabular}}{{l{'r' * len(columns)}}}", r"\toprule"]
    lines += [line(["", *(_latex(column.name) for column in columns)]), r"\midrule"]
    for key, label in _rows(columns):
        cells = (
            _cell(column, key, label, intervals).replace("±", r"$\pm$").replace("-", "$-$")
            for column in columns
        )
        lines.append(line([_latex(label), *cells]))
    lines += [r"\midrule", *map(line, _sizes(columns)), r"\bottomrule", r"\end{tabular}"]
    comments = [
        f"% {text}" for text in [*_legend(columns, intervals).splitlines(), *_notes(columns, str)]
    ]
    write_text(path, "\n".join([*comments, *lines, ""]))


def write_table(columns: list[Column], path: str) -> None:
    """As CSV, with one line for each number, as a fraction."""
    cells = [(column.name, row, column.cells[row]) for column in columns for row in _rows([column])]
    lines = [
        [name, *row, value, *(None if math.isnan(x) else x for x in spread)]
        for name, row, (value, *spread) in cells
    ]
    write_csv(path, ["experiment", "key", "label", "value", "standard_error", "low", "high"], lines)


def _plain(name: str) -> str:
    """On one line, with Markdown's marks escaped. An underscore inside a word is none."""
    return re.sub(r"[\\`*\[\]<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(name.split()))


def _latex(name: str) -> str:
    return " ".join(name.split()).translate(str.maketrans(_IN_LATEX)).replace("--", "-{}-{}")


def _legend(columns: list[Column], intervals: bool) -> str:
    keys = [key for key, _ in _rows(columns)]
    lines = [_LEGEND.format("with 95% intervals" if intervals else "± one standard error")]
    lines += [
        meaning
        for start, meaning in _MEANINGS.items()
        if any(key.startswith(start) for key in keys)
    ]
    if any(key in column.logged for column in columns for key in keys):
        lines.append("The rows for your own keys are as logged, and not in percent.")
    return "\n".join(lines)


def _notes(columns: list[Column], escape: Callable[[str], str]) -> list[str]:
    """Each on one line, and once, with the columns that it is about."""
    about: dict[str, list[str]] = {}
    for column in columns:
        for note in [*column.notes, *column.row_notes.values()]:
            about.setdefault(note, []).append(escape(column.name))
    return [
        " ".join(f"Note on {'; '.join(names)}: {note}".split()) for note, names in about.items()
    ]


def _sizes(columns: list[Column]) -> list[list[str]]:
    labels = sorted(
        {label: None for column in columns for label in column.sizes},
        key=lambda label: label == "Updates",
    )
    return [[label, *(column.sizes.get(label, "") for column in columns)] for label in labels]


def _rows(columns: list[Column]) -> list[tuple[str, str]]:
    places = {row: column.rows[row[0]] for column in columns for row in column.cells}
    return sorted(places, key=lambda row: (places[row], row))


def _cell(column: Column, key: str, label: str, intervals: bool) -> str:
    if (found := column.cells.get((key, label))) is None:
        return ""
    value, error, low, high = ((1 if key in column.logged else 100) * number for number in found)
    if math.isnan(value):
        return "NaN"
    # Two decimals as in the paper, and more where they would leave too few digits.
    digits = 4 if key in column.logged else 2
    decimals = (
        max(2, digits - 1 - math.floor(math.log10(abs(value)))) if 0 < abs(value) < math.inf else 2
    )
    if math.isnan(error):
        return f"{value:.{decimals}f}"
    if intervals and math.isnan(low):
        return f"{value:.{decimals}f} (needs several runs)"
    spread = (
        f"({low:.{decimals}f} to {high:.{decimals}f})" if intervals else f"± {error:.{decimals}f}"
    )
    return f"{value:.{decimals}f} {spread}"
