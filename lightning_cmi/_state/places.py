"""Places that hold a value outside an object's ``__dict__``: slots, closures, and what a class's methods refer to."""

import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_cmi._base.libraries import LIGHTNING_PACKAGES
from lightning_cmi._state.iterators import is_iterator, per_type
from lightning_cmi._state.randomness import GENERATOR_TYPES

MISSING = object()
_LIBRARIES = frozenset({"torch", "torchmetrics", "lightning_cmi", *LIGHTNING_PACKAGES})


class Place(NamedTuple):
    """An attribute of ``owner``, or an item if that is a container. The user's code calls it ``name``."""

    owner: Any
    key: Any
    name: str
    is_item: bool = False

    def get(self) -> Any:
        """What it holds, or ``MISSING``."""
        try:
            return self.owner[self.key] if self.is_item else getattr(self.owner, self.key)
        except (AttributeError, KeyError, ValueError):  # the last is for an empty cell
            return MISSING

    def set(self, value: Any) -> None:
        """Have it hold this, whatever the owner's ``__setattr__`` would say."""
        base: Any = type if isinstance(self.owner, type) else object
        if self.is_item:
            self.owner[self.key] = value
        elif value is MISSING:
            base.__delattr__(self.owner, self.key)
        else:
            base.__setattr__(self.owner, self.key, value)


@per_type
def slot_names(kind: type) -> list[str]:
    """The attributes that ``__slots__`` gives a class."""
    found = [
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values()
    ]
    return [item.__name__ for item in found if isinstance(item, types.MemberDescriptorType)]


def of_function(function: types.FunctionType) -> list[Place]:
    """Its closure and its defaults. A library's function is looked at only for the one that it wraps."""
    if _is_library(function.__globals__.get("__name__")):
        return [Place(function, "__wrapped__", function.__name__)]
    cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    defaults = [Place(function, "__defaults__", function.__name__)] if function.__defaults__ else []
    return [*(Place(cell, "cell_contents", name) for cell, name in cells), *defaults]


@per_type
def of_class(kind: type) -> list[Place]:
    """The iterators and random generators in a class's attributes, and in its methods' closures and globals."""
    places = []
    for base in (base for base in kind.__mro__ if not _is_library(base.__module__)):
        for name, item in vars(base).items():
            places.append(Place(base, name, name) if _has_position(item) else None)
            if isinstance(item, types.FunctionType) and isinstance(
                method := inspect.unwrap(item), types.FunctionType
            ):
                places += of_function(method)
                places += [
                    Place(method.__globals__, name, name, True)
                    for name in _global_names(method.__code__)
                ]
    found = [place for place in places if place and _has_position(place.get())]
    return list({(id(place.owner), place.key): place for place in found}.values())


def _has_position(value: Any) -> bool:
    if type(value) is tuple:
        return any(map(_has_position, value))
    return is_iterator(type(value)) or issubclass(type(value), GENERATOR_TYPES)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES
