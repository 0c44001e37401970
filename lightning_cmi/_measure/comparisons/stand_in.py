"""What stands in for a separable micro-batch's gradient when a fold is left out.

Let F_j be the summed contribution of fold j's rows to the micro-batch's gradient, and P the
gradient of its penalties. Let M_j be what those rows count in the divisor M of a weighted mean, and
otherwise their number. Then fold k's *stand-in* is::

    S_k = P + M / (M - M_k) × Σ over j ≠ k of F_j

In a mean, that is the gradient of the remaining rows. In a sum it is that gradient scaled up to the
batch's size, since the shift would otherwise hold the fold's whole share of the mean gradient. If
no remaining row counts, the second term is 0. If no row remains at all, P goes too.

The fold's *difference* is the real gradient less S_k. The certificate is true because S_k does
not depend on fold k. Under mixed precision the real gradient's rounding does depend on it, so that
has to stay in the difference: the real gradient is read as it is, and not as the sum of the F_j.

The proof also allows a stand-in that learns each fold's deviation from the earlier noisy steps. We
have none, since a fold gives away too little to learn from. On the data sets of
``examples/certificate.py``, a Kalman filter on some 300 gradients for each fold and step lowered
the certificate by only 0.06 points on MNIST, and by 0.4 on Fashion-MNIST.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from lightning_cmi._base.tensors import upload
from lightning_cmi._measure.comparisons.weighting import Counts
from lightning_cmi._per_example.groups import Combinations


class FoldRows:
    """Which rows of one micro-batch each fold holds.

    Args:
        num_folds: How many folds the run has.
        by_fold: The rows of each fold that is present.
    """

    def __init__(self, num_folds: int, by_fold: Mapping[int, Sequence[int]]) -> None:
        self.num_folds = num_folds
        self.by_fold = by_fold

    def differences(self, counts: Counts, device: torch.device) -> Combinations:
        """The coefficients that make each fold's difference from the present folds' gradients.

        That of an absent fold is exactly 0. ``counts`` are those of the micro-batch's real pass.
        """
        groups = [upload(rows, device, torch.long) for rows in self.by_fold.values()]
        if isinstance(counts.each, Tensor):
            counted = torch.stack([counts.each[rows].sum() for rows in groups])
        else:
            counted = upload([len(rows) for rows in groups], device)

        folds = range(self.num_folds)
        is_present = [fold in self.by_fold for fold in folds]
        # (folds, groups): whether a group is part of a present fold's stand-in.
        remains = upload([[is_present[k] and j != k for j in self.by_fold] for k in folds], device)
        remaining = remains @ counted  # M - M_k, which is exactly 0 if no remaining row counts
        scales = torch.where(remaining == 0, 0, counted.sum() / remaining)
        return Combinations(
            groups,
            of_total=upload(is_present, device),  # the real gradient,
            of_groups=-scales[:, None] * remains,  # less the scaled F_j,
            of_unmatched=-remains.amax(1),  # less P, if any row remains
        )
