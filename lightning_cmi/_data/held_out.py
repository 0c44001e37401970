"""Checks that no twin is a training example, and that the training set does not repeat itself.

Either fault makes the bounds read too low. ``choose_twins`` runs ``overlap`` before training, and
a bound without twins runs ``has_repeats``. Indices are compared in full. Contents are compared by
their hashes, in a sample, since fetching a large training set would take too long.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_cmi._data.augmentation import PASS_TWINS
from lightning_cmi._data.contents import leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.origins import bases, in_second_copy, is_composed

#: Real datasets hold a few duplicates. Up to this share of the examples is put down to that.
_NATURAL_DUPLICATES = 0.05
#: A single pair of equal examples says nothing about a training set.
_MAX_REPEATS_BY_ACCIDENT = 2
#: A distribution with few values gives copies by chance, as many among the training examples as
#: between them and the twins. One of the two shares is suspect if it is this many times the other.
_CHANCE_MARGIN = 2
#: From this share of copied twins on, the distribution has so few values that a period is chance.
_FEW_VALUES_SHARE = 0.5

#: How many training examples are searched per followed one. Plain tensors are cheaper to fetch.
_SEARCHED_PER_FOLLOWED = 4
_SEARCHED_PER_FOLLOWED_IN_TENSORS = 32
#: The search is sized for at least so many followed examples, so that a few pairs do not blind it.
_MIN_FOLLOWED = 48
#: Places are drawn with replacement, so this many times more are drawn than are needed.
_OVERSAMPLING = 4

#: How many examples must all recur at one distance, for the training set to count as periodic.
_NUM_ANCHORS = 4
#: A set that is there k times is also there p times, for any prime factor p of k.
_PRIMES = (2, 3, 5, 7, 11, 13)

#: An example does not recur by chance if one of its arrays has so many values, or so many
#: different values, or a float that is no multiple of 1 / ``_SHORT_FRACTIONS``.
_DISTINCTIVE_SIZE = 32
_DISTINCTIVE_NUM_VALUES = 6
_SHORT_FRACTIONS = 256.0

_REPEATED = (
    "The training set holds the same examples several times. A twin replaces one copy only, so the "
    "bounds would read far too low. Keep each example once, and repeat it with more epochs."
)


class Overlap(NamedTuple):
    """What ``overlap`` has found: a problem that stops the run, a warning, or neither."""

    problem: str | None = None
    warning: str | None = None


def shared_examples(one: Source, other: Source) -> int:
    """Count the examples that two sources take from the same place in one underlying dataset."""
    common = bases(one.dataset) & bases(other.dataset)
    return sum(int(np.count_nonzero(one.occupied[base] & other.occupied[base])) for base in common)


def overlap(train: Source, held_out: Source, twins: Sequence[int]) -> Overlap:
    """Look for held-out examples in the training set, and for training examples that repeat.

    1. Compare the indices of the two sources.
    2. Look for repeats in a sample of the training set.
    3. Look for copies of the twins, in that sample and where a copy is most likely to be.

    Args:
        train: The training set.
        held_out: The set that the twins come from.
        twins: The twins' indices in ``held_out``.
    """
    if num_shared := shared_examples(held_out, train):
        return Overlap(
            problem=f"{num_shared} of the held-out examples are training examples. {PASS_TWINS}"
        )

    twin_hashes = list(_distinctive_hashes(held_out, twins).values())
    sample = _sample_hashes(train, len(twins))
    train_hashes = set(sample.values())
    share_of_twins_copied = _share([twin in train_hashes for twin in twin_hashes])
    if _repeats(train, sample, share_of_twins_copied):
        return Overlap(problem=_REPEATED)

    if twin_hashes:
        likely = [index for index in _likely_copies(train, held_out, twins) if index not in sample]
        train_hashes.update(_distinctive_hashes(train, likely).values())
    num_copied = sum(twin in train_hashes for twin in twin_hashes)
    if num_copied <= _CHANCE_MARGIN * _share(_is_repeated(sample)) * len(twin_hashes):
        return Overlap()

    finding = f"{num_copied} of the {len(twins)} twins have an exact copy in the training set."
    if len(sample) != len(train.indices):
        finding = f"At least {finding}"
    if num_copied > _NATURAL_DUPLICATES * len(twins):
        return Overlap(problem=f"{finding} Twins must not be training examples. {PASS_TWINS}")
    return Overlap(warning=f"{finding} Remove duplicates before splitting the data.")


def has_repeats(train: Source, followed: int) -> bool:
    """Whether many training examples are there several times.

    The search takes time in proportion to ``followed``, the number of members.
    """
    return has_repeats_among(train, _sample_hashes(train, followed))


def has_repeats_among(train: Source, hashes: dict[int, bytes]) -> bool:
    """The same, from the hashes of the examples that are distinctive, by their index."""
    return _repeats(train, hashes, share_of_twins_copied=0.0)


def _likely_copies(train: Source, held_out: Source, twins: Sequence[int]) -> list[int]:
    """Return the training indices that would hold the twins, if one dataset was loaded twice.

    A twin would then be at its own index, or at its index in the underlying dataset.
    """
    candidates = dict.fromkeys([*twins, *in_second_copy(train.dataset, held_out.dataset, twins)])
    size = len(train.dataset)
    return [index for index in candidates if index < size and train.uses([index])]


def _repeats(train: Source, sample: dict[int, bytes], share_of_twins_copied: float) -> bool:
    """Whether the training set repeats its examples more than chance explains.

    Args:
        train: The training set.
        sample: The hashes of some of its examples, by index.
        share_of_twins_copied: How many of the twins are in that sample too. It shows how often
            examples recur by chance, as they do in a distribution with few values.
    """
    if is_composed(train.dataset):
        num_distinct = sum(map(np.count_nonzero, train.occupied.values()))
        if num_distinct < len(train.indices):
            return True
    is_repeated = _is_repeated(sample)
    explained_share = _CHANCE_MARGIN * share_of_twins_copied + _NATURAL_DUPLICATES
    if sum(is_repeated) > _MAX_REPEATS_BY_ACCIDENT and _share(is_repeated) > explained_share:
        return True
    return share_of_twins_copied < _FEW_VALUES_SHARE and _is_periodic(train)


def _is_repeated(sample: dict[int, bytes]) -> list[bool]:
    """For each example of the sample, whether the sample holds a copy of it."""
    counts = Counter(sample.values())
    return [counts[example_hash] > 1 for example_hash in sample.values()]


def _is_periodic(train: Source) -> bool:
    """Whether the training set is repeated as a whole, or example by example.

    A sample of a large set shows few such repeats. So a few anchor examples are compared with the
    examples at the distances where their copies would be.
    """
    size = len(train.indices)
    if size <= _MIN_FOLLOWED:  # the sample holds all of it
        return False
    anchors = np.random.RandomState(1).randint(size, size=_NUM_ANCHORS).tolist()

    def hashes_at(distance: int) -> list[bytes | None]:
        indices = [train.indices[(anchor + distance) % size] for anchor in anchors]
        hashes = _distinctive_hashes(train, indices)
        return [hashes.get(index) for index in indices]

    anchor_hashes = hashes_at(0)
    if len(set(anchor_hashes) - {None}) < _NUM_ANCHORS:
        return False
    triples = zip(hashes_at(-1), anchor_hashes, hashes_at(1), strict=True)
    if all(anchor in (before, after) for before, anchor, after in triples):
        return True
    periods = [size // prime for prime in _PRIMES if size % prime == 0]
    return any(hashes_at(period) == anchor_hashes for period in periods)


def _sample_hashes(train: Source, num_followed: int) -> dict[int, bytes]:
    """Hash a sample of the training set, which is the same sample on any machine."""
    size = len(train.indices)
    per_followed = _SEARCHED_PER_FOLLOWED_IN_TENSORS if train.is_plain else _SEARCHED_PER_FOLLOWED
    count = max(num_followed, _MIN_FOLLOWED) * per_followed
    if size <= count:
        places = list(range(size))
    else:
        # NumPy keeps this generator's stream fixed. Its `choice` would shuffle the whole set.
        draws = np.random.RandomState(0).randint(size, size=_OVERSAMPLING * count).tolist()
        distinct_draws = list(dict.fromkeys(draws))
        places = sorted(distinct_draws[:count])
    return _distinctive_hashes(train, [train.indices[place] for place in places])


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def _distinctive_hashes(source: Source, indices: Sequence[int]) -> dict[int, bytes]:
    """Hash the examples at these indices, except those that could recur by chance."""
    if not indices:
        return {}
    return {
        index: example_hash
        for index, (example_hash, example) in zip(indices, source.digests(indices), strict=True)
        if is_distinctive(example)
    }


def is_distinctive(example: Any) -> bool:
    """Whether an equal example must be a copy. Simple ones, such as ±1, recur by chance."""
    return any(
        array.size >= _DISTINCTIVE_SIZE
        or _has_long_fraction(array)
        or len(np.unique(array)) >= _DISTINCTIVE_NUM_VALUES
        for array in leaves(example)
        if array.dtype.kind in "biuf"
    )


def _has_long_fraction(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and bool((array * _SHORT_FRACTIONS % 1 != 0).any())
