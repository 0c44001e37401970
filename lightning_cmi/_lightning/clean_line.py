"""Takes Lightning's progress bar off the terminal while a message is printed.

A bar leaves the cursor at the end of its own line, and Lightning's logger knows nothing of the bar.
So a logged message would start in the middle of that line.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm

from lightning_cmi._lightning.progress import live_rich_display


@contextmanager
def clean_line(trainer: Any) -> Iterator[None]:
    """Inside, the Trainer's progress bar is erased. Afterwards it is drawn again, further down."""
    trainers_bar = trainer.progress_bar_callback
    if trainers_bar is None:
        yield
    elif (display := live_rich_display(trainers_bar)) is not None:
        with _without_rich_rows(display):
            yield
    else:
        with Tqdm.external_write_mode():
            # The bar is on stdout and the message on stderr, which a pipe may join.
            if sys.stdout is not None:
                sys.stdout.flush()
            yield


@contextmanager
def _without_rich_rows(display: Any) -> Iterator[None]:
    """Hide all rows of Rich's display. Stopping the display would leave a stale copy behind."""
    shown = [task.id for task in display.tasks if task.visible]
    try:
        for task in shown:
            display.update(task, visible=False)
        display.refresh()
        yield
    finally:
        for task in shown:
            display.update(task, visible=True)
        display.refresh()
