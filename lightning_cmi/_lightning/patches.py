"""Attributes that are replaced for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning_cmi._base.undo import UndoStack

_MISSING = object()


@contextmanager
def patched(target: Any, **replacements: Any) -> Iterator[None]:
    """Set attributes on one object, and leave it afterwards exactly as it was."""
    attributes = vars(target)
    saved = {name: attributes.get(name, _MISSING) for name in replacements}
    with UndoStack() as undo:
        undo.callback(_put_back, attributes, saved)
        attributes.update(replacements)
        yield


def _put_back(attributes: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is _MISSING:
            attributes.pop(name, None)
        else:
            attributes[name] = value
