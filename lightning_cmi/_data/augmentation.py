"""Checks that members and twins are both randomly augmented, or that neither is.

A twin must be treated as a training example is. Twins without the training augmentation make the
bounds read too low. Augmentation is found by behaviour: an example is fetched twice, and the two
results are compared.

``choose_twins`` starts the check, and the callbacks' pipeline continues it during training. Its
methods return the text of a problem, or None. Their callers raise the error.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np

from lightning_cmi._base.seeds import derive_seed
from lightning_cmi._data.contents import is_on_host
from lightning_cmi._data.examples import NUM_FIRST_EXAMPLES, Source
from lightning_cmi._data.sample import Sample
from lightning_cmi._data.sketch import Sketch

PASS_TWINS = (
    "Pass `twins=`, a dataset of examples that are never trained on, with the training transforms."
)

#: How many examples of each side one probe fetches. It limits the memory that a probe takes.
_PROBE_SIZE = 32
#: How many examples are looked at in each epoch, and at each step. Few, so that training is fast.
_PER_EPOCH = 8
_PER_STEP = 4
#: How many more probes may be spent on randomness that no followed example has shown.
_MAX_RETRIES = 16
#: A side counts as not augmented once this many of its examples came out the same twice. It takes
#: so many because an augmentation may be rare.
_PATIENCE = 2048
#: Fewer examples will do, once it is this unlikely that all changes fell on one side by chance.
_NEGLIGIBLE_CHANCE = 1e-9
#: The two sides' shares of changed examples count as unequal from so many standard errors on.
#: Chance alone hardly ever gets that far.
_MAX_STANDARD_ERRORS = 5


class Changes:
    """Counts how often the examples of one side, the members or the twins, change between fetches.

    Attributes:
        source: The dataset that the side's examples come from.
        followed: The indices of the members, or of the twins.
        tried: How many examples have been compared.
        changed: How many of them had changed.
        first_changed: The index of the first example that changed, for the error message.
        obeys_seed: Whether the same seed gives the same augmentation. None until one has shown.
        is_on_host: Whether the examples can be read without waiting for a device.
        last_seen: By index, each followed example as it was last fetched. None before that.
    """

    def __init__(self, followed: Sample) -> None:
        self.source = followed.source
        self.followed = followed.indices
        self.obeys_seed: bool | None = None
        self.is_on_host = True
        self.last_seen: dict[int, Sketch | None] = dict.fromkeys(followed.indices)
        self.reset_counts()

    def reset_counts(self) -> None:
        """Start counting anew. The examples as they were last seen are kept."""
        self.tried = 0
        self.changed = 0
        self.first_changed: int | None = None

    @property
    def share_changed(self) -> float:
        """The share of the compared examples that had changed."""
        return self.changed / max(self.tried, 1)

    def probe(self, indices: Sequence[int], seed: int, *, compare_with_earlier: bool) -> None:
        """Fetch some examples under two seeds, and count those that differ.

        With ``compare_with_earlier``, a change since an earlier fetch counts too.
        """
        firsts = self._sketches(indices, seed)
        seconds = self._sketches(indices, seed + 1)
        if self.obeys_seed is None and any(map(Sketch.differs_from, firsts, seconds)):
            repeated = self._sketches(indices, seed) + self._sketches(indices, seed + 1)
            self.obeys_seed = not any(map(Sketch.differs_from, firsts + seconds, repeated))
        for index, first, second in zip(indices, firsts, seconds, strict=True):
            has_changed = first.differs_from(second)
            if compare_with_earlier and not has_changed:
                has_changed = self._differs_from_last_seen(index, first)
            self._count(index, second, has_changed=has_changed)

    def note(self, index: int, example: Any) -> None:
        """Compare a followed example that training has just fetched with its previous fetch."""
        sketch = Sketch.of(example)
        self._count(index, sketch, has_changed=self._differs_from_last_seen(index, sketch))

    def _differs_from_last_seen(self, index: int, sketch: Sketch) -> bool:
        earlier = self.last_seen.get(index)
        return earlier is not None and earlier.differs_from(sketch)

    def _count(self, index: int, sketch: Sketch, *, has_changed: bool) -> None:
        self.tried += 1
        if has_changed:
            self.changed += 1
            if self.first_changed is None:
                self.first_changed = index
        if index in self.last_seen:
            self.last_seen[index] = sketch

    def _sketches(self, indices: Sequence[int], seed: int) -> list[Sketch]:
        examples = self.source.draw(indices, seed)
        self.is_on_host &= is_on_host(examples[0])
        return [Sketch.of(example) for example in examples]


class AugmentationCheck:
    """Checks, before and during training, that the members and the twins are augmented alike.

    1. ``start`` looks at every member and twin.
    2. ``epoch_starts`` looks at a few of each.
    3. ``watch`` looks at a few members as training fetches them.

    Both sides always get the same seeds, so an augmentation that they share tends to show on both
    at once.

    Attributes:
        members: The counts for the members.
        twins: The counts for the twins.
        late_problem: The problem that ``watch`` found, if any. Steps before it may have been
            measured too low.
    """

    def __init__(self, members: Sample, twins: Sample) -> None:
        self.members = Changes(members)
        self.twins = Changes(twins)
        self.late_problem: str | None = None
        self._sides = (self.members, self.twins)
        self._num_probes = 0
        self._num_watched_steps = 0
        self._are_both_augmented = False

    def start(self) -> str | None:
        """Look at all followed examples, and return the problem that they show, if any."""
        if not self._are_plain_tensors:
            count = max(len(self.twins.followed), 2 * _PER_EPOCH)
            for start in range(0, count, _PROBE_SIZE):
                self._probe_followed(start, min(_PROBE_SIZE, count - start))
        for _ in range(_MAX_RETRIES):
            if self._has_unseen_randomness():
                self._probe([_first_indices(side.source) for side in self._sides])
        return self._problem()

    def unequal_shares(self) -> str | None:
        """Return a warning if both sides are augmented, but one far more often."""
        if not self._are_both_augmented:
            return None
        of_members = self.members.share_changed
        of_twins = self.twins.share_changed
        mean = (of_members + of_twins) / 2
        standard_error = math.sqrt(2 * mean * (1 - mean) / self.twins.tried)
        if abs(of_members - of_twins) <= _MAX_STANDARD_ERRORS * standard_error:
            return None
        return (
            f"Random augmentation changes {of_members:.0%} of the members, but {of_twins:.0%} of "
            f"the twins. The bounds need both to be treated alike. {PASS_TWINS}"
        )

    def epoch_starts(self, train: Source) -> str | None:
        """Look again, since augmentation may have been switched on or off.

        ``train`` is the training set as it is now. The loader may have been reloaded.
        """
        self.members.source = train
        if self._are_plain_tensors:
            return None
        for side in self._sides:
            side.reset_counts()
        self._probe_followed(self._num_probes * _PER_EPOCH, _PER_EPOCH)
        return self._problem()

    def watch(self, occurrences: Iterable[tuple[int, Any]]) -> str | None:
        """Look at a few of the members in a batch, which is given as (index, example) pairs."""
        if self._are_both_augmented or self.members.source.is_plain:
            return None
        if not self.members.is_on_host:  # reading them would wait for the device at every step
            return None
        fetched = [
            (index, example) for index, example in occurrences if index in self.members.last_seen
        ]
        if not fetched:
            return None
        self._num_watched_steps += 1
        start = self._num_watched_steps * _PER_STEP
        for index, example in _cyclic_slice(fetched, start, min(len(fetched), _PER_STEP)):
            self.members.note(index, example)
        self.late_problem = self._problem()
        return self.late_problem

    @property
    def _are_plain_tensors(self) -> bool:
        return all(side.source.is_plain for side in self._sides)

    def _has_unseen_randomness(self) -> bool:
        """Whether a dataset's first examples are random, though no probed example has changed."""
        if any(side.changed for side in self._sides):
            return False
        return any(side.source.is_random for side in self._sides)

    def _probe_followed(self, start: int, count: int) -> None:
        self._probe([_cyclic_slice(side.followed, start, count) for side in self._sides])

    def _probe(self, indices_by_side: Sequence[Sequence[int]]) -> None:
        """Probe some training examples and some held-out examples, under the same new seed."""
        self._num_probes += 1
        seed = derive_seed("augmentation", self._num_probes)
        for side, indices in zip(self._sides, indices_by_side, strict=True):
            side.probe(indices, seed, compare_with_earlier=not self._are_both_augmented)

    def _problem(self) -> str | None:
        """Probe until the counts are conclusive, and return the problem that they show, if any."""
        if self._is_in_doubt():
            self._probe_followed(0, _PROBE_SIZE)
        while self._is_in_doubt() and self.twins.tried < _PATIENCE:
            self._probe([_random_indices(side.source, self._num_probes) for side in self._sides])
        # If both sides have changed before, a rare augmentation is the likelier cause of a doubt.
        is_excused = self._are_both_augmented and self._is_in_doubt()
        if self._is_one_sided() and not is_excused:
            return self._one_sided_problem()
        if all(side.changed for side in self._sides):
            self._are_both_augmented = True
        for side in self._sides:
            if side.obeys_seed is False:
                return unseeded_problem(side.source)
        return None

    def _is_one_sided(self) -> bool:
        return bool(self.members.changed) != bool(self.twins.changed)

    def _is_in_doubt(self) -> bool:
        """Whether only one side has changed, and that could still be chance."""
        if not self._is_one_sided():
            return False
        side = self.members if self.members.changed else self.twins
        share_of_tries = side.tried / (self.members.tried + self.twins.tried)
        return share_of_tries**side.changed >= _NEGLIGIBLE_CHANCE

    def _one_sided_problem(self) -> str:
        if self.members.changed:
            return (
                "Training examples are randomly augmented, but the twins are not: example "
                f"{self.members.first_changed} of the training set differs from one fetch to the "
                f"next, so the bounds would read too low. {PASS_TWINS} If you edit training "
                "examples on purpose, use `LeaveOneOutBound`, which needs no twins."
            )
        return (
            "The twins are randomly augmented, but training examples are not: held-out example "
            f"{self.twins.first_changed} differs from one fetch to the next. The bounds need both "
            f"to be treated alike. {PASS_TWINS}"
        )


def unseeded_problem(source: Source) -> str:
    """Describe the problem with a dataset whose randomness cannot be seeded or restored."""
    return (
        f"`{source.name}` draws from a random source that is not an attribute of the dataset or "
        "its transforms, so fetching an example on the side could disturb training. Draw from "
        "torch's global generator."
    )


def _cyclic_slice(items: Sequence[Any], start: int, count: int) -> list[Any]:
    """Take ``count`` items from ``start`` on, going round to the first item after the last."""
    start %= len(items)
    return list(islice(cycle(items), start, start + count))


def _first_indices(source: Source) -> list[int]:
    """Return the indices of the examples by which ``Source.is_random`` judges."""
    return _cyclic_slice(source.indices[:NUM_FIRST_EXAMPLES], 0, NUM_FIRST_EXAMPLES)


def _random_indices(source: Source, seed: int) -> list[int]:
    """Draw the indices for one probe from the whole source, with replacement."""
    places = np.random.RandomState(seed).randint(len(source.indices), size=_PROBE_SIZE)
    return [source.indices[place] for place in places]
