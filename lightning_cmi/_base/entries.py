"""Whether stored data has the entries that its format promises."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """What an entry must be, in words and as a test."""

    name: str
    holds: Callable[[Any], bool]


def whole(least: int, most: float = float("inf")) -> Kind:
    """A whole number in a range."""
    name = f"a whole number from {least}" + (f" to {most}" if most < float("inf") else "")
    return Kind(name, lambda value: type(value) is int and least <= value <= most)


def list_of(kind: Kind) -> Kind:
    """A list of any length."""
    return Kind(
        f"a list, each entry {kind.name}",
        lambda value: isinstance(value, list) and all(map(kind.holds, value)),
    )


def optional(kind: Kind) -> Kind:
    """None, or the kind."""
    return Kind(f"{kind.name} or null", lambda value: value is None or kind.holds(value))


TEXT = Kind("text", lambda value: isinstance(value, str))
FLAG = Kind("true or false", lambda value: isinstance(value, bool))
REAL = Kind("a number from 0", lambda value: type(value) in (int, float) and value >= 0)
MAPPING = Kind("a mapping", lambda value: isinstance(value, Mapping))


def require(stored: Any, kinds: Mapping[str, Kind], prefix: str = "") -> None:
    """Raise a ValueError that names the first entry that is missing, or of another kind."""
    for name, kind in kinds.items():
        if not isinstance(stored, Mapping) or name not in stored:
            raise ValueError(f"`{prefix}{name}` is missing.")
        if not kind.holds(stored[name]):
            raise ValueError(
                f"`{prefix}{name}` is {reprlib.repr(stored[name])}, but must be {kind.name}."
            )
