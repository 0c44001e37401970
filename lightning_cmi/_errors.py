"""The one error and the one warning of the package."""


class UnsupportedSetupError(ValueError):
    """The quantity is undefined for this set-up, or cannot be computed exactly.

    The message names the cause and the remedy.
    """


class AssumptionWarning(UserWarning):
    """The logged numbers are exact, but a condition under which they bound the gap looks broken."""
