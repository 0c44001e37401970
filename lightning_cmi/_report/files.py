"""The files that reports are written to."""

import csv
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def new_file(path: str | os.PathLike[str]) -> Path:
    """The path, with its folder made."""
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def write_csv(path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """None gives an empty cell. Text stays text: a spreadsheet would run a name such as "=1+1" as a formula."""
    with new_file(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *(map(_cell, row) for row in rows)])


def _cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
