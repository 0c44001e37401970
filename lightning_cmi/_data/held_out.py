"""Checks that the twins are held out, and are treated as training examples are."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from lightning_cmi._data.examples import Source, leaves, origin

_SCAN_SECONDS = 2.0
_NATURAL_DUPLICATES = 0.05
_REMEDY = "Pass `twins=`, a dataset of examples that are never trained on, with the training transforms."


def augmentation_problem(train: Source, held_out: Source) -> str | None:
    """Twins without the training augmentation make the bounds read low."""
    random = train.varies(), held_out.varies()
    if random == (True, False):
        return f"Training examples are randomly augmented, but the twins are not. {_REMEDY}"
    if random == (False, True):
        return f"The twins are randomly augmented, but training examples are not. {_REMEDY}"
    if random[1] and not (train.obeys_seed and held_out.obeys_seed):
        return (
            "The augmentation draws from a random source that is not an attribute of the dataset or its transforms, so "
            "fetching a twin could disturb training. Draw from torch's global generator, or keep the generator as an "
            "attribute."
        )
    return None


def shared_examples(one: Source, other: Source) -> int:
    """How many examples the two sources take from the same place in one underlying dataset."""
    if not _bases(one.dataset) & _bases(other.dataset):
        return 0
    places = {origin(other.dataset, index) for index in other.indices}
    return sum(origin(one.dataset, index) in places for index in one.indices)


def _bases(dataset: Any) -> set[int]:
    inner = getattr(dataset, "datasets", None) or ([dataset.dataset] if hasattr(dataset, "dataset") else [])
    return {id(dataset)}.union(*map(_bases, inner))


def overlap(train: Source, held_out: Source, twins: Sequence[int]) -> tuple[str | None, str | None]:
    """A problem if the twins are training examples, or a warning if a few of them are duplicates."""
    if shared := shared_examples(held_out, train):
        return f"{shared} of the held-out examples are training examples. {_REMEDY}", None
    copies = _copies(train, held_out, twins)
    message = f"{copies} of the {len(twins)} twins have an exact copy in the training set."
    if copies > _NATURAL_DUPLICATES * len(twins):
        return f"{message} Twins must not be training examples. {_REMEDY}", None
    return None, f"{message} Remove duplicates before splitting the data." if copies else None


def _copies(train: Source, held_out: Source, twins: Sequence[int]) -> int:
    """Compare contents, for as much of the training set as a short scan reaches."""
    wanted = Counter(key for key, example in held_out.digests(twins) if _is_distinctive(example))
    if not wanted:
        return 0
    in_use = train.indices if isinstance(train.indices, range) else set(train.indices)
    # In a second copy of the same dataset, a twin is at its own index.
    order = list(dict.fromkeys(chain((index for index in twins if index in in_use), train.indices)))
    seen: Counter[bytes] = Counter()
    deadline = time.monotonic() + _SCAN_SECONDS
    for count, (key, _) in enumerate(train.digests(order)):
        seen[key] += 1
        if count >= len(twins) and time.monotonic() > deadline:
            break
    copies = sum(count for key, count in wanted.items() if key in seen)
    # Where the distribution has few values, training examples repeat each other about as often.
    repeats = sum(count for count in seen.values() if count > 1) / seen.total()
    return copies if copies / wanted.total() > 2 * repeats else 0


def _is_distinctive(example: Any) -> bool:
    """Examples such as ±1 recur by chance. Those with many values, or with one long fraction, do not."""
    arrays = [leaf for leaf in leaves(example) if leaf.dtype.kind in "biuf"]
    is_fine = any(leaf.dtype.kind == "f" and (leaf * 256.0 % 1 != 0).any() for leaf in arrays)
    return is_fine or any(leaf.size >= 32 or len(np.unique(leaf)) >= 6 for leaf in arrays)
