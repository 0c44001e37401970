"""Poisson sampling of batches."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from lightning_cmi._base.arguments import count_setting, real_setting, seed_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed

_NEGLIGIBLE = 1e-9


class Drawn(list[int]):
    """A batch's indices, with the number of the draw that gave them and a hash of its seed."""

    number: int
    seed_hash: int


class PoissonSampler(Sampler[list[int]]):
    """A batch sampler in which each example joins each batch independently, with probability ``rate``.

    An epoch is ``round(1 / rate)`` batches. Under ``torch.distributed`` each process gets the indices that equal its
    rank modulo the number of processes, so give the Trainer ``use_distributed_sampler=False``.

    A DataLoader cannot collate an empty batch, and redrawing one would change the distribution. So a rate is refused
    if it gives a process an empty batch with probability above 1e-9: the mean batch needs about 21 examples.

    Args:
        num_examples: The length of the dataset.
        rate: The probability q, usually the wanted batch size over ``num_examples``.
        seed: None takes one draw from torch's global generator, and so follows ``seed_everything``.

    Example:
        >>> sampler = PoissonSampler(num_examples=1000, rate=0.1, seed=0)
        >>> len(sampler), all(60 < len(batch) < 140 for batch in sampler)
        (10, True)
    """

    def __init__(self, num_examples: int, rate: float, *, seed: int | None = None) -> None:
        self.num_examples, self.rate = (
            count_setting("num_examples", num_examples),
            real_setting("rate", rate),
        )
        if not 0 < self.rate <= 1:
            raise ValueError(
                f"`rate` is {rate!r}. Set it to a probability above 0, such as batch size / examples."
            )
        seed = seed_setting(seed)
        self._seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._next = 0
        self._check_rate(self.num_examples)

    def __len__(self) -> int:
        return max(1, round(1 / self.rate))

    def __iter__(self) -> Iterator[list[int]]:
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if _is_distributed() else (0, 1)
        self._check_rate(self.num_examples // world_size)
        start, self._next = self._next, self._next + len(self)
        for number in range(start, start + len(self)):
            # A stream per process: if the processes' seeds differ, or not, all draws are independent.
            generator = np.random.default_rng(derive_seed("batches", self._seed, number, rank))
            own = len(range(rank, self.num_examples, world_size))
            chosen = np.sort(
                generator.choice(own, generator.binomial(own, self.rate), replace=False)
            )
            if not len(chosen):
                raise UnsupportedSetupError("PoissonSampler drew an empty batch. Raise `rate`.")
            batch = Drawn((chosen * world_size + rank).tolist())
            batch.number = number
            batch.seed_hash = derive_seed("sampler", self._seed)
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Skip to the draws of this epoch. It never goes back, since no draw may be used twice."""
        self._next = max(self._next, epoch * len(self))

    @property
    def sampler(self) -> "PoissonSampler":
        """Itself. Lightning calls ``set_epoch`` on a batch sampler's ``sampler``."""
        return self

    def _check_rate(self, count: int) -> None:
        if (chance := (1 - self.rate) ** count) > _NEGLIGIBLE:
            needed = min(1.01 * (1 - _NEGLIGIBLE ** (1 / max(count, 1))), 1)
            raise UnsupportedSetupError(
                f"With rate {self.rate:.3g} and {count} examples per process, a batch is empty with probability "
                f"{chance:.1e}, and an empty batch cannot be trained on. Raise `rate` to at least {needed:.3g}."
            )


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
