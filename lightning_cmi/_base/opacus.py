"""Recognising Opacus's objects. Opacus is optional, and the package never imports it."""


def opacus_class(thing: object) -> str | None:
    """The name of an object's class, if that very class is one of Opacus's. A subclass may do anything."""
    return type(thing).__name__ if type(thing).__module__.startswith("opacus.") else None


def derives_from(thing: object, name: str) -> bool:
    """Whether an object is an instance of Opacus's class of this name."""
    return any(
        base.__name__ == name and base.__module__.startswith("opacus.")
        for base in type(thing).__mro__
    )
