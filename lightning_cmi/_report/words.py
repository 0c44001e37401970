"""Says what kind of number each key is, and gives keys and settings their words for a paper.

Tables sort their rows into these groups. Tables and figures take their names from here.
"""

import re
from enum import Enum

from lightning_cmi._base.run import NOISE_LEVELS
from lightning_cmi.metrics._leave_one_out import RISK, RISK_TV

#: No error and no gap can exceed this, so a bound that reaches it says nothing.
VACUOUS = 1.0
VACUOUS_MARK = "†"
VACUOUS_LEGEND = f"{VACUOUS_MARK} Vacuous: no error or gap can exceed 100%."
#: The digits that floating-point arithmetic leaves in a number such as 3 * 0.1.
_LONG_NUMBER = re.compile(r"\d+\.\d{13,}")


class Group(Enum):
    """The kinds of row in the order of the table, each with its heading."""

    MEASURED = "Measured"
    GAP_BOUND = "Estimated bounds on the expected gap"
    ERROR_BOUND = "Estimated bound on the expected test error"
    DIAGNOSTIC = "Diagnostics (not bounds)"
    OWN = "Other values (not in percent)"


def group_of(key: str) -> Group:
    """Return the group of a key that is not one of the user's own."""
    if key.startswith("bound/"):
        return Group.GAP_BOUND
    if key == RISK.name:
        return Group.ERROR_BOUND
    if key.startswith("pathwise/") or key == RISK_TV.name:
        return Group.DIAGNOSTIC
    return Group.MEASURED


def is_vacuous(key: str, value: float) -> bool:
    """Whether a bound, or a pathwise estimator of one, is 100% or more as the table rounds it."""
    limits_an_error = key.startswith(("bound/", "pathwise/")) or key == RISK.name
    return limits_an_error and round(value, 4) >= VACUOUS


def key_words(key: str, label: str) -> str:
    """Return a key's name under a heading that already says whether it is a bound.

    Args:
        key: Such as "pathwise/cmi".
        label: The key's label. A place for the decision function that is still empty is dropped.
    """
    words = re.sub(r",? as a bound|, \{\}", "", label)
    return f"Pathwise {words}" if key.startswith("pathwise/") else words


def setting_words(text: str) -> str:
    """Return a heading with "gradient noise" for "gradient_noise", and 0.3 for 0.300…04."""
    for name in NOISE_LEVELS:
        text = re.sub(rf"\b{name}\b", name.replace("_", " "), text)
    return _LONG_NUMBER.sub(lambda number: f"{float(number[0]):.12g}", text)


def heading_words(text: str) -> str:
    """Return `setting_words` with a capital, if they begin with our own words on the noise."""
    words = setting_words(text)
    is_ours = words.startswith(("noise-free", "noise unknown", "noisy, no bound", "gradient noise"))
    return words[0].upper() + words[1:] if is_ours else words
