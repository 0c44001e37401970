"""With hidden batches: the evidence that examples were in a batch, which they were not."""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import inner
from lightning_cmi._measure.batch_rows import Blocks
from lightning_cmi._measure.weighting import Counts
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.products import Basis


class EqualAbsent:
    """For an unclipped sum or plain mean, where all candidates share their scale and one product each is enough.

    A candidate with the contribution c moves the step by v = -gain (s c - a D), where D is the micro-batch's data
    gradient, a the share that one more example would have of it, and s = 1 - a. So its evidence ⟨ε, v⟩ - ½‖v‖² is
    -s gain ⟨c, ε - a gain D⟩ - ½ s² gain² ‖c‖², plus a part that is the same for all.
    """

    def __init__(self, update: Update, own: list[Tensor], counts: Counts) -> None:
        assert not isinstance(counts.each, Tensor) and not isinstance(counts.divisor, Tensor)
        share, direction = counts.each / (counts.divisor + counts.each), update.noise
        self._scale, self._common = 1 - share, torch.zeros((), device=own[0].device)
        if share:
            moved = torch._foreach_mul(own, [share * gain for gain in update.gains])
            self._common = (inner(update.noise, moved) - inner(moved, moved) / 2).sum()
            direction = list(torch._foreach_sub(update.noise, moved))
        self._basis = Basis(update.params, update.gains, [direction], complete=True)

    def evidence(self, blocks: Blocks, count: int) -> Tensor:
        """That of ``count`` candidates."""
        grams = self._basis.grams(blocks, 1, count)
        return self._common - self._scale * (grams.gained[:, 0, 1] + self._scale / 2 * grams.scaled[:, 0, 0])
