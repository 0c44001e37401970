"""The random streams of a dataset or a collator, which may make its generators only when it is first used."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from lightning_cmi._base.undo import UndoStack
from lightning_cmi._state.places import MISSING
from lightning_cmi._state.randomness import Streams, get_state
from lightning_cmi._state.snapshot import Snapshot

_Result = TypeVar("_Result")


class OwnStreams:
    """``streams`` holds the global streams and the owner's generators, those of its first use last."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._kept: list[Any] = []
        self._made: list[Any] = []
        self._entries: list[
            tuple[dict[Any, Any], Any, Any, Any]
        ] = []  # attributes, name, before, after
        self.streams = Streams()
        self.is_known = False

    def watch_first_use(self, use: Callable[[], _Result]) -> tuple[_Result, list[Any]]:
        """Run a real first use. Returns its result, and the state of ``streams`` that it started from.

        For a generator that it made, that is the state which it was made with, or None if that cannot be told.
        """
        before = Snapshot([self._owner], contents=False)
        shared, own = (
            Streams().save(),
            {id(generator): get_state(generator) for generator in before.generators},
        )
        result = use()
        self._find(before)
        self.is_known = True
        return result, [
            *shared,
            *(own[id(generator)] for generator in self._kept),
            *map(_initial_state, self._made),
        ]

    def try_first_use(self, use: Callable[[], Any]) -> None:
        """Run a first use on the side, and take the generators that it makes away from the owner again."""
        before = Snapshot([self._owner], contents=False)
        with UndoStack() as undo:
            undo.callback(self._take_away_generators, before)
            with Streams(before.generators).forked():
                use()
            self._find(before)
            self.is_known = True

    @contextmanager
    def in_place(self, state: Sequence[Any] = ()) -> Iterator[None]:
        """Inside, the owner holds the generators of ``streams``. If ``state`` lacks one, it has to make them again."""
        made = all(part is not None for part in state[len(state) - len(self._made) :])
        held = [attributes.get(name, MISSING) for attributes, name, _, _ in self._entries]
        with UndoStack() as undo:
            undo.callback(self._put, held)
            self._put([new if made else old for _, _, old, new in self._entries])
            yield

    def _find(self, before: Snapshot) -> None:
        known, changed = (
            {id(generator): generator for generator in before.generators},
            list(before.changed_entries()),
        )
        found = Snapshot([new for *_, new in changed], contents=False).generators
        self._made = [generator for generator in found if id(generator) not in known]
        if (
            self._made
        ):  # what else has changed may note that they exist, and they may have replaced others
            self._entries, held = (
                changed,
                set(map(id, Snapshot([self._owner], contents=False).generators)),
            )
            known = {key: generator for key, generator in known.items() if key in held}
        self._kept = list(known.values())
        self.streams = Streams(self._kept + self._made)

    def _take_away_generators(self, before: Snapshot) -> None:
        """Leave the owner as it was before a first use that made generators."""
        if not (self.is_known or self._entries):  # the first use was cut short
            self._find(before)
        self._put([old for _, _, old, _ in self._entries])

    def _put(self, values: Sequence[Any]) -> None:
        for (attributes, name, _, _), value in zip(self._entries, values, strict=True):
            if value is MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value


def _initial_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return get_state(torch.Generator(generator.device).manual_seed(generator.initial_seed()))
    if isinstance(generator, np.random.Generator):
        return type(generator.bit_generator)(generator.bit_generator._seed_seq).state  # type: ignore[attr-defined]
    return None
