"""Bounds for any training algorithm, from many runs on supersamples.

A supersample is n pairs of examples. Each run trains on one example of each pair, which a fair
coin, the pair's mask, chooses. There are k1 supersamples, with k2 runs on each. Users and studies
call this module, which works in three stages:

1. ``_supersample_checks`` checks the input.
2. ``_supersample_counts`` counts how often each mask met each loss, and sums terms over the pairs.
3. ``_supersample_formulas`` turns the means over pairs into bounds.
"""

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

#: Pairs are taken in chunks of about so many table cells, so that the work fits the cache and its
#: time is linear in n.
CHUNK_CELLS = 2**18


def supersample_bounds(
    masks: Tensor, losses: Tensor, predictions: Tensor | None = None, *, lam: float | None = None
) -> dict[str, Tensor]:
    """Estimate black-box bounds on the expected gap, from k2 runs on each of k1 supersamples.

    A supersample is n pairs of examples. Write U for a pair's mask, L₀ and L₁ for its losses,
    ΔL = L₁ - L₀, F for its predicted labels, Lₙ for the mean training loss and "avg" for the mean
    over pairs. Iₑ = avg I(L₀, L₁; U), and Iₛ is the mean of avg I(L₀; U) and avg I(L₁; U). Each
    bound is computed per supersample and then averaged, unless it pools all runs.

    - ``f_cmi``, ``e_cmi``, ``ld_cmi``: avg √(2 I), with I between U and F, (L₀, L₁) or ΔL.
    - ``ld_cmi_second_moment``: avg √(2 E[ΔL²] I(ΔL; U)), which is never above ``ld_cmi``.
    - ``ld_cmi_pooled``: ``ld_cmi``, pooling all runs.
    - ``single_loss``: avg 2√(2 I(L₀; U)), averaged with the same for L₁.
    - ``binary_kl``: (the largest r ≤ 1 with kl(Lₙ ‖ (Lₙ + r)/2) ≤ Iₑ) - Lₙ.
    - ``weighted``: the minimum of C₁Lₙ + Iₛ/C₂ over 0 < C₂ < (ln 2)/2, with
      C₁ = -ln(2 - e^(2C₂))/(2C₂) - 1.
    - ``weighted_closed_form``: 4Iₛ + 4√(LₙIₛ).
    - ``interpolating``: avg I(ΔL; U)/ln 2, pooling all runs. Only for the 0-1 loss with Lₙ = 0.
    - ``variance``, ``sharpness``: the minimum of C₁(Lₙ - (1 - λ²)m) + Iₛ/C₂ under
      e^(2C₂) + e^(-2C₂(1 + C₁λ²)) ≤ 2. For ``variance``, m is the mean over runs of the squared
      training error. For ``sharpness`` it is the mean over examples of the squared mean loss when
      trained on, where an example counts as often as it was trained on. Only with ``lam``, and
      only for the 0-1 loss.

    The masks must be fair coins. The information is the plug-in estimate, in nats, which is biased
    upward. To see what is read where there is nothing to find, call again with the masks permuted
    over runs.

    References: Harutyunyan et al. 2021 for ``f_cmi``; Wang's 2023 tutorial, "Black-Box
    Algorithms", for all.

    Args:
        masks: Shape (k1, k2, n), with k2 ≥ 5. Mask m means that column m of the pair was trained
            on.
        losses: Shape (k1, k2, n, 2). In [0, 1], and discrete: at most 21 values.
        predictions: Class labels shaped like ``losses``, which they must determine. Needed only
            for ``f_cmi``.
        lam: λ in (0, 1].

    Returns:
        A float64 scalar for each key that applies.

    Raises:
        ValueError: If an argument does not meet these conditions.

    Example:
        A learner that is right on what it was trained on and wrong elsewhere reveals every mask:

        >>> masks = torch.tensor([0, 1, 0, 1, 0, 1]).reshape(1, 6, 1)
        >>> bounds = supersample_bounds(masks, torch.stack([masks, 1 - masks], dim=-1))
        >>> round(bounds["ld_cmi"].item(), 4), round(bounds["interpolating"].item(), 4)
        (1.1774, 1.0)
    """
    means, levels = pair_means(masks, losses, predictions, lam=lam)
    by_supersample = bounds_by_supersample(means, levels, lam)
    return {name: values.mean() for name, values in by_supersample.items()}


def pair_means(
    masks: Tensor,
    losses: Tensor,
    predictions: Tensor | None,
    *,
    lam: float | None = None,
    permute: bool = False,
) -> tuple[dict[str, Tensor], Tensor]:
    """Check the input of ``supersample_bounds``, and compute the means that its bounds are made of.

    With ``permute``, the information is that of each pair's masks shuffled over the runs, which
    shows the bias of the estimate. The means of the losses stay the true ones.

    Returns:
        The means over pairs, as ``bounds_by_supersample`` takes them, and the sorted values that
        the loss takes, (levels,).
    """
    masks, losses, predictions = checks.as_tensors(masks, losses, predictions)
    if masks.ndim != 3 or masks.numel() == 0:
        raise ValueError(
            "`masks` must have shape (k1, k2, n), none of them 0, but has shape "
            f"{tuple(masks.shape)}."
        )
    checks.check_shapes(masks, losses, predictions)
    k1, k2, n = masks.shape
    checks.check_runs(k2)
    levels = checks.loss_levels(losses)
    checks.check_lam(lam, levels)

    shuffler = torch.Generator().manual_seed(0) if permute else None
    cells_per_pair = k1 * max(k2, len(levels) ** 2)
    chunk_size = max(1, CHUNK_CELLS // cells_per_pair)
    sums: dict[str, Tensor] = defaultdict(lambda: levels.new_zeros(()))
    for start in range(0, n, chunk_size):
        pairs = slice(start, start + chunk_size)
        chunk_sums = _sums_over_pairs(
            masks[:, :, pairs],
            losses[:, :, pairs],
            None if predictions is None else predictions[:, :, pairs],
            levels,
            shuffler,
        )
        for name, value in chunk_sums.items():
            sums[name] = sums[name] + value

    means = {name: total / n for name, total in sums.items()}
    run_loss = means.pop("run_loss")  # (k1, k2), each run's training loss
    means["squared_run_loss"] = run_loss.square().mean(-1)
    return means, levels


def _sums_over_pairs(
    masks: Tensor,
    losses: Tensor,
    predictions: Tensor | None,
    levels: Tensor,
    shuffler: torch.Generator | None,
) -> dict[str, Tensor]:
    """Sum the terms of some pairs, which come in the shapes that ``supersample_bounds`` takes.

    With a ``shuffler``, the masks are shuffled over the runs before the information is estimated.
    """
    masks = checks.as_mask(masks).transpose(1, 2).contiguous()  # (k1, pairs, k2)
    losses = losses.transpose(1, 2).double().contiguous()  # (k1, pairs, k2, 2)
    level_indices = torch.searchsorted(levels, losses)  # (k1, pairs, k2, 2)
    loss_counts = count_both(masks, level_indices, len(levels))  # (k1, pairs, 2, levels, levels)
    sums = {"run_loss": training_loss(masks, losses).sum(1), **loss_sums(loss_counts, levels)}
    if shuffler is not None:
        order = torch.rand(masks.shape, generator=shuffler).argsort()
        masks = masks.gather(-1, order.to(masks.device))
        loss_counts = count_both(masks, level_indices, len(levels))
    label_counts = None if predictions is None else _count_labels(masks, level_indices, predictions)
    return sums | information_sums(loss_counts, levels, label_counts)


def _count_labels(masks: Tensor, level_indices: Tensor, predictions: Tensor) -> Tensor:
    """Count how often each mask met each combination of a pair's two predicted labels.

    Args:
        masks: (k1, pairs, k2).
        level_indices: (k1, pairs, k2, 2). Each loss, as its place among the levels.
        predictions: (k1, k2, pairs, 2).

    Returns:
        (k1, pairs, 2, symbols). The labels are renumbered, so that there are at most k2 symbols
        however many classes there are.

    Raises:
        ValueError: If an example has two different losses for one predicted label.
    """
    # Both become (k1, pairs, 2, k2).
    labels = ranks(checks.as_labels(predictions).permute(0, 2, 3, 1).contiguous())
    level_indices = level_indices.transpose(2, 3)
    # Note one loss for each label of an example. Every run with that label must have had it.
    level_of_label = torch.empty_like(labels).scatter_(-1, labels, level_indices)
    if (level_of_label.gather(-1, labels) != level_indices).any():
        raise checks.not_determined()
    first_labels, second_labels = labels.unbind(2)
    symbols = ranks(first_labels * labels.shape[-1] + second_labels)  # (k1, pairs, k2)
    return count(masks, symbols, int(symbols.max()) + 1)
