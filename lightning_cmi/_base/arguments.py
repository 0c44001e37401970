"""Checks on the numbers that users set."""

import math
import operator
from typing import Any


def real_setting(name: str, value: Any) -> float:
    """Return ``value`` as a finite float that is not negative. Text is accepted: PyYAML reads ``1e4`` as text."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise ValueError(f"`{name}` is {value!r}. Set it to a finite number that is not negative.")
    return number


def count_setting(name: str, value: Any) -> int:
    """Return ``value`` as a whole number of at least 1."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not (number >= 1 and number.is_integer()):
        raise ValueError(f"`{name}` is {value!r}. Set it to a whole number of at least 1.")
    return int(number)


def seed_setting(seed: Any) -> int | None:
    """Return ``seed`` as a plain int, which a checkpoint can hold, or None."""
    try:
        return None if seed is None else operator.index(seed)
    except TypeError:
        raise ValueError(f"`seed` is {seed!r}. Set it to an integer or to None.") from None
