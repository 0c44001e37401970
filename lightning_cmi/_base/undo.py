"""Putting changes back, wherever an interrupt lands.

``try``/``finally`` and ``ExitStack`` are not enough for that. A ``KeyboardInterrupt`` can come
between a change and its ``try``, or in the middle of the clean-up.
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

    Register each undoing *before* the change that it undoes. It must be harmless to call it twice,
    or without the change. If an interrupt keeps a stack from closing at all, the enclosing stack
    closes it. The outermost one is a callback's, which lasts as long as the fit. So what is
    to last longer than a ``with UndoStack()`` block must not be opened inside it.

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
        """From now on, this stack encloses every stack that is opened later."""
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
                self._steps[-1]()
                self._steps.pop()  # only now, so that a step which is cut short runs again
        finally:
            if self._steps:
                self._retry()
            if self in stacks and stacks[-1] is self:
                stacks.pop()

    def _close_enclosed(self) -> None:
        stacks = _OPEN.stacks
        while self in stacks and stacks[-1] is not self:
            stacks[-1].close()

    def _retry(self) -> None:
        """Do what is left once more, each part even if an earlier one raises."""
        steps, self._steps = self._steps, []
        with ExitStack() as remaining:
            for step in [*steps, self._close_enclosed]:
                remaining.callback(step)

    def __enter__(self) -> "UndoStack":
        return self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()
