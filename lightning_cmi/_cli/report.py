"""`lightning-cmi report`: prints what `read_report` finds in a study's folder, without training."""

from typing import Any

from lightning_cmi._report.files import write_text
from lightning_cmi.study import read_report
from lightning_cmi.study._latex import latex

HELP = "Report on a study's folder: a table and, if asked, CSV, LaTeX and a figure."


def add_arguments(parser: Any) -> None:
    """Declare the subcommand's arguments."""
    add = parser.add_argument
    add("folder", help="the study's folder, finished or not")
    add("--csv", help="write every number, for each n and epoch, to this CSV file")
    add("--latex", help="write the table, for the booktabs package, to this file")
    add("--figure", help="draw the bounds and the gap into this file (.png, .pdf or .svg)")
    add("--against", choices=["n", "epoch"], help="the figure's x axis; by default n if it varies")
    add("--bounds", nargs="+", help="the bounds to draw; by default a selection")
    add(
        "--lam",
        type=float,
        help="also give the variance and sharpness bounds for a lambda in (0, 1]",
    )


def run(arguments: Any) -> None:
    """Print the report, and write the files that were asked for."""
    report = read_report(arguments.folder, lam=arguments.lam)
    print(report)
    if arguments.csv:
        report.write_csv(arguments.csv)
    if arguments.latex:
        write_text(arguments.latex, latex(report.rows, report.notes))
    if arguments.figure:
        from lightning_cmi.study._figure import CAPTION  # Only the figure needs matplotlib.

        report.write_figure(arguments.figure, against=arguments.against, bounds=arguments.bounds)
        print(f"\nFor the caption of {arguments.figure}: {CAPTION}")
