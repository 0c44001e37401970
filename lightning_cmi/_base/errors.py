"""The one error and the one warning of the package."""

from collections.abc import Iterable


class UnsupportedSetupError(ValueError):
    """The quantity is undefined for this set-up, or cannot be computed exactly.

    The message names the cause and the remedy.
    """


class AssumptionWarning(UserWarning):
    """The logged numbers are exact, but a condition under which they bound the gap looks broken."""


def refuse(owner: str, problems: Iterable[str | None]) -> None:
    """Raise one error that lists every problem, if there is any."""
    if found := [problem for problem in problems if problem]:
        raise UnsupportedSetupError(
            f"{owner} cannot be exact for this set-up:\n" + "\n".join(f"- {p}" for p in found)
        )
