"""`lightning-cmi table`: turns finished runs into tables and figures.

It reads one `Column` for each setting below the given folders, and each run's certificate, and
hands them to the writers in `_report`.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_cmi._report import certificate_text, text
from lightning_cmi._report.certificates import Entry, read_listing
from lightning_cmi._report.columns import Column, read_column, read_plain_column
from lightning_cmi._report.files import write_csv, write_figure, write_text
from lightning_cmi._report.folders import find_folders, no_results_error, read_experiments
from lightning_cmi._report.markup import markdown_note, one_line
from lightning_cmi._report.plain import read_plain_fits
from lightning_cmi._report.runs import NEVER_POOLED
from lightning_cmi.metrics._certificate import RISK_KEY

HELP = "Turn runs with CMIBound, LeaveOneOutBound or RiskCertificate into tables and figures."
#: The resolution of a figure that is saved as pixels.
_DPI = 200


class _Place(NamedTuple):
    """The `columns` of one folder or pattern, and a note on each run that is `left_out` there."""

    columns: list[Column]
    left_out: list[str]


def add_arguments(parser: Any) -> None:
    """Declare the subcommand's arguments."""
    add = parser.add_argument
    add("folders", nargs="+", help="folders or quoted patterns: each setting below one is a column")
    add("--names", nargs="+", help="a heading for each folder; by default its name")
    add("--intervals", action="store_true", help="print 95%% intervals in place of standard errors")
    add(
        "--noise_free",
        action="store_true",
        help="state that the runs without a callback trained without noise, and head them so",
    )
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
    """Print the tables, and write the files that were asked for."""
    averaged = [*arguments.metrics, arguments.gap, arguments.train_error, arguments.test_error]
    if RISK_KEY in averaged:
        raise ValueError(f"A row for `{RISK_KEY}` would be a mean over runs. {NEVER_POOLED}")
    names = _folder_names(arguments.folders, arguments.names)
    places = list(zip(names, arguments.folders, strict=True))
    found = [_read_place(name, place, arguments) for name, place in places]
    columns = [column for place in found for column in place.columns]
    left_out = list(dict.fromkeys(note for place in found for note in place.left_out))
    listing = read_listing(places)
    if not any(column.has_bounds for column in columns):
        if not listing:
            raise no_results_error(", ".join(arguments.folders))
        _refuse_options_for_bounds(arguments, has_columns=bool(columns))
    _note_shared_runs(columns)
    _note_short_plain_runs(columns)

    table = columns
    if arguments.only:
        table = _keep_rows(columns, listing, [*arguments.only, *arguments.metrics])
        if RISK_KEY not in arguments.only:
            listing = []
    _write_tables(table, listing, left_out, arguments)
    # The figures are imported late, since only they need matplotlib.
    if arguments.figure:
        from lightning_cmi._report import figure

        write_figure(arguments.figure, figure.draw(columns, arguments.only), _DPI)
        print(f"\nFor the caption of {arguments.figure}: {figure.caption(columns, arguments.only)}")
    if arguments.tradeoff:
        from lightning_cmi._report import tradeoff

        write_figure(arguments.tradeoff, tradeoff.draw(columns, arguments.only), _DPI)
        print(f"\nFor the caption of {arguments.tradeoff}: {tradeoff.caption(columns)}")


def _write_tables(
    columns: list[Column], listing: list[Entry], left_out: list[str], arguments: Any
) -> None:
    """Print the table of estimates and then that of certificates, and write both to each file."""
    markdown = []
    latex = []
    csv_lines = []
    if columns:
        markdown.append(text.markdown(columns, intervals=arguments.intervals))
        latex.append(text.latex(columns, intervals=arguments.intervals))
        csv_lines += text.csv_lines(columns)
    if listing:
        markdown.append(certificate_text.markdown(listing))
        latex.append(certificate_text.latex(listing))
        csv_lines += certificate_text.csv_lines(listing)
    print("\n\n".join([*markdown, *map(markdown_note, left_out)]))
    if arguments.csv:
        write_csv(arguments.csv, text.CSV_HEADER, csv_lines)
    if arguments.latex:
        comments = "".join(f"% {one_line(note)}\n" for note in left_out)
        write_text(arguments.latex, comments + "\n\\bigskip\n".join(latex))


def _refuse_options_for_bounds(arguments: Any, *, has_columns: bool) -> None:
    """Refuse the options that show means over runs, for runs that have only certificates."""
    for option in ("figure", "tradeoff") if has_columns else ("figure", "tradeoff", "metrics"):
        if getattr(arguments, option):
            raise ValueError(
                f"`--{option}` shows means over runs with CMIBound or LeaveOneOutBound, and these "
                "runs have only certificates. Leave it out. TensorBoard charts each run's own."
            )


def _read_place(name: str, place: str, arguments: Any) -> _Place:
    """One column for each setting below a folder. Those of runs without a callback come first."""
    logged_as = {
        "error/train": arguments.train_error,
        "error/test": arguments.test_error,
        "gap": arguments.gap,
    }
    folders = find_folders(place)
    plain, left_out = read_plain_fits(
        folders.stateless,
        wanted_keys=[*logged_as.values(), *arguments.metrics],
        ignore=arguments.ignore,
        noise_free=arguments.noise_free,
    )
    if not (plain or folders.to_pool or folders.certified):
        raise FileNotFoundError("\n".join([str(no_results_error(place)), *left_out]))
    experiments = read_experiments(place, arguments.ignore) if folders.to_pool else []

    is_alone = len(plain) + len(experiments) == 1
    prefix = f"{name}: " if arguments.names or len(arguments.folders) > 1 else ""
    # A folder's own name says nothing about noise, and the name of all of a folder's runs does not
    # describe those without a certificate.
    is_named_by_user = is_alone and arguments.names and not folders.certified
    columns = []
    for one in plain:
        heading = name if is_named_by_user else prefix + one.label
        columns.append(read_plain_column(heading, one, logged_as, arguments.metrics))
    for experiment in experiments:
        heading = name if is_alone else prefix + experiment.label
        column = read_column(heading, experiment, logged_as, arguments.metrics)
        if len(experiments) == 1:
            # Programs find these rows by the folder's name, with or without plain runs beside them.
            column.csv_name = name
        columns.append(column)
    return _Place(columns, [*folders.only_certified_notes(), *left_out])


def _note_shared_runs(columns: list[Column]) -> None:
    """Give a note to each column that shares runs with an earlier one."""
    used_by: dict[Path, str] = {}  # the heading of the latest column with each log folder
    for column in columns:
        folders = [folder.resolve() for folder in column.folders]
        overlapping = [used_by[folder] for folder in folders if folder in used_by]
        for other in dict.fromkeys(overlapping):
            column.notes.append(f"It shares runs with {other}, so the two are not independent.")
        used_by |= dict.fromkeys(folders, column.name)


def _note_short_plain_runs(columns: list[Column]) -> None:
    """Give a note to runs without a callback that are shorter than all those with one.

    Only a callback records that a fit has ended, so this is the one sign of a crash.
    """
    shortest = min((column.fewest_updates for column in columns if column.has_bounds), default=0)
    for column in columns:
        if column.fewest_updates < shortest:
            column.notes.append(
                f"Its logs end after {column.fewest_updates} updates, and every run with a bound "
                f"made at least {shortest}. Check that the run has finished."
            )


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


def _keep_rows(columns: list[Column], listing: list[Entry], keys: list[str]) -> list[Column]:
    """Copies of the columns with only the rows of these keys, and the notes on those rows.

    A column without bounds is dropped if it has none of the rows.
    """
    known = dict.fromkeys(row.key for column in columns for row in column.cells)
    if listing:
        known[RISK_KEY] = None
    for key in keys:
        if key not in known:
            raise ValueError(
                f"The table has no row {key}. Choose among {', '.join(known)}, or add it with "
                "--metrics."
            )
    if set(keys) == {RISK_KEY}:
        return []
    return [
        replace(
            column,
            cells={row: cell for row, cell in column.cells.items() if row.key in keys},
            row_notes={key: note for key, note in column.row_notes.items() if key in keys},
        )
        for column in columns
        if column.has_bounds or any(row.key in keys for row in column.cells)
    ]
