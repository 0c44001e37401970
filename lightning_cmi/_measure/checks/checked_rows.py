"""Chooses the rows of a real batch that a side pass checks, so that the check can see something.

A row shows nothing if it has no gradient, as when its label is ignored. And it shows nothing about
padding unless it is padded in one of the two passes and not in the other: a model that lets padding
reach the loss, say through a maximum, need not tell one padded position from five.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lightning_cmi._data.appearance import example_length, has_text, signs_of_being_ignored

_LOOKED_AT = 16  # rows, at most, in the search for some that count
_SPARE = 2  # rows besides the members' that the full row check takes
_VISIBLE_SHARE = 0.03  # of the batch's largest gradient, below which a row is a poor witness


@dataclass(frozen=True)
class Checked:
    """The rows for one side pass.

    Attributes:
        rows: They join the side pass. The first is the one that must have a gradient.
        alone: A row to run in a pass of its own, where the side pass cannot show padding.
        sees_padding: False if the examples differ in length, and no row can show what that does.
    """

    rows: list[int]
    alone: int | None = None
    sees_padding: bool = True


@dataclass(frozen=True)
class RowChoice:
    """The rows of one micro-batch that are read from its real pass.

    Attributes:
        rows: The members' rows, and then some others for the checks.
        visible: Those of them that are expected to have a gradient.
        lengths: That of every example of the micro-batch, or None if it cannot be padded.
    """

    rows: list[int]
    visible: frozenset[int]
    lengths: Sequence[int] | None

    @classmethod
    def of(
        cls, examples: Sequence[Any], member_rows: Sequence[int], *, is_plainly_made: bool
    ) -> "RowChoice":
        """Choose from what the host knows, before the backward pass."""
        may_be_padded = not is_plainly_made or has_text(examples[0])
        lengths = [example_length(example) for example in examples] if may_be_padded else None
        signs = _Signs(examples)
        members = set(member_rows)
        others = [
            row
            for row in range(min(len(examples), len(members) + _LOOKED_AT))
            if row not in members
        ]
        spare = signs.fewest(others, _SPARE)
        if lengths is not None and min(lengths) < (longest := max(lengths)):
            by_length = sorted(range(len(examples)), key=lambda row: -lengths[row])
            shorter = [row for row in by_length if lengths[row] < longest]
            spare += signs.fewest(by_length[: len(by_length) - len(shorter)], 1) + signs.fewest(
                shorter, 1
            )
        rows = list(dict.fromkeys([*member_rows, *spare]))
        judged = [*member_rows[:_LOOKED_AT], *spare]
        least = min(map(signs.of, judged))
        return cls(rows, frozenset(row for row in judged if signs.of(row) == least), lengths)

    @property
    def longest_rows(self) -> list[int]:
        """The rows without padding, if some other rows have it."""
        if self.lengths is None or min(self.lengths) == (longest := max(self.lengths)):
            return []
        return [row for row, length in enumerate(self.lengths) if length == longest]

    def knowing(self, strengths: Sequence[float], strongest: int) -> "RowChoice":
        """The same, once the host has each row's gradient size, and the row that the device added."""
        rows, least = [*self.rows, strongest], _VISIBLE_SHARE * max(strengths)
        return replace(
            self, rows=rows, visible=frozenset(row for row in rows if strengths[row] > least)
        )

    def for_pass(self, member_row: int, stand_ins: Sequence[Any], count: int) -> Checked:
        """``count`` rows, or fewer, to run beside these stand-ins. The member's is preferred."""
        preferred = list(dict.fromkeys([member_row, *reversed(self.rows)]))
        witnesses = [row for row in preferred if row in self.visible] or preferred
        if (lengths := self.lengths) is None:
            return Checked(_led_by(witnesses[0], preferred, count))
        real_length = max(lengths)
        side_length = max(map(example_length, stand_ins), default=0)
        if side_length > real_length or min(lengths) == real_length:
            # Either the side pass pads a row that the real one did not, or no swap changes the padding.
            return Checked(_led_by(max(witnesses, key=lengths.__getitem__), preferred, count))
        shorter = [row for row in witnesses if lengths[row] < real_length]
        if not shorter:
            return Checked(_led_by(witnesses[0], preferred, count), sees_padding=False)
        first = max(shorter, key=lengths.__getitem__)
        if lengths[first] < side_length:
            return Checked(_led_by(first, preferred, count), alone=first)
        return Checked(
            _led_by(first, [row for row in preferred if lengths[row] <= lengths[first]], count)
        )


class _Signs:
    """Counts the signs that an example is ignored, for as few rows as possible."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self._examples = examples
        self._known: dict[int, int] = {}

    def of(self, row: int) -> int:
        if row not in self._known:
            self._known[row] = signs_of_being_ignored(self._examples[row])
        return self._known[row]

    def fewest(self, rows: Sequence[int], count: int) -> list[int]:
        """The first ``count`` rows among those with the fewest signs."""
        clear: list[int] = []
        for row in rows[:_LOOKED_AT]:
            if not self.of(row):
                clear.append(row)
            if len(clear) == count:
                return clear
        return sorted(rows[:_LOOKED_AT], key=self.of)[:count]


def _led_by(first: int, others: Sequence[int], count: int) -> list[int]:
    return [first, *(row for row in others if row != first)][:count]
