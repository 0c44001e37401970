"""Checks on the numbers that users set."""

import math
import operator
from typing import Any

#: The most that a count may be: far above real use, and low enough to stop a slip before it fills the memory.
LIMITS = {"num_pairs": 10**6, "num_members": 10**7, "num_probes": 10**5, "max_workers": 1024}
MAX_SIZES, MAX_RUNS, MAX_PAIRS = 100, 10**5, 10**9
#: A study's ``k1`` and ``k2`` for each n, which is text since it is a key in JSON.
Plan = dict[str, dict[str, int]]


def real_setting(name: str, value: Any) -> float:
    """Return ``value`` as a finite float that is not negative. Text is accepted: PyYAML reads ``1e4`` as text."""
    if not 0 <= (number := _number(value)) < math.inf:
        raise ValueError(f"`{name}` is {value!r}. Set it to a finite number that is not negative.")
    return number


def count_setting(name: str, value: Any) -> int:
    """Return ``value`` as a whole number of at least 1, and at most the limit for ``name`` if there is one."""
    if _number(value) > LIMITS.get(name, math.inf):
        raise ValueError(
            f"`{name}` is {value!r}, which is past its limit. Set it to at most {LIMITS[name]:,}."
        )
    return cap_setting(name, value)


def cap_setting(name: str, value: Any) -> int:
    """The same without a limit, for a count that is cut down to the size of the data before anything is made."""
    if not ((number := _number(value)) >= 1 and number.is_integer()):
        raise ValueError(f"`{name}` is {value!r}. Set it to a whole number of at least 1.")
    return int(number)


def check_plan(plan: Plan) -> None:
    """Refuse a study that is too large even to list, or to report on."""
    runs = {int(n): counts["k1"] * counts["k2"] for n, counts in plan.items()}
    for what, found, limit in (
        ("k1 x k2", sum(runs.values()), MAX_RUNS),
        ("k1 x k2 x n", sum(n * count for n, count in runs.items()), MAX_PAIRS),
    ):
        if found > limit:
            raise ValueError(
                f"{what}, summed over all n, is {found:,}. The limit is {limit:,}: lower one of them."
            )


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def seed_setting(seed: Any) -> int | None:
    """Return ``seed`` as a plain int, which a checkpoint can hold, or None."""
    try:
        return None if seed is None else operator.index(seed)
    except TypeError:
        raise ValueError(f"`seed` is {seed!r}. Set it to an integer or to None.") from None
