"""What the commands share: reading their options, and checking where their picture goes."""

import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

from jsonargparse import auto_cli
from matplotlib.figure import Figure


def run_command(function: Callable[..., object], arguments: list[str] | None = None) -> None:
    """Call a function with the command line's options, which ``--config`` can read from a file."""
    # A command trains many times and prints its own table. Warnings about assumptions still show.
    warnings.filterwarnings("ignore", ".*(many workers|LeafSpec|GPU available)")
    logging.disable(logging.INFO)
    try:
        auto_cli(function, args=arguments, as_positional=False)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    finally:
        logging.disable(logging.NOTSET)


def prepare_figure(path: Path) -> None:
    """Find out before training, not after it, whether a picture can be saved here."""
    file_type = path.suffix.removeprefix(".").lower()
    if path.is_dir() or file_type not in Figure().canvas.get_supported_filetypes():
        raise ValueError(f"`figure` is {path}. Name a file that ends in .png, .pdf or .svg.")
    path.parent.mkdir(parents=True, exist_ok=True)
