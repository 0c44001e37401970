"""Lists certificates run by run for `lightning-cmi table`, as Markdown, LaTeX or CSV.

In every format a certificate stands with its n, confidence and `choices`, and is never rounded
down. The runs keep the order of their folders, so that the table suggests no choice among them.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lightning_cmi._base.rounding import exact_count, exact_percent, percent_up
from lightning_cmi._report.certificates import Certified, Entry
from lightning_cmi._report.markup import (
    escape_latex,
    escape_markdown,
    latex_foot,
    latex_row,
    latex_table,
    markdown_note,
    markdown_table,
)
from lightning_cmi._report.words import VACUOUS, VACUOUS_LEGEND, VACUOUS_MARK, setting_words
from lightning_cmi.metrics._certificate import RISK_KEY

_CONDITIONS = ["n", "Confidence", "Choices"]
#: "Risk" is the mean of the certified loss. "Training loss" would be taken for the cross-entropy.
_HEADER = ["Run", "Setting", "Certificate", "Training risk", *_CONDITIONS]
_LEGEND = [
    "Each certificate bounds the true risk of its own run's final weights, and is rounded up.",
    "Do not average them. Pick the lowest only if its `choices` covers every run that you might "
    "have picked, listed or not.",
]


def markdown(entries: list[Entry]) -> str:
    """Return the table with its legend and notes, as Markdown."""
    lines = [_HEADER, *(list(map(escape_markdown, _cells(entry))) for entry in entries)]
    legend = "\n".join([*_LEGEND, *_explained_marks(entries)])
    notes = map(markdown_note, _notes(entries, escape_markdown))
    return "\n\n".join([markdown_table(lines), legend, *notes])


def latex(entries: list[Entry]) -> str:
    """Return a `tabular` for the booktabs package, with the legend and the notes as comments.

    A paper has no use for the names of folders, so the runs are numbered, and a comment names each.
    Whichever of n, the confidence and `choices` all runs share goes into the foot.
    """
    numbered = [
        entry._replace(name=str(number), setting=setting_words(entry.setting))
        for number, entry in enumerate(entries, start=1)
    ]
    columns = dict(zip(_HEADER, zip(*map(_cells, numbered), strict=True), strict=True))
    shared = [name for name in _CONDITIONS if len(set(columns[name])) == 1]
    stated = ", ".join(f"{name.lower()} = {columns.pop(name)[0]}" for name in shared)
    foot = ["Each certificate is for its run's final weights."]
    if shared:
        foot.append(f"For each run: {stated}.")
    body = [latex_row(map(escape_latex, cells)) for cells in zip(*columns.values(), strict=True)]
    folders = [f"Run {number} is {entry.name}." for number, entry in enumerate(entries, start=1)]
    return latex_table(
        comments=[*_LEGEND, *folders, *_notes(entries, escape=str)],
        alignment="ll" + "r" * (len(columns) - 2),
        sections=[[latex_row(columns)], body],
        foot=latex_foot([*foot, *_explained_marks(entries)], len(columns)),
    )


def csv_lines(entries: list[Entry]) -> list[list[Any]]:
    """Return a line under `text.CSV_HEADER` for each run. A certificate has no interval."""
    lines = []
    for name, _, certified in entries:
        label = (
            f"Certificate (n={certified.n}, confidence={certified.confidence}, "
            f"choices={certified.choices})"
        )
        lines.append([name, RISK_KEY, label, certified.risk, None, None, None])
    return lines


def _cells(entry: Entry) -> list[str]:
    certified = entry.certified
    return [
        entry.name,
        entry.setting,
        *_results(certified),
        exact_count(certified.n),
        exact_percent(certified.confidence),
        exact_count(certified.choices),
    ]


def _results(certified: Certified) -> tuple[str, str]:
    """The cells of the certificate and the training loss."""
    if math.isnan(certified.information):
        return "diverged", ""
    if math.isnan(certified.risk):
        return "not evaluated", ""
    mark = VACUOUS_MARK if _is_vacuous(certified) else ""
    return percent_up(certified.risk) + mark, percent_up(certified.train_loss)


def _is_vacuous(certified: Certified) -> bool:
    """Whether the certificate, which is rounded up to two decimals, is shown as 100%."""
    return certified.risk > VACUOUS - 1e-4


def _explained_marks(entries: list[Entry]) -> list[str]:
    return [VACUOUS_LEGEND] if any(_is_vacuous(entry.certified) for entry in entries) else []


def _notes(entries: list[Entry], escape: Callable[[str], str]) -> list[str]:
    """Each note once, with the escaped names of the runs that it is about."""
    too_few_choices = (
        f"`choices` is below the {len(entries)} runs in this table. Such a certificate holds for a "
        "run that was chosen beforehand, but not for one that you pick from the table."
    )
    names = defaultdict(list)
    for name, _, certified in entries:
        if certified.choices < len(entries):
            names[too_few_choices].append(escape(name))
        for warning in certified.run.warnings:
            names[warning].append(escape(name))

    notes = []
    for note, concerned in names.items():
        is_about_all = len(concerned) == len(entries) > 1
        notes.append(f"Note on {'all runs' if is_about_all else '; '.join(concerned)}: {note}")
    return notes
