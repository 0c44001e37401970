"""Labelled texts for the fine-tuning example: the subjectivity data, or the user's own CSV file."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

#: Pang and Lee's Subjectivity Dataset v1.0 (CC BY 4.0), with the checksum in NLTK's index.
URL = "https://raw.githubusercontent.com/nltk/nltk_data/gh-pages/packages/corpora/subjectivity.zip"
CHECKSUM = "md5:a81a44513903ba6bb86f85aeff149561"
#: Each label's file, with one sentence to a line.
FILES = {"objective": "plot.tok.gt9.5000", "subjective": "quote.tok.gt9.5000"}


class Example(NamedTuple):
    """A text, and the name of its class."""

    text: str
    label: str


def read_subjectivity(folder: Path | None) -> list[Example]:
    """The 10,000 sentences, from the folder that holds NLTK's `FILES`, or else downloaded."""
    folder = _download() if folder is None else folder.expanduser()
    examples = []
    for label, name in FILES.items():
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"Found no {name} in {folder}. Name the folder that holds it, such as "
                "nltk_data/corpora/subjectivity, or none to download it."
            )
        lines = _read_utf8(folder / name).split("\n")
        examples += [Example(_single_spaced(line), label) for line in lines if line.strip()]
    return examples


def read_csv(path: Path, text_column: str = "text", label_column: str = "label") -> list[Example]:
    """The examples in a CSV file in UTF-8, whose first row names the columns.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is not of that form, a text or a label is empty, or there are not
            two different labels.
    """
    if not path.expanduser().exists():
        raise FileNotFoundError(f"Found no {path.expanduser().absolute()}. Check the path.")
    rows = _rows(path)
    _, header = next(rows, ("", []))
    text_index = _column_index(path, header, text_column)
    label_index = _column_index(path, header, label_column)
    examples = []
    for place, cells in rows:
        if len(cells) != len(header):
            raise ValueError(
                f"{path}, {place}, has {len(cells)} cells, but the first row has "
                f"{len(header)}. Put double quotes around a text with a comma or a line break."
            )
        example = Example(cells[text_index], cells[label_index])
        for field, value in example._asdict().items():
            if not value:
                raise ValueError(
                    f"{path}, {place}, has an empty {field}. Fill it in, or delete the row."
                )
        if example == (header[text_index], header[label_index]):
            raise ValueError(f"{path}, {place}, repeats the columns' names. Delete the row.")
        examples.append(example)
    _check_labels(path, {example.label for example in examples})
    return examples


def split(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """A training set, and a test set of a tenth. Neither depends on the order of the examples.

    A text that occurs on both sides is dropped from the test set only. To drop it from the training
    set would make those examples depend on each other, which the certificate does not allow.
    """
    ordered = sorted(examples)
    order = torch.randperm(len(ordered), generator=torch.Generator().manual_seed(0))
    shuffled = [ordered[index] for index in order]
    size = len(shuffled) // 10
    train, test = shuffled[size:], shuffled[:size]
    seen = {example.text.casefold() for example in train}
    return train, [example for example in test if example.text.casefold() not in seen]


def _download() -> Path:
    """Fetch and unpack the archive unless it is in the cache, and return the folder of `FILES`."""
    import pooch  # here, so that reading from a folder does not need it

    cache = Path(
        pooch.create(pooch.os_cache("lightning-cmi"), "", env="LIGHTNING_CMI_DATA").abspath
    )
    unzip = pooch.Unzip(extract_dir=".")
    try:
        pooch.retrieve(URL, CHECKSUM, fname="subjectivity.zip", path=cache, processor=unzip)
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not download {URL}: {error}\nTry again, or name a folder that holds the data."
        ) from error
    return cache / "subjectivity"


def _read_utf8(path: Path) -> str:
    """The text of a file, without any byte-order mark."""
    problem = f"{path} is not UTF-8 text. Save it with that encoding ('CSV UTF-8' in Excel)."
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(problem) from error
    if "\0" in text:  # UTF-16 without a byte-order mark can be valid UTF-8
        raise ValueError(problem)
    return text


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _rows(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row of a CSV file that is not empty: where it starts, in words, and its cells."""
    text = _read_utf8(path)
    first_row = text.lstrip("\n").partition("\n")[0]
    delimiter = max(",;\t", key=first_row.count)
    # Without `strict`, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    row_number = 1
    try:
        for row in reader:
            cells = [_single_spaced(cell) for cell in row]
            if any(cells):
                yield _place(line, row_number), cells
            line = reader.line_num + 1
            row_number += 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, {_place(line, row_number)}, is not valid CSV ({error}). Put double quotes "
            'around each text, and write a quote inside it as "".'
        ) from error


def _place(line: int, row_number: int) -> str:
    """Where a row is. After a quoted line break, an editor and a spreadsheet count differently."""
    if line == row_number:
        return f"line {line}"
    return f"line {line} (row {row_number} in a spreadsheet)"


def _column_index(path: Path, header: list[str], name: str) -> int:
    """Where the column of this name is, in any letter case."""
    matches = [index for index, cell in enumerate(header) if cell.casefold() == name.casefold()]
    if len(matches) != 1:
        raise ValueError(
            f"{path} needs one column named {name!r}, but its first row is {header}. Put the names "
            "in that row, and choose them with --text-column and --label-column."
        )
    return matches[0]


def _check_labels(path: Path, labels: set[str]) -> None:
    """Refuse a single class, and two that are probably one."""
    if len(labels) < 2:
        raise ValueError(f"{path} has only the labels {sorted(labels)}. It needs two or more.")
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        first = spellings.setdefault(label.casefold(), label)
        if first != label:
            raise ValueError(f"{path} has the labels {first!r} and {label!r}. Spell them alike.")
