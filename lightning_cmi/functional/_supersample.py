"""Bounds for any training algorithm, from many runs on supersamples."""

from collections import defaultdict

import torch
from torch import Tensor

from lightning_cmi.functional import _supersample_checks as checks
from lightning_cmi.functional._supersample_counts import (
    count,
    count_both,
    information_sums,
    loss_sums,
    ranks,
    training_loss,
)
from lightning_cmi.functional._supersample_formulas import bounds_by_supersample

# Pairs are taken in chunks of about this many table cells, so that the work fits the cache and is linear in n.
CHUNK_CELLS = 2**18


def supersample_bounds(
    masks: Tensor, losses: Tensor, predictions: Tensor | None = None, *, lam: float | None = None
) -> dict[str, Tensor]:
    """Estimate the black-box bounds on the expected gap from k2 runs on each of k1 supersamples of n pairs.

    Write U for a pair's mask, L₀ and L₁ for its losses, ΔL = L₁ - L₀, F for its predicted labels, Lₙ for the mean
    training loss and "avg" for the mean over pairs. Iₑ = avg I(L₀, L₁; U), and Iₛ is the mean of avg I(L₀; U) and
    avg I(L₁; U). Each bound is computed per supersample and then averaged, unless it pools all runs.

    - ``f_cmi``, ``e_cmi``, ``ld_cmi``: avg √(2 I), with I between U and F, (L₀, L₁) or ΔL.
    - ``ld_cmi_pooled``: the same for ΔL, pooling all runs.
    - ``single_loss``: avg 2√(2 I(L₀; U)), averaged with the same for L₁.
    - ``binary_kl``: (the largest r ≤ 1 with kl(Lₙ ‖ (Lₙ + r)/2) ≤ Iₑ) - Lₙ.
    - ``weighted``: the minimum of C₁Lₙ + Iₛ/C₂ over 0 < C₂ < (ln 2)/2, with C₁ = -ln(2 - e^(2C₂))/(2C₂) - 1.
    - ``weighted_closed_form``: 4Iₛ + 4√(LₙIₛ).
    - ``interpolating``: avg I(ΔL; U)/ln 2, pooling all runs. Only for the 0-1 loss with Lₙ = 0.
    - ``variance``, ``sharpness``: the minimum of C₁(Lₙ - (1 - λ²)m) + Iₛ/C₂ under
      e^(2C₂) + e^(-2C₂(1 + C₁λ²)) ≤ 2. For ``variance``, m is the mean over runs of the squared training error. For
      ``sharpness`` it is the mean over examples of the squared mean loss when trained on, where an example counts as
      often as it was trained on. Only with ``lam``, and only for the 0-1 loss.

    The masks must be fair coins. The information is the plug-in estimate, in nats, which is biased upward: call
    again with the masks permuted over runs to see what is read where there is nothing to find.

    References: Harutyunyan et al. 2021 for ``f_cmi``; Wang's 2023 tutorial, "Black-Box Algorithms", for all.

    Args:
        masks: Shape (k1, k2, n), with k2 ≥ 5. Mask m means that column m of the pair was trained on.
        losses: Shape (k1, k2, n, 2). In [0, 1], and discrete: at most 21 values.
        predictions: Class labels shaped like ``losses``, which they must determine. Needed only for ``f_cmi``.
        lam: λ in (0, 1].

    Returns:
        A float64 scalar for each key that applies.

    Example:
        A learner that is right on what it was trained on and wrong elsewhere reveals every mask:

        >>> masks = torch.tensor([0, 1, 0, 1, 0, 1]).reshape(1, 6, 1)
        >>> bounds = supersample_bounds(masks, torch.stack([masks, 1 - masks], dim=-1))
        >>> round(bounds["ld_cmi"].item(), 4), round(bounds["interpolating"].item(), 4)
        (1.1774, 1.0)
    """
    means, levels = pair_means(masks, losses, predictions, lam=lam)
    return {
        name: values.mean() for name, values in bounds_by_supersample(means, levels, lam).items()
    }


def pair_means(
    masks: Tensor,
    losses: Tensor,
    predictions: Tensor | None,
    *,
    lam: float | None = None,
    permute: bool = False,
) -> tuple[dict[str, Tensor], Tensor]:
    """Check the input. Return the means over pairs that the bounds are made of, and the levels of the loss.

    With ``permute``, the information is that of each pair's masks shuffled over runs. The losses' means stay true.
    """
    masks, losses, predictions = checks.as_tensors(masks, losses, predictions)
    if masks.ndim != 3 or not masks.numel():
        raise ValueError(
            f"`masks` must have shape (k1, k2, n), none of them 0, but has shape {tuple(masks.shape)}."
        )
    checks.check_shapes(masks, losses, predictions)
    k1, k2, n = masks.shape
    checks.check_runs(k2)
    levels = checks.loss_levels(losses)
    checks.check_lam(lam, levels)

    generator = torch.Generator().manual_seed(0)
    sums: dict[str, Tensor] = defaultdict(lambda: levels.new_zeros(()))
    step = max(1, CHUNK_CELLS // (k1 * max(k2, len(levels) ** 2)))
    for start in range(0, n, step):
        # From here on the axes are (supersample, pair, run, column).
        pairs = slice(start, start + step)
        mask = checks.as_mask(masks[:, :, pairs]).transpose(1, 2).contiguous()
        loss = losses[:, :, pairs].transpose(1, 2).double().contiguous()
        level = torch.searchsorted(levels, loss)
        loss_counts = count_both(mask, level, len(levels))
        part = {"run_loss": training_loss(mask, loss).sum(1), **loss_sums(loss_counts, levels)}
        if permute:
            mask = mask.gather(
                -1, torch.rand(mask.shape, generator=generator).argsort().to(mask.device)
            )
            loss_counts = count_both(mask, level, len(levels))
        label_counts = (
            None if predictions is None else _count_labels(mask, level, predictions[:, :, pairs])
        )
        for name, value in {**part, **information_sums(loss_counts, levels, label_counts)}.items():
            sums[name] = sums[name] + value
    means = {name: value / n for name, value in sums.items()}
    means["squared_run_loss"] = means.pop("run_loss").square().mean(-1)
    return means, levels


def _count_labels(mask: Tensor, level: Tensor, predictions: Tensor) -> Tensor:
    """Count pairs of labels in a table no wider than the runs, however many classes there are."""
    labels = ranks(checks.as_labels(predictions).permute(0, 2, 3, 1).contiguous())  # runs last
    level = level.transpose(2, 3)
    level_of_label = torch.empty_like(labels).scatter_(-1, labels, level)
    if (level_of_label.gather(-1, labels) != level).any():
        raise checks.not_determined()
    symbols = ranks(labels[:, :, 0] * labels.shape[-1] + labels[:, :, 1])
    return count(mask, symbols, int(symbols.max()) + 1)
