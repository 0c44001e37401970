"""Chooses the rows of a real batch that a side pass checks, so that the check can see something.

A row shows nothing if it has no gradient, as when its label is ignored. And it shows nothing about
padding unless it is padded in one of the two passes and not in the other: a model that lets padding
reach the loss, say through a maximum, need not tell one padded position from five.

The rows are chosen twice. ``RowChoice.of`` says which to read from the real pass, before the twins
are fetched. ``RowChoice.for_pass`` then picks among those, for each side pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightning_cmi._data.appearance import example_length, signs_of_being_ignored

_LOOKED_AT = 16  # rows, at most, in the search for some that count
#: How many rows a check takes where some have no gradient, and the host cannot tell which. It
#: takes up to as many from a padded batch that has folds.
MANY_ROWS = 8
_SPARE = 2  # rows besides the members' that the full row check takes
_BLIND_SHARE = 1e-4  # of the batch's largest gradient, below which a row shows nothing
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
        has_blind_rows: Whether the host knows that some example has next to no gradient.
    """

    rows: list[int]
    visible: frozenset[int]
    lengths: Sequence[int] | None
    has_blind_rows: bool = False

    @classmethod
    def of(
        cls,
        examples: Sequence[Any],
        member_rows: Sequence[int],
        *,
        may_be_padded: bool,
        has_blind_rows: bool = False,
        has_folds: bool = False,
    ) -> "RowChoice":
        """Choose from what the host knows, before the backward pass.

        With ``has_blind_rows``, more rows are read, since any of them may lack a gradient. With
        ``has_folds``, more padded rows are. Padding that reaches the loss would let a fold's
        longest example into its own stand-in, and a maximum over the padding spares some rows.
        """
        if not examples:  # Opacus's Poisson sampling gives empty batches
            return cls([], frozenset(), None)
        signs, members = _Signs(examples), set(member_rows)
        first_rows = range(min(len(examples), len(members) + _LOOKED_AT))
        others = [row for row in first_rows if row not in members]
        spare = signs.fewest(others, MANY_ROWS if has_blind_rows else _SPARE)

        lengths = [example_length(example) for example in examples] if may_be_padded else None
        if lengths is not None and min(lengths) < (real_length := max(lengths)):
            # One row without padding, and the longest and the shortest that have some.
            by_length = sorted(range(len(examples)), key=lambda row: -lengths[row])
            spare += signs.fewest([row for row in by_length if lengths[row] == real_length], 1)
            padded = [row for row in by_length if lengths[row] < real_length]
            count = MANY_ROWS if has_folds else 1
            spare += signs.fewest(padded, count)
            shortest = signs.fewest(padded[::-1], count)
            spare += [row for row in shortest if lengths[row] == lengths[shortest[0]]]

        judged = [*member_rows[:_LOOKED_AT], *spare]
        fewest_signs = min(map(signs.of, judged))
        visible = frozenset(row for row in judged if signs.of(row) == fewest_signs)
        return cls(list(dict.fromkeys([*member_rows, *spare])), visible, lengths)

    @property
    def longest_rows(self) -> list[int]:
        """The rows without padding, if some other rows have it."""
        if self.lengths is None or min(self.lengths) == (longest := max(self.lengths)):
            return []
        return [row for row, length in enumerate(self.lengths) if length == longest]

    def has_padding_with(self, replacements: Sequence[Any]) -> bool:
        """Whether the batch's examples and these differ in length."""
        if self.lengths is None:
            return False
        return len({*self.lengths, *map(example_length, replacements)}) > 1

    def knowing(self, strengths: Sequence[float], strongest: int) -> "RowChoice":
        """The same, once the host has every row's gradient norm, and the row read after these."""
        rows, largest = [*self.rows, strongest], max(strengths)
        visible = frozenset(row for row in rows if strengths[row] > _VISIBLE_SHARE * largest)
        return RowChoice(rows, visible, self.lengths, min(strengths) <= _BLIND_SHARE * largest)

    def for_pass(
        self, member_row: int | None, replacements: Sequence[Any], count: int, *, is_quick: bool
    ) -> Checked:
        """``count`` rows, or fewer, to run beside these replacements. The member's is preferred.

        ``is_quick`` says that one row is enough for the check, where no more are at hand.
        """
        member = [] if member_row is None else [member_row]
        preferred = list(dict.fromkeys([*member, *reversed(self.rows)]))
        visible = [row for row in preferred if row in self.visible] or preferred
        if (lengths := self.lengths) is None:
            return Checked(_led_by(visible[0], preferred, count))

        real_length = max(lengths)
        side_length = max(map(example_length, replacements), default=0)
        has_no_padding = min(lengths) == real_length
        if side_length > real_length or has_no_padding:
            # A long twin pads the longest row. Failing that, no swap changes the padded length.
            return Checked(_led_by(max(visible, key=lengths.__getitem__), preferred, count))

        padded = [row for row in visible if lengths[row] < real_length]
        if not padded:
            return Checked(_led_by(visible[0], preferred, count), sees_padding=False)
        # The witness loses its padding in a side pass in which nothing is longer. The longest
        # leaves room for other rows. The shortest costs least, and its padding shows the most.
        long_enough = [row for row in padded if lengths[row] >= side_length]
        witness = (min if is_quick else max)(long_enough or padded, key=lengths.__getitem__)
        if not long_enough:
            return Checked(_led_by(witness, preferred, count), alone=witness)
        no_longer = [row for row in preferred if lengths[row] <= lengths[witness]]
        return Checked(_led_by(witness, no_longer, count))


class _Signs:
    """Counts the signs that an example is ignored, for as few rows as possible."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self._examples = examples
        self._known: dict[int, int] = {}

    def of(self, row: int) -> int:
        """The number of signs in one row."""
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
    """Up to ``count`` different rows, starting with ``first``."""
    return [first, *(row for row in others if row != first)][:count]
