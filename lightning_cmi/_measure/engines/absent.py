"""With hidden batches: the evidence that examples were in a batch, which they were not."""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import inner
from lightning_cmi._measure.comparisons.weighting import SUMMED, Counts
from lightning_cmi._measure.engines.batch_rows import Blocks
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.products import Basis


class EqualAbsent:
    """For an unclipped sum or mean, where all candidates that count share their scale and one product each is enough.

    A candidate with the contribution c moves the step by v = -gain (s c - a D), where D is the micro-batch's data
    gradient, a the share that one more example would have of it, and s = 1 - a. So its evidence ⟨ε, v⟩ - ½‖v‖² is
    -s gain ⟨c, ε - a gain D⟩ - ½ s² gain² ‖c‖², plus a part that is the same for all.
    """

    def __init__(self, update: Update, own: list[Tensor], counts: Counts) -> None:
        assert counts.is_binary
        direction = update.noise
        self._scale: Tensor | float = 1.0
        self._common = torch.zeros((), device=own[0].device)
        if counts is not SUMMED:
            share = 1 / (counts.total + 1)
            self._scale = counts.divisor * share
            moved = [x * (share * gain) for x, gain in zip(own, update.gains, strict=True)]
            self._common = (inner(update.noise, moved) - inner(moved, moved) / 2).sum()
            direction = list(torch._foreach_sub(update.noise, moved))
        self._basis = Basis(update.params, update.gains, [direction], complete=True)

    def evidence(self, blocks: Blocks, count: int, added: Tensor | float) -> Tensor:
        """(count,): that of each candidate. One that ``added`` nothing to a mean's divisor moves nothing."""
        grams = self._basis.grams(blocks, 1, count)
        evidence = self._common - self._scale * (
            grams.gained[:, 0, 1] + self._scale / 2 * grams.scaled[:, 0, 0]
        )
        return evidence * added[:, 0] if isinstance(added, Tensor) else evidence
