"""A progress bar for long passes over examples, in the style of the Trainer's own."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytorch_lightning.callbacks.progress.tqdm_progress import Tqdm

#: Tells the bar that so many more examples are done.
Advance = Callable[[int], object]
#: A bar appears once its pass has lasted so many seconds. Quick passes would only make it flicker.
_DELAY = 2.0


@contextmanager
def progress_bar(trainer: Any, description: str, total: int) -> Iterator[Advance]:
    """Inside, a bar counts up to ``total`` examples. Afterwards it is gone.

    It is shown only on the first process, and only if the Trainer shows a bar of its own.
    """
    trainers_bar = trainer.progress_bar_callback
    is_wanted = trainers_bar is not None and getattr(trainers_bar, "is_enabled", True)
    if not (is_wanted and trainer.is_global_zero):
        yield lambda count: None
    elif (display := live_rich_display(trainers_bar)) is not None:
        with _rich_task(display, description, total) as advance:
            yield advance
    else:
        with Tqdm(
            desc=description,
            total=total,
            unit=" examples",
            file=sys.stdout,
            leave=False,
            dynamic_ncols=True,
            delay=_DELAY,
        ) as bar:
            yield bar.update


def live_rich_display(trainers_bar: Any) -> Any:
    """The ``Progress`` of a ``RichProgressBar``, while it is drawing. It would overwrite tqdm's."""
    display = getattr(trainers_bar, "progress", None)
    is_drawing = getattr(getattr(display, "live", None), "is_started", False)
    return display if is_drawing else None


@contextmanager
def _rich_task(display: Any, description: str, total: int) -> Iterator[Advance]:
    """One more row in Rich's display."""
    task = display.add_task(description, total=total, visible=False)
    shown_from = time.monotonic() + _DELAY

    def advance(count: int) -> None:
        is_shown = time.monotonic() >= shown_from
        # Lightning's display does not redraw by itself.
        display.update(task, advance=count, visible=is_shown, refresh=is_shown)

    try:
        yield advance
    finally:
        display.remove_task(task)
