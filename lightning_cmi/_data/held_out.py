"""Checks that no example is there twice, and that twins are treated as training examples are."""

import time
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from lightning_cmi._data.examples import Source, leaves, origin
from lightning_cmi._data.sample import Sample

_SCAN_SECONDS = 2.0
_NATURAL_DUPLICATES = 0.05
_SAMPLE = 256
_REPEATED = (
    "The training set holds the same examples several times. A twin replaces one copy only, so the bounds would read "
    "far too low. Keep each example once, and repeat it with more epochs or with a sampler."
)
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
    """A problem if twins are training examples or those repeat, or a warning if a few twins are duplicates."""
    if shared := shared_examples(held_out, train):
        return f"{shared} of the held-out examples are training examples. {_REMEDY}", None
    if len(_bases(train.dataset)) > 1 and len({origin(train.dataset, i) for i in train.indices}) < len(train.indices):
        return _REPEATED, None
    sample = Sample.choose(train, _SAMPLE, 0, "repeats").indices
    twin_keys, sample_keys = _distinctive(held_out, twins), _distinctive(train, sample)
    seen = _scan(train, twins) if twin_keys or sample_keys else {}
    counts = Counter(seen.values())
    copies = sum(key in counts for key in twin_keys.values())
    repeats = sum(counts[key] > (index in seen) for index, key in sample_keys.items())
    # Where the distribution has few values, twins and training examples recur about equally often.
    copied, repeated = copies / max(len(twin_keys), 1), repeats / max(len(sample_keys), 1)
    if repeats > 2 and repeated > 2 * copied + _NATURAL_DUPLICATES:
        return _REPEATED, None
    if copied <= 2 * repeated:
        return None, None
    message = f"{copies} of the {len(twins)} twins have an exact copy in the training set."
    if copies > _NATURAL_DUPLICATES * len(twins):
        return f"{message} Twins must not be training examples. {_REMEDY}", None
    return None, f"{message} Remove duplicates before splitting the data."


def _distinctive(source: Source, indices: Sequence[int]) -> dict[int, bytes]:
    found = zip(indices, source.digests(indices), strict=True)
    return {index: key for index, (key, example) in found if _is_distinctive(example)}


def _scan(train: Source, twins: Sequence[int]) -> dict[int, bytes]:
    """The hashes of as much of the training set as a short scan reaches."""
    in_use = train.indices if isinstance(train.indices, range) else set(train.indices)
    # In a second copy of the same dataset, a twin is at its own index.
    order = list(dict.fromkeys(chain((index for index in twins if index in in_use), train.indices)))
    seen, deadline = {}, time.monotonic() + _SCAN_SECONDS
    for index, (key, _) in zip(order, train.digests(order), strict=True):
        seen[index] = key
        if len(seen) > len(twins) and time.monotonic() > deadline:
            break
    return seen


def _is_distinctive(example: Any) -> bool:
    """Examples such as ±1 recur by chance. Those with many values, or with one long fraction, do not."""
    arrays = [leaf for leaf in leaves(example) if leaf.dtype.kind in "biuf"]
    is_fine = any(leaf.dtype.kind == "f" and (leaf * 256.0 % 1 != 0).any() for leaf in arrays)
    return is_fine or any(leaf.size >= 32 or len(np.unique(leaf)) >= 6 for leaf in arrays)
