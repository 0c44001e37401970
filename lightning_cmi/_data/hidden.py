"""Checks two conditions on the loader of a run with ``hide_batches=True``.

In such a run the membership test does not know which examples each batch held.

- ``UsedDraws``: each batch must be a new Poisson draw. The callback asks before each update.
- ``WorkerCopies``: the members that are absent from a batch are fetched in the main process. They
  must be the examples that the loader's workers would have given.
"""

import math

from torch.utils.data import DataLoader

from lightning_cmi._base.run import Run
from lightning_cmi._data.contents import digest
from lightning_cmi._data.examples import Source
from lightning_cmi._data.poisson import Drawn
from lightning_cmi._data.sample import Sample

_EDITED = (
    "A training example has changed since the loader's workers took their copies of the dataset. "
    "With `hide_batches=True`, absent members would be measured in a form that training does not "
    "see. Use `num_workers=0`, or edit in `on_train_epoch_end`, without `persistent_workers`."
)


class UsedDraws:
    """Which draws of a ``PoissonSampler`` a run has trained on, over all its fits.

    Args:
        run: The run so far, which may come from a checkpoint.

    Attributes:
        count: One more than the highest number of a used draw.
        seeds: A hash of each seed that the draws came from. They are negative, which tells them
            from the other entries of ``Run.marks``.
    """

    def __init__(self, run: Run) -> None:
        self.count = run.draws
        self.seeds = [mark for mark in run.marks if mark < 0]
        # A run from an earlier release has draws, but no seeds.
        self._knows_seeds = bool(self.seeds) or not run.draws
        self.epoch_starts()

    def epoch_starts(self) -> None:
        """Fix the draws that this epoch's batches are compared with: all those so far.

        An epoch's own draws always differ from each other, but they may arrive in any order.
        """
        self._earlier_count = self.count
        self._earlier_seeds = set(self.seeds)

    def add(self, batch: Drawn, draws_per_epoch: int) -> str | None:
        """Count a batch that is about to be trained on, or return why it must not be."""
        seed = -1 - batch.seed_hash
        may_be_same_seed = seed in self._earlier_seeds or not self._knows_seeds
        if may_be_same_seed and batch.number < self._earlier_count:
            return self._repeated_draw_problem(batch, draws_per_epoch)
        self.count = max(self.count, batch.number + 1)
        if self._knows_seeds and seed not in self.seeds:
            self.seeds.append(seed)
        return None

    def _repeated_draw_problem(self, batch: Drawn, draws_per_epoch: int) -> str:
        first_unused_epoch = math.ceil(self.count / draws_per_epoch)
        remedy = f"call its `set_epoch({first_unused_epoch})` before `fit`"
        if self._knows_seeds:
            remedy = f"give the sampler another `seed`, or {remedy}"
        return (
            f"The PoissonSampler gives its draw {batch.number} again, as it does when Lightning "
            "resumes within an epoch or with workers. `hide_batches=True` needs a new draw for "
            f"every update. To resume, {remedy}."
        )


class WorkerCopies:
    """Notices when members change in the main process, while workers serve an older copy."""

    def __init__(self, members: Sample) -> None:
        self._members = members
        self._hash_in_workers: bytes | None = None  # None without workers

    def workers_start(self, loader: DataLoader) -> None:
        """Note the members as this loader's workers, if it has any, are about to copy them."""
        self._hash_in_workers = self._hash(loader) if loader.num_workers else None

    def problem(self, loader: DataLoader) -> str | None:
        """Fetch all members again, and return the problem if any has changed."""
        if self._hash_in_workers is None or self._hash(loader) == self._hash_in_workers:
            return None
        return _EDITED

    def _hash(self, loader: DataLoader) -> bytes:
        """Hash the members in the loader's dataset. A fixed seed repeats any augmentation."""
        source = self._members.source
        if len(loader.dataset) != len(source.dataset):  # type: ignore[arg-type]
            return b""  # a reloaded loader with other examples, which is refused for that
        if loader.dataset is not source.dataset:
            self._members = Sample(Source(loader.dataset, source.indices), self._members.indices)
        examples = self._members.source.draw(self._members.indices, seed=0)
        return b"".join(map(digest, examples))
