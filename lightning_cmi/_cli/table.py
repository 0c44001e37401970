"""Turn runs with CMIBound or LeaveOneOutBound into a table and a figure."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_cmi._report.columns import Column, read_column
from lightning_cmi._report.files import write_figure
from lightning_cmi._report.folders import read_experiments
from lightning_cmi._report.text import markdown, write_latex, write_table


def add_arguments(parser: Any) -> None:
    parser.add_argument(
        "folders", nargs="+", help="folders or quoted patterns: each setting below one is a column"
    )
    parser.add_argument("--names", nargs="+", help="a heading for each folder; by default its name")
    parser.add_argument(
        "--intervals", action="store_true", help="print 95%% intervals in place of standard errors"
    )
    parser.add_argument(
        "--csv", help="write every number, with its standard error and interval, to this CSV file"
    )
    parser.add_argument("--latex", help="write the table, for the booktabs package, to this file")
    parser.add_argument(
        "--tradeoff",
        help="draw the bounds against the error, over the noise levels, into this file",
    )
    parser.add_argument("--figure", help="draw the curves into this file (.png, .pdf or .svg)")
    parser.add_argument(
        "--metrics", nargs="+", default=[], help="add a row for each of these logged keys"
    )
    parser.add_argument(
        "--only", nargs="+", help="show only the rows and the bounds with these keys"
    )
    parser.add_argument(
        "--ignore", nargs="+", default=[], help="pool runs that differ in these settings"
    )
    parser.add_argument(
        "--gap", default="gap", help="the key under which the runs logged the measured gap"
    )
    parser.add_argument(
        "--train_error", default="error/train", help="likewise for the training error"
    )
    parser.add_argument("--test_error", default="error/test", help="likewise for the test error")


def run(arguments: Any) -> None:
    columns = _read_columns(arguments)
    shown = _only(columns, [*arguments.only, *arguments.metrics]) if arguments.only else columns
    print(markdown(shown, arguments.intervals))
    if arguments.csv:
        write_table(shown, arguments.csv)
    if arguments.latex:
        write_latex(shown, arguments.intervals, arguments.latex)
    if arguments.figure:
        from lightning_cmi._report import figure

        write_figure(arguments.figure, figure.draw(columns), dpi=120)
    if arguments.tradeoff:
        from lightning_cmi._report import tradeoff

        write_figure(arguments.tradeoff, tradeoff.draw(columns, arguments.only), dpi=150)


def _read_columns(arguments: Any) -> list[Column]:
    places = arguments.folders
    names = arguments.names or [Path(place).resolve().name for place in places]
    if len(names) != len(places):
        raise ValueError(
            f"There are {len(places)} folders and {len(names)} names. Give one name for each folder."
        )
    if not arguments.names and len(set(names)) < len(names):
        names = places
    measured = {
        "gap": arguments.gap,
        "error/train": arguments.train_error,
        "error/test": arguments.test_error,
    }
    columns, seen = [], dict[Path, str]()
    for name, place in zip(names, places, strict=True):
        experiments = read_experiments(place, arguments.ignore)
        prefix = f"{name}: " if arguments.names or len(places) > 1 else ""
        for experiment in experiments:
            heading = prefix + experiment.label if len(experiments) > 1 else name
            columns.append(column := read_column(heading, experiment, measured, arguments.metrics))
            folders = [folder.resolve() for folder in experiment.fits]
            column.notes += {
                f"It shares runs with {seen[x]}, so the two are not independent.": 0
                for x in folders
                if x in seen
            }
            seen |= dict.fromkeys(folders, heading)
    return columns


def _only(columns: list[Column], keys: list[str]) -> list[Column]:
    known = {key: None for column in columns for key, _ in column.cells}
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(
            f"The table has no row {unknown[0]}. Choose among {', '.join(known)}, or add it with --metrics."
        )
    return [
        replace(
            column,
            cells={row: cell for row, cell in column.cells.items() if row[0] in keys},
            row_notes={key: note for key, note in column.row_notes.items() if key in keys},
        )
        for column in columns
    ]
