"""Writes text, figures and CSV files, for the reports on runs and on studies.

Each is built in memory and handed to `write_file`, so that no file is ever left half written.
"""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_cmi._base.files import write_file

#: A spreadsheet runs a cell as a formula if it starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Write text as UTF-8, whatever the locale.

    Under an ASCII locale, Python reads the other bytes of a command-line argument as surrogates.
    Those are written as the bytes that they were.
    """
    write_file(path, text.encode("utf-8", errors="surrogateescape"))


def write_figure(path: str | os.PathLike[str], figure: Any, dpi: int) -> None:
    """Write a matplotlib figure in the format that the path's suffix names.

    A path without a suffix gets that of matplotlib's default format.
    """
    import matplotlib

    suffix = Path(path).suffix.removeprefix(".")
    if not suffix:
        suffix = matplotlib.rcParams["savefig.format"]
        path = f"{os.fspath(path).rstrip('.')}.{suffix}"
    content = io.BytesIO()
    # Many publishers refuse the Type 3 fonts that matplotlib embeds by default. 42 is TrueType.
    with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        figure.savefig(content, format=suffix, dpi=dpi)
    write_file(path, content.getvalue())


def write_csv(
    path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Iterable[Any]]
) -> None:
    """Write a header and rows as CSV. None gives an empty cell."""
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(_escape_formula, row) for row in rows)
    write_text(path, text.getvalue())


def _escape_formula(value: Any) -> Any:
    """Put an apostrophe before text such as "=1+1", so that a spreadsheet keeps it as text."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value
