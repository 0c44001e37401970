"""`lightning-cmi table`: turns runs with CMIBound or LeaveOneOutBound into a table and figures.

It reads one `Column` for each setting below the given folders, and hands the columns to the
writers in `_report`.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_cmi._report.columns import Column, read_column
from lightning_cmi._report.files import write_figure
from lightning_cmi._report.folders import read_experiments
from lightning_cmi._report.text import markdown, write_latex, write_table

HELP = "Turn runs with CMIBound or LeaveOneOutBound into a table and a figure."


def add_arguments(parser: Any) -> None:
    """Declare the subcommand's arguments."""
    add = parser.add_argument
    add("folders", nargs="+", help="folders or quoted patterns: each setting below one is a column")
    add("--names", nargs="+", help="a heading for each folder; by default its name")
    add("--intervals", action="store_true", help="print 95%% intervals in place of standard errors")
    add("--csv", help="write every number, with its standard error and interval, to this CSV file")
    add("--latex", help="write the table, for the booktabs package, to this file")
    add(
        "--tradeoff",
        help="draw the bounds against the error, over the noise levels, into this file",
    )
    add("--figure", help="draw the curves into this file (.png, .pdf or .svg)")
    add("--metrics", nargs="+", default=[], help="add a row for each of these logged keys")
    add("--only", nargs="+", help="show only the rows and the bounds with these keys")
    add("--ignore", nargs="+", default=[], help="pool runs that differ in these settings")
    add("--gap", default="gap", help="the key under which the runs logged the measured gap")
    add("--train_error", default="error/train", help="likewise for the training error")
    add("--test_error", default="error/test", help="likewise for the test error")


def run(arguments: Any) -> None:
    """Print the table, and write the files that were asked for."""
    columns = _read_columns(arguments)
    table = columns
    if arguments.only:
        table = _keep_rows(columns, [*arguments.only, *arguments.metrics])
    print(markdown(table, intervals=arguments.intervals))
    if arguments.csv:
        write_table(table, arguments.csv)
    if arguments.latex:
        write_latex(table, arguments.latex, intervals=arguments.intervals)
    # The figures are imported late, since only they need matplotlib.
    if arguments.figure:
        from lightning_cmi._report import figure

        write_figure(arguments.figure, figure.draw(columns), dpi=120)
    if arguments.tradeoff:
        from lightning_cmi._report import tradeoff

        write_figure(arguments.tradeoff, tradeoff.draw(columns, arguments.only), dpi=150)


def _read_columns(arguments: Any) -> list[Column]:
    """One column for each setting below each folder, with a note where columns share runs."""
    places = arguments.folders
    names = _folder_names(places, arguments.names)
    logged_as = {
        "gap": arguments.gap,
        "error/train": arguments.train_error,
        "error/test": arguments.test_error,
    }
    columns = []
    used_by: dict[Path, str] = {}  # the heading of the latest column with each log folder
    for name, place in zip(names, places, strict=True):
        experiments = read_experiments(place, arguments.ignore)
        prefix = f"{name}: " if arguments.names or len(places) > 1 else ""
        for experiment in experiments:
            heading = prefix + experiment.label if len(experiments) > 1 else name
            column = read_column(heading, experiment, logged_as, arguments.metrics)
            folders = [folder.resolve() for folder in experiment.fits]
            overlapping = [used_by[folder] for folder in folders if folder in used_by]
            for other in dict.fromkeys(overlapping):
                column.notes.append(f"It shares runs with {other}, so the two are not independent.")
            used_by |= dict.fromkeys(folders, heading)
            columns.append(column)
    return columns


def _folder_names(places: list[str], given: list[str] | None) -> list[str]:
    """A name for each folder: the given one, or its own, or its whole path if two names clash."""
    if not given:
        names = [Path(place).resolve().name for place in places]
        return names if len(set(names)) == len(names) else places
    if len(given) != len(places):
        raise ValueError(
            f"There are {len(places)} folders and {len(given)} names. Give one name for each "
            "folder."
        )
    return given


def _keep_rows(columns: list[Column], keys: list[str]) -> list[Column]:
    """Copies of the columns with only the rows of these keys, and the notes on those rows."""
    known = dict.fromkeys(row.key for column in columns for row in column.cells)
    for key in keys:
        if key not in known:
            raise ValueError(
                f"The table has no row {key}. Choose among {', '.join(known)}, or add it with "
                "--metrics."
            )
    return [
        replace(
            column,
            cells={row: cell for row, cell in column.cells.items() if row.key in keys},
            row_notes={key: note for key, note in column.row_notes.items() if key in keys},
        )
        for column in columns
    ]
