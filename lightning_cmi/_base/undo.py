"""Undoes temporary changes, wherever an interrupt lands.

``try``/``finally`` and ``ExitStack`` are not enough for that. A ``KeyboardInterrupt`` can come
between a change and its ``try``, or in the middle of the clean-up. So every part of the package
that patches or borrows something of the user's registers the way back on an ``UndoStack``.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, TypeVar

_Value = TypeVar("_Value")


class _OpenStacks(threading.local):
    """The stacks of one thread that still have something to undo, the oldest first."""

    def __init__(self) -> None:
        self.stacks: list[UndoStack] = []


_OPEN = _OpenStacks()


class UndoStack:
    """An ``ExitStack`` that an interrupt cannot leave half closed.

    Register each undo step *before* the change that it undoes. It must be harmless to run the step
    twice, or without the change.

    If an interrupt keeps a stack from closing at all, the enclosing stack closes it. The outermost
    stack is a callback's, and lasts as long as the fit. For this reason, a stack that is to outlast
    a ``with UndoStack()`` block must not be opened inside that block.

    >>> settings = {"mode": "train"}
    >>> with UndoStack() as undo:
    ...     undo.callback(settings.update, mode="train")
    ...     settings["mode"] = "eval"
    >>> settings
    {'mode': 'train'}
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def open(self) -> "UndoStack":
        """Make this stack enclose every stack that is opened later, and return it."""
        if self not in _OPEN.stacks:
            _OPEN.stacks.append(self)
        return self

    def callback(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        """Have ``close`` call this function. The last one registered is called first."""
        self._steps.append(partial(function, *args, **kwargs))

    def enter_context(self, context: AbstractContextManager[_Value]) -> _Value:
        """Enter a context now, and have ``close`` leave it."""
        value = context.__enter__()
        self.callback(context.__exit__, None, None, None)
        return value

    def close(self) -> None:
        """Close the enclosed stacks, and then undo this one's changes."""
        stacks = _OPEN.stacks
        try:
            self._close_enclosed()
            while self._steps:
                # A step is removed only after it has run, so one that is cut short runs again.
                self._steps[-1]()
                self._steps.pop()
        finally:
            if self._steps:
                self._retry()
            if self in stacks and stacks[-1] is self:
                stacks.pop()

    def _close_enclosed(self) -> None:
        """Close every stack that was opened after this one, the newest first."""
        stacks = _OPEN.stacks
        while self in stacks and stacks[-1] is not self:
            stacks[-1].close()

    def _retry(self) -> None:
        """Try once more what ``close`` has left undone: each step, even if another raises."""
        steps, self._steps = self._steps, []
        with ExitStack() as remaining:
            for step in [*steps, self._close_enclosed]:
                remaining.callback(step)

    def __enter__(self) -> "UndoStack":
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()
