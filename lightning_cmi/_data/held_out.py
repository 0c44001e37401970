"""Checks that no example is there twice. Indices are compared in full, and contents in a sample."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_cmi._data.augmentation import PASS_TWINS
from lightning_cmi._data.contents import leaves
from lightning_cmi._data.examples import Source
from lightning_cmi._data.origins import bases, in_second_copy, is_composed

_NATURAL_DUPLICATES = 0.05
_SEARCHED, _SEARCHED_IN_TENSORS = 4, 32  # training examples per followed one
_LEAST_FOLLOWED = 48
_ANCHORS = 4
_REPEATED = (
    "The training set holds the same examples several times. A twin replaces one copy only, so the bounds would read "
    "far too low. Keep each example once, and repeat it with more epochs."
)


def shared_examples(one: Source, other: Source) -> int:
    """How many examples the two sources take from the same place in one underlying dataset."""
    common = bases(one.dataset) & bases(other.dataset)
    return sum(int(np.count_nonzero(one.occupied[base] & other.occupied[base])) for base in common)


def overlap(train: Source, held_out: Source, twins: Sequence[int]) -> tuple[str | None, str | None]:
    """A problem if twins are training examples or those repeat, or a warning if a few twins are duplicates."""
    if shared := shared_examples(held_out, train):
        return f"{shared} of the held-out examples are training examples. {PASS_TWINS}", None
    twin_keys, sample_keys = _distinctive(held_out, twins), _search(train, len(twins))
    counts = Counter(sample_keys.values())
    copied = _share([key in counts for key in twin_keys.values()])
    if _repeats(train, sample_keys, copied):
        return _REPEATED, None
    # In a second copy of the same dataset, a twin is at its own index, or at that of the underlying dataset.
    size, likely = (
        len(train.dataset),
        [*twins, *in_second_copy(train.dataset, held_out.dataset, twins)],
    )
    likely = [
        i for i in dict.fromkeys(likely) if i < size and i not in sample_keys and train.uses([i])
    ]
    found = {*counts, *_distinctive(train, likely if twin_keys else []).values()}
    copies = sum(key in found for key in twin_keys.values())
    if copies <= 2 * _share([counts[key] > 1 for key in sample_keys.values()]) * len(twin_keys):
        return None, None
    is_whole = len(sample_keys) == len(train.indices)
    message = f"{'' if is_whole else 'At least '}{copies} of the {len(twins)} twins have an exact copy in the training set."
    if copies > _NATURAL_DUPLICATES * len(twins):
        return f"{message} Twins must not be training examples. {PASS_TWINS}", None
    return None, f"{message} Remove duplicates before splitting the data."


def has_repeats(train: Source, followed: int) -> bool:
    """Whether many training examples are there several times, by a search in proportion to the ``followed`` ones."""
    return _repeats(train, _search(train, followed), 0.0)


def _repeats(train: Source, sample_keys: dict[int, bytes], copied: float) -> bool:
    """Where the distribution has few values, the share of the twins that is ``copied`` is about as high."""
    if is_composed(train.dataset) and sum(map(np.count_nonzero, train.occupied.values())) < len(
        train.indices
    ):
        return True
    counts = Counter(sample_keys.values())
    repeated = [counts[key] > 1 for key in sample_keys.values()]
    if sum(repeated) > 2 and _share(repeated) > 2 * copied + _NATURAL_DUPLICATES:
        return True
    return copied < 0.5 and _is_periodic(train)


def _is_periodic(train: Source) -> bool:
    """A large set that is repeated as a whole, or example by example, shows few repeats in a sample."""
    size = len(train.indices)
    anchors = (
        np.random.RandomState(1).randint(size, size=_ANCHORS).tolist()
        if size > _LEAST_FOLLOWED
        else []
    )

    def keys(shift: int) -> list[bytes | None]:
        indices = [train.indices[(place + shift) % size] for place in anchors]
        return list(map(_distinctive(train, indices).get, indices))

    own = keys(0)
    if len(set(own) - {None}) < _ANCHORS:
        return False
    neighbours = all(key in beside for key, *beside in zip(own, keys(-1), keys(1), strict=True))
    return neighbours or any(
        keys(size // times) == own for times in (2, 3, 5, 7, 11, 13) if size % times == 0
    )


def _search(train: Source, followed: int) -> dict[int, bytes]:
    """The hashes of the same sample of the training set on any machine."""
    size = len(train.indices)
    count = max(followed, _LEAST_FOLLOWED) * (_SEARCHED_IN_TENSORS if train.is_plain else _SEARCHED)
    # NumPy keeps this generator's stream fixed. Its `choice` would shuffle the whole set.
    draws = (
        range(size)
        if size <= count
        else np.random.RandomState(0).randint(size, size=4 * count).tolist()
    )
    return _distinctive(
        train, [train.indices[place] for place in sorted(list(dict.fromkeys(draws))[:count])]
    )


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / max(len(flags), 1)


def _distinctive(source: Source, indices: Sequence[int]) -> dict[int, bytes]:
    found = zip(indices, source.digests(indices), strict=True) if indices else ()
    return {index: key for index, (key, example) in found if _is_distinctive(example)}


def _is_distinctive(example: Any) -> bool:
    """Examples such as ±1 recur by chance. Those with many values, or with one long fraction, do not."""
    arrays = [leaf for leaf in leaves(example) if leaf.dtype.kind in "biuf"]
    if any(
        leaf.size >= 32 or (leaf.dtype.kind == "f" and (leaf * 256.0 % 1 != 0).any())
        for leaf in arrays
    ):
        return True
    return any(len(np.unique(leaf)) >= 6 for leaf in arrays)
