"""What the processes of a data-parallel run tell each other."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Host values go through a gloo group of their own, so that exchanging them never waits for a device."""

    def __init__(self, world_size: int) -> None:
        self.world_size = world_size
        self.rank = dist.get_rank() if world_size > 1 else 0
        self._host: Any = None
        if world_size > 1 and dist.get_backend() != "gloo":
            self._host = dist.new_group(backend="gloo")

    def gather(self, values: Sequence[int]) -> Tensor:
        """(processes, values), on the host."""
        own = torch.tensor(values, dtype=torch.long, device="cpu")
        if self.world_size == 1:
            return own[None]
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(parts, own, group=self._host)
        return torch.stack(parts)

    def shared_seed(self, given: int | None, saved: int | None) -> int:
        """The seed of the private streams, the same on every process. Reading the global seed draws nothing."""
        seed = given if given is not None else saved if saved is not None else torch.initial_seed()
        return int(self.gather([seed % 2**62])[0])

    def union(self, indices: Sequence[int], size: int) -> Sequence[int]:
        """The indices that any process has."""
        if self.world_size == 1 or bool(self.gather([len(indices) == size]).all()):
            return indices
        mask = torch.zeros(size, dtype=torch.uint8, device="cpu")
        mask[list(indices)] = 1
        dist.all_reduce(mask, dist.ReduceOp.MAX, group=self._host)
        return mask.nonzero()[:, 0].tolist()

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.all_reduce(tensor)
