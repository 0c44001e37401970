"""Places that hold a value outside an object's ``__dict__``.

Those are slots, the closures and defaults of functions, and what a class and its methods refer to.
``search.py`` asks for them, so that a snapshot also covers the state that is kept there.
"""

import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_cmi._base.libraries import LIGHTNING_PACKAGES
from lightning_cmi._state.iterators import cached_per_type, is_iterator
from lightning_cmi._state.randomness import GENERATOR_TYPES

#: The value of a place that holds nothing, such as an attribute that has not been set.
MISSING = object()
#: The packages whose functions and classes keep no state of the user's.
_LIBRARIES = frozenset({"torch", "torchmetrics", "lightning_cmi", *LIGHTNING_PACKAGES})


class Place(NamedTuple):
    """An attribute of an object, or an item of a container, that can be read and set.

    Attributes:
        owner: The object or the container.
        key: The attribute's name, or the item's key.
        name: What the user's code calls it, for error messages.
        is_item: Whether it is ``owner[key]``, and not ``getattr(owner, key)``.
    """

    owner: Any
    key: Any
    name: str
    is_item: bool = False

    def get(self) -> Any:
        """The value that the place holds, or ``MISSING``."""
        try:
            return self.owner[self.key] if self.is_item else getattr(self.owner, self.key)
        except (AttributeError, KeyError, ValueError):  # an empty cell raises ValueError
            return MISSING

    def set(self, value: Any) -> None:
        """Put a value in the place, even if the owner's ``__setattr__`` would refuse it."""
        if self.is_item:
            self.owner[self.key] = value
            return
        base: Any = type if isinstance(self.owner, type) else object
        if value is MISSING:
            base.__delattr__(self.owner, self.key)
        else:
            base.__setattr__(self.owner, self.key, value)


@cached_per_type
def slot_names(kind: type) -> list[str]:
    """The names of the attributes that ``__slots__`` gives a class, with those that it inherits."""
    return [
        attribute.__name__
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for attribute in vars(base).values()
        if isinstance(attribute, types.MemberDescriptorType)
    ]


def of_function(function: types.FunctionType) -> list[Place]:
    """A function's closure and defaults. Of a library's function, only the one that it wraps."""
    if _is_library(function.__globals__.get("__name__")):
        return [Place(function, "__wrapped__", function.__name__)]
    cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    found = [Place(cell, "cell_contents", name) for cell, name in cells]
    if function.__defaults__:
        found.append(Place(function, "__defaults__", function.__name__))
    return found


@cached_per_type
def of_class(kind: type) -> list[Place]:
    """The places where a class keeps an iterator or a random generator, each of them once.

    They are looked for in its attributes, and in its methods' closures, defaults and globals.
    """
    candidates = []
    for base in kind.__mro__:
        if _is_library(base.__module__):
            continue
        for name, attribute in vars(base).items():
            if _has_position(attribute):
                candidates.append(Place(base, name, name))
            elif isinstance(attribute, types.FunctionType):
                candidates += _of_method(attribute)
    found = [place for place in candidates if _has_position(place.get())]
    distinct = {(id(place.owner), place.key): place for place in found}
    return list(distinct.values())


def _of_method(decorated: types.FunctionType) -> list[Place]:
    """The closure and the defaults of a method, and the globals that it may use."""
    method = inspect.unwrap(decorated)
    if not isinstance(method, types.FunctionType):
        return []
    names = _global_names(method.__code__)
    in_globals = [Place(method.__globals__, name, name, is_item=True) for name in names]
    return of_function(method) + in_globals


def _has_position(value: Any) -> bool:
    """Whether a value is an iterator or a random generator, or a tuple that holds one."""
    if type(value) is tuple:
        return any(map(_has_position, value))
    return is_iterator(type(value)) or issubclass(type(value), GENERATOR_TYPES)


def _global_names(code: types.CodeType) -> Iterator[str]:
    """The names that may be globals in some code, and in the functions nested in it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _is_library(module: str | None) -> bool:
    """Whether the module of this dotted name belongs to one of ``_LIBRARIES``."""
    package, _, _ = (module or "").partition(".")
    return package in _LIBRARIES
