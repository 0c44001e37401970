"""Turn runs with CMIBound or LeaveOneOutBound into a table and a figure."""

from pathlib import Path
from typing import Any

from lightning_cmi._report.columns import read_column
from lightning_cmi._report.files import new_file
from lightning_cmi._report.text import markdown, write_table


def add_arguments(parser: Any) -> None:
    parser.add_argument("folders", nargs="+", help="one per column: a folder or quoted pattern, whose runs are pooled")
    parser.add_argument("--names", nargs="+", help="the columns' headings; by default the folders' names")
    parser.add_argument("--intervals", action="store_true", help="print 95%% intervals in place of standard errors")
    parser.add_argument("--csv", help="write every number, with its standard error and interval, to this CSV file")
    parser.add_argument("--figure", help="draw the curves into this file (.png, .pdf or .svg)")
    parser.add_argument("--gap", default="gap", help="the key under which the runs logged the measured gap")
    parser.add_argument("--train_error", default="error/train", help="likewise for the training error")
    parser.add_argument("--test_error", default="error/test", help="likewise for the test error, if no gap was logged")


def run(arguments: Any) -> None:
    places = arguments.folders
    names = arguments.names or [Path(place).resolve().name for place in places]
    if len(names) != len(places):
        raise ValueError(f"There are {len(places)} folders and {len(names)} names. Give one name for each folder.")
    if not arguments.names and len(set(names)) < len(names):
        names = places
    measured = {"gap": arguments.gap, "error/train": arguments.train_error, "error/test": arguments.test_error}
    columns = [read_column(name, place, measured) for name, place in zip(names, places, strict=True)]
    print(markdown(columns, arguments.intervals))
    if arguments.csv:
        write_table(columns, arguments.csv)
    if arguments.figure:
        from lightning_cmi._report.figure import draw

        draw(columns).savefig(new_file(arguments.figure), dpi=120)
