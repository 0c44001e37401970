"""Checks that the processes of a data-parallel run draw the same noise.

Each process adds the noise to its own copy of the weights, so the copies stay equal only if the
draws are. ``NoiseOptimizer.step`` hands every step's noise to a ``NoiseComparison``.
"""

import hashlib
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_cmi._base.errors import UnsupportedSetupError
from lightning_cmi._base.seeds import derive_seed

_OTHER_NOISE = (
    "The processes drew different noise from the same seed, as GPUs of different models do. Their "
    "copies of the weights would drift apart, and no bound would describe the run. Give every "
    "process the same model of device and the same version of torch, and resume all from one "
    "checkpoint."
)


class NoiseComparison:
    """Compares the processes' noise at the first step, and again when other parameters are trained.

    What a GPU draws depends on its model only for large tensors, so a check of some shapes does not
    cover others. Each comparison waits for the device, and all processes must make it together.
    """

    def __init__(self) -> None:
        self._compared_shapes: list[torch.Size] | None = None
        self._are_replicas = True

    def check(self, noise: Sequence[Tensor]) -> None:
        """Raise an ``UnsupportedSetupError`` if a comparison is due, and finds a difference.

        Args:
            noise: One draw for each trainable parameter, in that parameter's shape.
        """
        is_distributed = dist.is_available() and dist.is_initialized()
        if not (noise and is_distributed and self._are_replicas):
            return
        shapes = [draw.shape for draw in noise]
        if shapes == self._compared_shapes:
            return
        device = noise[0].device
        # Processes that hold different parameters, such as shards, have no noise in common.
        self._are_replicas = _is_same_everywhere(derive_seed(shapes), device)
        if self._are_replicas and not _is_same_everywhere(_hash(noise), device):
            raise UnsupportedSetupError(_OTHER_NOISE)
        self._compared_shapes = shapes


def _hash(noise: Sequence[Tensor]) -> int:
    """A 62-bit hash of every bit of the noise, in order."""
    digest = hashlib.sha256()
    for draw in noise:
        digest.update(draw.reshape(-1).cpu().view(torch.uint8).numpy().tobytes())
    return derive_seed(digest.digest())


def _is_same_everywhere(number: int, device: torch.device) -> bool:
    """Whether every process has this number. One reduction finds the highest and the lowest."""
    extremes = torch.tensor([number, -number], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    highest, negated_lowest = extremes.tolist()
    return highest == -negated_lowest
