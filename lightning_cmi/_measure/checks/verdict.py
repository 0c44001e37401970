"""What a check returns: flags that stay on the device until the engine decides to read them."""

from dataclasses import dataclass, replace

from torch import Tensor

#: A Python bool where the host knows the answer, and otherwise a boolean tensor of shape ().
Flag = Tensor | bool


def either(one: Flag, other: Flag) -> Flag:
    """The logical or of two flags. It launches no operation if the host knows one of them."""
    if isinstance(one, bool):
        return one or other
    if isinstance(other, bool):
        return other or one
    return one | other


def both(one: Flag, other: Flag) -> Flag:
    """The logical and of two flags. It launches no operation if the host knows one of them."""
    if isinstance(one, bool):
        return one and other
    if isinstance(other, bool):
        return other and one
    return one & other


@dataclass(frozen=True)
class Verdict:
    """The outcome of one or more checks on a step: passed, failed, or saw nothing.

    Attributes:
        failed: Two routes to one number differ by more than rounding can explain.
        saw_nothing: The check could not have failed, as when none of its rows has a gradient.
            The step has passed only if this and ``failed`` are both false. ``failed`` overrides it.
        doubts_earlier_steps: If it failed, the cause is of a kind that the checks of earlier steps
            could have missed, so their terms are in doubt too.
        is_suspect: The routes differ, but a ReLU that rounding has flipped would explain it once.
            None if the check does not look for that. See ``TwiceInARow``.
    """

    failed: Flag = False
    saw_nothing: Flag = False
    doubts_earlier_steps: Flag = False
    is_suspect: Flag | None = None

    def __or__(self, other: "Verdict") -> "Verdict":
        """The verdict on a step that got both of these. It is suspect only if both are."""
        if self.is_suspect is None or other.is_suspect is None:
            is_suspect = other.is_suspect if self.is_suspect is None else self.is_suspect
        else:
            is_suspect = both(self.is_suspect, other.is_suspect)
        return Verdict(
            failed=either(self.failed, other.failed),
            saw_nothing=either(self.saw_nothing, other.saw_nothing),
            doubts_earlier_steps=either(self.doubts_earlier_steps, other.doubts_earlier_steps),
            is_suspect=is_suspect,
        )


PASSED = Verdict()
SAW_NOTHING = Verdict(saw_nothing=True)


class TwiceInARow:
    """Turns two suspect verdicts of one check, in successive steps that ran it, into a failure."""

    def __init__(self) -> None:
        self._step_number = 0
        self._is_suspect: Flag = False  # in that step
        self._was_suspect: Flag = False  # in the one before it

    def judge(self, verdict: Verdict, step_number: int) -> Verdict:
        """The verdict with its suspicion settled. The first of the two steps is then in doubt.

        A step may be tried several times. Its latest verdict is the one that is remembered.
        """
        if verdict.is_suspect is None:
            return verdict
        if step_number != self._step_number:
            self._step_number, self._was_suspect = step_number, self._is_suspect
        self._is_suspect = verdict.is_suspect
        is_repeated = both(self._is_suspect, self._was_suspect)
        settled = replace(verdict, is_suspect=None)
        return settled | Verdict(failed=is_repeated, doubts_earlier_steps=is_repeated)
