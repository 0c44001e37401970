"""A small vocabulary for checking the entries of stored data.

``states.py`` and the study's store say with it what each format must hold, so that a damaged file
gives an error which names the entry.
"""

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """What an entry must be.

    Attributes:
        name: The words that follow "must be" in an error message.
        holds: Whether a value is of this kind.
    """

    name: str
    holds: Callable[[Any], bool]


def whole(least: int, most: float = math.inf) -> Kind:
    """The kind of a whole number from ``least`` to ``most``, both included."""
    name = f"a whole number from {least}"
    if most < math.inf:
        name += f" to {most}"
    return Kind(name, lambda value: type(value) is int and least <= value <= most)


def list_of(kind: Kind) -> Kind:
    """The kind of a list of any length, whose entries are all of ``kind``."""
    return Kind(
        f"a list, each entry {kind.name}",
        lambda value: isinstance(value, list) and all(map(kind.holds, value)),
    )


def optional(kind: Kind) -> Kind:
    """The kind of a value that is None, or else of ``kind``."""
    return Kind(f"{kind.name} or null", lambda value: value is None or kind.holds(value))


TEXT = Kind("text", lambda value: isinstance(value, str))
FLAG = Kind("true or false", lambda value: isinstance(value, bool))
REAL = Kind("a number from 0", lambda value: type(value) in (int, float) and value >= 0)
MAPPING = Kind("a mapping", lambda value: isinstance(value, Mapping))


def require(stored: Any, kinds: Mapping[str, Kind], prefix: str = "") -> None:
    """Raise a ValueError that names the first entry which is missing, or of another kind.

    Args:
        stored: What was read. It should be a mapping.
        kinds: The entries that it must have.
        prefix: The path to ``stored`` within its file, such as ``"run."``, for the message.
    """
    for name, kind in kinds.items():
        if not isinstance(stored, Mapping) or name not in stored:
            raise ValueError(f"`{prefix}{name}` is missing.")
        if not kind.holds(stored[name]):
            raise ValueError(
                f"`{prefix}{name}` is {reprlib.repr(stored[name])}, but must be {kind.name}."
            )
