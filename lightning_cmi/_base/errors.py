"""The public error and the public warning, which every folder uses.

The error stops a run whose numbers would be wrong. The warning lets a run go on whose numbers are
right, but may not be bounds.
"""

from collections.abc import Iterable


class UnsupportedSetupError(ValueError):
    """Raised when a number is undefined for your training set-up, or cannot be computed exactly.

    The library stops in that case, and never logs an approximation in silence. The message names
    the cause and the remedy. :doc:`/support` lists what works and what is refused.

    Example:
        >>> import torch
        >>> from lightning_cmi import LangevinDynamics, UnsupportedSetupError
        >>> try:
        ...     LangevinDynamics([torch.zeros(3, requires_grad=True)], lr=0.1, noise_std=0)
        ... except UnsupportedSetupError as error:
        ...     print("zero noise" in str(error))
        True
    """


class AssumptionWarning(UserWarning):
    """Warns that a condition of the bounds looks broken, so the logged numbers may not be bounds.

    An example is early stopping, which lets the data decide how long training goes on. The numbers
    are still computed exactly, but do not quote them as bounds before you have dealt with the cause
    that the message names. :doc:`/meaning` lists the conditions.

    Example:
        To stop the run instead, make the warning an error:

        >>> import warnings
        >>> from lightning_cmi import AssumptionWarning
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", AssumptionWarning)
        ...     # Call `trainer.fit` here.
    """


def refuse(owner: str, problems: Iterable[str | None]) -> None:
    """Raise one ``UnsupportedSetupError`` that lists every problem, if there is any.

    Args:
        owner: The name of the callback that refuses.
        problems: The message of each check, or None where it found nothing.
    """
    lines = [f"- {problem}" for problem in problems if problem]
    if lines:
        heading = f"{owner} cannot be exact for this set-up:"
        raise UnsupportedSetupError("\n".join([heading, *lines]))
