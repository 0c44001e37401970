"""Report on a study's folder: a table and, if asked, a CSV file and a figure."""

from typing import Any

from lightning_cmi.study import read_report


def add_arguments(parser: Any) -> None:
    parser.add_argument("folder", help="the study's folder, finished or not")
    parser.add_argument("--csv", help="write every number, for each n and epoch, to this CSV file")
    parser.add_argument(
        "--figure", help="draw the bounds and the gap into this file (.png, .pdf or .svg)"
    )
    parser.add_argument(
        "--against", choices=["n", "epoch"], help="the figure's x axis; by default n if it varies"
    )
    parser.add_argument("--bounds", nargs="+", help="the bounds to draw; by default a selection")
    parser.add_argument(
        "--lam",
        type=float,
        help="also give the variance and sharpness bounds for a lambda in (0, 1]",
    )


def run(arguments: Any) -> None:
    report = read_report(arguments.folder, lam=arguments.lam)
    print(report)
    if arguments.csv:
        report.write_csv(arguments.csv)
    if arguments.figure:
        report.write_figure(arguments.figure, against=arguments.against, bounds=arguments.bounds)
