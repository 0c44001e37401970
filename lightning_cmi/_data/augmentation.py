"""The check that members and twins are both augmented, or neither. Twins without it make the bounds read low."""

import functools
import math
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.contents import is_on_host, leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.sample import Sample

PASS_TWINS = (
    "Pass `twins=`, a dataset of examples that are never trained on, with the training transforms."
)
_ROUND = 32  # examples that are fetched together
_PER_EPOCH, _PER_STEP = 8, 4  # examples that are looked at while training runs
_RETRIES = 16
_PATIENCE = (
    2048  # examples that must all come out the same twice, before one side counts as not augmented
)
_CERTAIN = 1e-9  # or fewer, once the other side's changes are this unlikely to be chance


class Changes:
    """Counts how often an example of one source has come out differently than the time before."""

    def __init__(self, followed: Sample) -> None:
        self.source, self.followed = followed.source, followed.indices
        self.tried = self.changed = 0
        self.example: int | None = None  # one that has changed
        self.obeys_seed: bool | None = None  # unknown until something has changed
        self.is_on_host = True
        self.last: dict[int, np.ndarray | None] = dict.fromkeys(followed.indices)

    def probe(self, indices: Sequence[int], seed: int, remember: bool = True) -> None:
        """Fetch some examples twice. With ``remember``, a change since an earlier fetch counts too."""
        first, second = (self._sketches(indices, seed + k) for k in (0, 1))
        if self.obeys_seed is None and any(map(_differ, first, second)):
            again = self._sketches(indices, seed) + self._sketches(indices, seed + 1)
            self.obeys_seed = not any(map(_differ, first + second, again))
        for index, one, other in zip(indices, first, second, strict=True):
            self._count(
                index,
                other,
                _differ(one, other) or (remember and _differ(self.last.get(index), one)),
            )

    def note(self, index: int, example: Any) -> None:
        """Training has fetched a followed example."""
        self._count(index, sketch := _sketch(example), _differ(self.last[index], sketch))

    def _count(self, index: int, sketch: np.ndarray, changed: bool) -> None:
        self.tried, self.changed = self.tried + 1, self.changed + changed
        self.example = index if changed and self.example is None else self.example
        if index in self.last:
            self.last[index] = sketch

    def _sketches(self, indices: Sequence[int], seed: int) -> list[np.ndarray]:
        examples = self.source.draw(indices, seed)
        self.is_on_host &= is_on_host(examples[0])
        return [_sketch(example) for example in examples]


class AugmentationCheck:
    """Looks at every member and twin at the start, at a few in each epoch, and at members as they occur.

    Both sides always get the same seeds, so an augmentation that they share tends to show on both at once.
    """

    def __init__(self, members: Sample, twins: Sample) -> None:
        self.members, self.twins = self._sides = Changes(members), Changes(twins)
        self._rounds = self._steps = 0
        self._both_change = False
        #: Set once a member has turned out to be augmented alone. Earlier steps may then have been measured too low.
        self.late_problem: str | None = None

    def start(self) -> str | None:
        """The problem that the followed examples show, if any."""
        if not self._are_plain:
            count = max(len(self.twins.followed), 2 * _PER_EPOCH)
            for first in range(0, count, _ROUND):
                self._probe(
                    [
                        _part(side.followed, first, min(_ROUND, count - first))
                        for side in self._sides
                    ]
                )
        for _ in range(_RETRIES):
            if self._has_unseen_randomness():
                self._probe([_part(side.source.indices[:16], 0, 16) for side in self._sides])
        return self._verdict()

    def unequal_shares(self) -> str | None:
        """A warning if both sides are augmented, but one far more often."""
        one, other = (side.changed / max(side.tried, 1) for side in self._sides)
        mean = (one + other) / 2
        if not self._both_change or abs(one - other) <= 5 * math.sqrt(
            2 * mean * (1 - mean) / self.twins.tried
        ):
            return None
        return f"Random augmentation changes {one:.0%} of the members, but {other:.0%} of the twins. {PASS_TWINS}"

    def epoch_starts(self, train: Source) -> str | None:
        """Augmentation may have been switched on or off, and the loader may have been reloaded."""
        self.members.source = train
        if self._are_plain:
            return None
        for side in self._sides:
            side.tried, side.changed, side.example = 0, 0, None
        self._probe(
            [_part(side.followed, self._rounds * _PER_EPOCH, _PER_EPOCH) for side in self._sides]
        )
        return self._verdict()

    def watch(self, occurrences: Iterable[tuple[int, Any]]) -> str | None:
        """Look at a few of the members that training has just fetched, each with its index."""
        if self._both_change or self.members.source.is_plain or not self.members.is_on_host:
            return None
        if not (
            found := [
                (index, example) for index, example in occurrences if index in self.members.last
            ]
        ):
            return None
        self._steps += 1
        for index, example in _part(found, self._steps * _PER_STEP, min(len(found), _PER_STEP)):
            self.members.note(index, example)
        self.late_problem = self._verdict()
        return self.late_problem

    @property
    def _are_plain(self) -> bool:
        return all(side.source.is_plain for side in self._sides)

    def _has_unseen_randomness(self) -> bool:
        """The first examples, which are fetched anyway, may show what the followed ones have not."""
        return not any(side.changed for side in self._sides) and any(
            side.source.is_random for side in self._sides
        )

    def _probe(self, indices: Sequence[Sequence[int]]) -> None:
        self._rounds += 1
        for side, own in zip(self._sides, indices, strict=True):
            side.probe(
                own, derive_seed("augmentation", self._rounds), remember=not self._both_change
            )

    def _verdict(self) -> str | None:
        if self._is_one_sided() and not self._is_certain():
            self._probe([_part(side.followed, 0, _ROUND) for side in self._sides])
        while self._is_one_sided() and not self._is_certain() and self.twins.tried < _PATIENCE:
            self._probe([_any(side.source.indices, self._rounds) for side in self._sides])
        if self._is_one_sided() and (self._is_certain() or not self._both_change):
            if self.members.changed:
                return (
                    "Training examples are randomly augmented, but the twins are not: example "
                    f"{self.members.example} of the training set differs from one fetch to the next. {PASS_TWINS} "
                    "If you edit training examples on purpose, use `LeaveOneOutBound`, which needs no twins."
                )
            return (
                "The twins are randomly augmented, but training examples are not: held-out example "
                f"{self.twins.example} differs from one fetch to the next. {PASS_TWINS}"
            )
        self._both_change |= all(side.changed for side in self._sides)
        return next(
            (hidden_source(side.source) for side in self._sides if side.obeys_seed is False), None
        )

    def _is_one_sided(self) -> bool:
        return bool(self.members.changed) != bool(self.twins.changed)

    def _is_certain(self) -> bool:
        side = self.members if self.members.changed else self.twins
        return (side.tried / (self.members.tried + self.twins.tried)) ** side.changed < _CERTAIN


def hidden_source(source: Source) -> str:
    """The problem with a source that does not obey seeds."""
    return (
        f"`{source.name}` draws from a random source that is not an attribute of the dataset or its transforms, so "
        "fetching an example on the side could disturb training. Draw from torch's global generator."
    )


def _part(items: Sequence[Any], start: int, count: int) -> list[Any]:
    start %= len(items)
    return list(islice(cycle(items), start, start + count))


def _any(indices: Sequence[int], seed: int) -> list[int]:
    return [
        indices[place] for place in np.random.RandomState(seed).randint(len(indices), size=_ROUND)
    ]


def _sketch(example: Any) -> np.ndarray:
    """Of each array in it, a random projection and its tolerance. A worker may round otherwise than we do."""
    rows = []
    for leaf in leaves(example, slots=True):
        values = (
            (leaf if leaf.dtype.kind in "biuf" else np.frombuffer(leaf.tobytes(), np.uint8))
            .astype(float)
            .ravel()
        )
        if not math.isfinite(size := np.einsum("i,i", values, values)):
            values = np.nan_to_num(values, posinf=1.0, neginf=-1.0)
            size = np.einsum("i,i", values, values)
        projection = np.einsum("i,i", values, _direction(len(values).bit_length())[: len(values)])
        rows.append((projection, math.sqrt(size) * (1e-5 if leaf.dtype.kind == "f" else 1e-12)))
    return np.array(rows).reshape(-1, 2)


@functools.lru_cache(maxsize=8)
def _direction(bits: int) -> np.ndarray:
    return np.random.RandomState(0).standard_normal(2**bits)


def _differ(one: np.ndarray | None, other: np.ndarray) -> bool:
    return one is not None and (
        one.shape != other.shape or bool((abs(one - other) > one[:, 1:]).any())
    )
