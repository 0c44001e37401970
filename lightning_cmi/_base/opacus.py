"""Recognizes Opacus's objects by the names of their classes.

Opacus is optional, so the package never imports it, and cannot use ``isinstance``. The code that
meets the user's optimizer, module or loader asks these functions instead.
"""


def opacus_class(instance: object) -> str | None:
    """The name of an object's class, if that very class is one of Opacus's, or else None.

    A user's subclass gives None, since it may behave in any way.
    """
    kind = type(instance)
    return kind.__name__ if _is_from_opacus(kind) else None


def derives_from(instance: object, name: str) -> bool:
    """Whether an object is an instance of Opacus's class of this name, or of a subclass."""
    return any(base.__name__ == name and _is_from_opacus(base) for base in type(instance).__mro__)


def _is_from_opacus(kind: type) -> bool:
    return kind.__module__.startswith("opacus.")
