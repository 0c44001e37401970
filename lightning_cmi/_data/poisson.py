"""Poisson sampling of batches, which the bounds with ``hide_batches=True`` assume.

The user gives a ``PoissonSampler`` to the training loader. Each batch that it yields says which
draw it is, so that ``hidden.UsedDraws`` can refuse a draw that is trained on twice.
"""

from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from lightning_cmi._base.arguments import count_setting, real_setting, seed_setting
from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed

#: The highest accepted chance of an empty batch. A million steps then meet one in 1 of 1000 runs.
_MAX_CHANCE_OF_EMPTY = 1e-9
#: The advised rate is raised by this factor, so that it still passes when cut to three digits.
_ADVICE_MARGIN = 1.01


class Drawn(list[int]):
    """The indices of one batch, and which draw gave them.

    Attributes:
        number: The draw's place among all draws of its sampler, from 0.
        seed_hash: A hash of the sampler's seed.
    """

    number: int
    seed_hash: int


class PoissonSampler(Sampler[list[int]]):
    r"""A batch sampler in which each example joins each batch independently, by a coin flip.

    A callback with ``hide_batches=True`` needs batches that are drawn in this way. It then makes
    use of the doubt over which batches held an example, which can lower its bound (see
    :doc:`/noise`). Pass the sampler to a :class:`~torch.utils.data.DataLoader` as its
    ``batch_sampler``.

    Each of the first :math:`n` indices of the dataset is in a batch with probability :math:`q`. So
    the size of a batch varies:

    .. math:: \text{batch size} \;\sim\; \mathrm{Binomial}(n, q), \qquad \text{with the mean } n q

    An epoch is ``round(1 / rate)`` batches, and each batch is a sorted list of indices. Under
    ``torch.distributed`` each process gets the indices that equal its rank modulo the number of
    processes, so give the Trainer ``use_distributed_sampler=False``.

    Args:
        num_examples: :math:`n`, the length of the dataset.
        rate: :math:`q`, usually the batch size that you want, divided by ``num_examples``.
        seed: It fixes the batches. None takes one draw from torch's global generator, and so
            follows ``seed_everything``.

    Raises:
        ValueError: If ``num_examples`` is not a positive whole number, or ``rate`` not in (0, 1].
        UnsupportedSetupError: If a process gets an empty batch with probability above 10⁻⁹, so its
            mean batch needs about 21 examples. A DataLoader cannot collate an empty batch, and
            drawing it again would change the distribution.

    Example:
        >>> from torch.utils.data import DataLoader
        >>> from lightning_cmi import PoissonSampler
        >>> sampler = PoissonSampler(num_examples=1000, rate=0.1, seed=0)
        >>> loader = DataLoader(range(1000), batch_sampler=sampler)
        >>> len(loader), all(60 < len(batch) < 140 for batch in loader)
        (10, True)
    """

    def __init__(self, num_examples: int, rate: float, *, seed: int | None = None) -> None:
        self.num_examples = count_setting("num_examples", num_examples)
        self.rate = real_setting("rate", rate)
        if not 0 < self.rate <= 1:
            raise ValueError(
                f"`rate` is {rate!r}. Set it to a probability above 0, such as batch size / "
                "examples."
            )
        seed = seed_setting(seed)
        self._seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        self._next = 0  # the number of the first draw of the next epoch
        self._check_rate(self.num_examples)

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return max(1, round(1 / self.rate))

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the batches of the next epoch."""
        is_distributed = dist.is_available() and dist.is_initialized()
        rank = dist.get_rank() if is_distributed else 0
        world_size = dist.get_world_size() if is_distributed else 1
        self._check_rate(self.num_examples // world_size)
        start = self._next
        self._next += len(self)
        for number in range(start, start + len(self)):
            yield self._draw(number, rank, world_size)

    def set_epoch(self, epoch: int) -> None:
        """Skip to the draws of this epoch. It never goes back, since no draw may be used twice."""
        self._next = max(self._next, epoch * len(self))

    @property
    def sampler(self) -> "PoissonSampler":
        """This sampler itself. Lightning calls ``set_epoch`` on a batch sampler's ``sampler``."""
        return self

    def _draw(self, number: int, rank: int, world_size: int) -> Drawn:
        """Draw this process's part of the batch with this ``number``."""
        # Each process has its own stream, so the draws are independent even if the seeds are equal.
        generator = np.random.default_rng(derive_seed("batches", self._seed, number, rank))
        num_local_examples = len(range(rank, self.num_examples, world_size))
        batch_size = generator.binomial(num_local_examples, self.rate)
        if batch_size == 0:
            raise UnsupportedSetupError(
                "PoissonSampler drew an empty batch, which cannot be trained on. Raise `rate`."
            )
        local_indices = np.sort(generator.choice(num_local_examples, batch_size, replace=False))
        batch = Drawn((local_indices * world_size + rank).tolist())
        batch.number = number
        batch.seed_hash = derive_seed("sampler", self._seed)
        return batch

    def _check_rate(self, num_local_examples: int) -> None:
        """Refuse a rate at which a process with so many examples may get an empty batch."""
        chance_of_empty = (1 - self.rate) ** num_local_examples
        if chance_of_empty <= _MAX_CHANCE_OF_EMPTY:
            return
        lowest_rate = 1 - _MAX_CHANCE_OF_EMPTY ** (1 / max(num_local_examples, 1))
        advised_rate = min(_ADVICE_MARGIN * lowest_rate, 1)
        raise UnsupportedSetupError(
            f"With rate {self.rate:.3g} and {num_local_examples} examples per process, a batch is "
            f"empty with probability {chance_of_empty:.1e}, and an empty batch cannot be trained "
            f"on. Raise `rate` to at least {advised_rate:.3g}."
        )
