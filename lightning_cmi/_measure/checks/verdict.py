"""What a check returns: flags that stay on the device until the engine decides to read them."""

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Verdict:
    """The outcome of one or more checks on a step: passed, failed, or saw nothing.

    Attributes:
        failed: Two routes to one number differ by more than rounding can explain.
        saw_nothing: The check could not have failed, as when none of its rows has a gradient.
            The step has passed only if this and ``failed`` are both false.
        may_be_old: If it failed, the cause is of a kind that the checks of earlier steps could
            have missed, so their terms are in doubt too.
    """

    failed: Flag = False
    saw_nothing: Flag = False
    may_be_old: Flag = False

    def __or__(self, other: "Verdict") -> "Verdict":
        """The verdict on a step that got both of these."""
        return Verdict(
            failed=either(self.failed, other.failed),
            saw_nothing=either(self.saw_nothing, other.saw_nothing),
            may_be_old=either(self.may_be_old, other.may_be_old),
        )


PASSED = Verdict()
SAW_NOTHING = Verdict(saw_nothing=True)
