"""What the processes of a data-parallel run tell each other.

The callbacks make a ``Ranks`` when a fit starts, and hand it to whatever must agree across
processes. With a single process it communicates nothing, so callers need no special case.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """The processes of one fit. All of them must call each method together.

    Values on the host go through a gloo group, so that exchanging them never waits for a device.

    Attributes:
        world_size: The number of processes.
        rank: The number of this process, from 0.
    """

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.rank = dist.get_rank() if world_size > 1 else 0
        self._host_group: Any = None  # None is the default group
        if world_size > 1 and dist.get_backend() != "gloo":
            self._host_group = dist.new_group(backend="gloo")

    def gather(self, values: Sequence[int]) -> Tensor:
        """The integers of every process, equally many from each: (processes, values), on CPU."""
        own = torch.tensor(values, dtype=torch.long, device="cpu")
        if self.world_size == 1:
            return own[None]
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(parts, own, group=self._host_group)
        return torch.stack(parts)

    def shared_seed(self, given: int | None, saved: int | None) -> int:
        """The seed of a callback's own random streams, which every process takes from the first.

        Args:
            given: The seed that the user has given, if any.
            saved: Failing that, the seed of the run that is being continued. Failing both, torch's
                global seed is used.
        """
        if given is not None:
            seed = given
        elif saved is not None:
            seed = saved
        else:
            seed = torch.initial_seed()  # this draws nothing
        seeds = self.gather([seed % 2**62])  # it has to fit into an int64
        return int(seeds[0])

    def union(self, indices: Sequence[int], size: int) -> Sequence[int]:
        """The indices that any process has. Each gives distinct ones, from 0 to ``size`` - 1."""
        if self.world_size == 1:
            return indices
        has_every_index = self.gather([len(indices) == size])  # (processes, 1)
        if has_every_index.all():
            return indices
        mask = torch.zeros(size, dtype=torch.uint8, device="cpu")
        mask[list(indices)] = 1
        dist.all_reduce(mask, dist.ReduceOp.MAX, group=self._host_group)
        return mask.nonzero()[:, 0].tolist()

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place and on its device, by its sum over the processes."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            dist.all_reduce(tensor)
