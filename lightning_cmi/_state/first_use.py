"""The random streams of a dataset or a collate function, which may make its generators late.

To fetch or collate on the side, ``_data`` has to save, seed and restore every generator that the
user's object, the *owner*, draws from. Many owners make theirs only when they are first used:

    if self.rng is None:
        self.rng = np.random.default_rng(self.seed)

So the owner's generators are known only after a first use, whether a real one or one on the side.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_cmi._base.undo import UndoStack
from lightning_cmi._state.places import MISSING
from lightning_cmi._state.randomness import Streams, get_state
from lightning_cmi._state.snapshot import ChangedEntry, Snapshot

_Result = TypeVar("_Result")


class OwnStreams:
    """Finds the random generators of a dataset or a collate function, by observing its first use.

    Args:
        owner: The dataset or the collate function.

    Attributes:
        streams: The global streams, then the generators that the owner had from the start, and then
            those that its first use made.
        is_known: Whether a first use has been seen. Until then, ``streams`` has only global ones.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._kept: list[Any] = []  # the generators from before the first use that are still held
        self._made: list[Any] = []  # the generators that the first use made
        self._changes: list[ChangedEntry] = []  # the attributes that it set, if it made any
        self.streams = Streams()
        self.is_known = False

    def watch_first_use(self, use: Callable[[], _Result]) -> tuple[_Result, list[Any]]:
        """Run a real first use.

        Returns:
            Its result, and the state of ``streams`` that it started from. For a generator that it
            made, that is the state which the generator was made with, or None if that is unknown.
        """
        before = self._snapshot()
        global_states = Streams().save()
        own_states = {id(generator): get_state(generator) for generator in before.generators}
        result = use()
        self._find_generators(before)
        self.is_known = True
        kept_states = [own_states[id(generator)] for generator in self._kept]
        made_states = [_initial_state(generator) for generator in self._made]
        return result, [*global_states, *kept_states, *made_states]

    def try_first_use(self, use: Callable[[], Any]) -> None:
        """Run a first use on the side, and then take the generators that it made from the owner."""
        before = self._snapshot()
        with UndoStack() as undo:
            undo.callback(self._take_away_generators, before)
            with Streams(before.generators).forked():
                use()
            self._find_generators(before)
            self.is_known = True

    @contextmanager
    def in_place(self, state: Sequence[Any] = ()) -> Iterator[None]:
        """Inside this context, the owner holds the generators of ``streams``.

        Args:
            state: The state of ``streams`` that is about to be loaded. If it has None for a
                generator of the first use, the owner is instead put back to before that use, so
                that it makes its generators again.
        """
        made_states = state[len(state) - len(self._made) :]
        can_load = all(made_state is not None for made_state in made_states)
        current = [change.dictionary.get(change.key, MISSING) for change in self._changes]
        with UndoStack() as undo:
            undo.callback(self._set_attributes, current)
            self._set_attributes(
                [change.new if can_load else change.old for change in self._changes]
            )
            yield

    def _snapshot(self) -> Snapshot:
        """The owner's state now, without the data that it may hold."""
        return Snapshot([self._owner], contents=False)

    def _find_generators(self, before: Snapshot) -> None:
        """Set ``streams``, by comparing the owner with a snapshot from before its first use."""
        earlier = {id(generator): generator for generator in before.generators}
        changes = list(before.changed_entries())
        in_changes = Snapshot([change.new for change in changes], contents=False).generators
        self._made = [generator for generator in in_changes if id(generator) not in earlier]
        self._kept = list(earlier.values())
        if self._made:
            # Every change is kept, since one may be a flag that says that the generators exist.
            self._changes = changes
            # A new generator may have replaced an earlier one.
            still_held = {id(generator) for generator in self._snapshot().generators}
            self._kept = [generator for generator in self._kept if id(generator) in still_held]
        self.streams = Streams(self._kept + self._made)

    def _take_away_generators(self, before: Snapshot) -> None:
        """Leave the owner as it was before a first use that made generators."""
        was_cut_short = not self.is_known and not self._changes
        if was_cut_short:
            self._find_generators(before)
        self._set_attributes([change.old for change in self._changes])

    def _set_attributes(self, values: Sequence[Any]) -> None:
        """Give a value to each attribute that the first use set. ``MISSING`` deletes it."""
        for change, value in zip(self._changes, values, strict=True):
            if value is MISSING:
                change.dictionary.pop(change.key, None)
            else:
                change.dictionary[change.key] = value


def _initial_state(generator: Any) -> Any:
    """The state that a generator was made with, or None if it does not remember its seed."""
    if isinstance(generator, torch.Generator):
        return get_state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))
    if isinstance(generator, np.random.Generator):
        bit_generator: Any = generator.bit_generator
        return type(bit_generator)(bit_generator._seed_seq).state
    return None
