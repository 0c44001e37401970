"""Lays out a study's final models as a LaTeX table, for `lightning-cmi report --latex`."""

from lightning_cmi._report.markup import (
    escape_latex,
    latex_foot,
    latex_numbers,
    latex_row,
    latex_span,
    latex_table,
)
from lightning_cmi._report.words import VACUOUS_LEGEND, VACUOUS_MARK, Group
from lightning_cmi.study._estimates import Row
from lightning_cmi.study._words import MEASURED, NAMES, is_vacuous

_FOOT = [
    "In percent, with 95% intervals.",
    "Floor: the estimate with the masks permuted.",
]


def latex(rows: list[Row], notes: list[str]) -> str:
    """Return a `tabular` for the booktabs package, with a value and a floor for each n."""
    final = {(row["key"], row["n"]): row for row in rows if row["final"]}
    keys = list(dict.fromkeys(key for key, _ in final))
    sizes = sorted({n for _, n in final})
    width = 1 + 2 * len(sizes)
    sections = [
        [
            latex_row(["", *(latex_span(f"$n$ = {n:,}", 2, "c") for n in sizes)]),
            "".join(rf"\cmidrule(lr){{{first}-{first + 1}}}" for first in range(2, width, 2)),
            latex_row(["", *["Value", "Floor"] * len(sizes)]),
        ]
    ]
    groups = {
        Group.MEASURED: [key for key in keys if key in MEASURED],
        Group.GAP_BOUND: [key for key in keys if key not in MEASURED],
    }
    for group, group_keys in groups.items():
        lines = [latex_row([latex_span(rf"\emph{{{group.value}}}", width)])]
        for key in group_keys:
            cells = [latex_numbers(cell) for n in sizes for cell in _cells(final.get((key, n)))]
            lines.append(latex_row([rf"\quad {escape_latex(NAMES.get(key, key))}", *cells]))
        sections.append(lines)
    gaps = [final["gap", n] for n in sizes]
    counts = [latex_span(rf"{row['k1']} $\times$ {row['k2']}", 2, "c") for row in gaps]
    sections.append([latex_row([r"Supersamples $\times$ runs", *counts])])
    marks = [VACUOUS_LEGEND] if any(map(is_vacuous, final.values())) else []
    return latex_table(
        comments=notes,
        alignment="l" + "rr" * len(sizes),
        sections=sections,
        foot=latex_foot([*_FOOT, *marks], width),
    )


def _cells(row: Row | None) -> tuple[str, str]:
    """The value with its interval, and the floor. Either is empty if the report lacks it."""
    if row is None:
        return "", ""
    value = f"{100 * row['value']:.1f}"
    if row["low"] is not None:
        value += f" ({100 * row['low']:.1f} to {100 * row['high']:.1f})"
    if is_vacuous(row):
        value += VACUOUS_MARK
    return value, "" if row["floor"] is None else f"{100 * row['floor']:.1f}"
