"""The files that reports are written to."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from lightning_cmi._base.files import write_file


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """As UTF-8, whatever the locale. Under an ASCII locale, names from the command line go back as they came."""
    write_file(path, text.encode("utf-8", errors="surrogateescape"))


def write_figure(path: str | os.PathLike[str], figure: Any, dpi: int) -> None:
    """Write a matplotlib figure in the format that the suffix names. A path without one gets matplotlib's."""
    import matplotlib

    path, suffix = os.fspath(path), Path(path).suffix.removeprefix(".")
    if not suffix:
        suffix = matplotlib.rcParams["savefig.format"]
        path = f"{path.rstrip('.')}.{suffix}"
    content = io.BytesIO()
    figure.savefig(content, format=suffix, dpi=dpi)
    write_file(path, content.getvalue())


def write_csv(
    path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Iterable[Any]]
) -> None:
    """None gives an empty cell. Text stays text: a spreadsheet would run a name such as "=1+1" as a formula."""
    text = io.StringIO(newline="")
    csv.writer(text).writerows([header, *(map(_cell, row) for row in rows)])
    write_text(path, text.getvalue())


def _cell(value: Any) -> Any:
    return (
        f"'{value}"
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        else value
    )
