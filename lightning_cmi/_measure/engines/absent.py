"""With hidden batches: the evidence that examples were in a batch, which they were not.

Every followed example needs that at every step, so it is most of the cost of hiding the batches.
``Pairs.absent_evidence`` gives it in general. This is the cheaper way for the usual case.
"""

import torch
from torch import Tensor

from lightning_cmi._base.tensors import inner, upload
from lightning_cmi._measure.comparisons.weighting import SUMMED, Blocks, Counts
from lightning_cmi._optim.base import Update
from lightning_cmi._per_example.products import Basis


class EqualAbsent:
    """The evidence for an unclipped sum or mean in which every example counts 1 or 0.

    Let D be the micro-batch's gradient without penalties, and a the share that one more example
    would have in it: 1 / (count + 1) in a mean, and 0 in a sum. A candidate whose contribution is c
    would have moved the step by v = -gain (s c - a D), where s rescales c to the new divisor. So

        evidence = ⟨ε, v⟩ - ½‖v‖² = common - s gain ⟨c, ε - a gain D⟩ - ½ s² gain² ‖c‖².

    The common part is the same for all candidates, and each needs only one product and its norm.

    Args:
        update: Gives the noise ε and the gains.
        data_gradient: D, with one tensor per parameter.
        counts: Those of the real pass.
    """

    def __init__(self, update: Update, data_gradient: list[Tensor], counts: Counts) -> None:
        assert counts.is_binary
        direction = update.noise
        self._rescaling: Tensor | float = 1.0
        self._common = torch.zeros((), device=data_gradient[0].device)
        if counts is not SUMMED:
            share = 1 / (counts.total + 1)
            self._rescaling = counts.divisor * share
            factors = share * upload(update.gains, self._common.device)  # a gain, (parameters,)
            with_noise = inner(update.noise, data_gradient)
            squares = inner(data_gradient, data_gradient)
            self._common = factors @ (with_noise - factors / 2 * squares)
            per_param = zip(update.noise, data_gradient, -factors, strict=True)
            # A parameter without dimensions would otherwise take the wide type of its factor.
            direction = [
                noise.addcmul(grad, factor).to(noise.dtype) for noise, grad, factor in per_param
            ]
        self._basis = Basis(update.params, update.gains, [direction], complete=True)

    def evidence(self, blocks: Blocks, num_candidates: int, counts: Tensor | float) -> Tensor:
        """(candidates,). One with a 0 in ``counts``, (candidates, 1), would move nothing."""
        grams = self._basis.grams(blocks, 1, num_candidates)
        products, squared_norms = grams.gained[:, 0, 1], grams.scaled[:, 0, 0]
        evidence = self._common - self._rescaling * (products + self._rescaling / 2 * squared_norms)
        return evidence * counts[:, 0] if isinstance(counts, Tensor) else evidence
