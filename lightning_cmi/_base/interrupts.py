"""Holds Ctrl-C back while the sums, the weights or torch's global modes are being changed.

An update that is cut short would leave sums which do not match the weights. So the optimizers and
the callbacks make such changes inside ``interrupts_held``. The user's own code, which may be slow,
runs inside ``interruptible``.
"""

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from types import FrameType
from typing import Any

from lightning_cmi._base.undo import UndoStack

#: A second Ctrl-C after this many seconds is let through, so that a step which hangs can be
#: stopped. An earlier one is not: launchers such as torchrun pass one key press on twice.
INSIST_AFTER = 1.0


class _Handler:
    """Takes the place of the user's SIGINT handler, and calls it at once or later.

    Attributes:
        is_holding: Whether a signal that comes now has to wait.
    """

    def __init__(self, original: Callable[[int, FrameType | None], Any]) -> None:
        self._original = original
        self._waiting_since: float | None = None  # None while no signal waits
        self.is_holding = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = monotonic()
        if self._waiting_since is None:
            self._waiting_since = now
        user_insists = now - self._waiting_since > INSIST_AFTER
        if not self.is_holding or user_insists:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        """Hand a waiting signal to the user's handler. Python's own raises KeyboardInterrupt."""
        if self._waiting_since is not None:
            self._waiting_since = None
            self._original(signal.SIGINT, frame or inspect.currentframe())

    def set_holding(self, *, is_holding: bool) -> None:
        """Begin or end holding signals back. Ending it delivers a signal that waits."""
        self.is_holding = is_holding
        if not is_holding:
            self.deliver()

    def uninstall(self) -> None:
        """Put the user's handler back, unless they have set another in the meantime."""
        if _current_handler() is self:
            signal.signal(signal.SIGINT, self._original)


def _current_handler() -> Any:
    """The handler of SIGINT, or None outside the main thread, which alone receives signals."""
    if threading.current_thread() is not threading.main_thread():
        return None
    return signal.getsignal(signal.SIGINT)


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Make a SIGINT wait until this context ends, or until an ``interruptible`` block begins."""
    handler = _current_handler()
    with UndoStack() as undo:
        # Without a Python handler, SIGINT is ignored, or ends the process without any clean-up.
        if callable(handler):
            if not isinstance(handler, _Handler):
                handler = _Handler(handler)
                undo.callback(handler.uninstall)
                signal.signal(signal.SIGINT, handler)
            undo.callback(handler.set_holding, is_holding=handler.is_holding)
            handler.set_holding(is_holding=True)
        yield


@contextmanager
def interruptible() -> Iterator[None]:
    """Let SIGINT through inside ``interrupts_held``, for the user's code, which may be slow."""
    handler = _current_handler()
    with UndoStack() as undo:
        if isinstance(handler, _Handler):
            undo.callback(handler.set_holding, is_holding=handler.is_holding)
            handler.set_holding(is_holding=False)
        yield
